"""What all runners share, wherever their copies live."""

import copy
import operator
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np
import torch

from marl_envs.envs import EnvBase
from marl_envs.envs.declared import install_stepper
from marl_envs.envs.reserved import SAVING, no_hook, refuse_overrides
from marl_envs.envs.run_state import Options, RunState
from marl_envs.envs.stepper import Call, Stepper, saved_copies
from marl_envs.leaves import Leaves
from marl_envs.moments import Statistics, totals
from marl_envs.runners.copies import Profile, separated_seeds
from marl_envs.saving import State
from marl_envs.seeds import action_seed, copy_seed
from marl_envs.specs import EnvSpecs

_MOVING = frozenset({"reset", "step", "step_and_maybe_reset", "rand_step", "rollout", "load_state_dict"})


class RunnerStepper(Stepper):
    """The base of the runners' steppers. It holds everything that can be done through `map_inner`."""

    def __init__(self, env: Any, run: RunState, specs: EnvSpecs, profiles: Sequence[Profile]) -> None:
        super().__init__(env, run, specs, *{profile.traits for profile in profiles})
        self.count = len(profiles)
        self.checks_inputs = [index for index, profile in enumerate(profiles) if profile.traits.has_input_check]
        """The copies that may refuse inputs that fit their specs."""

    @abstractmethod
    def check_copy_inputs(self, inputs: Leaves) -> None:
        """Let each copy in `checks_inputs` refuse its inputs, before any copy steps."""

    @abstractmethod
    def close(self) -> None: ...

    def check_inputs(self, inputs: Leaves) -> None:
        super().check_inputs(inputs)
        if self.checks_inputs:
            self.check_copy_inputs(inputs)

    def configure(self, what: object, call: Call | Mapping[int, Call]) -> None:
        """Change a setting of the copies. `what` names it, so that a restarted worker gets only its latest value."""
        self.map_inner(call)

    def seed_inner(self, seed: int, static: bool) -> None:
        seeds = (seed if static else copy_seed(seed, index) for index in range(self.count))
        self.map_inner({index: partial(seed_copy, seed=own, static=static) for index, own in enumerate(seeds)})

    def separate_streams(self, seeds: Sequence[int | None]) -> None:
        """Give each of the copies that their factory seeded alike a stream derived from that seed and its index."""
        self.map_inner({index: partial(seed_copy, seed=own) for index, own in separated_seeds(seeds).items()})
        if (seed := seeds[0]) is not None and seeds.count(seed) == self.count > 1:  # As if the batch had been seeded.
            self.run.last_seed = seed
            self.env.rng.manual_seed(seed)
            self.run.action_rng.manual_seed(action_seed(seed))

    def set_reset_options(self, options: Options | list[Options]) -> None:
        size = self.specs.batch_size[1:].numel()
        shares = (
            options[index * size : (index + 1) * size] if isinstance(options, list) else options
            for index in range(self.count)
        )
        self.configure("options", {index: methodcaller("set_reset_options", own) for index, own in enumerate(shares)})

    def set_attribute(self, name: str, value: Any) -> None:
        self.configure(("attribute", name), methodcaller("set_attribute", name, copy.deepcopy(value)))

    def hold_statistics(self, held: bool) -> None:
        self.configure("held", methodcaller("hold_statistics", held))

    def unnormalized_rewards(self) -> Leaves:
        copies = self.map_inner(methodcaller("unnormalized_rewards")) if self.traits.normalizes_rewards else []
        rewards = {key: self.specs.rewards[key].zero().fill_(torch.nan) for key in set().union(*copies)}
        for index, own in enumerate(copies):  # A copy whose worker has just been replaced has none.
            for key, reward in own.items():
                rewards[key][index] = reward
        return rewards

    def set_statistics(self, statistics: Statistics, everywhere: bool = False) -> None:
        self.configure("statistics", methodcaller("set_statistics", statistics, everywhere))

    def share_statistics(self) -> None:
        if statistics := totals(self.statistics()):
            self.set_statistics(statistics)

    def save_settings(self) -> State:
        return super().save_settings() | {"own": {"copies": self.map_inner(methodcaller("save_settings"))}}

    def load_settings(self, saved: list[State]) -> None:
        self.fail()
        copies = saved_copies(saved)
        shares = (copies[index :: self.count] or [copies[index % len(copies)]] for index in range(self.count))
        self.map_inner({index: methodcaller("load_settings", own) for index, own in enumerate(shares)})


class Runner(EnvBase):
    """An env of batch `[n, *inner]`, made of `n` copies of batch `inner` whose specs are equal."""

    _reset = _step = no_hook

    def __init__(
        self,
        specs: EnvSpecs,
        profiles: Sequence[Profile],
        run_type_checks: bool | None,
        stepper_type: type[RunnerStepper],
        *arguments: Any,
    ) -> None:
        if run_type_checks is None:
            run_type_checks = any(profile.run_type_checks for profile in profiles)
        super().__init__(specs.batch_size, specs.device, run_type_checks=run_type_checks)
        self.__stepper: RunnerStepper = install_stepper(self, stepper_type, specs, profiles, *arguments)
        self.__identities = [profile.identity for profile in profiles]
        self.__stepper.separate_streams([profile.seed for profile in profiles])

    def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each copy and return the results. `name` may be a dotted path."""
        if name in _MOVING:
            raise ValueError(
                f"The runner would not see what {name}() did to its copies. Call the runner's own {name}()."
            )
        return self.__stepper.map_inner(partial(_call, name, args, kwargs))

    def get_attr(self, name: str) -> list[Any]:
        """Return an attribute of each copy. `name` may be a dotted path."""
        return self.__stepper.map_inner(partial(_get_attr, name))

    def set_attr(self, name: str, value: Any) -> None:
        """Set an existing attribute of each copy, or of the env or simulator inside it, to its own copy of `value`.

        The value is saved with the env.
        """
        self.__stepper.set_attribute(name, value)

    def _render(self, index: int) -> np.ndarray:
        outer, inner = divmod(index, self.batch_size[1:].numel())
        frame: np.ndarray = self.__stepper.map_inner({outer: methodcaller("render", inner)})[0]
        return frame

    def _close(self) -> None:
        self.__stepper.close()

    def _identity(self) -> str:
        identities = self.__identities
        return f"{len(identities)} x {identities[0]}" if len(set(identities)) == 1 else ", ".join(identities)

    def _state_dict(self) -> State:
        return {"copies": self.__stepper.map_inner(save_copy)}

    def _load_state_dict(self, state: State) -> None:
        self.__stepper.map_inner({index: methodcaller("load", saved) for index, saved in enumerate(state["copies"])})


def seed_copy(stepper: Stepper, seed: int, static: bool = False) -> None:
    stepper.env.set_seed(seed, static)


def save_copy(stepper: Stepper) -> State:
    refuse_overrides(stepper.env, SAVING)
    return stepper.save()


def _call(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], stepper: Stepper) -> Any:
    return _get_attr(name, stepper)(*args, **kwargs)


def _get_attr(name: str, stepper: Stepper) -> Any:
    return operator.attrgetter(name)(stepper.env)
