"""The BenchMARL task that trains on a marl_envs env. Import it before `benchmarl` itself."""

import inspect
import re
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import cloudpickle
import numpy as np
import torch
from tensordict import TensorDictBase
from torchrl.data import Composite
from torchrl.envs import RewardSum

import marl_envs as me
from marl_envs.leaves import flatten
from marl_envs_adapters.bridges._benchmarl_import import import_benchmarl
from marl_envs_adapters.bridges.torchrl import to_torchrl

__all__ = ["MarlEnvsTask"]

TaskClass: Any = import_benchmarl().environments.TaskClass


class MarlEnvsTask(TaskClass):
    """A BenchMARL task for an env id or a factory. Its actions are discrete or continuous as the env's are.

    Args:
        env: an id for `marl_envs.make`, a function that builds one unbatched env, or a function with the parameter
            `num_envs` that builds a batch.
        max_steps: episodes are truncated after this many steps, and each evaluation plays that many.
        name: the task's name in logs and folders; by default it comes from `env`.
        options: keywords for `marl_envs.make` or the factory.
    """

    def __init__(
        self, env: str | Callable[..., me.EnvBase], max_steps: int, *, name: str | None = None, **options: Any
    ) -> None:
        if not (isinstance(env, str) or callable(env)):
            raise TypeError(f"BenchMARL builds its own envs, so MarlEnvsTask takes an id or a factory, got {env!r}.")
        if taken := sorted(options.keys() & {"num_envs", "seed", "device"}):
            raise TypeError(f"{taken[0]} comes from BenchMARL's Experiment and its config; set it there.")
        me.StepCounter(max_steps)  # Refuses a bad limit now.
        title = env if isinstance(env, str) else getattr(env, "__name__", "task")
        super().__init__(name or re.sub(r"\W+", "_", title).strip("_"), {"max_steps": max_steps, **options})
        # BenchMARL saves its task with the standard pickle, which refuses a lambda.
        self._source = env if isinstance(env, str) else cloudpickle.dumps(env)

    def get_env_fun(self, num_envs: int, continuous_actions: bool, seed: int | None, device: Any) -> Callable[[], Any]:
        return lambda: to_torchrl(self._build(num_envs, seed, device))

    def supports_continuous_actions(self) -> bool:
        return self._continuous

    def supports_discrete_actions(self) -> bool:
        return not self._continuous

    def max_steps(self, env: Any) -> int:
        return self.config["max_steps"]

    def has_render(self, env: Any) -> bool:
        return True

    @staticmethod
    def render_callback(experiment: Any, env: Any, data: TensorDictBase) -> np.ndarray:
        return env.render(0)

    def group_map(self, env: Any) -> dict[str, list[str]]:
        return env.group_map

    def observation_spec(self, env: Any) -> Any:
        return _from_groups(env, "observation")

    def info_spec(self, env: Any) -> Any:
        return _from_groups(env, "info")

    def action_mask_spec(self, env: Any) -> Any:
        return None if self._continuous else _from_groups(env, "action_mask")

    def state_spec(self, env: Any) -> Any:
        """Return the root's `state` if it is one tensor. Without it, critics read their group's observations."""
        state = env.full_observation_spec_unbatched.get("state", None)
        return None if state is None or isinstance(state, Composite) else Composite(state=state.clone())

    def action_spec(self, env: Any) -> Any:
        return env.full_action_spec_unbatched

    def get_reward_sum_transform(self, env: Any) -> Any:
        return RewardSum()  # BenchMARL's own assumes one reward for each group, which a team reward is not.

    @staticmethod
    def env_name() -> str:
        return "marl_envs"

    @cached_property
    def _continuous(self) -> bool:
        with self._build(1, None, "cpu") as env:
            return env.action_spec[env.action_keys[0]].dtype.is_floating_point

    def _build(self, num_envs: int, seed: int | None, device: Any) -> me.EnvBase:
        options = dict(self.config)
        limit = me.StepCounter(options.pop("max_steps"))
        if isinstance(self._source, str):
            env = me.make(self._source, num_envs=num_envs, seed=seed, device=device, **options)
        else:
            factory = partial(cloudpickle.loads(self._source), **options)
            batches = "num_envs" in inspect.signature(factory).parameters
            env = (factory(num_envs=num_envs) if batches else me.SerialEnv(num_envs, factory)).to(device)
        try:
            continuous = _check_trainable(env.specs, num_envs)
        except ValueError:
            env.close()
            raise
        # BenchMARL's own VMAS tasks clip too, as its Normal policies are unbounded.
        env = me.TransformedEnv(env, limit, _BenchmarlFormat(), *([me.ClipAction()] if continuous else []))
        if seed is not None:
            env.set_seed(seed)
        return env


class _BenchmarlFormat(me.Transform):
    """Casts observations and the state to float32 for BenchMARL's models, and flattens nested info for its logger."""

    def setup(self, specs: me.EnvSpecs) -> None:
        outputs = specs.observation_spec
        leaves = outputs.leaves()
        inputs = [*self.observation_keys, *(key for key in leaves if key[0] == "state")]
        self.cast = [key for key in inputs if leaves[key].dtype != torch.float32]
        for key in self.cast:
            outputs[key] = me.Unbounded(leaves[key].shape, device=specs.device)
        self.nested = [key for key in outputs.nodes() if key[-2:-1] == ("info",) and key[:-2] in specs.levels]
        for node in self.nested:
            for key, spec in outputs[node].leaves().items():
                outputs[_flat_key(node, key)] = spec
            del outputs[node]

    def on_observation(self, td: TensorDictBase) -> None:
        for key in self.cast:
            td[key] = td[key].float()
        for node in self.nested:
            for key, value in flatten(td.pop(node)).items():
                td[_flat_key(node, key)] = value


def _flat_key(node: tuple[str, ...], key: tuple[str, ...]) -> tuple[str, ...]:
    return (*node[:-1], ".".join((node[-1], *key)))


def _from_groups(env: Any, name: str) -> Any:
    """Return the spec of `name` in each group that has it, for one env; None if no group does."""
    outputs = env.full_observation_spec_unbatched
    groups = {group: outputs[group] for group in env.group_map if name in outputs[group]}
    parts = {group: Composite({name: spec[name].clone()}, shape=spec.shape) for group, spec in groups.items()}
    return Composite(parts, device=outputs.device) if parts else None


def _check_trainable(specs: me.EnvSpecs, num_envs: int) -> bool:
    """Refuse an env that breaks BenchMARL's conventions, and return whether its actions are continuous."""
    if tuple(specs.batch_size) != (num_envs,):
        raise ValueError(
            f"BenchMARL asked for {num_envs} envs, but the batch is {list(specs.batch_size)}. A factory that builds a "
            "batch must take the parameter num_envs."
        )
    if not specs.groups or any(len(group) > 1 for group in specs.groups):
        raise ValueError(f"BenchMARL needs groups of agents directly under the root, but they are {specs.groups}.")
    for key, spec in specs.reward_spec.leaves().items():
        if spec.shape != (*specs.levels[specs.level_of(key)], 1):
            raise ValueError(f"BenchMARL needs a reward of one number, but {key!r} is {spec}. Add up its parts.")
    actions = specs.action_spec.leaves()
    continuous = all(spec.dtype.is_floating_point for spec in actions.values())
    discrete = all(isinstance(spec, me.Categorical) for spec in actions.values())
    if set(actions) != {(*group, "action") for group in specs.groups} or not (continuous or discrete):
        raise ValueError(f"BenchMARL needs one action for each group, all continuous or all Categorical: {actions}.")
    return continuous
