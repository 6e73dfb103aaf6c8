"""JaxMARL's and Jumanji's side of `benchmarks.games`: a jitted `lax.scan` of one game under the same policy.

The arguments are the library, its name for the game, and the game's options as JSON. Each line of input is
`[envs, steps]`. The answer gives the frames of one batch, and the CPU seconds that it took.
"""

import functools
import importlib
import itertools
import json
import sys
import time

import jax
import jax.numpy as jnp


class JaxMarl:
    """One env. It shows a view of the observations `[agents, ...]` and the legal actions, or None if all are."""

    def __init__(self, name, options):
        import jaxmarl

        self.masked = "SMAX" in name
        if self.masked:
            from jaxmarl.environments.smax import map_name_to_scenario

            options["scenario"] = map_name_to_scenario(options["scenario"])
        if "layout" in options:
            from jaxmarl.environments.overcooked import overcooked_layouts

            options["layout"] = overcooked_layouts[options["layout"]]
        self.env = jaxmarl.make(name, **options)
        self.actions = self.env.action_space(self.env.agents[0]).n

    def by_agent(self, values):
        return jnp.stack([values[agent] for agent in self.env.agents])

    def view(self, seen, state):
        return self.by_agent(seen), self.by_agent(self.env.get_avail_actions(state)) if self.masked else None

    def reset(self, key):
        seen, state = self.env.reset(key)
        return self.view(seen, state), state

    def step(self, key, state, actions):
        seen, state, rewards, dones, _ = self.env.step(key, state, dict(zip(self.env.agents, actions, strict=True)))
        return self.view(seen, state), state, self.by_agent(rewards), dones["__all__"]


class Jumanji:
    """The same for a game of Jumanji's. `name` is `<module>.<class>`, and `options["generator"]` gives its size."""

    def __init__(self, name, options):
        from jumanji.wrappers import AutoResetWrapper

        module, game = f"jumanji.environments.routing.{name}".rsplit(".", 1)
        options["generator"] = importlib.import_module(f"{module}.generator").RandomGenerator(**options["generator"])
        self.env = AutoResetWrapper(getattr(importlib.import_module(f"{module}.env"), game)(**options))
        self.actions = self.env.observation_spec.action_mask.shape[-1]

    def reset(self, key):
        state, result = self.env.reset(key)
        return (result.observation.agents_view, result.observation.action_mask), state

    def step(self, key, state, actions):
        state, result = self.env.step(state, actions)
        view = result.observation.agents_view, result.observation.action_mask
        return view, state, jnp.broadcast_to(result.reward, actions.shape), result.last()


def new_weights(key, sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    shapes = itertools.pairwise(sizes)
    return [(jax.random.normal(k, s) / s[0] ** 0.5, jnp.zeros(s[1])) for k, s in zip(keys, shapes, strict=True)]


def logits_of(weights, observations, legal):
    features = observations.reshape(observations.shape[0] * observations.shape[1], -1).astype(jnp.float32)
    for matrix, bias in weights[:-1]:
        features = jnp.tanh(features @ matrix + bias)
    logits = (features @ weights[-1][0] + weights[-1][1]).reshape(*observations.shape[:2], -1)
    return logits if legal is None else jnp.where(legal, logits, -1e9)


@functools.partial(jax.jit, static_argnames=("game", "steps"))
def collect(game, weights, carry, steps):
    """Play `steps` steps. It keeps less than our batch does: no next observations, no `state`, and one flag."""

    def step(carry, _):
        key, view, state, returns = carry
        key, for_policy, for_env = jax.random.split(key, 3)
        logits = logits_of(weights, *view)
        actions = jax.random.categorical(for_policy, logits)
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits), actions[..., None], -1)[..., 0]
        next_view, state, rewards, done = jax.vmap(game.step)(jax.random.split(for_env, len(actions)), state, actions)
        returns += rewards
        row = view, actions, log_probs, rewards, done, returns
        return (key, next_view, state, jnp.where(done[:, None], 0, returns)), row

    return jax.lax.scan(step, carry, length=steps)


def main():
    library, name, options = sys.argv[1:]
    game, runs = {"JaxMARL": JaxMarl, "Jumanji": Jumanji}[library](name, json.loads(options)), {}
    for line in sys.stdin:
        envs, steps = json.loads(line)
        start = time.process_time()
        if envs not in runs:
            view, state = jax.jit(jax.vmap(game.reset))(jax.random.split(jax.random.key(1), envs))
            # Otherwise the first batch changes the weak types, and the second one compiles again.
            view, state = jax.tree.map(lambda x: jax.lax.convert_element_type(x, x.dtype), (view, state))
            weights = new_weights(jax.random.key(0), (view[0][0, 0].size, 64, 64, game.actions))
            runs[envs] = weights, (jax.random.key(2), view, state, jnp.zeros(view[0].shape[:2]))
        weights, carry = runs[envs]
        runs[envs] = weights, jax.block_until_ready(collect(game, weights, carry, steps))[0]
        print(json.dumps({"frames": envs * steps, "seconds": time.process_time() - start}), flush=True)


if __name__ == "__main__":
    main()
