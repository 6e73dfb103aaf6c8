"""Playing an env to find the faults that its author is most likely to have left in it."""

import secrets
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch

from marl_envs import rng
from marl_envs.envs.base import EnvBase
from marl_envs.envs.declared import stepper_of
from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.envs.mdp import same_value
from marl_envs.envs.stepper import Stepper
from marl_envs.episodes.levels import Level, name_entry
from marl_envs.leaves import Key, Leaves, cloned, flatten, nest, public_key, split_next, to_host, where

_LEAD_INS = (1, 4)
"""The steps to play before a trial reset. There are two, as a reset at an episode's start would change nothing."""


def check_env_specs(env: EnvBase, *, steps: int = 30, seed: int = 0) -> None:
    """Play `env` at random, and raise an `AssertionError` that lists each fault found.

    It reports outputs that miss their spec, hooks that change their input, a seed that does not repeat, and a masked
    reset that disturbs other envs or ignores a nested mask. The env gets its last seed back, and needs a reset
    afterwards.

    >>> import marl_envs as me
    >>> check_env_specs(me.make("pettingzoo:mpe/simple_spread", num_envs=2), steps=5)
    """
    if not isinstance(env, EnvBase):
        raise TypeError(f"check_env_specs needs an EnvBase, got {type(env).__name__}. Wrap a simulator in its adapter.")
    stepper = stepper_of(env)
    stepper.require_open()
    checks, seeds = env.run_type_checks, _seeds(stepper)
    faults: dict[str, None] = {}
    cause = None
    with rng.forked(), torch.no_grad():
        env.run_type_checks = True
        try:
            stepper.share_statistics()
            stepper.hold_statistics(True)
            for fault in _faults(env, steps, seed):
                faults[fault] = None
        except Exception as error:
            cause = error
            faults[f"Playing it raised {type(error).__name__}: {error}"] = None
        finally:
            env.run_type_checks = checks
            if not env.is_closed:
                stepper.hold_statistics(False)
                _reseed(stepper, seeds)
    if faults:
        raise AssertionError(f"{type(env).__name__} fails check_env_specs:\n- " + "\n- ".join(faults)) from cause


class _Seeds(NamedTuple):
    """The last seed of an env, and those of the envs inside it, which their factories may have given."""

    own: int | None
    static: bool
    inner: list["_Seeds"]


def _seeds(stepper: Stepper) -> _Seeds:
    return _Seeds(stepper.run.last_seed, stepper.run.static_seed, stepper.map_inner(_seeds))


def _reseed(stepper: Stepper, seeds: _Seeds) -> None:
    stepper.env.set_seed(secrets.randbits(32) if seeds.own is None else seeds.own, seeds.static)
    stepper.run.last_seed = seeds.own
    stepper.map_inner({index: partial(_reseed, seeds=inner) for index, inner in enumerate(seeds.inner)})


def _faults(env: EnvBase, steps: int, seed: int) -> Iterator[str]:
    first = list(_play(env, steps, seed))
    specs = stepper_of(env).specs
    reported: set[Key] = set()
    for step, changed in first:
        yield from (
            f"_step changed {public_key(key)!r} of its input in place. Compute a new tensor." for key in changed
        )
        for side in split_next(step):
            for key in specs.results.keys() & side.keys() - reported:
                if fault := _out_of_range(specs, key, side):
                    reported.add(key)
                    yield fault
    for time, ((step, _), (again, _)) in enumerate(zip(first, _play(env, steps, seed), strict=True)):
        if keys := _differing(step, again, step):
            yield (
                f"The seed does not repeat: {keys[0]!r} differs at step {time} of two runs with seed {seed}. "
                "Draw from self.rng or seed your generators in _set_seed, and let _reset clear all state. "
                "A transform clears its own in restart."
            )
            return  # The trials below compare runs.
    # If an env's number of draws depends on the other envs, a reset shifts their random numbers, which is not a fault.
    if specs.batch_size.numel() > 1 and not getattr(env, "draws_depend_on_other_envs", False):
        yield from _leaks(env, specs, seed)
    for level in specs.levels.values():
        if level.key and level.respawns and _can_end_alone(specs, level):
            yield from _nested_mask_faults(env, specs, level, seed)


def _play(env: EnvBase, steps: int, seed: int) -> Iterator[tuple[Leaves, list[Key]]]:
    """Yield each transition, and the keys of its input that the step changed."""
    td = env.reset(seed=seed)
    for _ in range(steps):
        given = cloned(flatten(env.rand_action(td)))
        step, td = env.step_and_maybe_reset(td)
        leaves = flatten(step)
        yield leaves, [key for key in given if key[-1] != "mask" and not same_value(given[key], leaves[key])]


