"""From an ID on the command line to an env."""

import functools
import inspect
import operator
import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from marl_envs import registry, runners
from marl_envs.cli.output import CommandError
from marl_envs.envs import EnvBase
from marl_envs.runners.copies import built


class Target:
    """A registered game, or a user's `module:factory`, with its options.

    A factory that has a `num_envs` argument batches natively. The envs of any other are batched by a runner.
    """

    def __init__(self, id: str, options: Mapping[str, Any]) -> None:
        self.id, self._options = id, dict(options)
        self._factory: Callable[..., Any] | None = None
        try:
            self.natively_batched: bool = getattr(registry.find_adapter(id)[0], "natively_batched", False)
        except ValueError as unknown:
            if ":" not in id:
                raise
            self._factory = load(id, otherwise=f" {unknown}")
            self._size = _parameters(self._factory).get("num_envs")
            self.natively_batched = self._size is not None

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


def load(reference: str, otherwise: str = "") -> Callable[..., Any]:
    """Return the callable that `module:name` or `path/to/file.py:name` refers to, from the current directory.

    `otherwise` is added to the error if there is no such module.
    """
    module, _, name = reference.rpartition(":")
    folder = Path.cwd()
    if module.endswith(".py"):
        if not Path(module).is_file():
            raise CommandError(f"There is no file {module}.")
        file = Path(module).resolve()
        folder, module = file.parent, file.stem
    elif not all(part.isidentifier() for part in module.split(".")):
        raise CommandError(f"{reference!r} is not module:name.{otherwise}")
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))
    try:
        imported = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # The module is there, and lacks something.
            raise
        raise CommandError(f"There is no module {module!r}, here or installed.{otherwise}") from None
    try:
        found = operator.attrgetter(name)(imported)
    except AttributeError:
        own = [key for key, value in vars(imported).items() if getattr(value, "__module__", None) == module]
        hint = f" It defines {own}." if own else otherwise
        raise CommandError(f"{getattr(imported, '__file__', None) or module} has no {name!r}.{hint}") from None
    if not callable(found):
        raise CommandError(f"{reference} must be a function or a class, got an instance of {type(found).__name__}.")
    return found


def _parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(factory).parameters
    except ValueError:  # Written in C.
        return {}
