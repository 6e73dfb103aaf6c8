"""Multi-agent MuJoCo, from the package `gymnasium-robotics`."""

import os
import re
import sys
import weakref
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from filelock import FileLock

from marl_envs_adapters._games.building import build, is_installed
from marl_envs_adapters._install import require
from marl_envs_adapters._naming import unknown_name
from marl_envs_adapters.suites.env import SuiteEnv

_TASKS = (
    *("Ant-2x4", "Ant-2x4d", "Ant-4x2", "HalfCheetah-2x3", "HalfCheetah-6x1", "Hopper-3x1"),
    *("Humanoid-9|8", "HumanoidStandup-9|8", "ManySegmentAnt-2x3", "ManySegmentSwimmer-10x2", "Pusher-3p"),
    *("Reacher-2x1", "Swimmer-2x1", "Walker2d-2x3"),
)
_COUPLED = "CoupledHalfCheetah-1p1"
"""Not listed: gymnasium-robotics 1.4 reads its tendon in a form that MuJoCo 4 no longer has."""
_ROBOTS = {robot.lower(): robot for robot in (task.partition("-")[0] for task in (*_TASKS, _COUPLED))}
_NAME = re.compile(r"(?P<robot>[a-z0-9]+)[-_/](?P<split>\d[\w|]*?)(?:[-_]v1)?", re.IGNORECASE)


class MaMujocoEnv(SuiteEnv):
    """A MaMuJoCo task: a robot and the split of its joints among agents, such as "HalfCheetah-2x3" or "Ant-4x2".

    Each agent is paid the whole robot's reward, and `state` is the whole robot's observation. `options` are those of
    `mamujoco_v1.parallel_env`, such as `agent_obsk`. See `SuiteEnv` for the other arguments.

    >>> MaMujocoEnv("HalfCheetah-2x3", seed=0).action_spec["agents", "action"].shape
    torch.Size([2, 3])
    """

    _release: Any = None

    @staticmethod
    def available() -> list[str]:
        """Return each robot with each of its splits, if the package is installed. A ManySegment robot takes any."""
        return list(_TASKS) if is_installed("gymnasium_robotics") else []

    def _make(self, task: str, options: Mapping[str, Any]) -> tuple[str, Any]:
        module = require("gymnasium_robotics.envs.multiagent_mujoco.mujoco_multi", "mamujoco")
        parts = _NAME.fullmatch(task)
        robot, split = (_ROBOTS.get(parts["robot"].lower(), ""), parts["split"]) if parts else ("", "")
        split = split.replace("_", "|")  # A shell takes "|" for a pipe.
        name, segmented = f"{robot}-{split}", robot.startswith("ManySegment")
        any_split = (segmented and re.fullmatch(r"[1-9]\d*x[1-9]\d*", split)) or "agent_factorization" in options
        if not (name in (*_TASKS, _COUPLED) or (robot and any_split)):
            raise unknown_name("MaMuJoCo task", task, _TASKS)
        kind = module.MultiAgentMujocoEnv
        # The package writes a segmented robot to one temporary file, which several workers must not do at once.
        assets = Path(import_module(str(module.__package__)).__path__[0], "assets")
        with FileLock(assets / "segments.lock") if segmented else nullcontext():
            # MuJoCo draws only when it is asked to, so the mode costs nothing.
            return name, build(partial(kind, robot, split, render_mode="rgb_array"), options, name, lambda: kind)

    def _draw(self) -> Any:
        """Select this env's OpenGL context and draw. Gymnasium would use the latest context, even another env's."""
        renderer = self.unwrapped.single_agent_env.unwrapped.mujoco_renderer
        if renderer.viewer is not None:
            renderer.viewer.make_context_current()
        elif sys.platform == "linux" and not (os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
            os.environ.setdefault("MUJOCO_GL", "egl")  # Gymnasium would take GLFW, which fails without an error.
        frame = super()._draw()
        if self._release is None and renderer.viewer is not None:
            self._release = weakref.finalize(self, _free_textures, renderer.viewer)
            self._release.atexit = False
        return frame

    def _close(self) -> None:
        if self._release is not None:
            self._release()
        super()._close()

    def _render_mode(self) -> Any:
        return self.unwrapped.single_agent_env.render_mode


def _free_textures(viewer: Any) -> None:
    """Free a viewer's textures in its own OpenGL context. MuJoCo's destructor may use another env's context."""
    viewer.make_context_current()
    viewer.con.free()
