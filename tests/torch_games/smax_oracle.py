"""Plays SMAX in JaxMARL for test_smax.py. It runs in JaxMARL's own environment, and imports nothing of ours.

The arguments are the file to write, and as JSON a list of cases: `[map, options, battles, steps]`.
"""

import json
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jaxmarl.environments.smax import HeuristicEnemySMAX
from jaxmarl.environments.smax.smax_env import MAP_NAME_TO_SCENARIO

STARTS = 2000


def view(env, seen, state):
    legal, units = env.get_avail_actions(state), state.state
    return {
        "observation": jnp.stack([seen[agent] for agent in env.agents]),
        "action_mask": jnp.stack([legal[agent] for agent in env.agents]).astype(bool),
        "state": seen["world_state"],
        "kind": units.unit_types.astype(int),
        "position": units.unit_positions,
        "health": units.unit_health,
        "cooldown": units.unit_weapon_cooldowns,
    }


def draws(env, key, after):
    """Return the uniform numbers that a step drew from `key`, by splitting it as the game does."""
    key, for_enemies = jax.random.split(key)
    uniform = jax.vmap(jax.random.uniform)
    chase, aim = jax.vmap(jax.random.split, out_axes=1)(jax.random.split(for_enemies, env.num_enemies))

    def tick(key, _):
        key, for_units = jax.random.split(key)
        return key, uniform(jax.random.split(for_units, len(env.all_agents)))

    # The game draws a delay on every tick. The one that a unit used is the one that explains its cooldown.
    delays = jax.lax.scan(tick, key, length=8)[1]
    left = env.unit_type_weapon_cooldowns[after.unit_types] + (3 * delays - 1 - jnp.arange(7, -1, -1)[:, None]) / 16
    used = jnp.abs(left - after.unit_weapon_cooldowns).argmin(0)
    return {"delay": delays[used, jnp.arange(len(used))], "chase": 1 - uniform(chase), "aim": 1 - uniform(aim)}


def choose(legal, rng):
    """Each battle has its style: focused fire, random legal actions, any actions, or a march to one edge."""
    battles, _, actions = legal.shape
    style, number = np.arange(battles)[:, None] % 4, np.arange(actions)
    noise = rng.random(legal.shape)
    focused = np.where(legal, np.where(number > 4, 2 + number, noise * (number < 4) + 0.3 * (number == 1)), -1)
    march = np.broadcast_to(np.arange(battles)[:, None] // 4 % 4, legal.shape[:2])
    return np.choose(style, [focused.argmax(-1), (noise * legal).argmax(-1), noise.argmax(-1), march])


def play(name, options, battles, steps):
    """Return `STARTS` starts, and the first `battles` of them played with no resets, as arrays `[steps, battles]`."""
    env, rng = HeuristicEnemySMAX(scenario=MAP_NAME_TO_SCENARIO[name], **options), np.random.default_rng(0)

    def reset(key):
        seen, state = env.reset(key)
        return state, view(env, seen, state)

    def step(key, state, actions):
        seen, state, rewards, dones, _ = env.step_env(key, state, dict(zip(env.agents, actions, strict=True)))
        results = {"action": actions, "reward": rewards[env.agents[0]], "done": dones["__all__"]}
        return state, view(env, seen, state) | draws(env, key, state.state) | results

    def keys(*shape):
        return rng.integers(2**32, size=(*shape, 2), dtype=np.uint32)

    state, starts = jax.device_get(jax.jit(jax.vmap(reset))(keys(STARTS)))
    (state, row), rows, step = jax.tree.map(lambda x: x[:battles], (state, starts)), [], jax.jit(jax.vmap(step))
    for key in keys(steps, battles):
        state, row = jax.device_get(step(key, state, choose(row["action_mask"], rng)))
        rows.append(row)
    played = {field: np.stack([row[field] for row in rows]) for field in rows[0]}
    return played | {f"start_{field}": value for field, value in starts.items()}


if __name__ == "__main__":
    arrays = {
        f"armies/{name}": [each.num_allies, *each.unit_types.tolist()] for name, each in MAP_NAME_TO_SCENARIO.items()
    }
    for case in json.loads(sys.argv[2]):
        arrays |= {f"{case[0]}/{field}": value for field, value in play(*case).items()}
    np.savez(sys.argv[1], **arrays)
