"""An env seen through transforms."""

from marl_envs.envs import EnvBase
from marl_envs.envs.base import Wrapper
from marl_envs.specs import EnvSpecs
from marl_envs.transforms.base import Transform
from marl_envs.transforms.stepper import TransformStepper


class TransformedEnv(Wrapper):
    """`env` with `transforms` applied in order to its outputs, and in reverse to its actions.

    >>> import marl_envs as me
    >>> env = me.TransformedEnv(me.make("pettingzoo:mpe/simple_spread"), me.StepCounter(5), me.RewardSum())
    >>> env.rollout(100)["next", "step_count"][-1]
    tensor([5])
    """

    transforms: tuple[Transform, ...] = ()

    def __init__(self, env: EnvBase, *transforms: Transform) -> None:
        if not isinstance(env, EnvBase):
            raise TypeError(f"TransformedEnv needs an EnvBase, got {type(env).__name__}.")
        for index, transform in enumerate(transforms):
            if not isinstance(transform, Transform):
                raise TypeError(f"Expected Transform instances, each as its own argument; got {transform!r}.")
            if "_context" in vars(transform) or any(transform is other for other in transforms[:index]):
                raise ValueError(f"This {type(transform).__name__} already serves an env. Build a new one for each.")
        # Only the initial settings identify the env. Later changes, as in a curriculum, are saved as state.
        self.__settings = [repr(transform) for transform in transforms]
        specs = [env.specs]
        for transform in transforms:
            specs.append(_set_up(transform, specs[-1]))
        super().__init__(env, specs[-1].clone(), TransformStepper, transforms, specs)
        self.transforms = transforms

    def __repr__(self) -> str:
        return f"TransformedEnv({', '.join(map(repr, (self.base_env, *self.transforms)))})"

    def _identity(self) -> str:
        return " | ".join([super()._identity(), *self.__settings])


def _set_up(transform: Transform, given: EnvSpecs) -> EnvSpecs:
    """Return the specs as `transform` leaves them."""
    transform._given_specs, specs = given, given.clone()
    transform.setup(specs)
    # If this transform replaces an action's spec, an earlier ClipAction no longer covers that action.
    specs.clipped -= {key for key in given.clipped if specs.action_spec.get(key) != given.action_spec.get(key)}
    return specs
