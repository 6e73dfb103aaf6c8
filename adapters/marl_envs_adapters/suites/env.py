"""The base class of the benchmark suites."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from marl_envs import rng
from marl_envs_adapters._games.building import describe_built
from marl_envs_adapters._games.env import Shaping
from marl_envs_adapters._games.parallel import ParallelDriver
from marl_envs_adapters._games.probe import Probe
from marl_envs_adapters._games.replay import ReplayedEnv
from marl_envs_adapters._naming import describe_named


class SuiteEnv(ReplayedEnv):
    """One task of a benchmark suite, as an env with batch size `[]`, a `state`, and all agents in "agents".

    Args:
        task: the task's name. `available()` lists those that papers use.
        pad: let agents whose sizes differ share a group. False sorts them into groups by size.
        state: False leaves out the global state.
        use_action_mask: False leaves out the mask of legal actions, where the task has one.
        options: keywords for the simulator.

    The other arguments are those of `PettingZooEnv`.
    """

    def __init__(
        self,
        task: Any,
        *,
        seed: int | None = None,
        reseed: bool | None = None,
        reset_options: Mapping[str, Any] | None = None,
        group_map: Mapping[Any, Sequence[Any]] | None = None,
        pad: bool = True,
        state: bool = True,
        info_spec: Any = None,
        use_action_mask: bool = True,
        frame_skip: int = 1,
        device: torch.device | str | None = None,
        run_type_checks: bool = True,
        **options: Any,
    ) -> None:
        if isinstance(task, str):
            with rng.forked():
                name, simulator = self._make(task, options)
            identity = describe_named(name, options)
        else:
            simulator = self._adopt(task)
            name, identity = describe_built(simulator, options)
        game = self._as_parallel(simulator, name)
        probe = Probe(
            game, ParallelDriver, simulator, name, options=reset_options, seed=seed, reseed=reseed, state=state
        )
        shaping = Shaping(group_map, pad, info_spec, use_action_mask, frame_skip)
        unwanted_info = [] if use_action_mask else [("action_mask",)]
        super().__init__(probe, identity, shaping, device, run_type_checks, unwanted_info=unwanted_info)

    def _make(self, task: str, options: Mapping[str, Any]) -> tuple[str, Any]:
        """Return the full name of `task`, and its simulator."""
        raise NotImplementedError

    def _adopt(self, simulator: Any) -> Any:
        """Return a simulator that the user has built, if this suite takes one."""
        raise TypeError(
            f"{type(self).__name__} takes the name of a task, got {simulator!r}. "
            "A built game goes to GymEnv or PettingZooEnv."
        )

    def _as_parallel(self, simulator: Any, name: str) -> Any:
        """Show `simulator` through PettingZoo's parallel interface."""
        return simulator
