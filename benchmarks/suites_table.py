"""The benchmark suites' rows of the games table: each listed task, built and played."""

from collections.abc import Iterable, Iterator

import marl_envs as me
from benchmarks.pettingzoo_table import describe_group
from marl_envs.registry import load_adapter

# The tests of the adapters show each of these.
CORRECTIONS = {
    "Level-Based Foraging": "The step limit is a truncation. A field need not be square. The start of a seeded episode "
    "does not depend on earlier episodes",
    "RWARE": "The step limit is a truncation. Options that would give wrong observations or no rewards are refused",
    "Overcooked": "A price or a cooking time may be 0. Envs do not share their recipes. `rew_shaping_params` may "
    "leave out keys. `tutorial_3`, whose bonus is infinite, needs `order_bonus=`",
    "SMAC, SMACv2": "Each battle's rewards are scaled by its own enemies, however often the game is seeded",
    "SMAClite": "An episode's first `state` does not show the last episode's actions",
}


def rows(suites: Iterable[str] = ("lbforaging", "rware", "mamujoco", "overcooked")) -> Iterator[dict[str, str]]:
    """Yield each task's `id`, `groups`, `state` and `reward`. A task that fails `check_env_specs` raises."""
    for suite in suites:
        for name in load_adapter(suite).available():
            with me.make(f"{suite}:{name}") as env:
                me.check_env_specs(env, steps=3)
            masked = ", with `action_mask`" if ("agents", "action_mask") in env.observation_spec else ""
            yield {
                "id": f"{suite}:{name}",
                "groups": describe_group(env, "agents") + masked,
                "state": str(list(env.observation_spec["state"].shape[len(env.batch_size) :])),
                "reward": "the team's, at the root" if "reward" in env.reward_spec else "each agent's",
            }
