"""Transforms of actions."""

from tensordict import TensorDictBase

from marl_envs.specs import Bounded, EnvSpecs
from marl_envs.transforms.base import Transform


class ClipAction(Transform):
    """Clips each `Bounded` action to its bounds, where the env would refuse it. NaN is still refused.

    The action spec keeps its bounds, for policies to read, and stored actions stay unclipped, to match their log-probs.

    >>> import marl_envs as me
    >>> env = me.TransformedEnv(me.make("pettingzoo:mpe/simple", continuous_actions=True), me.ClipAction())
    >>> td = env.rand_action(env.reset())
    >>> td["agents", "action"] += 100
    >>> env.step(td)["next", "done"]
    tensor([False])
    """

    _flat = True

    def setup(self, specs: EnvSpecs) -> None:
        self._bounds = {key: spec for key, spec in specs.action_spec.leaves().items() if isinstance(spec, Bounded)}
        specs.clipped.update(self._bounds)

    def on_action(self, td: TensorDictBase) -> None:
        for key, spec in self._bounds.items():
            td[key] = td[key].clamp(spec.low, spec.high)
