"""An env seen through transforms."""

import numpy as np
from tensordict import TensorDict

from marl_envs.envs import EnvBase
from marl_envs.envs.checks import checked_outputs
from marl_envs.envs.layout import Table
from marl_envs.envs.mdp import starting
from marl_envs.envs.wrapper import Wrapper
from marl_envs.episodes.masks import Masks
from marl_envs.leaves import Leaves, flatten, nest, to_device
from marl_envs.saving import State
from marl_envs.transforms.base import Transform


class TransformedEnv(Wrapper):
    """`env` with `transforms` applied in order to its outputs, and in reverse to its actions.

    >>> import marl_envs as me
    >>> env = me.TransformedEnv(me.make("pettingzoo:mpe/simple_spread"), me.StepCounter(5), me.RewardSum())
    >>> env.rollout(100)["next", "step_count"][-1]
    tensor([5])
    """

    def __init__(self, env: EnvBase, *transforms: Transform) -> None:
        if not isinstance(env, EnvBase):
            raise TypeError(f"TransformedEnv needs an EnvBase, got {type(env).__name__}.")
        for index, transform in enumerate(transforms):
            if not isinstance(transform, Transform):
                raise TypeError(f"Expected Transform instances, each as its own argument; got {transform!r}.")
            if "rng" in vars(transform) or any(transform is other for other in transforms[:index]):
                raise ValueError(f"This {type(transform).__name__} already serves an env. Build a new one for each.")
        specs = env.specs
        for transform in transforms:
            transform.setup(specs)
        super().__init__(env, specs)
        self.transforms = transforms
        for transform in transforms:
            transform.rng = self.rng
        self._acting = [each for each in reversed(transforms) if type(each).on_action is not Transform.on_action]
        self._nodes = env._ledger.layout.nodes | self._ledger.layout.nodes

    def _inward(self, inputs: Leaves) -> Leaves:
        if not self._acting:
            return inputs
        td = nest(self._ledger.current | inputs, self._nodes, self.device)
        for transform in self._acting:
            transform.on_action(td)
        changed = flatten(td)
        return {key: changed[key] for key in self.base_env._ledger.layout.inputs if key in changed}

    def _after_step(self, results: Leaves) -> Leaves:
        ledger, inner = self._ledger, self.base_env._ledger
        layout = ledger.layout
        if inner.flags is not inner.layout.no_flags:
            comebacks = starting(layout, inner.flags)
            if any(map(np.count_nonzero, comebacks.values())):
                self._restart(comebacks)
        td = nest(results, self._nodes, self.device)
        for transform in self.transforms:
            transform.on_step(td)
        outputs = self._checked(td, layout.results, "on_step")
        return ledger.follow(inner, {key: outputs[key] for key in layout.results})

    def _after_reset(self, masks: Masks, current: Leaves) -> Leaves:
        tensors = self._restart(masks)
        td = nest(current, self._nodes, self.device)
        for transform in self.transforms:
            transform.on_reset(td, tensors)
        return self._ledger.reset(masks, self._checked(td, self._ledger.layout.current, "on_reset"))

    def _restart(self, masks: Masks) -> Leaves:
        tensors = {key: to_device(mask.copy(), self.device) for key, mask in masks.items()}
        for transform in self.transforms:
            transform.restart(tensors)
        return tensors

    def _checked(self, td: TensorDict, required: Table, hook: str) -> Leaves:
        return checked_outputs(self._ledger.layout, td, required, f"A transform's {hook}", self.run_type_checks)

    def _identity(self) -> str:
        return " | ".join([self.base_env._identity(), *map(repr, self.transforms)])

    def _state_dict(self) -> State:
        return super()._state_dict() | {"transforms": [transform.state_dict() for transform in self.transforms]}

    def _load_state_dict(self, state: State) -> None:
        super()._load_state_dict(state)
        for transform, saved in zip(self.transforms, state["transforms"], strict=True):
            transform.load_state_dict(saved)
