"""Starting a fresh interpreter on one of our functions."""

import os
import socket
import subprocess
import sys
from typing import Any

from marl_envs.workers.serve import thread_limits

# Unlike multiprocessing, this never imports the user's script, which therefore needs no `__main__` guard.
_BOOTSTRAP = "import sys; sys.path[:] = sys.argv[1:]; from {module} import main; main({arguments})"


def run_main(module: str, *sockets: socket.socket) -> "subprocess.Popen[bytes]":
    """Run `module.main` on the sockets' descriptors, in a process group that the terminal's Ctrl-C does not reach."""
    descriptors = [connection.fileno() for connection in sockets]
    options: dict[str, Any]
    if sys.platform == "win32":
        for connection in sockets:
            connection.set_inheritable(True)
        options = {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": descriptors}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    else:
        options = {"pass_fds": descriptors, "process_group": 0}
    code = _BOOTSTRAP.format(module=module, arguments=", ".join(map(str, descriptors)))
    command = [sys.executable, "-c", code, *map(os.fspath, sys.path)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, env=thread_limits(), **options)
