"""Whether `Collector(compile=True)` always pays: ten varied envs and policies, each beside the plain collector.

`python -m benchmarks.compiled_envs map` times only the cases whose names contain one of the given words.
"""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical, Normal

import marl_envs as me
from benchmarks.fused import Foragers, batches
from benchmarks.timing import Result, race

OBSERVATION, ACTION, HIDDEN = (("agents", name) for name in ("observation", "action", "hidden"))


class Windy(Foragers):
    """A curriculum sets `wind`."""

    wind = 0.0

    def _step(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        self.place += self.wind
        return super()._step(tensordict)


class Sensing(Foragers):
    """Each agent observes its distance from each of 128 beacons."""

    def __init__(self, num_envs: int) -> None:
        super().__init__(num_envs)
        self.observation_spec[OBSERVATION] = me.Unbounded((num_envs, 3, 128))
        self.beacons = torch.rand(128, 2)

    def _observe(self) -> dict[Any, Tensor]:
        return {OBSERVATION: (self.place[:, :, None] - self.beacons).abs().sum(-1)}


class Marking(Foragers):
    """Agents mark their cells in a 32 by 32 map, and are paid for each cell that had no mark."""

    def __init__(self, num_envs: int) -> None:
        super().__init__(num_envs)
        self.map, self.rows = torch.zeros(num_envs, 32, 32), torch.arange(num_envs)[:, None]

    def _reset(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        self.map[tensordict["_reset"][:, 0]] = 0
        return super()._reset(tensordict)

    def _step(self, tensordict: TensorDictBase) -> dict[Any, Tensor]:
        results = super()._step(tensordict)
        x, y = (self.place * 32).long().clamp(0, 31).unbind(-1)
        results["agents", "reward"] = 1 - self.map[self.rows, x, y][..., None]
        self.map[self.rows, x, y] = 1
        return results

    def _state_dict(self) -> dict[str, Any]:
        return super()._state_dict() | {"map": self.map}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        super()._load_state_dict(state)
        self.map = state["map"]


def mlp(*sizes: int) -> nn.Module:
    layers = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), nn.Tanh())]
    return nn.Sequential(*layers[:-1])


def convolution() -> nn.Module:
    """Reads an agent's 128 numbers as two planes of 8 by 8."""
    planes = nn.Flatten(0, 1), nn.Unflatten(1, (2, 8, 8)), nn.Conv2d(2, 8, 3), nn.ReLU(), nn.Flatten()
    return nn.Sequential(*planes, nn.Linear(288, 5), nn.Unflatten(0, (-1, 3)))


def attention() -> nn.Module:
    layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Linear(4, 32), layer, nn.Linear(32, 5))


class Sampling(nn.Module):
    def __init__(self, net: nn.Module, continuous: bool = False) -> None:
        super().__init__()
        self.net, self.continuous = net, continuous

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        out = self.net(td[OBSERVATION])
        td[ACTION] = Normal(out, 0.5).sample().tanh() if self.continuous else Categorical(logits=out).sample()
        return td


class Greedy(nn.Module):
    """QMIX's agent: a GRU, and a random action with probability `epsilon`."""

    def __init__(self, observations: int) -> None:
        super().__init__()
        self.cell, self.head, self.epsilon = nn.GRUCell(observations, 64), nn.Linear(64, 5), 0.5

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        seen = td[OBSERVATION]
        old = td.get(HIDDEN, seen.new_zeros(*seen.shape[:2], 64))
        td["next", *HIDDEN] = new = self.cell(seen.flatten(0, 1), old.flatten(0, 1)).view_as(old)
        best = self.head(new).argmax(-1)
        td[ACTION] = torch.where(torch.rand(best.shape) < self.epsilon, torch.randint_like(best, 5), best)
        return td


class Case(NamedTuple):
    """A batch has `steps` steps, or for None an episode from each env. `change` gives a new number before each."""

    env: Callable[[], me.EnvBase]
    policy: Callable[[], nn.Module]
    steps: int | None
    change: Callable[[me.Collector, float], None] | None = None

    def work(self, compile: bool = True) -> Callable[[], int]:
        torch.manual_seed(0)
        env, numbers = self.env(), itertools.count(1)
        envs = env.batch_size.numel()
        size: Any = {"frames_per_batch": self.steps * envs} if self.steps else {"episodes_per_batch": envs}
        collector = me.Collector(env, self.policy(), seed=0, compile=compile, **size)
        collect = batches(collector)

        def work() -> int:
            if self.change is not None:
                self.change(collector, 0.5 / next(numbers))
            return collect()

        return work


def _blow(collector: me.Collector, number: float) -> None:
    collector.set_attr("wind", number / 100)


def _anneal(collector: me.Collector, number: float) -> None:
    collector.policy.epsilon = number  # type: ignore[union-attr]


def _small() -> nn.Module:
    return Sampling(mlp(4, 64, 64, 5))


CURRICULUM = Case(lambda: Windy(64), _small, 16, _blow)
ANNEALING = Case(
    lambda: me.make("pettingzoo:mpe/simple_spread", num_envs=32, backend="torch"), lambda: Greedy(18), None, _anneal
)
WIDE = Case(lambda: Sensing(1024), lambda: Sampling(mlp(128, 64, 5)), 16)
CASES = {
    "One env, batches of 4 steps": Case(lambda: Foragers(1), _small, 4),
    "16,384 envs": Case(lambda: Foragers(16384), _small, 8),
    "256 envs, a 512-512 MLP": Case(lambda: Foragers(256), lambda: Sampling(mlp(4, 512, 512, 5)), 16),
    "256 envs, a convolution": Case(lambda: Sensing(256), lambda: Sampling(convolution()), 16),
    "128 envs, attention": Case(lambda: Foragers(128), lambda: Sampling(attention()), 32),
    "VMAS navigation, 60 envs, a normal law": Case(
        lambda: me.make("vmas:navigation", num_envs=60, max_steps=100), lambda: Sampling(mlp(18, 64, 2), True), 25
    ),
    "Whole episodes of 32 envs, a GRU, an annealed epsilon": ANNEALING,
    "A curriculum, 64 envs, set_attr every 16 steps": CURRICULUM,
    "1,024 envs that mark a map": Case(lambda: Marking(1024), _small, 32),
    "1,024 envs, wide observations": WIDE,
}


def _speeds(**contenders: Callable[[], int]) -> tuple[float, str]:
    """Return the first contender's speed against the second's, and the figures behind it."""
    speeds = race(contenders, rounds=6, warm_ups=4, clock=time.process_time)
    first, second = speeds.values()
    return first / second, ", ".join(f"{name} {speed:,.0f}" for name, speed in speeds.items()) + " frames a second"


def run(words: Sequence[str] = ("",)) -> Iterator[Result]:
    torch.set_num_threads(1)
    for name, case in CASES.items():
        if not any(word in name for word in words):
            continue
        compiled = case.work()
        ratio, detail = _speeds(compiled=compiled, plain=case.work(compile=False))
        yield Result(f"{name}: against the plain collector", ratio, at_least=1, detail=detail)
        if case.change is not None:
            ratio, detail = _speeds(steady=case._replace(change=None).work(), changing=compiled)
            yield Result("The same: its time against a steady run's", ratio, at_most=1.2, detail=detail)
        if case is WIDE:
            ratio, detail = _speeds(more=case._replace(env=lambda: Sensing(1040)).work(), these=compiled)
            yield Result("The same: a frame's time against that of 1,040 envs", ratio, at_most=1.1, detail=detail)


if __name__ == "__main__":
    for result in run(sys.argv[1:] or ("",)):
        print(result, flush=True)
