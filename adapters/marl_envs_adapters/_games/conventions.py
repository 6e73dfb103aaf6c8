"""Reads what the `reset` and `step` of Gym and PettingZoo games return, in each form that is in use.

A step has five values, or the old four with the time limit marked in the info. Rewards, flags and infos come as one
for all, as a list, or as a dict by agent, and a dict of flags may end everyone through "__all__".
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

MASK = "action_mask"
EVERYONE = "__all__"
COMMON = "common"
"""The entry of PettingZoo's infos that belongs to no agent."""

_EACH = "n"
"""Where the original particle envs, and games copied from them, list the agents' infos."""
_TIME_LIMIT = "TimeLimit.truncated"
LIMIT_MARKS = (_TIME_LIMIT, "episode_limit", "bad_transition", "truncated")
_FINAL_OBSERVATION = ("final_observation", "final_obs", "terminal_observation")
_BOOLS = {bool, np.bool_}


class Start(NamedTuple):
    """What a reset gives, by agent. A turn-based game has no observations yet."""

    observations: Any
    infos: Mapping[Any, Any]


class Step(NamedTuple):
    """What a step gives, by agent. An entry of `infos` that is no agent's belongs to the root."""

    observations: Any
    rewards: Any
    terminations: Any
    truncations: Any
    infos: Any


class ResetCall:
    """Calls a game's `reset` with a seed and options, in the way that its signature takes them."""

    def __init__(self, game: Any) -> None:
        self._game = game
        self.takes_seed, self._takes_options = _takes(game, "seed"), _takes(game, "options")

    def __call__(self, seed: int | None, options: Mapping[str, Any] | None) -> Any:
        keywords = {} if not options else {"options": options} if self._takes_options else options
        if self.takes_seed:
            return self._game.reset(seed=seed, **keywords)
        if seed is not None and callable(getattr(self._game, "seed", None)):
            self._game.seed(seed)
        return self._game.reset(**keywords)


def _takes(game: Any, keyword: str) -> bool:
    for layer in (game, getattr(game, "unwrapped", game)):
        parameters = inspect.signature(layer.reset).parameters
        if keyword in parameters or not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
            return keyword in parameters
    return True


def read_parallel_start(result: Any) -> Start:
    """Read a parallel game's `(observations, infos)`, or an old one's bare observations."""
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], dict | Mapping):
        return Start(result[0], result[1] or {})
    if isinstance(result, Mapping):
        return Start(result, {})
    raise TypeError(f"A parallel game's reset must return (observations, infos), got {result!r:.80}.")


def read_gym_start(result: Any, space: Any, takes_seed: bool) -> tuple[Any, Any]:
    """Return the observation and the info. An old game gives a bare observation of `space`, which may be a pair."""
    if not (isinstance(result, tuple) and len(result) == 2):
        return result, {}
    second = result[1]
    if not isinstance(second, Mapping):
        return result if _lists_infos(second) and takes_seed else (result, {})
    parts = getattr(space, "spaces", space)
    named = getattr(parts[1], "spaces", None) if isinstance(parts, list | tuple) and len(parts) == 2 else None
    return (result, {}) if isinstance(named, Mapping) and named.keys() == second.keys() else result


def read_step(result: Any, agents: Sequence[Any], game: str, *, team_size: int = 1) -> Step:
    """Read a step of `agents`. A team's reward, of `team_size` numbers, is given to each of them.

    >>> step = read_step(({}, 1.0, {"a": True, "__all__": True}, {"b": {"episode_limit": True}}), "ab", "demo")
    >>> step.rewards, step.terminations, step.truncations
    ({'a': 1.0, 'b': 1.0}, {'a': True, 'b': False}, {'a': False, 'b': True})
    """
    observations, rewards, flags, info = _split(result, game)
    infos = (
        info if type(info) is dict and MASK not in info and _EACH not in info else infos_by_agent(info, agents, game)
    )
    if type(observations) is not dict:
        observations = by_agent(observations, agents, "observations", game)
    if is_team_reward(rewards, len(agents), team_size):
        rewards = dict.fromkeys(agents, rewards[EVERYONE] if isinstance(rewards, Mapping) else rewards)
    else:
        rewards = by_agent(rewards, agents, "rewards", game)
    if len(flags) == 2:
        return Step(observations, rewards, *read_flags(flags[0], flags[1], agents, game), infos)
    done = read_flags(flags[0], {}, agents, game)[0]
    cut = {agent: bool(flag) and _hit_the_limit(infos, agent, agents, game) for agent, flag in done.items()}
    terminations = {agent: bool(flag) and not cut[agent] for agent, flag in done.items()}
    return Step(observations, rewards, terminations, cut, _without_time_limit(infos))


