"""Every way to run a batch of the scripted arena. The contract tests run over all of them."""

import functools

import pytest

import marl_envs as me
from tests.scripted import Arena, RowArena


def copies(kind, limits, options):
    return [functools.partial(kind, limit=limit, **options) for limit in limits]


def transformed_copies(limits, options):
    return [lambda make=make: me.TransformedEnv(make(), me.ClipAction()) for make in copies(RowArena, limits, options)]


BATCHES = {
    "native": lambda limits, options: Arena((len(limits),), limit=limits, **options),
    "serial": lambda limits, options: me.SerialEnv(len(limits), copies(Arena, limits, options)),
    "serial-rows": lambda limits, options: me.SerialEnv(len(limits), copies(RowArena, limits, options)),
    "serial-of-transformed": lambda limits, options: me.SerialEnv(len(limits), transformed_copies(limits, options)),
    "transformed": lambda limits, options: me.TransformedEnv(BATCHES["serial-rows"](limits, options), me.ClipAction()),
    "parallel": lambda limits, options: me.ParallelEnv(len(limits), copies(Arena, limits, options), num_workers=1),
    "parallel-rows": lambda limits, options: me.ParallelEnv(
        len(limits), copies(RowArena, limits, options), num_workers=min(2, len(limits))
    ),
}


@pytest.fixture(params=BATCHES)
def arenas(request):
    """Build a batch with one arena for each time limit given."""
    built = []

    def build(*limits, **options):
        built.append(BATCHES[request.param](limits, options))
        return built[-1]

    yield build
    for env in built:
        env.close()
