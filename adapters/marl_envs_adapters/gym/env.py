"""The Gymnasium adapter."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from marl_envs import rng
from marl_envs_adapters._games.building import describe_built
from marl_envs_adapters._games.env import Shaping
from marl_envs_adapters._games.parallel import ParallelDriver
from marl_envs_adapters._games.probe import Probe
from marl_envs_adapters._games.quirks import takes_mode
from marl_envs_adapters._games.replay import ReplayedEnv
from marl_envs_adapters._naming import describe_named
from marl_envs_adapters.gym import names
from marl_envs_adapters.gym.interface import ManyAgents, ManyAgentsDriver, OneAgent, agent_places, counts_its_agents


class GymEnv(ReplayedEnv):
    """A game with Gymnasium's interface, or old Gym's, as an env with batch size `[]`.

    A single agent's `observation`, `action` and `reward` are at the root. A game whose spaces have an entry for each
    agent, in Tuples as in lbforaging or in Dicts by name, gives groups: `observation` `[n, ...]`, `reward` `[n, 1]`.
    One reward for the whole team is the root's, `[1]`.

    Args:
        game: a built game, or an id such as "CartPole-v1". "highway_env:highway-v0" imports `highway_env` first.
        seed: the episodes are those of the raw game's `reset(seed=seed)` and then `reset()`.
        reseed: start each later episode from a seed derived from `seed` instead. By default that is done only for a
            game whose own stream does not repeat, or is known to be out of reach of a saved state.
        reset_options: the `options` of every reset of the game, those at construction included.
        multi_agent: whether Tuple or Dict spaces hold one entry for each agent. By default they do if the game has a
            matching `n_agents`, or a reward or flag for each.
        group_map: the agents of each group, whose key may be nested. A Tuple's are "agent_0", "agent_1" and so on.
        pad: let agents whose sizes differ share a group; with no `group_map`, all share "agents".
        info_spec: the spec of an info key, in place of the one that is inferred; None drops a key.
        use_action_mask: False keeps the game's `action_mask` as a plain observation or info, and does not follow it.
        frame_skip: repeat each action this often, summing rewards, but not past an end.
        device: where the tensors go. The game itself runs on the host.
        run_type_checks: check keys, shapes, dtypes and action values on every step.
        options: keywords for `gymnasium.make`, for a game that is given by id.

    >>> GymEnv("Pendulum-v1", max_episode_steps=5, seed=0).rollout(100)["next", "truncated"].flatten()
    tensor([False, False, False, False,  True])
    """

    def __init__(
        self,
        game: Any,
        *,
        seed: int | None = None,
        reseed: bool | None = None,
        reset_options: Mapping[str, Any] | None = None,
        multi_agent: bool | None = None,
        group_map: Mapping[Any, Sequence[Any]] | None = None,
        pad: bool = False,
        info_spec: Any = None,
        use_action_mask: bool = True,
        frame_skip: int = 1,
        device: torch.device | str | None = None,
        run_type_checks: bool = True,
        **options: Any,
    ) -> None:
        remake = None
        # The constructor draws what it would draw outside this adapter, and the global generators do not move.
        with rng.IsolatedRng(0, rng.global_state()).installed():
            if isinstance(game, str):
                given = game
                name, game = names.make(given, options)
                identity = describe_named(name, options)
                remake = None if takes_mode(game) else partial(GymEnv, given, multi_agent=multi_agent, **options)
            else:
                _refuse_other_things(game)
                name, identity = describe_built(game, options)
                if spec := getattr(game, "spec", None):
                    name = spec.id
                    identity = describe_named(name, {**spec.kwargs, "max_episode_steps": spec.max_episode_steps})
        probe = _probe(game, name, multi_agent, options=reset_options, seed=seed, reseed=reseed)
        self._at_root = not isinstance(probe.game, ManyAgents)
        self._shares_info, self._shares_reward = probe.game.shares_info, probe.game.pays_the_team
        if group_map and self._at_root:
            raise ValueError(f"{name} has a single agent, whose data is at the root, so it takes no group_map.")
        shaping = Shaping(group_map, pad, info_spec, use_action_mask, frame_skip)
        super().__init__(probe, identity, shaping, device, run_type_checks, remake)

    @staticmethod
    def available() -> list[str]:
        """Return the ids in Gymnasium's registry whose simulators are installed."""
        return names.available()


def _probe(game: Any, name: str, multi_agent: bool | None, **settings: Any) -> Probe:
    """Find out if `game` has one agent or many. A single agent may have Tuple spaces too, so it can take a step."""
    settings |= {"simulator": game, "name": name, "state": False}
    if multi_agent or (multi_agent is None and agent_places(game)):
        many = Probe(agents := ManyAgents(game, name), ManyAgentsDriver, needs_step=True, **settings)
        agents.learn_from(many.tried)
        if multi_agent or counts_its_agents(game) or agents.speaks_to_each:
            return many
        if many.takes_entries:
            agents.is_presumed = True
            return many
        if agents.speaks_to_each is None and many.error:
            many.error.add_note(
                f"A step was to show whether {name} has several agents. Pass multi_agent=True or False."
            )
            raise many.error
    return Probe(OneAgent(game, name), ParallelDriver, **settings)


def _refuse_other_things(game: Any) -> None:
    spaces = [getattr(game, name, None) for name in ("observation_space", "action_space")]
    if isinstance(game, type) or any(space is None or callable(space) for space in spaces):
        raise TypeError(
            f"GymEnv takes an id or a built game with an observation_space and an action_space, got {game!r}. "
            "Call a class or a factory first; a PettingZoo game goes to PettingZooEnv."
        )
    if hasattr(game, "single_observation_space"):
        raise TypeError("GymEnv takes one game, not a vector env. Batch it with me.make(id, num_envs=n) or SerialEnv.")
