"""Prepares an env for `evaluate` or `record`, even in mid-episode, and restores it afterwards."""

import contextlib
import secrets
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from types import MethodType
from typing import Literal

import torch

from marl_envs import rng
from marl_envs.collectors.base import open_collectors
from marl_envs.collectors.collector import is_abandoned, steppers_in_play
from marl_envs.collectors.dry_run import undisturbed
from marl_envs.collectors.policy_paths import PolicyReach
from marl_envs.collectors.policy_values import require_no_iterator, used_iterators
from marl_envs.envs import EnvBase
from marl_envs.envs.checkpoint import SavedEnv
from marl_envs.envs.declared import stepper_of
from marl_envs.envs.policy import Policy, is_random, random_inputs_of
from marl_envs.envs.stepper import Stepper
from marl_envs.leaves import Key
from marl_envs.moments import Moments, Share, Statistics, totals
from marl_envs.runners.copies import built
from marl_envs.seeds import copy_seed, next_seed

_Name = tuple[str, int, Key]
_evaluations: "weakref.WeakKeyDictionary[Stepper, tuple[int, int]]" = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def evaluating(
    env: EnvBase | Callable[[], EnvBase],
    policy: Policy | None,
    seed: int | None,
    statistics: Statistics | Literal[False] | None = None,
) -> Iterator[Stepper]:
    """Yield the stepper of `env`, or of the env that it builds, seeded with `seed`. Undo the evaluation on exit.

    Running statistics are frozen, and replaced by `statistics` if those are given. The caller resets the env.
    """
    with contextlib.ExitStack() as stack:
        in_training = [collector.policy for collector in open_collectors]
        if in_training and (iterators := used_iterators(PolicyReach(policy))):
            trained = {id(place.get()) for place in PolicyReach(in_training).used.values()}
            shared = [name for name, iterator in iterators.items() if id(iterator) in trained]
            require_no_iterator(shared, "put back after an evaluation")
        stack.enter_context(undisturbed(policy, in_training))
        is_given = isinstance(env, EnvBase)
        env = env if isinstance(env, EnvBase) else stack.enter_context(built(env))
        stepper = stepper_of(env)
        # A bad policy or bad statistics are refused while the env is untouched.
        random_inputs_of(policy, stepper.specs)
        statistics = _statistics_to_use(stepper, policy, statistics)
        if is_given:
            default_seed = stack.enter_context(_restoring(stepper))
            seed = default_seed if seed is None else seed
        stepper.share_statistics()
        if statistics:
            stepper.set_statistics(statistics, everywhere=True)
        stepper.hold_statistics(True)
        if seed is not None:
            env.set_seed(seed)
        seed = secrets.randbits(32) if stepper.run.last_seed is None else stepper.run.last_seed
        with rng.IsolatedRng(seed).installed(), torch.no_grad():
            yield stepper


def _is_same(first: Policy | None, second: Policy | None) -> bool:
    """Compare two policies by identity. Each mention of a method, such as `trainer.act`, makes a new object."""
    return first is second or (isinstance(first, MethodType) and first == second)


def _is_observed(stepper: Stepper, key: Key) -> bool:
    """Say whether a norm's `key` is an observation's, rather than a reward's. A later transform may have removed it."""
    return "observation" in key or any(key in layer.specs.observations for layer in stepper.layers())


def _statistics_to_use(
    stepper: Stepper, policy: Policy | None, given: Statistics | Literal[False] | None
) -> Statistics:
    """Return the statistics that replace the env's own during the evaluation."""
    own = totals(shares := stepper.statistics())
    observed = {name: moments for name, moments in own.items() if _is_observed(stepper, name[-1])}
    if given is None:
        informed = {name: not _holds_only_a_reset(stepper, name[-1], shares[name]) for name in observed}
        return {} if is_random(policy) else _from_training(_unfitted(informed), policy)
    if given is False:
        return {
            name: Moments(count=torch.ones(()), mean=torch.zeros_like(old["mean"]), var=torch.ones_like(old["var"]))
            for name, old in observed.items()
        }
    if not isinstance(given, Mapping):
        raise TypeError(f"statistics must be what collector.statistics() returns, or False; got {given!r}.")
    if missing := own.keys() - given.keys():
        kind, _, key = min(missing)
        raise ValueError(f"These statistics lack those of the env's {kind} for {key!r}. Pass collector.statistics().")
    if unscaled := {key for *_, key in given if _is_observed(stepper, key)} - {key for *_, key in own}:
        raise ValueError(
            f"These statistics scale {min(unscaled)!r}, and the env has no norm for it, so the policy would get "
            "unscaled observations. Give the env the ObservationNorm that it had in training."
        )
    return given


