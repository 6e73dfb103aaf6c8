"""The PettingZoo adapter."""

import warnings
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from marl_envs import rng
from marl_envs_adapters._games.building import describe_built
from marl_envs_adapters._games.driver import Driver
from marl_envs_adapters._games.env import Shaping
from marl_envs_adapters._games.probe import Probe
from marl_envs_adapters._games.quirks import observes_its_screen, sees_nothing
from marl_envs_adapters._games.replay import ReplayedEnv
from marl_envs_adapters._naming import describe_named
from marl_envs_adapters.pettingzoo import names
from marl_envs_adapters.pettingzoo.magent import MAgentDriver, is_plain_magent
from marl_envs_adapters.pettingzoo.turns import TurnDriver
from marl_envs_adapters.pettingzoo.wrappers import (
    ConvertedDriver,
    TurnsInParallelDriver,
    joins_episodes,
    turn_based_layer,
)


class PettingZooEnv(ReplayedEnv):
    """A PettingZoo game, parallel or turn-based (AEC), as an env with batch size `[]`.

    A group of `n` agents holds `observation` `[n, ...]`, `action`, `mask` `[n]` and, where the game has them,
    `action_mask` and `info`. In a turn-based game one step is one move, and `mask` marks the mover.

    Args:
        game: a built game, or a name such as "mpe/simple_spread", "classic/chess-v6" or "magent2/battle".
        seed: the episodes are those of the raw game's `reset(seed=seed)` and then `reset()`.
        reseed: start each later episode from a seed derived from `seed` instead. By default that is done only if the
            game's own random stream does not repeat under a seed, or is known to be impossible to save.
        reset_options: the `options` of every reset of the game, those at construction included.
        group_map: the agents of each group, whose key may be nested. By default agents are grouped by name.
        pad: let agents whose sizes differ share a group; with no `group_map`, all share "agents".
        state: False leaves out the game's `state()`; True raises an error if the game has none.
        info_spec: for each info key, the spec of one agent's value, in place of the inferred one; None drops the key.
        use_action_mask: False keeps the game's `action_mask` as a plain observation or info, and does not follow it.
        frame_skip: repeat each action this often, summing rewards. The repeats stop when any agent ends or joins.
        device: where the tensors go. The game itself runs on the host.
        run_type_checks: check keys, shapes, dtypes and action values on every step.
        options: keywords for a game that is given by name.

    >>> env = PettingZooEnv("mpe/simple_tag", max_cycles=5, seed=0)
    >>> env.group_map
    {'adversary': ['adversary_0', 'adversary_1', 'adversary_2'], 'agent': ['agent_0']}
    >>> env.rollout(100)["adversary", "observation"].shape
    torch.Size([5, 3, 16])
    """

    def __init__(
        self,
        game: Any,
        *,
        seed: int | None = None,
        reseed: bool | None = None,
        reset_options: Mapping[str, Any] | None = None,
        group_map: Mapping[Any, Sequence[Any]] | None = None,
        pad: bool = False,
        state: bool | None = None,
        info_spec: Any = None,
        use_action_mask: bool = True,
        frame_skip: int = 1,
        device: torch.device | str | None = None,
        run_type_checks: bool = True,
        **options: Any,
    ) -> None:
        if isinstance(game, str):
            with rng.forked():
                name = names.resolve(game)
                blind = observes_its_screen(name) and options.get("render_mode") is None
                game = names.make(name, {**options, "render_mode": "rgb_array"} if blind else options)
            identity, remake = describe_named(name, options), partial(PettingZooEnv, name, state=state, **options)
        else:
            _refuse_other_things(game)
            (name, identity), remake = describe_built(game, options), None
        if not getattr(game, "possible_agents", None):
            raise ValueError(
                f"{name} has no possible_agents. Shapes never change, so it must list everyone who may ever join."
            )
        if sees_nothing(getattr(game, "unwrapped", game)):
            warnings.warn(
                f'{name} does not draw the ball into its observations. Build it with render_mode="rgb_array".',
                stacklevel=2,
            )
        hides_turns = turn_based_layer(game) is not None
        takes_turns = hides_turns or hasattr(game, "agent_iter")
        if takes_turns and frame_skip != 1:
            raise ValueError(f"frame_skip={frame_skip!r} would repeat a move, but {name} is turn-based. Leave it at 1.")
        if hasattr(game, "agent_iter") and joins_episodes(game):
            raise ValueError(
                f"MultiEpisodeEnv restarts {name} within the move that ends it, and one step cannot show both. "
                "Leave that wrapper out: rollouts and collectors start each new episode themselves."
            )
        probe = Probe(game, _driver_for(game), game, name, options=reset_options, seed=seed, reseed=reseed, state=state)
        shaping = Shaping(group_map, pad, info_spec, use_action_mask, frame_skip)
        unwanted_info = [("active_agent",)] if hides_turns else []
        super().__init__(probe, identity, shaping, device, run_type_checks, remake, unwanted_info)

    @staticmethod
    def available() -> list[str]:
        """Return the names of the games that are installed, without their versions."""
        return names.available()


def _driver_for(game: Any) -> type[Driver]:
    if hasattr(game, "agent_iter"):
        return TurnDriver
    if turn_based_layer(game) is not None:
        return TurnsInParallelDriver
    return MAgentDriver if is_plain_magent(game) else ConvertedDriver


def _refuse_other_things(game: Any) -> None:
    plays = all(callable(getattr(game, method, None)) for method in ("reset", "step"))
    has_spaces = callable(getattr(game, "action_space", None)) or hasattr(game, "action_spaces")
    if isinstance(game, type) or not (plays and has_spaces):
        raise TypeError(
            f"PettingZooEnv takes a name or a built PettingZoo game, got {game!r}. "
            "Call a class or a factory first; a Gymnasium game goes to GymEnv."
        )
