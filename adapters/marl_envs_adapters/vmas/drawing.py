"""RGB frames from VMAS's OpenGL viewer, with or without a display."""

import ctypes.util
import os
import sys
import warnings

import numpy as np

from marl_envs_adapters.vmas import private
from marl_envs_adapters.vmas.private import Sim

_PACKAGES = {"GL": "libgl1 libgl1-mesa-dri", "GLU": "libglu1-mesa", "EGL": "libegl1 libegl-mesa0"}


def _require_libraries() -> None:
    needed = ["GL", "GLU"] if os.environ.get("DISPLAY") else ["GL", "GLU", "EGL"]
    if missing := [name for name in needed if ctypes.util.find_library(name) is None]:
        raise RuntimeError(
            f"Rendering VMAS needs the system libraries {', '.join(f'lib{name}' for name in missing)}. On Debian or "
            f"Ubuntu: apt-get install {' '.join(_PACKAGES[name] for name in missing)}"
        )


def frame(sim: Sim, index: int, extras: bool = True) -> np.ndarray:
    """Draw one env, as uint8 `[H, W, 3]`."""
    if sim.viewer is not None:
        sim.viewer.window.switch_to()
    elif sys.platform.startswith("linux"):
        _require_libraries()
    try:
        return np.array(private.render(sim, index), dtype=np.uint8, order="C")
    except Exception as error:
        if isinstance(error, AttributeError) and error.name == "get_cmap" and extras:
            warnings.warn(
                "The scenario's extra_render is left out of the frame, because VMAS draws a density with "
                "matplotlib.cm.get_cmap, which this matplotlib no longer has. Install matplotlib<3.11 to see it.",
                stacklevel=2,
            )
            with private.overridden(sim.scenario, "extra_render", lambda env_index: []):
                return frame(sim, index, extras=False)
        if sim.viewer is not None:
            raise
        raise RuntimeError(
            f"VMAS could not open an OpenGL window ({error!r}). Without a display it needs an EGL driver: on Debian or "
            f"Ubuntu, apt-get install {' '.join(_PACKAGES.values())}. Or run under xvfb-run."
        ) from error


def close(sim: Sim) -> None:
    """Close the simulator's window, if it has one."""
    if sim.viewer is not None:
        sim.viewer.close()
        sim.viewer = None
