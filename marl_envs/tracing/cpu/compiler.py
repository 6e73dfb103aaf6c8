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


def _command() -> str:
    return os.environ.get("CXX") or "g++"


def missing() -> str | None:
    """Return what is lacking for `load`, if anything."""
    if shutil.which(_command()):
        return None
    return f"no C++ compiler was found: install {_command()}, or name another in the variable CXX"


@functools.cache
def header(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def load(code: str) -> ctypes.CDLL:
    """Return the library that `code` compiles to. It may use what simd.h and products.h define."""
    code, flags = header("simd.h") + header("products.h") + code, f"{_FLAGS} {_INSTRUCTIONS}".split()
    flags += ["-fopenmp"] * ("#pragma omp" in code and sys.platform == "linux")
    facts = code, flags, _command(), platform.machine(), platform.libc_ver(), torch.__version__
    path = cache_folder() / "cpu" / f"{hashlib.sha256(repr(facts).encode()).hexdigest()}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # Workers may compile the same code at once.
            built = Path(folder, path.name)
            sleef = [f"-L{Path(torch.__file__).with_name('lib')}", "-ltorch_cpu"] if _INSTRUCTIONS else []
            command = [_command(), *flags, "-x", "c++", "-", *sleef, "-o", str(built)]
            run = subprocess.run(command, input=code, capture_output=True, encoding="utf-8", errors="replace")
            if run.returncode:
                lines = run.stderr.splitlines()
                raise RuntimeError("\n".join([*(line for line in lines if "error" in line), *lines][:20]))
            built.replace(path)
    return ctypes.CDLL(str(path))
