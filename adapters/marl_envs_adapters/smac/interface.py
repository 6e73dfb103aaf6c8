"""Shows a simulator with SMAC's interface through PettingZoo's parallel one, which the adapters know how to drive."""

import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from marl_envs.objects.places import attributes
from marl_envs_adapters._games.conventions import LIMIT_MARKS, MASK, ResetCall, Start, Step, length
from marl_envs_adapters._games.quirks import layers
from marl_envs_adapters._games.spaces import Field, choices, unbounded
from marl_envs_adapters._games.starts import seed_generators
from marl_envs_adapters.smac.starcraft import StarCraft

NO_OP = 0
_GETTERS = ("get_obs", "get_state", "get_avail_actions")


class _Result(NamedTuple):
    reward: Any
    done: bool
    timed_out: bool | None
    """None where the simulator does not say."""
    info: dict[Any, Any]


class Battle:
    """The units of `simulator` as agents. `limit` is the adapter's own limit on steps, if it has one."""

    def __init__(self, simulator: Any, name: str, limit: int | None) -> None:
        self._simulator, self._source, self._name, self._own_limit = simulator, _source(simulator), name, limit
        self._reset = ResetCall(simulator)
        self._takes_seeds = self._reset.takes_seed or _takes_one_argument(getattr(simulator, "seed", None))
        self.starcraft = StarCraft.inside(simulator)
        count = self._facts().get("n_agents") or self._source.n_agents
        self.possible_agents = self.agents = [f"agent_{index}" for index in range(count)]

    def observation_space(self, agent: str) -> Field:
        return unbounded(self._seen[self.possible_agents.index(agent)].shape)

    def action_space(self, agent: str) -> Field:
        return choices(self._legal.shape[1])

    @property
    def state_space(self) -> Field:
        return unbounded(self.state().shape)

    def state(self) -> np.ndarray:
        return np.asarray(self._source.get_state(), np.float32)

    def seed_from_outside(self, seed: int) -> None:
        """Seed a simulator that takes a seed only in its constructor, as if it had been built with `seed`."""
        if self.starcraft:
            self.starcraft.relaunch_with(seed)
        if not self._takes_seeds:
            seed_generators(self._simulator, seed)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Start:
        if self.starcraft:
            self.starcraft.keep_running()
        for own in map(attributes, layers(self._simulator)):
            if isinstance(own.get("last_actions"), np.ndarray):  # SMAClite's state would show the last episode's.
                own["last_actions"] = np.zeros_like(own["last_actions"])
        self._reset(seed if self._takes_seeds else None, options)
        if self.starcraft:
            self.starcraft.scale_rewards()
        self._steps, self._limit, self._may_idle = 0, self._read_limit(), False
        self.agents = self._look() or self.possible_agents
        return self._report(self.agents, {"battle_won": False})

    def step(self, actions: Mapping[str, int]) -> Step:
        wins = getattr(self._source, "battles_won", None)
        cuts = self.starcraft and self.starcraft.cut_episodes()
        result = self._read(self._simulator.step([actions.get(agent, NO_OP) for agent in self.possible_agents]))
        self._steps += 1
        won, alive = self._has_won(result, wins), self._look()
        if result.done or self._steps >= self._limit:
            self._limit = self._read_limit()  # It may have been changed in mid-episode.
        at_limit = self._steps >= self._limit
        if not result.done:
            truncated = at_limit
        elif self.starcraft:
            truncated = self.starcraft.cut_episodes() != cuts
        else:
            # SMAC marks its limit only with `continuing_episode=True`, and many simulators copy that.
            truncated = not won and (at_limit and bool(alive) if result.timed_out is None else result.timed_out)
        terminated = result.done and not truncated
        # Only the simulator ends a battle, even if its masks show no live unit. No agent joins on the last step.
        alive = [agent for agent in alive if agent in actions or not (terminated or truncated)] or list(actions)
        self.agents, present = alive, {*actions, *alive}
        observations, infos = self._report(present, result.info | {"battle_won": won})
        return Step(
            observations,
            dict.fromkeys(present, result.reward),
            {agent: terminated or agent not in alive for agent in present},
            {agent: truncated and agent in alive for agent in present},
            infos,
        )

    def _facts(self) -> Mapping[str, Any]:
        return self._source.get_env_info() if hasattr(self._source, "get_env_info") else {}

    def _read_limit(self) -> float:
        declared = self._facts().get("episode_limit", getattr(self._source, "episode_limit", None))
        return min((limit for limit in (declared, self._own_limit) if limit and limit > 0), default=math.inf)

    def _look(self) -> list[str]:
        """Read observations and masks, and return the agents that are alive.

        A unit is dead if only the no-op is legal. Where live units may idle too, it may just be waiting, and is dead
        only if it also sees nothing.
        """
        count = len(self.possible_agents)
        seen, legal = self._source.get_obs(), self._source.get_avail_actions()
        for getter, rows in (("get_obs", seen), ("get_avail_actions", legal)):
            if length(rows) != count:
                raise ValueError(f"{getter}() of {self._name} should give {count} rows, one an agent: {rows!r:.80}.")
        if len({length(row) for row in legal} | {None}) != 2 or length(legal[0]) is None:
            raise ValueError(f"get_avail_actions() of {self._name} should give rows of one length: {legal!r:.80}.")
        self._seen, self._legal = [np.asarray(row, np.float32) for row in seen], np.asarray(legal) != 0
        may_idle, may_act = self._legal[:, NO_OP], self._legal[:, NO_OP + 1 :].any(1)
        self._may_idle = self._may_idle or bool((may_idle & may_act).any())
        return [
            agent
            for agent, acts, row in zip(self.possible_agents, may_act, self._seen, strict=True)
            if acts or (self._may_idle and row.any())
        ]

    def _report(self, agents: Any, shared: dict[Any, Any]) -> Start:
        places = [(index, agent) for index, agent in enumerate(self.possible_agents) if agent in agents]
        masks = {agent: {MASK: self._legal[index]} for index, agent in places}
        return Start({agent: self._seen[index] for index, agent in places}, shared | masks)

    def _read(self, result: Any) -> _Result:
        """Read SMAC's three values, or the four of Gym or five of Gymnasium that SMAClite and EPyMARL give."""
        if length(result) not in (3, 4, 5):
            raise TypeError(f"The step of {self._name} must return (reward, terminated, info), got {result!r:.80}.")
        reward, *flags, info = result if len(result) == 3 else result[1:]
        if length(reward) is not None:
            if len(amounts := np.unique(reward)) != 1:
                raise ValueError(f"{self._name} should pay one reward to the team, got {reward!r:.80}.")
            reward = amounts[0]
        info = dict((info[0] if length(info) else info) or {})
        marks = [info.pop(name) for name in LIMIT_MARKS if isinstance(info.get(name), int | np.bool_ | np.integer)]
        marks = [bool(mark) for mark in marks if mark in (0, 1)]  # Some put the limit itself under "episode_limit".
        ended, cut = bool(np.all(flags[0])), bool(np.all(flags[-1])) and len(flags) == 2
        if cut:
            marks = [not ended]
        return _Result(reward, ended or cut, any(marks) if marks else None, info)

    def _has_won(self, result: _Result, wins_before: Any) -> bool:
        for key in ("battle_won", "won"):
            if key in result.info:
                return bool(result.info[key])
        if wins_before is not None:
            return bool(self._source.battles_won > wins_before)
        return result.done and getattr(self._source, "enemies", None) in ({}, [])  # SMAClite removes the dead.


def require_interface(simulator: Any) -> None:
    """Refuse what is not a built simulator with SMAC's interface."""
    source = _source(simulator)
    missing = [name for name in ("reset", "step", *_GETTERS) if not callable(getattr(source, name, None))]
    if not (hasattr(source, "get_env_info") or hasattr(source, "n_agents")):
        missing.append("get_env_info")
    if missing or isinstance(simulator, type):
        raise TypeError(
            f"SmacEnv takes a map's name or a built simulator with SMAC's interface, got {simulator!r}"
            + (f", which lacks {', '.join(missing)}." if missing else ". Call the class first.")
        )


def _source(simulator: Any) -> Any:
    """Return the layer that has the getters, which Gymnasium's wrappers do not pass on."""
    return simulator if hasattr(simulator, "get_obs") else getattr(simulator, "unwrapped", simulator)


def _takes_one_argument(method: Any) -> bool:
    """SMAC's own `seed()` takes none: it returns the seed that the simulator was built with."""
    return callable(method) and bool(inspect.signature(method).parameters)
