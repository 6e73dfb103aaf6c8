"""The README's example, in a Python from which what Windows lacks has been removed."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

# Other libraries are imported first: their builds for Linux need what is removed.
AS_ON_WINDOWS = """
import mmap, os, re, select, signal, socket, sys
import cloudpickle, gymnasium, mpe2, numpy, pettingzoo, tensordict, torch

for module, names in {
    os: "fork.*|register_at_fork|sched_.*|sysconf|memfd_create|posix_.*|killpg|[gs]etpgid|gete?uid|uname|O_ASYNC",
    signal: "pthread_.*|siginterrupt|alarm|setitimer|SIG(?!INT|TERM|ABRT|FPE|ILL|SEGV|_).*",
    select: "e?poll",
    socket: "AF_UNIX|MSG_NOSIGNAL",
    mmap: "MAP_.*|PROT_.*",
}.items():
    for name in filter(re.compile(names).fullmatch, dir(module)):
        delattr(module, name)
sys.modules.update(dict.fromkeys(["fcntl", "grp", "pwd", "resource", "termios"]))
sys.platform = "win32"
"""


@pytest.mark.slow
def test_the_readmes_example_runs_without_fork():
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    example = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0]
    code = f"{AS_ON_WINDOWS}\n{example}\nfrom marl_envs.workers import start_methods; print(start_methods())"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "torch.Size([8, 50, 3, 18])" in result.stdout and result.stdout.endswith("['spawn']\n")
