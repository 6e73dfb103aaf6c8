"""Builds the env that an ID on the command line names."""

from collections.abc import Mapping

from marl_envs import registry
from marl_envs.cli.output import CommandError
from marl_envs.envs import EnvBase
from marl_envs.factories import Factory


class Target:
    """An id with its options, read from their texts. `options` holds the values, as `make` takes them."""

    def __init__(self, id: str, options: Mapping[str, str]) -> None:
        self.id = id
        adapter = registry.find_adapter(id, "torch" if options.get("backend") == "torch" else None)[0]
        self.natively_batched = getattr(adapter, "natively_batched", False)
        self.takes_batch_size = self.natively_batched or not isinstance(adapter, Factory)
        """False for a factory whose envs come at a batch size of their own choosing."""
        self.options = registry.parse_options(id, options)

    def build(self, num_envs: int | None, num_workers: int, seed: int) -> EnvBase:
        if num_workers and self.natively_batched:
            raise CommandError(f"{self.id} is batched natively and runs in one process. Leave out --num-workers.")
        if num_workers and num_envs is None:
            raise CommandError("--num-workers shares out a batch of envs, so it needs --num-envs.")
        return registry.make(self.id, num_envs, num_workers, seed, **self.options)
