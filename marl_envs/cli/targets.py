"""Builds the env that an ID on the command line names."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

from marl_envs import registry, runners
from marl_envs.cli.loading import call, load
from marl_envs.cli.options import is_bare_text, option_value
from marl_envs.cli.output import CommandError
from marl_envs.envs import EnvBase
from marl_envs.options import parameters, simulator_options
from marl_envs.runners.copies import built


class Target:
    """A registered game, or a user's `module:factory`, with its options.

    A factory that has a `num_envs` argument batches natively. The envs of any other are batched by a runner.
    """

    def __init__(self, id: str, options: Mapping[str, str]) -> None:
        self.id = id
        self._factory: Callable[..., Any] | None = None
        try:
            adapter = registry.find_adapter(id, "torch" if options.get("backend") == "torch" else None)[0]
        except ValueError as unknown:
            if ":" not in id:
                raise
            declared = parameters(load(id, otherwise=f" {unknown}"))
            self._factory, self._size = functools.partial(call, id), declared.get("num_envs")
            self.natively_batched = self._size is not None
        else:
            declared, self.natively_batched = parameters(adapter), getattr(adapter, "natively_batched", False)
        # A word such as `no` is text or a boolean depending on the option's type, which only a built game reveals.
        unknown_words = {key for key, text in options.items() if key not in declared and is_bare_text(text)}
        self._options = {
            key: option_value(key, text, declared.get(key)) for key, text in options.items() if key not in unknown_words
        }
        if unknown_words:
            declared = self._simulator_options()
            self._options |= {key: option_value(key, options[key], declared.get(key)) for key in sorted(unknown_words)}

    @property
    def takes_batch_size(self) -> bool:
        """False for a factory whose envs come at a batch size of their own choosing."""
        return self._factory is None or self.natively_batched

    def build(self, num_envs: int | None, num_workers: int, seed: int) -> EnvBase:
        if num_workers and self.natively_batched:
            raise CommandError(f"{self.id} is batched natively and runs in one process. Leave out --num-workers.")
        if num_workers and num_envs is None:
            raise CommandError("--num-workers shares out a batch of envs, so it needs --num-envs.")
        if self._factory is None:
            return registry.make(self.id, num_envs, num_workers, seed, **self._options)
        factory = functools.partial(self._factory, **self._options)
        if self._size is not None:
            sized = num_envs is not None or self._size.default is self._size.empty
            env = built(functools.partial(factory, num_envs=num_envs or 1) if sized else factory)
        elif num_envs is None:
            env = built(factory)
        elif num_workers:
            env = runners.ParallelEnv(num_envs, factory, min(num_workers, num_envs))
        else:
            env = runners.SerialEnv(num_envs, factory)
        env.set_seed(seed)
        return env

    def _simulator_options(self) -> dict[str, Parameter]:
        # This build may fail for lack of an option. The real build reports any other failure or warning.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), self.build(None, 0, 0) as env:
            return simulator_options(env)
        return {}
