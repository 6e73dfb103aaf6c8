"""Records the random draws of a whole-batch reset and replays them in `reset_at`, to compare the results."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from marl_envs import rng
from marl_envs_adapters.vmas.resets.starts import NotVectorisable
from marl_envs_adapters.vmas.scenario_info import ScenarioInfo
from marl_envs_adapters.vmas.scenario_rng import ScenarioRng

_SIZED = frozenset({"rand", "randn", "rand_like", "randn_like"})
_FILLING = frozenset({"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "randint_like", "cauchy_"})
_DRAWS = _SIZED | _FILLING | {"randint", "randperm", "normal", "bernoulli", "multinomial", "poisson"}
_NOT_PARAMETERS = frozenset({"size", "device", "dtype", "generator", "requires_grad", "out"})


class Draw(NamedTuple):
    """One call for random numbers: its distribution (`law`), the shape that the batch asked for, and one env's values.

    `whole` says that a reset of one env may make this draw for the whole batch.
    """

    law: tuple[Any, ...]
    shape: torch.Size
    row: Tensor
    whole: bool


class ReplayedDraws(TorchFunctionMode):
    """Gives every env the first env's random numbers and keeps them in `draws`. Given a `script`, it replays that.

    It raises `NotVectorisable` if a draw lacks a row for each env, or differs from the script's.
    """

    def __init__(self, info: ScenarioInfo, script: list[Draw] | None = None) -> None:
        super().__init__()
        self._envs, self._distinct, self._script = info.sim.num_envs, info.has_distinct_size(), script
        self._stream = ScenarioRng(1, torch.device(info.sim.device))
        self._watched = info.trial_generators(self._stream)
        self.draws: list[Draw] = []
        self.in_reset = 0  # This many of the draws came before the observations.

    def observing(self) -> None:
        """Note that the reset is over. Observations, and so their noise, are always for the whole batch."""
        self._distinct, self.in_reset = True, len(self.draws)

    def __enter__(self) -> "ReplayedDraws":
        self._before = rng.global_state()
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        if error[0] is not None:
            return
        now = rng.global_state()
        moved = {name for name in self._watched if not rng.same_state(self._before[name], now[name])}
        if moved & {"numpy", "python"}:
            raise NotVectorisable("a reset draws from NumPy's or Python's generator, perhaps once for the whole batch")
        if moved:
            raise NotVectorisable("a reset draws in a way that we cannot follow")
        if self._script is not None and len(self._script) != len(self.draws):
            raise NotVectorisable("a reset of one env draws fewer numbers than a reset of all")

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name not in _DRAWS:
            return func(*args, **kwargs)
        if len(self.draws) > 5000:
            raise NotVectorisable("a reset does not stop drawing on trial")
        with self._stream.installed(self._stream.torch_names):
            result = func(*args, **kwargs)
        law = self._law(name, args, kwargs)
        if self._script is None:
            if name == "randperm" or self._envs not in result.shape:
                raise NotVectorisable(f"a reset of the whole batch makes one draw ({name}) for all of its envs")
            row = result.narrow(result.shape.index(self._envs), 0, 1).clone()
            draw = Draw(law, result.shape, row, self._distinct)
        else:
            if len(self.draws) == len(self._script) or (draw := self._script[len(self.draws)]).law != law:
                raise NotVectorisable("a reset of one env draws from other distributions than a reset of all")
            if result.numel() != draw.row.numel() and not (result.shape == draw.shape and draw.whole):
                raise NotVectorisable("a reset makes a draw that may be one for all envs")
        self.draws.append(draw)
        return result.copy_(draw.row if result.shape == draw.shape else draw.row.reshape(result.shape))

    def _law(self, name: str, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
        given = () if name in _SIZED else args[1:] if name in _FILLING else args
        law: list[Any] = [name.removesuffix("_like")]
        for value in (*given, *(value for key, value in kwargs.items() if key not in _NOT_PARAMETERS)):
            if isinstance(value, Tensor):
                if value.shape[:1] == (self._envs,):
                    if not bool((value == value[:1]).all()):
                        raise NotVectorisable("a reset draws from a distribution that differs between envs")
                    value = value[0]
                law += value.flatten().tolist()
            elif not isinstance(value, tuple | list):
                law.append(value)
        return tuple(law)