def read_single_step(result: Any, agent: Any, game: str) -> Step:
    """Read a step of a game that is played as one agent. If it gives several flags, it ends when all are set."""
    observation, reward, flags, info = _split(result, game)
    if len(flags) == 2 and type(flags[0]) in _BOOLS and type(flags[1]) in _BOOLS:
        terminated, truncated = flags
    else:
        names = [_names(each) for each in flags]
        parts = list(dict.fromkeys(name for each in names for name in each)) or [0]
        infos = info if isinstance(info, Mapping) or length(info) == len(parts) else {}
        step = read_step(({}, 0, *flags, infos), parts, game)
        ends = [(step.terminations.get(part), step.truncations.get(part)) for part in parts]
        over = all(map(any, ends)) and not all(_goes_on(each) for each in flags)
        terminated = over and all(ended for ended, _ in ends)
        truncated = over and (not terminated or all(cut for _, cut in ends))
        info = _without_time_limit(info) if len(flags) == 1 else info
    return Step({agent: observation}, {agent: reward}, {agent: terminated}, {agent: truncated}, {agent: info})


def read_flags(terminated: Any, truncated: Any, agents: Sequence[Any], game: str) -> tuple[Any, Any]:
    """Return both flags as dicts by agent. "__all__" ends each of `agents` that has no flag of its own."""
    if _is_plain(terminated) and _is_plain(truncated):
        return terminated, truncated
    terminations, truncations = _flags(terminated, agents, game), _flags(truncated, agents, game)
    causes = terminations.pop(EVERYONE, False), truncations.pop(EVERYONE, False)
    for agent in agents if any(causes) else ():
        if not (terminations.get(agent) or truncations.get(agent)):
            terminations[agent], truncations[agent] = causes
    return terminations, truncations


def before_autoreset(result: Any) -> Any:
    """If a Gym game has reset itself within this step, take the final observation from its info instead."""
    info = result[-1] if isinstance(result, tuple | list) and result else None
    for name in _FINAL_OBSERVATION if type(info) is dict and info else ():
        if info.get(name) is not None:  # type: ignore[union-attr]
            rest = {key: value for key, value in info.items() if key not in (name, "final_info")}  # type: ignore[union-attr]
            return info[name], *result[1:-1], info.get("final_info", rest)  # type: ignore[index, union-attr]
    return result


def speaks_to_each(result: Any, agents: Sequence[Any]) -> bool:
    """Say whether a step's reward or flags have an entry for each of `agents`, or the key "__all__"."""
    return any(
        not values.keys().isdisjoint((*agents, EVERYONE))
        if isinstance(values, Mapping)
        else length(values) == len(agents)
        for values in result[1:-1]
    )


def is_team_reward(rewards: Any, count: int, size: int = 1) -> bool:
    """Say whether `rewards` is one reward of `size` numbers, rather than one for each of `count` agents."""
    if isinstance(rewards, dict | Mapping):
        return len(rewards) == 1 and EVERYONE in rewards
    found = length(rewards)
    return found is None or (found == size != count and length(rewards[0]) is None)


def declared_reward_size(game: Any, agent: Any) -> int:
    """Return the number of objectives that a `reward_space` declares, as in MOMAland and MO-Gymnasium, or 1."""
    for layer in (game, getattr(game, "unwrapped", game)):
        space = getattr(layer, "reward_space", None)
        space = getattr(layer, "reward_spaces", None) if space is None else space
        if space is not None:
            space = space(agent) if callable(space) else space
            space = space[agent] if isinstance(space, Mapping) and agent in space else space
            parts = getattr(space, "spaces", space)
            shape = getattr(parts[0] if isinstance(parts, list | tuple) else space, "shape", None)
            return int(shape[-1]) if shape else 1
    return 1


