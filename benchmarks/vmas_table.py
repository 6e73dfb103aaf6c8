"""The VMAS rows of the games table: each bundled scenario, built and played."""

import warnings
from collections.abc import Iterator

import marl_envs as me
from marl_envs_adapters import VmasEnv

# What trials with the default options cannot show, and what the adapter corrects.
_KNOWN_LIMITS = {
    "road_traffic": "slow: resets loop over envs and agents in Python. Corrected: an episode's first reward ignores "
    'the last episode\'s steering, and with `map_type="2"` a new seed clears the recorded crashes',
    "het_mass": "all envs share the agents' masses, which only a reset of the whole batch redraws",
    "sampling": "a reset of the whole batch is slow: it evaluates the density cell by cell",
    "wind_flocking": "corrected: each episode starts in the full wind, not in the wind that the last one ended with",
    **dict.fromkeys(
        ("give_way", "goal", "circle_trajectory"),
        "corrected: with `dt_delay`, a reset clears the actions that the last episode left in the queue",
    ),
    **dict.fromkeys(
        ("simple_adversary", "simple_push", "simple_reference", "simple_speaker_listener"),
        "all envs share one goal, which only a reset of the whole batch redraws",
    ),
}


def rows(num_envs: int = 4) -> Iterator[dict[str, str]]:
    """Yield each scenario's `id`, `groups`, `resets` (the method), `why` and `limits`.

    A scenario that fails `check_env_specs` raises.
    """
    for name in VmasEnv.available():
        with warnings.catch_warnings(action="ignore"), VmasEnv(name, num_envs, seed=0) as env:
            me.check_env_specs(env, steps=2)
            yield {
                "id": f"vmas:{name}",
                "groups": "; ".join(_describe(env, group) for group in env.group_map),
                "resets": env.reset_method,
                "why": _escaped(env.reset_reason),
                "limits": _KNOWN_LIMITS.get(name, ""),
            }


def _escaped(text: str) -> str:
    """Keep Markdown from taking an entity's `<name>` for a tag."""
    return text.replace("<", "&lt;")


def _describe(env: VmasEnv, group: str) -> str:
    seen, action = env.observation_spec[group, "observation"], env.action_spec[group, "action"]
    return f"{group} x{len(env.group_map[group])}: {list(seen.shape[2:])} -> {list(action.shape[2:])} continuous"
