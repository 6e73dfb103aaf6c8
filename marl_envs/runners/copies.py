"""Building the copies in a runner, and calling each one. All of it can run in a worker."""

import contextlib
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, MutableSequence, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from marl_envs.envs import EnvBase, RowEnv
from marl_envs.envs.declared import stepper_of
from marl_envs.envs.info import info_forms, with_info
from marl_envs.envs.stepper import Call, Stepper, Traits
from marl_envs.leaves import Form, public_key
from marl_envs.memory import require_memory, used_memory
from marl_envs.seeds import copy_seed
from marl_envs.specs import Bounded, EnvSpecs

Factory = Callable[[], EnvBase]

_LEAST_BYTES_A_COPY = 16_384
"""A lower bound on the memory of one env object, with its generators and specs."""
_MEASURABLE_BYTES = 2**23
"""Memory growth below this may be the allocator's overhead, so nothing is extrapolated from it."""


@dataclass(frozen=True)
class Profile:
    """What a runner must know of a copy that it has built."""

    specs: EnvSpecs
    traits: Traits
    run_type_checks: bool
    seed: int | None
    identity: str
    writes_rows: bool


class Copies:
    """Copies `first_index` onwards of a batch, built in this process.

    Args:
        progress: its first element is set to the index of the copy that is being called.
    """

    def __init__(
        self, factories: Sequence[Factory], first_index: int = 0, progress: MutableSequence[int] | None = None
    ) -> None:
        self.first_index, self.progress = first_index, [0] if progress is None else progress
        self.envs: list[EnvBase] = []
        self.steppers: list[Stepper] = []
        try:
            self._build(factories)
            self._refuse_shared()
        except BaseException:
            self.close()
            raise

    def each(self, calls: Mapping[int, Call]) -> list[Any]:
        """Return the result of a call on the stepper at each of these indices, which count from our first copy."""
        results = []
        with self.naming_the_copy():
            for index, call in calls.items():
                self.progress[0] = self.first_index + index
                results.append(call(self.steppers[index]))
        return results

    def profiles(self) -> list[Profile]:
        return self.each(dict.fromkeys(range(len(self.envs)), _profile))

    def close(self) -> None:
        with contextlib.ExitStack() as stack:  # One that fails to close does not keep the others open.
            for env in self.envs:
                stack.callback(env.close)

    @contextlib.contextmanager
    def naming_the_copy(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"Raised in env {self.progress[0]} of the batch.")
            raise

    def _build(self, factories: Sequence[Factory]) -> None:
        """Build the copies, and stop as soon as the first ones show that the rest cannot fit."""
        count, after_first = len(factories), 0
        for index, factory in enumerate(factories):
            with self.naming_the_copy():
                self.progress[0] = self.first_index + index
                self.envs.append(built(factory))
                self.steppers.append(stepper_of(self.envs[-1]))
                self.steppers[-1].use_batch()
            if index == 0:  # The first copy's memory includes the imports, so it is not extrapolated.
                size = count * self.steppers[0].specs.transition_nbytes
                require_memory(size, f"One step of {count:,} envs", self.envs[0].device)
                after_first = used_memory()
            elif index > 1 and index.bit_count() == 1 and (grown := used_memory() - after_first) > _MEASURABLE_BYTES:
                require_memory(grown // index * (count - index - 1), f"A batch of {count:,} envs")

    def _refuse_shared(self) -> None:
        owners: dict[int, int] = {}
        for index, stepper in enumerate(self.steppers, self.first_index):
            simulator = getattr(inner := stepper.layers()[-1].env, "unwrapped", inner)
            if owners.setdefault(id(simulator), index) != index:
                raise ValueError(
                    f"Envs {owners[id(simulator)]} and {index} share one {type(simulator).__name__} object. "
                    "The factory must build a new one on each call."
                )


def listed_factories(n: int, factory: Factory | Sequence[Factory]) -> list[Factory]:
    """Return one factory for each of `n` copies."""
    if operator.index(n) < 1:
        raise ValueError(f"A runner needs at least one env, got n={n}.")
    require_memory(n * _LEAST_BYTES_A_COPY, f"A batch of {n:,} envs")
    factories = list(factory) if isinstance(factory, Sequence) else [factory] * n
    if len(factories) != n:
        raise ValueError(f"Got {len(factories)} factories for {n} envs. Give one, or one for each env.")
    for each in factories:
        if not callable(each):
            raise TypeError(f"A runner takes a function that builds an env, such as `lambda: Arena()`; got {each!r}.")
    return factories


def built(factory: Factory) -> EnvBase:
    """Call `factory`, and refuse what is not an env."""
    if not callable(factory):
        raise TypeError(f"Expected an EnvBase or a function that builds one, got {type(factory).__name__}.")
    env = factory()
    if not isinstance(env, EnvBase):
        raise TypeError(f"The factory returned {type(env).__name__}, not an EnvBase. Wrap a simulator in its adapter.")
    return env


def require_same_specs(specs: Sequence[EnvSpecs], holder: str = "env") -> None:
    for index, other in enumerate(specs[1:], 1):
        if found := list(specs[0].differences(other)):
            raise ValueError(
                f"The specs of {holder} {index} differ from those of {holder} 0: {'; '.join(found)}. "
                f"All {holder}s of a batch need the same specs."
            )


def separated_seeds(seeds: Sequence[int | None]) -> dict[int, int]:
    """Return a seed for each copy that its factory seeded like another, derived from that seed and its index."""
    counts = Counter(seeds)
    return {index: copy_seed(seed, index) for index, seed in enumerate(seeds) if seed is not None and counts[seed] > 1}


def batch_specs(copies: Sequence[EnvSpecs]) -> EnvSpecs:
    """Return the specs of a batch of copies that are alike but for their info, with the info of all."""
    specs = copies[0].expand((len(copies), *copies[0].batch_size))
    for own in copies[1:]:
        forms = info_forms(own, own.observation_spec.leaves())
        batched = {key: Form(specs.batch_size[:1] + shape, dtype) for key, (shape, dtype) in forms.items()}
        specs = with_info(specs, batched) or specs
    return specs


def with_own_ranges(copies: Sequence[EnvSpecs]) -> EnvSpecs:
    """Return `batch_specs` for copies whose bounds may have come to differ during the run, as in a curriculum."""
    specs = batch_specs(copies)
    for name in ("observation_spec", "action_spec", "reward_spec", "extra_input_spec"):
        for key, first in getattr(copies[0], name).leaves().items():
            own = [getattr(each, name).get(key) for each in copies]
            if specs.is_info(key) or all(spec == first for spec in own):
                continue
            if not all(isinstance(spec, Bounded) for spec in own):
                raise ValueError(
                    f"The copies' specs of {public_key(key)!r} have come to differ, and only bounds can differ within "
                    "a batch. Change it in all copies at once, or use an action_mask."
                )
            low, high = (torch.stack([getattr(spec, end) for spec in own]) for end in ("low", "high"))
            getattr(specs, name)[key] = Bounded(low, high, dtype=first.dtype, device=first.device)
    return specs


def _profile(stepper: Stepper) -> Profile:
    env = stepper.env
    return Profile(
        stepper.specs.tree,
        stepper.traits,
        env.run_type_checks,
        stepper.given_seed(),
        stepper.identity(),
        isinstance(env, RowEnv),
    )
