"""Builds the env that an ID on the command line names."""

import contextlib
import warnings
from collections.abc import Mapping
from inspect import Parameter

from marl_envs import registry
from marl_envs.cli.options import is_bare_text, option_value
from marl_envs.cli.output import CommandError
from marl_envs.envs import EnvBase
from marl_envs.factories import Factory
from marl_envs.options import parameters, simulator_options


class Target:
    """An id with its options, read from their texts. `options` holds the values, as `make` takes them."""

    def __init__(self, id: str, options: Mapping[str, str]) -> None:
        self.id = id
        adapter = registry.find_adapter(id, "torch" if options.get("backend") == "torch" else None)[0]
        declared, self.natively_batched = parameters(adapter), getattr(adapter, "natively_batched", False)
        self.takes_batch_size = self.natively_batched or not isinstance(adapter, Factory)
        """False for a factory whose envs come at a batch size of their own choosing."""
        # A word such as `no` is text or a boolean depending on the option's type, which only a built game reveals.
        unknown_words = {key for key, text in options.items() if key not in declared and is_bare_text(text)}
        self.options = {
            key: option_value(key, text, declared.get(key)) for key, text in options.items() if key not in unknown_words
        }
        if unknown_words:
            declared = self._simulator_options()
            self.options |= {key: option_value(key, options[key], declared.get(key)) for key in sorted(unknown_words)}

    def build(self, num_envs: int | None, num_workers: int, seed: int) -> EnvBase:
        if num_workers and self.natively_batched:
            raise CommandError(f"{self.id} is batched natively and runs in one process. Leave out --num-workers.")
        if num_workers and num_envs is None:
            raise CommandError("--num-workers shares out a batch of envs, so it needs --num-envs.")
        return registry.make(self.id, num_envs, num_workers, seed, **self.options)

    def _simulator_options(self) -> dict[str, Parameter]:
        # This build may fail for lack of an option. The real build reports any other failure or warning.
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), self.build(None, 0, 0) as env:
            return simulator_options(env)
        return {}
