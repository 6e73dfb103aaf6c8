"""Our MAPPO in JAX, on JaxMARL's simple_spread. `benchmarks.training` runs it in JaxMARL's environment.

The networks, the normalisers, the loss and the optimiser are the same as ours. Collecting a batch and all the
updates from it are one compiled call.
"""

import argparse
import json
import sys
import time

import jax
import jax.numpy as jnp
import jaxmarl
import optax

AGENTS, FEATURES, ACTIONS, HIDDEN = 3, 18, 5, 64
STEPS, EPOCHS, MINIBATCHES = 25, 8, 4
LR, GAMMA, LAMBDA, CLIP, ENTROPY = 2e-3, 0.95, 0.8, 0.2, 0.01
FACTORS = jnp.bfloat16 if "--bfloat16" in sys.argv else jnp.float32


def initial_weights(key):
    shapes = {
        "actor_in": (FEATURES, HIDDEN, 2**0.5),
        "actor_body": (HIDDEN, HIDDEN, 2**0.5),
        "logits": (HIDDEN, ACTIONS, 0.01),
        "critic_in": (FEATURES, HIDDEN, 2**0.5),
        "critic_state": (AGENTS * FEATURES, HIDDEN, 0.5),
        "critic_body": (HIDDEN, HIDDEN, 2**0.5),
        "value": (HIDDEN, 1, 1.0),
    }
    weights = {name: jnp.zeros((AGENTS, HIDDEN)) for name in ("actor_role", "critic_role")}
    for own_key, (name, (inputs, outputs, gain)) in zip(jax.random.split(key, 7), shapes.items(), strict=True):
        weights[name] = jax.nn.initializers.orthogonal(gain)(own_key, (inputs, outputs)), jnp.zeros(outputs)
    return weights


def dense(layer, inputs):
    # XLA multiplies matrices faster than it does arrays of more axes.
    rows, weights = inputs.reshape(-1, inputs.shape[-1]).astype(FACTORS), layer[0].astype(FACTORS)
    outputs = jnp.dot(rows, weights, preferred_element_type=jnp.float32) + layer[1]
    return outputs.reshape(*inputs.shape[:-1], -1)


def log_probabilities(weights, own):
    features = jax.nn.relu(dense(weights["actor_in"], own) + weights["actor_role"])
    return jax.nn.log_softmax(dense(weights["logits"], jax.nn.relu(dense(weights["actor_body"], features))))


def value(weights, own, observation):
    shared = dense(weights["critic_state"], observation.reshape(*observation.shape[:-2], 1, -1))
    features = jax.nn.relu(dense(weights["critic_in"], own) + weights["critic_role"] + shared)
    return dense(weights["value"], jax.nn.relu(dense(weights["critic_body"], features)))[..., 0]


def of_action(log_probs, action):
    return (log_probs * jax.nn.one_hot(action, ACTIONS)).sum(-1)


def moments(shape):
    return jnp.zeros(()), jnp.zeros(shape), jnp.ones(shape)


def updated(old, values, decay):
    count, mean, variance = old
    values = values.reshape(-1, *mean.shape)
    count = count * decay + len(values)
    share, shift = len(values) / count, values.mean(0) - mean
    return count, mean + share * shift, (1 - share) * (variance + share * shift**2) + share * values.var(0)


def normalized(statistics, values, min_std):
    return (values - statistics[1]) / jnp.sqrt(statistics[2]).clip(min_std)


def loss(weights, rows):
    own, observation, action, old_log_prob, advantage, target = rows
    log_probs = log_probabilities(weights, own)
    ratio = jnp.exp(of_action(log_probs, action) - old_log_prob)
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    entropy = -(jnp.exp(log_probs) * log_probs).sum(-1)
    return 0.5 * ((value(weights, own, observation) - target) ** 2).mean() - (gain + ENTROPY * entropy).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--num-envs", "--frames", "--seed"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--goal", type=float, required=True)
    parser.add_argument("--bfloat16", action="store_true", help="round the factors of matrix products to bfloat16")
    args = parser.parse_args()
    env, frames = jaxmarl.make("MPE_simple_spread_v3"), args.num_envs * STEPS
    batches = args.frames // frames
    schedule = optax.linear_schedule(LR, 0, batches * EPOCHS * MINIBATCHES)
    optimizer = optax.flatten(optax.chain(optax.clip_by_global_norm(1.0), optax.adam(schedule, eps=1e-5)))

    def stacked(by_agent):
        return jnp.stack([by_agent[agent] for agent in env.agents], 1)

    def descend(learner, rows):
        weights, optimizer_state = learner
        changes, optimizer_state = optimizer.update(jax.grad(loss)(weights, rows), optimizer_state)
        return (optax.apply_updates(weights, changes), optimizer_state), None

    @jax.jit
    def train_on_a_batch(run):
        learner, inputs, targets, game, key = run
        key, play_key, order_key = jax.random.split(key, 3)

        def step(game, key):
            observation, state = game
            action_key, env_key = jax.random.split(key)
            log_probs = log_probabilities(learner[0], normalized(inputs, observation, 0.05))
            action = jax.random.categorical(action_key, log_probs)
            actions = {agent: action[:, index] for index, agent in enumerate(env.agents)}
            after, state, reward, done, _ = jax.vmap(env.step)(jax.random.split(env_key, args.num_envs), state, actions)
            return (stacked(after), state), (observation, action, of_action(log_probs, action), reward, done)

        game, (observation, action, log_prob, reward, done) = jax.lax.scan(
            step, game, jax.random.split(play_key, STEPS)
        )
        reward, goes_on = jax.vmap(stacked)(reward), ~done["__all__"][..., None]
        seen = jnp.concatenate([observation, game[0][None]])
        own = normalized(inputs, seen, 0.05)
        values = value(learner[0], own, seen) * jnp.sqrt(targets[2]).clip(0.01) + targets[1]

        def back(later, now):
            advantage = now[0] + GAMMA * LAMBDA * now[1] * later
            return advantage, advantage

        errors = reward + GAMMA * goes_on * values[1:] - values[:-1]
        _, advantage = jax.lax.scan(back, jnp.zeros_like(errors[0]), (errors, goes_on), reverse=True)
        targets = updated(targets, advantage + values[:-1], 0.95)
        target = normalized(targets, advantage + values[:-1], 0.01)
        advantage = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        rows = [
            part.reshape(frames, *part.shape[2:])
            for part in (own[:-1], observation, action, log_prob, advantage, target)
        ]

        def epoch(learner, key):
            order = jax.random.permutation(key, frames).reshape(MINIBATCHES, -1)
            return jax.lax.scan(descend, learner, [part[order] for part in rows])

        learner, _ = jax.lax.scan(epoch, learner, jax.random.split(order_key, EPOCHS))
        return (learner, updated(inputs, observation, 1.0), targets, game, key), reward.mean() * STEPS

    key, weights_key, reset_key = jax.random.split(jax.random.key(args.seed), 3)
    weights = initial_weights(weights_key)
    observation, state = jax.vmap(env.reset)(jax.random.split(reset_key, args.num_envs))
    run = (weights, optimizer.init(weights)), moments((FEATURES,)), moments(()), (stacked(observation), state)
    # A weak type would mean a second compilation.
    run = *jax.tree.map(lambda part: part.astype(part.dtype), run), key
    for batch in range(1, batches + 1):
        run, score = train_on_a_batch(run)
        point = {"frames": batch * frames, "score": float(score), "wall": time.time(), "cpu": time.process_time()}
        print(json.dumps(point), flush=True)
        if score >= args.goal:
            break


if __name__ == "__main__":
    main()
