"""Runs JaxMARL's or Jumanji's side of a benchmark in an environment of their own, as they pin other packages.

The environment is made on first use, among the user's caches. The script that runs there prints one line of JSON for
each line that it reads.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any, Self

from marl_envs.tracing.cache import cache_home

VERSION = "0.2.0"
PACKAGES = {"jaxmarl": VERSION, "jumanji": "1.1.2", "dm_tree": "0.1.10"}  # Jumanji needs dm_tree, but omits it.


def interpreter() -> Path:
    """Return the Python that has JaxMARL and Jumanji, which are installed if need be."""
    home = cache_home() / f"jaxmarl-{VERSION}"
    python = home / "bin" / "python"
    if not all(any(home.glob(f"lib/*/site-packages/{name}-{version}.dist-info")) for name, version in PACKAGES.items()):
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        pins = [f"{name}=={version}" for name, version in PACKAGES.items()]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *pins], check=True)
    return python


class Peer:
    """A running script from this folder. It has the cores that this process has."""

    def __init__(self, script: str, *arguments: str) -> None:
        settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "JAX_PLATFORMS": "cpu"
        }
        command = [str(interpreter()), "-P", str(Path(__file__).with_name(script)), *arguments]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=settings
        )

    def ask(self, request: Any) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        for line in self._process.stdout or ():
            if line.startswith("{"):  # JaxMARL prints notes as it is imported.
                return json.loads(line)
        raise RuntimeError("The peer's process has ended.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.communicate()