def _holds_only_a_reset(stepper: Stepper, key: Key, shares: list[Share]) -> bool:
    """Say whether a norm was given no statistics for `key`, and has counted at most one observation for each agent."""
    level = max((level for level in stepper.specs.levels if key[: len(level)] == level), key=len)
    is_own = all(share.running["count"] == share.unshared["count"] for share in shares)
    return is_own and bool(sum(share.running["count"] for share in shares) <= stepper.specs.nodes[level].numel())


def _from_training(unfitted: set[_Name], policy: Policy | None) -> Statistics:
    """For each of an env's `unfitted` norms, return the statistics of the collector that plays `policy`."""
    if not unfitted:
        return {}
    for collector in open_collectors:
        if _is_same(collector.policy, policy):
            trained = collector.statistics()
            informed = {name: bool(moments["count"].any()) for name, moments in trained.items()}
            if unfitted <= trained.keys() - _unfitted(informed):
                return {name: trained[name] for name in unfitted}
    raise ValueError(
        f"The env's {min(unfitted)[0]} has seen no data beyond a reset, so it cannot scale as it did in training. Pass "
        "statistics=collector.statistics() from the policy's training, or give the norm its saved statistics. If the "
        "policy is untrained, or was trained without scaling, pass statistics=False."
    )


def _unfitted(informed: dict[_Name, bool]) -> set[_Name]:
    """Return the names in each norm that has no data at all. A single empty key may be of agents that never joined."""
    fitted = {name[:2] for name in informed if informed[name]}
    return {name for name in informed if name[:2] not in fitted}


@contextlib.contextmanager
def _restoring(stepper: Stepper) -> Iterator[int]:
    """Restore the env bit for bit on exit. Yield the seed to use if the caller gave none.

    An env that cannot be saved is left needing a reset, or refused if a collector has unfinished episodes in it.
    """
    stepper.require_open()
    try:
        snapshot = SavedEnv(stepper)
        stepper.keep_for_evaluation(True)
    except (RuntimeError, ValueError) as error:
        with contextlib.suppress(Exception):
            stepper.keep_for_evaluation(False)
        advice = "Evaluate in a second env, or pass a function that builds one."
        if any(other.layers()[-1] is stepper.layers()[-1] for other in steppers_in_play()):
            raise RuntimeError(
                f"A collector has open episodes in this env, and evaluation would end them. {error} {advice}"
            ) from error
        # A ValueError means that the env has an episode to lose, even though no collector is playing it.
        if isinstance(error, ValueError) and not is_abandoned(stepper):
            raise ValueError(f"{error} {advice}") from error
        snapshot = None
    settings = stepper.save_settings() if snapshot is None else {}
    seed, batch_size = _evaluation_seed(stepper), stepper.specs.batch_size
    try:
        yield seed
    finally:
        with contextlib.suppress(Exception):  # An env that has broken down says so on its next use.
            stepper.hold_statistics(False)
        stepper.use_batch(batch_size)
        if snapshot is None or not _restored(snapshot):
            for layer in stepper.layers():
                layer.fail()
            with contextlib.suppress(Exception):
                stepper.keep_for_evaluation(False)
                # Runs that share an evaluation seed must not go on to share their training episodes.
                stepper.env.set_seed(next_seed(seed))
                if settings:
                    stepper.load_settings([settings])


def _evaluation_seed(stepper: Stepper) -> int:
    """Derive a new seed for each evaluation, because the env's generators are restored after it and would repeat."""
    if (seed := stepper.run.last_seed) is None:
        return secrets.randbits(32)
    counted_for, count = _evaluations.get(stepper, (seed, 0))
    count = count if counted_for == seed else 0
    _evaluations[stepper] = seed, count + 1
    return copy_seed(next_seed(seed), count) if count else seed


def _restored(snapshot: SavedEnv) -> bool:
    try:
        snapshot.restore()
    except Exception as error:
        warnings.warn(
            f"The env could not be put back as it was before the evaluation, so it needs a reset: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True
