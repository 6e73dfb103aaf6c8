"""The base class of every env."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Self, TypeAlias

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marl_envs.envs import calls, checkpoint
from marl_envs.envs.declared import Declared, declarations_of, install_stepper, stepper_of
from marl_envs.envs.flat_specs import zeros
from marl_envs.envs.frames import render_batch
from marl_envs.envs.loop import RolloutLoop
from marl_envs.envs.policy import Policy, modules_of, random_inputs_of
from marl_envs.envs.reserved import check_subclass, no_hook, refuse_overrides
from marl_envs.envs.rollout import roll_out
from marl_envs.envs.run_state import checked_options
from marl_envs.envs.stepper import Stepper
from marl_envs.envs.wrapper_stepper import DeviceStepper, WrapperStepper
from marl_envs.episodes.arrays import as_tensor
from marl_envs.episodes.levels import Respawn
from marl_envs.leaves import Leaves, Nodes, cloned, flatten, nest, resolve_device, split_next, with_next
from marl_envs.saving import State
from marl_envs.seeds import action_seed, checked_seed, next_seed
from marl_envs.specs import EnvSpecs
from marl_envs.specs.base import Device, Shape

HookResult: TypeAlias = TensorDictBase | Mapping[Any, Tensor]


class EnvBase(Declared, ABC):
    """An env whose agents sit in nested groups, with done flags at every level.

    A subclass sets its specs in `__init__`, writes `_reset` and `_step`, and draws from `self.rng`.

    Args:
        batch_size: the leading dimensions `B` of all data; it may be empty.
        respawn: whether a level below the root restarts as soon as it ends, or a list of the levels that do.
        run_type_checks: whether each step checks keys, shapes and dtypes, and the values of actions.
        batch_locked: False lets an env that keeps its state in the TensorDict take any batch size. By default,
            the class attribute, which is True.

    >>> import marl_envs as me
    >>> class Coin(me.EnvBase):
    ...     def __init__(self):
    ...         super().__init__(batch_size=[4])
    ...         self.action_spec = me.Categorical(2, (4,))
    ...         self.reward_spec = me.Unbounded((4, 1))
    ...     def _reset(self, tensordict):
    ...         return {}
    ...     def _step(self, tensordict):
    ...         return {"reward": tensordict["action"][:, None].float()}
    >>> Coin().rollout(3)["next", "reward"].shape
    torch.Size([4, 3, 1])
    """

    batch_locked = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        check_subclass(cls)

    def __init__(
        self,
        batch_size: Shape = (),
        device: Device = None,
        *,
        respawn: Respawn = True,
        run_type_checks: bool = True,
        batch_locked: bool | None = None,
    ) -> None:
        super().__init__(batch_size, device, respawn)
        self.run_type_checks = run_type_checks
        if batch_locked is not None:
            self.batch_locked = batch_locked
        self.rng = torch.Generator(self.device)
        self.rng.seed()
        declarations_of(self).run.action_rng.seed()

    # Hooks for authors.

    @abstractmethod
    def _reset(self, tensordict: TensorDictBase) -> HookResult:
        """Restart what is under each level's `_reset` (`[*level, 1]`), and return the observations of the batch.

        The caller's options come as keywords. Rows of envs with no mask set are ignored.
        """

    @abstractmethod
    def _step(self, tensordict: TensorDictBase) -> HookResult:
        """Apply the actions, and return the observations, rewards and declared flags, as a TensorDict or a dict."""

    def _check_inputs(self, inputs: Leaves) -> None:
        """Raise if the env cannot take `inputs` (by full key) although they fit the specs. It runs before a step."""

    def _set_seed(self, seed: int) -> None:
        """Seed any generator other than `self.rng`."""

    def _render(self, index: int) -> np.ndarray:
        """Draw the env at `index` of the flattened batch, as uint8 `[H, W, 3]`."""
        raise NotImplementedError(f"{type(self).__name__} cannot render: it has no _render(index) hook.")

    def _close(self) -> None:
        """Release what the env holds."""

    def _state_dict(self) -> State:
        """Return the env's own state, as tensors and plain values. The base class saves `self.rng` and the flags."""
        if self.batch_locked:
            raise NotImplementedError(
                f"{type(self).__name__} cannot be saved exactly: it has no _state_dict and _load_state_dict hooks."
            )
        return {}

    def _load_state_dict(self, state: State) -> None:
        """Restore what `_state_dict` returned. Each tensor arrives on the device of the one that it replaces."""
        if self.batch_locked or state:
            raise NotImplementedError(f"{type(self).__name__} cannot be loaded: it has no _load_state_dict hook.")

    def _identity(self) -> str:
        """Name the game and its options. State that was saved under another identity is refused."""
        return type(self).__name__

    # Public calls.

    def reset(self, td: TensorDictBase | None = None, *, seed: int | None = None, **options: Any) -> TensorDict:
        """Restart what the `_reset` masks in `td` ask for, or everything if it has none, and return the observations.

        In a masked reset, keys of `td` that the env does not know are policy memory, and are zeroed under the masks.
        `options` hold for this reset alone, on top of those of `set_reset_options`.
        """
        if isinstance(options.get("tensordict"), TensorDictBase):
            raise TypeError("reset() takes its TensorDict as the first argument, td; other keywords go to the hook.")
        return calls.reset(self.__stepper, td, seed, options)

    def step(self, td: TensorDictBase) -> TensorDictBase:
        """Apply the actions in `td`, merge the results into `td["next"]` and return `td`. It never resets."""
        calls.step(self.__stepper, td, reset=False)
        return td

    def step_and_maybe_reset(self, td: TensorDictBase) -> tuple[TensorDictBase, TensorDict]:
        """Step, then restart what ended. Return the transition, with the true final observation, and the next input."""
        refuse_overrides(self, ("reset", "step"))
        return td, calls.step(self.__stepper, td, reset=True)

    def rand_action(self, td: TensorDictBase | None = None) -> TensorDictBase:
        """Write random legal actions into `td`, and return it."""
        stepper = self.__stepper
        given = calls.read(stepper, td, None, stepping=False)
        actions = nest(stepper.random_inputs(stepper.state.current | given), stepper.specs.nodes, self.device)
        return actions if td is None else td.update(actions)

    def rand_step(self, td: TensorDictBase | None = None) -> TensorDictBase:
        """Step with random legal actions, from `td` or else from the current observation."""
        if td is None:
            stepper = self.__stepper
            stepper.require_running()
            td = nest(cloned(stepper.state.current), stepper.specs.nodes, self.device)
        return self.step(self.rand_action(td))

    def rollout(
        self,
        max_steps: int,
        policy: Policy | None = None,
        *,
        callback: Callable[["EnvBase", TensorDictBase], object] | None = None,
        auto_reset: bool = True,
        tensordict: TensorDictBase | None = None,
        break_when_any_done: bool = True,
        auto_cast_to_device: bool = False,
    ) -> TensorDict:
        """Play up to `max_steps` steps, at random if there is no policy, and return them as `[*B, T]`.

        Args:
            policy: a callable from TensorDict to TensorDict, or a dict with one for each group.
            callback: called after each step with the env and that step's transition.
            auto_reset: whether to reset first; if False, play continues from `tensordict`.
            break_when_any_done: whether to stop when a root is done; if False, what ends is reset.
            auto_cast_to_device: whether to move the policy's input to the device of its parameters.
        """
        if max_steps < 1:
            raise ValueError(f"max_steps must be at least 1, got {max_steps}.")
        stepper, nodes = stepper_of(self), Nodes()
        random_inputs_of(policy, stepper.specs)  # Refuses a bad dict of policies before the reset.
        given, after = split_next(calls.read(stepper, tensordict, nodes, stepping=not auto_reset))
        if auto_reset:
            given |= flatten(self.reset(tensordict))
        elif ("done",) in after and self.batch_locked:
            raise ValueError("This TensorDict is a step that was already taken. Pass step_mdp(tensordict) instead.")
        loop = RolloutLoop(stepper, policy, given, nodes, _device_of(policy) if auto_cast_to_device else None)
        return roll_out(loop, max_steps, callback and partial(callback, self), break_when_any_done)

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed this env and return a seed for the next one. `static_seed` gives all copies in a runner the same."""
        if not isinstance(self.rng, torch.Generator):
            raise TypeError("self.rng must stay a torch.Generator. Give yours another name, and seed it in _set_seed.")
        own, seed = declarations_of(self), checked_seed(seed)
        own.run.last_seed, own.run.static_seed = seed, static_seed
        self.rng.manual_seed(seed)
        own.run.action_rng.manual_seed(action_seed(seed))
        if own.stepper is not None:
            own.stepper.seed_inner(seed, static_seed)
        self._set_seed(seed)
        return seed if static_seed else next_seed(seed)

    def set_reset_options(self, options: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None) -> None:
        """Give `options` to every later reset: one dict, or a list with one for each env of the flattened batch.

        They replace any earlier ones, leave the open episodes alone, and are saved with the env.
        """
        own, checked = declarations_of(self), checked_options(options, self.batch_size.numel())
        if own.stepper is None:
            own.run.reset_options = checked
        else:
            own.stepper.set_reset_options(checked)

    def fake_tensordict(self) -> TensorDict:
        """Return a transition of zeros, with every key, shape and dtype of a real one."""
        specs = self.__stepper.specs
        results = {("next", *key): value for key, value in zeros(specs.results).items()}
        return nest(zeros(specs.current | specs.inputs) | results, with_next(specs.nodes), self.device)

    def to(self, device: Device) -> "EnvBase":
        """Return this env with its data on `device`. The simulator stays where it was built."""
        return self if resolve_device(device) == self.device else Wrapper(self, self.specs.to(device))

    def render(self, index: int | tuple[int, ...] | None = None) -> np.ndarray:
        """Return an RGB frame, uint8 `[H, W, 3]`: of the env at `index`, or of the first 16 envs tiled."""
        self.__stepper.require_open()
        return render_batch(self._render, self.batch_size, index)

    def state_dict(self, *, exact: bool = True) -> State:
        """Return all that is needed to resume bit for bit, in a form that `torch.load` opens by default.

        With `exact=False`, which works for any env, return only statistics and settings, without the open episodes.
        """
        return checkpoint.saved(self.__stepper, exact)

    def load_state_dict(
        self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]], *, exact: bool = True
    ) -> None:
        """Resume from the `state_dict()` of this env, or of one that was built in the same way.

        A state of another game, other options or a newer release is refused, and nothing changes.

        With `exact=False`, take only the transforms' statistics and settings, the reset options and what `set_attr`
        set. The saved batch may have any size. A list of states, such as one from each process of a run, has its
        statistics merged. The env then needs a reset, and plays new episodes.
        """
        if exact:
            checkpoint.load_exactly(self.__stepper, state_dict)  # type: ignore[arg-type]
        else:
            checkpoint.load_inexactly(self.__stepper, state_dict)

    def close(self) -> None:
        """Release what the env holds. It may be called again."""
        if not (run := declarations_of(self).run).closed:
            run.closed = True
            self._close()

    @property
    def is_closed(self) -> bool:
        return declarations_of(self).run.closed

    @property
    def is_done(self) -> Tensor:
        """Each env's root `done`, `[*B, 1]`."""
        return as_tensor(self.__stepper.state.flags["done",], self.device)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_size={list(self.batch_size)}, device={self.device})"

    @property
    def __stepper(self) -> Stepper:
        return stepper_of(self, bypassed=())


