"""Compiles C++ with the machine's own compiler, and keeps the library on disk for later runs."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from marl_envs.tracing.cache import cache_folder

# Results must round as torch's do, so nothing is contracted or reordered.
_FLAGS = "-std=c++17 -O2 -shared -fPIC -w -Wno-psabi -fwrapv -fno-strict-aliasing -ffp-contract=off -fno-math-errno"
_FLAGS += " -fno-trapping-math -ftree-vectorize"
_AVX2 = "-mavx2 -mfma"
_PROCESSORS = {"AVX512": (16, f"{_AVX2} -mavx512f -mavx512dq -mavx512vl -mavx512bw"), "AVX2": (8, _AVX2)}
LANES, _INSTRUCTIONS = _PROCESSORS.get(torch.backends.cpu.get_cpu_capability(), (4, ""))


def _command() -> list[str]:
    """Return the compiler, which may be a path with spaces in it, or a command such as `ccache g++`."""
    named = os.environ.get("CXX", "").strip() or "g++"
    return [named] if shutil.which(named) else named.split()


def missing() -> str | None:
    """Return what is lacking for `load`, if anything."""
    if shutil.which(program := _command()[0]):
        return None
    return f"no C++ compiler was found: install {program}, or name another in the variable CXX"


@functools.cache
def header(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def load(code: str) -> ctypes.CDLL:
    """Return the library that `code` compiles to. It may use what simd.h and products.h define."""
    code = header("simd.h") + header("products.h") + code
    command = [*_command(), *f"{_FLAGS} {_INSTRUCTIONS} -DLANES={LANES} -DHALF_LANES={LANES // 2} -x c++ -".split()]
    facts = code, command, platform.machine(), platform.libc_ver(), torch.__version__
    path = cache_folder() / "cpu" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        command += [f"-L{Path(torch.__file__).with_name('lib')}", "-ltorch_cpu"] if _INSTRUCTIONS else []  # for Sleef
        threaded = "#pragma omp" in code and sys.platform == "linux"
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Workers may compile the same code at once.
            built = Path(folder, path.name)
            try:
                _run([*command, *["-fopenmp"] * threaded, "-o", str(built)], code)
            except RuntimeError:
                if not threaded:
                    raise
                _run([*command, "-o", str(built)], code)  # clang comes without OpenMP. One thread does it all then.
            built.replace(path)
    return ctypes.CDLL(str(path))


def _run(command: list[str], code: str) -> None:
    run = subprocess.run(command, input=code, capture_output=True, encoding="utf-8", errors="replace")
    if run.returncode:
        lines = run.stderr.splitlines()
        raise RuntimeError("\n".join([*(line for line in lines if "error" in line), *lines][:20]))
