"""Compiles C++ with the machine's own compiler, and keeps the library on disk for later runs."""

import ctypes
import functools
import hashlib
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from marl_envs.tracing.cache import cache_folder

_FLAGS = "-std=c++17 -O2 -shared -fPIC -w -Wno-psabi -fwrapv -fno-strict-aliasing -ftree-vectorize"
# Results must round and treat NaN as torch's do. These come after the options in CXX, and so override them.
_FLAGS += " -fno-fast-math -fno-unsafe-math-optimizations -fno-finite-math-only -fno-single-precision-constant"
_FLAGS += " -ffp-contract=off -fno-math-errno -fno-trapping-math"
_AVX2 = "-mavx2 -mfma"
_PROCESSORS = {"AVX512": (16, f"{_AVX2} -mavx512f -mavx512dq -mavx512vl -mavx512bw"), "AVX2": (8, _AVX2)}
LANES, _INSTRUCTIONS = _PROCESSORS.get(torch.backends.cpu.get_cpu_capability(), (4, ""))
_FEATURES = torch.cpu.get_capabilities()
# Intel's processors have the same instructions, but multiply more slowly with them than in float32.
HAS_BFLOAT16 = LANES == 16 and bool(_FEATURES.get("avx512_bf16")) and "AMD" in _FEATURES["cpu_name"]


def _command() -> list[str]:
    """Return the compiler, which may be a path with spaces in it, or a command such as `ccache g++`."""
    named = os.environ.get("CXX", "").strip() or "g++"
    return [named] if shutil.which(named) else named.split()


def missing() -> str | None:
    """Return why `load` cannot work on this machine, or None if it can."""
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
    folder = cache_folder() / "cpu" / hashlib.sha256(repr(facts).encode()).hexdigest()
    # A library is named after its contents, because loading one that is cut short would end the process.
    whole = (path for path in folder.glob("*.so") if path.name == _name_for(path))
    return ctypes.CDLL(str(next(whole, None) or _build(command, code, folder)))


def _name_for(library: Path) -> str:
    return f"{hashlib.sha256(library.read_bytes()).hexdigest()}.so"


def _build(command: list[str], code: str, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    if _INSTRUCTIONS:  # Sleef comes with torch. conda-forge has it as a separate library, which torch_cpu loads.
        command = [*command, *["-Wl,--no-as-needed"] * (sys.platform == "linux")]
        command += [f"-L{Path(torch.__file__).with_name('lib')}", "-ltorch_cpu"]
    threaded = "#pragma omp" in code and sys.platform == "linux"
    with tempfile.TemporaryDirectory(dir=folder) as private:  # Workers may compile the same code at once.
        built = Path(private, "library")
        try:
            _run([*command, *["-fopenmp"] * threaded, "-o", str(built)], code)
        except RuntimeError:
            if not threaded:
                raise
            _run(
                [*command, "-o", str(built)], code
            )  # Clang may come without OpenMP. One thread then does all the work.
        return built.replace(folder / _name_for(built))


def _run(command: list[str], code: str) -> None:
    # In a session of its own, the compiler does not get a terminal's Ctrl-C, which would pass for a failed build.
    run = subprocess.run(
        command, input=code, capture_output=True, encoding="utf-8", errors="replace", start_new_session=True
    )
    if run.returncode in (-signal.SIGINT, 128 + signal.SIGINT):  # A scheduler signals every process of a job.
        raise KeyboardInterrupt
    if run.returncode:
        lines = run.stderr.splitlines()
        raise RuntimeError("\n".join([*(line for line in lines if "error" in line), *lines][:20]))