def declared_space(game: Any, kind: str, agent: Any) -> Any:
    """Return a PettingZoo game's "observation" or "action" space for `agent`, or None if it declares none."""
    method = getattr(game, f"{kind}_space", None)
    if not callable(method):
        spaces = getattr(game, f"{kind}_spaces", None)
        return spaces.get(agent) if isinstance(spaces, Mapping) else None
    try:
        return method(agent)
    except NotImplementedError:
        return None
    except AttributeError as error:  # PettingZoo's own method looks for the old dict.
        if f"{kind}_spaces" not in str(error):
            raise
        return None


def by_agent(values: Any, agents: Sequence[Any], what: str, game: str) -> Any:
    """Return a dict as it is, and a list or array as a dict from `agents`."""
    if isinstance(values, dict | Mapping):
        return values
    if length(values) != len(agents):
        raise ValueError(f"{game} should give {len(agents)} {what}, one for each agent, got {values!r:.80}.")
    return dict(zip(agents, values, strict=True))


def infos_by_agent(info: Any, agents: Sequence[Any], game: str) -> Mapping[Any, Any]:
    """Return infos as a dict by agent. Action masks in a shared info are moved to each agent's info."""
    if isinstance(info, Mapping) and _lists_infos(info.get(_EACH)) and len(info[_EACH]) == len(agents):
        info = {name: value for name, value in info.items() if name != _EACH} | dict(
            zip(agents, info[_EACH], strict=True)
        )
    infos = {} if info is None or length(info) == 0 else by_agent(info, agents, "infos", game)
    masks = infos.get(MASK)
    if not (masks.keys() <= set(agents) if isinstance(masks, Mapping) else length(masks) == len(agents)):
        return infos
    masks = by_agent(masks, agents, "masks", game)
    own = {agent: {**infos.get(agent, {}), MASK: mask} for agent, mask in masks.items()}
    return {name: value for name, value in infos.items() if name != MASK} | own


def length(values: Any) -> int | None:
    """Return the length of a list, tuple or array, and None for anything else."""
    return len(values) if isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0 else None


def _split(result: Any, game: str) -> tuple[Any, Any, Any, Any]:
    if length(result) not in (4, 5):
        got = repr(result) if length(result) is None else len(result)
        raise TypeError(f"The step of {game} must return five values, or the old four, got {got}.")
    return result[0], result[1], result[2:-1], result[-1]


def _lists_infos(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(each, Mapping) for each in value)


def _is_plain(flags: Any) -> bool:
    return type(flags) is dict and EVERYONE not in flags and _BOOLS.issuperset(map(type, flags.values()))


def _flags(flags: Any, agents: Sequence[Any], game: str) -> dict[Any, bool]:
    if not isinstance(flags, Mapping) and length(flags) in (None, 1):
        return dict.fromkeys(agents, _truth(flags, game))
    named = by_agent(flags, agents, "flags", game)
    return {agent: _truth(flag, game) for agent, flag in named.items()}


def _truth(flag: Any, game: str) -> bool:
    if type(flag) in _BOOLS or flag is None:
        return bool(flag)
    array = np.asarray(flag)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise ValueError(f"{game} should end an agent with True or False, got {flag!r:.80}.")
    return bool(array.item())


def _names(flags: Any) -> Sequence[Any]:
    return [name for name in flags if name != EVERYONE] if isinstance(flags, Mapping) else range(length(flags) or 0)


def _goes_on(flags: Any) -> bool:
    """Say whether `flags` denies, through "__all__", that the game is over."""
    return isinstance(flags, Mapping) and EVERYONE in flags and not flags[EVERYONE]


def _hit_the_limit(infos: Mapping[Any, Any], agent: Any, agents: Sequence[Any], game: str) -> bool:
    for info in (infos.get(agent), infos, infos.get(EVERYONE), infos.get("__common__"), infos.get(COMMON)):
        for name in LIMIT_MARKS if isinstance(info, Mapping) else ():
            if (mark := info.get(name)) is not None:  # type: ignore[union-attr]
                if isinstance(mark, Mapping) or length(mark) not in (None, 1):
                    mark = by_agent(mark, agents, f"values of {name!r}", game).get(agent)
                if np.all(np.asarray(mark) == 1):  # Some games put the limit itself under "episode_limit".
                    return True
    return False


def _without_time_limit(info: Any) -> Any:
    if not isinstance(info, dict):
        return info
    return {name: _without_time_limit(value) for name, value in info.items() if name != _TIME_LIMIT}