class Wrapper(EnvBase):
    """An env that presents `base_env` with other specs, and forwards the attributes that it lacks to `base_env`.

    It is defined in this module because `EnvBase.to` returns one.
    """

    _reset = _step = no_hook

    def __init__(
        self, env: EnvBase, specs: EnvSpecs, stepper_type: type[WrapperStepper] = DeviceStepper, *arguments: Any
    ) -> None:
        super().__init__(specs.batch_size, specs.device, run_type_checks=env.run_type_checks)
        self.__stepper: WrapperStepper = install_stepper(self, stepper_type, specs, stepper_of(env), *arguments)
        self.base_env = env

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "base_env" not in vars(self):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.base_env, name)

    def __setattr__(self, name: str, value: Any) -> None:
        ours = name.startswith("_") or name in vars(self) or hasattr(type(self), name) or "base_env" not in vars(self)
        # A user's subclass may mean to have an attribute of that name.
        if not ours and type(self).__module__.startswith("marl_envs.") and hasattr(self.base_env, name):
            raise AttributeError(
                f"{name!r} belongs to the env inside, and setting it on this {type(self).__name__} would change "
                "nothing there. Set it on env.base_env."
            )
        super().__setattr__(name, value)

    def _render(self, index: int) -> np.ndarray:
        return self.__stepper.inner.render(index)

    def _close(self) -> None:
        self.base_env.close()

    def _identity(self) -> str:
        return self.__stepper.inner.identity()

    def _state_dict(self) -> State:
        return self.__stepper.save_inner()

    def _load_state_dict(self, state: State) -> None:
        self.__stepper.load_inner(state)


def _device_of(policy: Policy | None) -> torch.device | None:
    return next(
        (tensor.device for each in modules_of(policy) for tensor in (*each.parameters(), *each.buffers())), None
    )
