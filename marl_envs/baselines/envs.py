"""Builds the env of a run, with no more in its data than the run reads."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDictBase

import marl_envs as me
from marl_envs.baselines.networks import (
    Key,
    acting_groups,
    channel_bounds,
    channel_shape,
    image_specs,
    leaves,
    paying_levels,
    shrink,
    shrunk_shape,
)
from marl_envs.baselines.settings import Settings

_CAN_OMIT_STATE = ("lbforaging:", "mamujoco:", "overcooked:", "pettingzoo:", "rware:", "smax:")
_LARGE_STATE = 10_000
"""A state with more numbers than this, and than all observations together, is not worth fetching."""


def reference(factory: Callable[..., Any]) -> str:
    """Return the id of a function or class that builds an env. A run saves the id, and workers import it."""
    name, module = getattr(factory, "__qualname__", "<>"), inspect.getmodule(factory)
    if "<" in name or module is None:
        raise ValueError(f"env must be an id, or a function or class at the top level of a file, got {factory!r}.")
    is_alone = not module.__package__ and getattr(module, "__file__", None)
    return f"{module.__file__ if is_alone and module is not sys.modules['__main__'] else module.__name__}:{name}"


def is_batched(settings: Settings) -> bool:
    """Say whether the game steps its whole batch as tensors."""
    return me.is_natively_batched(settings.env, settings.options.get("backend"))


def choose(settings: Settings) -> Settings:
    """Return the settings with the backend and the critic's input chosen, where they were left open."""
    if me.has_torch_backend(settings.env) and "backend" not in settings.options:
        try:
            _game(settings.replace(options={"backend": "torch"}), 1, settings.seed).close()
            settings = settings.replace(options={"backend": "torch"})
        except (TypeError, ValueError) as refusal:
            print(f"The Python original plays, because the torch game does not: {refusal}")
            settings = settings.replace(options={"backend": "python"})
    if settings.legacy or not settings.central or settings.critic_input == "observations":
        return settings
    with _game(settings, 1, settings.seed, settings.num_workers) as env:
        state = _size(env, [("state",)])
        observations = _size(env, [(*group, "observation") for group in acting_groups(env)])
    if settings.critic_input == "state" and not state:
        raise ValueError(f"critic_input is 'state', but {settings.env} has no state. Use 'observations'.")
    wanted = settings.critic_input == "state" or 0 < state <= max(observations, _LARGE_STATE)
    return settings.replace(critic_input="state" if wanted else "observations")


def make_env(settings: Settings, num_envs: int, seed: int | None = None, num_workers: int = 0) -> me.EnvBase:
    """Build the env that a run trains in, with the run's transforms, and with its data on the run's device."""
    env = _game(settings, num_envs, seed, num_workers)
    try:
        _require_trainable(env, settings.env)
        groups, specs = acting_groups(env), env.observation_spec
        unread: list[Key] = [] if _reads_state(settings) else [("state",)]
        unread += [] if settings.action_mask else [(*group, "action_mask") for group in groups]
        unread = [key for key in unread if leaves(specs, key)]
        read = [key for key in [("state",), *((*group, "observation") for group in groups)] if key not in unread]
        images = {} if settings.legacy else image_specs(specs, read, settings)
        pictures = {key: shape for key, (shape, spec) in images.items() if not _is_symbolic(spec)}
        large = {key: shape for key, shape in pictures.items() if shrunk_shape(shape, settings.image_size) != shape}
        if unread or large:
            env = me.TransformedEnv(env, Trim(unread, large, settings.image_size))
        return settings.wrap(env.to(settings.device))
    except BaseException:
        env.close()
        raise


def make_test_env(settings: Settings, num_envs: int) -> me.EnvBase:
    """Build an env for a few episodes, which end by `eval_steps`. It has workers if the training env has."""
    plain = settings.replace(options={"compile": False}) if settings.env.startswith("vmas:") else settings
    env = make_env(plain, num_envs, settings.seed + 1000, settings.num_workers)
    return me.TransformedEnv(env, me.StepCounter(settings.eval_steps))


class Trim(me.Transform):
    """Removes the `unread` keys, and shrinks the `images`, given with their shapes, to a longest side of `size`."""

    def __init__(self, unread: list[Key], images: dict[Key, torch.Size], size: int) -> None:
        self.unread, self.size = unread, size
        self.images = [(key, tuple(shape)) for key, shape in images.items()]

    def setup(self, specs: me.EnvSpecs) -> None:
        for key in self.unread:
            del specs.observation_spec[key]
        for key, shape in self.images:
            spec = specs.observation_spec[key]
            smaller = (*spec.shape[: -len(shape)], *shrunk_shape(shape, self.size))
            if isinstance(spec, me.Bounded):
                low, high = (each.view(channel_shape(shape)) for each in channel_bounds(spec, shape))
                specs.observation_spec[key] = me.Bounded(low, high, smaller, spec.dtype, device=specs.device)
            else:
                specs.observation_spec[key] = type(spec)(smaller, spec.dtype, device=specs.device)

    def on_observation(self, td: TensorDictBase) -> None:
        for key in self.unread:
            del td[key]
        for key, shape in self.images:
            td[key] = shrink(td[key], shape, self.size)


def _is_symbolic(spec: Any) -> bool:
    """Say whether a grid holds a few whole values, which a mean over neighbouring cells would round away."""
    if spec.dtype.is_floating_point or spec.dtype == torch.bool:
        return False
    return bool(spec.high[0].min() < 255) if isinstance(spec, me.Bounded) else spec.dtype != torch.uint8


def _reads_state(settings: Settings) -> bool:
    return settings.legacy or (settings.central and settings.critic_input != "observations")


def _game(settings: Settings, num_envs: int, seed: int | None, num_workers: int = 0) -> me.EnvBase:
    id, options, batched = settings.env, dict(settings.options), is_batched(settings)
    if (
        batched
        and settings.device.startswith("cuda")
        and (id.startswith(("vmas:", "smax:")) or me.has_torch_backend(id))
    ):
        options.setdefault("device", settings.device)
    if id.startswith(_CAN_OMIT_STATE) and not _reads_state(settings):
        options.setdefault("state", False)
    return me.make(id, num_envs, 0 if batched else num_workers, seed, **options)


def _size(env: me.EnvBase, keys: list[Key]) -> int:
    return sum(spec.shape.numel() for key in keys for spec in leaves(env.observation_spec, key).values())


def _require_trainable(env: me.EnvBase, id: str) -> None:
    if len(env.batch_size) != 1:
        raise ValueError(f"{id} builds a batch of its own. Give the factory an argument num_envs, for its size.")
    for group in acting_groups(env):
        if not leaves(env.observation_spec, (*group, "observation")):
            raise ValueError(f"The trainers read {(*group, 'observation')}, which is not in the specs of {id}.")
        if not (levels := paying_levels(env, group)):
            raise ValueError(
                f"The trainers need {(*group, 'reward')} or a 'reward' above it; {id} has {env.reward_keys}."
            )
        for key in ((*level, "reward") for level in levels):
            if (size := env.reward_spec[key].shape[-1]) != 1:
                raise ValueError(
                    f"The reward {key} of {id} is a vector of {size}. Make it one number, with a transform."
                )
