"""Seeded runs whose batches are committed here, so that a change to the inside cannot move them unnoticed.

`python -m tests.saved.seeded` records the runs that have no file yet. Never rewrite one.
"""

import torch

import marl_envs as me
from marl_envs_adapters import GymEnv, VmasEnv
from tests.saved.samples import BUILDERS, FOLDER, Deep, Dice, League, Walk, Wanderer, Windy, closure_policy, transformed

BATCHES = FOLDER / "seeded_batches"


def collector(env, policy=None, steps=6, **options):
    return me.Collector(env, policy, frames_per_batch=steps * env.batch_size.numel(), seed=3, **options)


RUNS = {
    "memory": lambda: collector(Walk(), Wanderer(0), init_random_frames=4),
    "reset_at_each_iter": lambda: collector(Walk(), closure_policy(0), reset_at_each_iter=True),
    "transforms": lambda: collector(transformed(0)),
    "simple_spread": lambda: collector(me.make("pettingzoo:mpe/simple_spread", num_envs=2, max_cycles=5)),
    "tictactoe": lambda: collector(me.make("pettingzoo:classic/tictactoe", num_envs=2, num_workers=1)),
    "global_generators": lambda: collector(me.SerialEnv(2, lambda: GymEnv(Dice()))),
    "vmas": lambda: collector(me.make("vmas:navigation", num_envs=3, n_agents=2, max_steps=5)),
    "vmas_partial_resets": lambda: collector(VmasEnv(Windy(), 8, max_steps=5)),
    "workers": lambda: me.MultiSyncCollector([Walk] * 2, Wanderer(0), frames_per_batch=24, seed=3),
    "compiled_collector": lambda: BUILDERS["compiled_collector"](3),
    "compiled_policy": lambda: BUILDERS["compiled_policy"](3),
    "deep_policy": lambda: me.MultiSyncCollector([Walk] * 2, Deep(0), frames_per_batch=24, seed=3),
    "pool_of_opponents": lambda: collector(Walk(), League(0)),
    "game_with_a_counter": lambda: collector(BUILDERS["game_with_a_counter"](0)),
    "game_with_an_iterator": lambda: collector(BUILDERS["game_with_an_iterator"](0)),
}


def batches_of(name):
    """Return the tensors of the run's first two batches, by key."""
    with RUNS[name]() as run:
        frames = torch.cat([next(run), next(run)], -1)
        if isinstance(run, me.Collector):
            run.env.close()
    return {key: value.clone() for key, value in frames.items(True, True)}


if __name__ == "__main__":
    BATCHES.mkdir(exist_ok=True)
    for name in RUNS:
        if not (BATCHES / f"{name}.pt").exists():
            torch.save(batches_of(name), BATCHES / f"{name}.pt")
