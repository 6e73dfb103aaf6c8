"""The PettingZoo rows of the games table: each installed game, built and played."""

import warnings
from collections.abc import Iterator

import marl_envs as me
from marl_envs_adapters import PettingZooEnv

_TEAMS = "corrected: on an episode's first step each team takes its own actions, not the first team's"
_WALLS = "`state` shows the current episode's walls"
# The tests of the adapter show each of these.
_KNOWN_LIMITS = {
    "butterfly/knights_archers_zombies": '`obs_method="vector-sequence"` has no fixed size and is refused',
    "classic/chess": "the info `legal_moves` is left out",
    "classic/go": "corrected: boards of several sizes can be played in one process",
    "classic/hanabi": "corrected: with `random_start_player=True`, the player who is drawn moves first",
    "magent2/adversarial_pursuit": f"{_TEAMS}, and {_WALLS}",
    "magent2/battle": _TEAMS,
    "magent2/battlefield": _TEAMS,
    "magent2/combined_arms": _TEAMS,
    "magent2/gather": "corrected: `extra_features` do not overwrite the agents' channels of `state`",
    "magent2/tiger_deer": f"{_TEAMS}, and {_WALLS}",
}


def rows() -> Iterator[dict[str, str]]:
    """Yield each game's `id`, `api`, `groups` and `limits`. A game that fails `check_env_specs` raises."""
    for name in PettingZooEnv.available():
        if name.startswith("atari/"):
            continue
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            with PettingZooEnv(name) as env:
                me.check_env_specs(env, steps=3)
        yield {
            "id": f"pettingzoo:{name}",
            "api": "turn-based" if hasattr(env, "agent_iter") and not _is_parallel(env) else "parallel",
            "groups": "; ".join(describe_group(env, group) for group in env.group_map),
            "limits": _KNOWN_LIMITS.get(name, ""),
        }


def _is_parallel(env: PettingZooEnv) -> bool:
    """A parallel game may be a turn-based one underneath; there, everyone acts at once."""
    return bool(env.metadata.get("is_parallelizable"))


def describe_group(env: me.EnvBase, group: str) -> str:
    seen, action = env.observation_spec[group, "observation"], env.action_spec[group, "action"]
    choice = f"{action.n} actions" if isinstance(action, me.Categorical) else f"{list(action.shape[1:])} continuous"
    return f"{group} x{len(env.group_map[group])}: {list(seen.shape[len(env.batch_size) + 1 :])} -> {choice}"
