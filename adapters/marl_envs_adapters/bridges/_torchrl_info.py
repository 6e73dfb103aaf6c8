"""Info keys that an env gains after TorchRL has read its specs."""

import warnings

from tensordict import TensorDictBase

import marl_envs as me
from marl_envs.leaves import Key, flatten


class DeclaredInfo:
    """Compares an env's info with the `specs` that TorchRL was given.

    TorchRL stacks only steps that have the same keys, so a new key is held back until the specs are declared again.
    """

    def __init__(self, specs: me.EnvSpecs) -> None:
        self._nodes = [(*level, "info") for level in specs.levels]
        self._dtypes = {key: spec.dtype for key, spec in specs.observation_spec.leaves().items()}
        self._declared_nodes = set(specs.observation_spec.nodes())
        self.changed: set[Key] = set()

    def hold_back_new_keys(self, data: TensorDictBase) -> None:
        """Remove the undeclared info keys from `data`. Values of a wider dtype stay as they are."""
        for node in self._nodes:
            if not isinstance(info := data.get(node, None), TensorDictBase):
                continue
            for name, value in flatten(info).items():
                key = (*node, *name)
                if self._dtypes.get(key) == value.dtype:
                    continue
                self._report(key, value.dtype)
                if key not in self._dtypes:
                    prefixes = (key[:depth] for depth in range(1, len(key) + 1))
                    data.pop(next(prefix for prefix in prefixes if prefix not in self._declared_nodes), None)

    def _report(self, key: Key, dtype: object) -> None:
        if key not in self.changed:
            self.changed.add(key)
            change = f"has widened to {dtype}" if key in self._dtypes else "is new"
            warnings.warn(
                f"The info {key!r} {change}. The bridge declares it at the next reset of the whole batch, but "
                "TorchRL's collectors and runners keep the keys and dtypes that they were built with. Declare it "
                "with the adapter's info_spec=, play an episode before building them, or use marl_envs.Collector.",
                stacklevel=2,
            )