def _out_of_range(specs: FlatSpecs, key: Key, leaves: Leaves) -> str | None:
    spec, value = specs.results[key], leaves[key]
    bad = ~spec.valid(value) & (value == value if key in specs.info else True)  # Info may be NaN.
    if (mask := specs.masks.get(specs.level_of[key])) is not None:
        bad = where(leaves[mask][..., None], bad, bad & (value != 0))  # An absent agent shows zeros.
    if not bad.any():
        return None
    place = name_entry(to_host(bad), len(specs.batch_size))
    return (
        f"{public_key(key)!r} misses its spec in {place}: got {value[tuple(bad.nonzero()[0])].item()}, expected {spec}."
    )


def _trial(env: EnvBase, specs: FlatSpecs, seed: int, lead_in: int, level: Level | None, steps: int) -> list[Leaves]:
    """Play, reset the first entry of `level` if one is given, and return what is seen from then until an env ends."""
    td = env.reset(seed=seed)
    for _ in range(lead_in):
        td = env.step_and_maybe_reset(env.rand_action(td))[1]
    env.set_seed(seed + 1)
    if level is not None:
        mask = torch.zeros(level.shape, dtype=torch.bool, device=specs.device)
        mask.view(-1)[0] = True
        td = env.reset(td.update(nest({(*level.key, "_reset"): mask}, specs.nodes, specs.device)))
    env.set_seed(seed + 2)  # Reseed, because a reset may rightly draw from the batch's shared generator.
    seen = [cloned(flatten(td))]
    for _ in range(steps):
        step, td = env.step_and_maybe_reset(env.rand_action(td))
        seen.append(flatten(step["next"]))
        if step["next", "done"].any():
            break
    return seen


def _leaks(env: EnvBase, specs: FlatSpecs, seed: int) -> Iterator[str]:
    ndim = len(specs.batch_size)
    for lead_in in _LEAD_INS:
        runs = [_trial(env, specs, seed, lead_in, level, steps=1)[-1] for level in (None, specs.root)]
        calm, after = ({key: value.flatten(0, ndim - 1)[1:] for key, value in run.items()} for run in runs)
        if keys := _differing(calm, after, calm):
            yield (
                f"A masked reset disturbs other envs: resetting the first env alone changed their next {keys[0]!r}. "
                '_reset must restart only the rows where tensordict["_reset"] is True.'
            )
            return


def _nested_mask_faults(env: EnvBase, specs: FlatSpecs, level: Level, seed: int) -> Iterator[str]:
    name, ndim = public_key((*level.key, "_reset")), len(specs.batch_size)
    outputs = [key for key in specs.step_outputs if key[: len(level.key)] == level.key]
    # Transforms restart their own keys whatever the hook does.
    own_outputs = stepper_of(env).layers()[-1].specs.step_outputs
    outputs = [key for key in outputs if key in own_outputs]
    observed = [key for key in outputs if key in specs.observations]
    verdicts = set()
    for lead_in in _LEAD_INS:
        calm, nested, whole = (_trial(env, specs, seed, lead_in, at, steps=8) for at in (None, level, specs.root))
        if not _differing(calm[0], whole[0], observed):
            continue  # Even a full reset changes no observation here.
        entries = (
            [{key: run[0][key].flatten(0, len(level.shape) - 2) for key in observed} for run in (calm, nested, whole)]
            if len(level.shape) > ndim + 1
            else []
        )
        mates = [{key: value[1 : level.shape[-2]] for key, value in each.items()} for each in entries]
        if not any(_differing(one, other, outputs) for one, other in zip(calm, nested, strict=False)):
            verdicts.add(
                f"_reset ignores the nested mask {name!r}: setting it changed nothing. Read it, or pass respawn=False."
            )
        elif mates and _differing(mates[0], mates[1], observed) and not _differing(mates[1], mates[2], observed):
            verdicts.add(f"_reset ignores the nested mask {name!r}: setting it for one entry restarted the others too.")
        else:
            return
    yield from sorted(verdicts)


def _can_end_alone(specs: FlatSpecs, level: Level) -> bool:
    children = (_can_end_alone(specs, specs.levels[key]) for key in level.children)
    return bool(level.declared) or (level.ends_with_children and all(children))


def _differing(first: Leaves, second: Leaves, keys: Iterable[Key]) -> list[object]:
    return [
        public_key(key) for key in keys if key in first and key in second and not same_value(first[key], second[key])
    ]
