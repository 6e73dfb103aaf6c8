"""What collecting from PettingZoo games costs, against SuperSuit, TorchRL and a raw loop.

Our side is a `Collector` with its checks on, which also draws random legal actions and stores every frame. The peers
store nothing unless their name says so and, TorchRL apart, get their actions for next to nothing.
"""

import itertools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pettingzoo
from gymnasium import spaces

import marl_envs as me
from benchmarks.timing import Result, race
from marl_envs_adapters import PettingZooEnv

Work = Callable[[], int]


class Idle(pettingzoo.ParallelEnv):
    """Three agents with simple_spread's spaces and its 25 steps, in a game that does nothing."""

    metadata = {"name": "idle", "render_modes": []}  # noqa: RUF012
    render_mode = None

    def __init__(self) -> None:
        self.possible_agents = [f"agent_{index}" for index in range(3)]
        self._observation = np.zeros(18, np.float32)
        self._spaces = spaces.Box(-np.inf, np.inf, (18,), np.float32), spaces.Discrete(5)

    def observation_space(self, agent: str) -> spaces.Space:
        return self._spaces[0]

    def action_space(self, agent: str) -> spaces.Space:
        return self._spaces[1]

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents, self._clock = list(self.possible_agents), 0
        return {agent: self._observation for agent in self.agents}, {agent: {} for agent in self.agents}  # noqa: C420

    def step(self, actions: Any) -> Any:
        self._clock += 1
        agents, over = self.agents, self._clock >= 25
        if over:
            self.agents = []
        return (
            dict.fromkeys(agents, self._observation),
            dict.fromkeys(agents, 0.0),
            dict.fromkeys(agents, False),
            dict.fromkeys(agents, over),
            {agent: {} for agent in agents},
        )


def spread() -> Any:
    import mpe2  # noqa: F401  Importing it registers its games.

    return pettingzoo.make("parallel", "mpe/simple_spread")


def gather() -> Any:
    from magent2.environments.gather import parallel_env

    return parallel_env()


def ours(make: Callable[[], Any], copies: int, steps: int, state: bool | None = None) -> Work:
    env = me.SerialEnv(copies, lambda: PettingZooEnv(make(), state=state))
    env.set_seed(0)
    batches = iter(me.Collector(env, frames_per_batch=copies * steps))
    return lambda: next(batches).numel()


def raw_parallel(make: Callable[[], Any], copies: int, steps: int, state: bool) -> Work:
    games = [make() for _ in range(copies)]
    for seed, game in enumerate(games):
        game.reset(seed=seed)
    agents = games[0].possible_agents
    drawn = np.random.default_rng(0).integers(games[0].action_space(agents[0]).n, size=(997, len(agents)))
    actions = itertools.cycle(drawn.tolist())

    def work() -> int:
        for _ in range(steps):
            for game in games:
                game.step(dict(zip(game.agents, next(actions), strict=False)))
                if state:
                    game.state()
                if not game.agents:
                    game.reset()
                    if state:
                        game.state()
        return copies * steps

    return work


def raw_turns(make: Callable[[], Any], copies: int, steps: int) -> Work:
    """PettingZoo's own loop of `last` and `step`. Like the adapter, it also reads what the waiting players see."""
    games = [make() for _ in range(copies)]
    shares = itertools.cycle(np.random.default_rng(0).random(997).tolist())
    for game in games:
        game.reset()

    def move(game: Any) -> None:
        while True:
            seen, _, terminated, truncated, _ = game.last()
            if not (terminated or truncated):
                break
            game.step(None)
            if not game.agents:
                game.reset()
        mover = game.agent_selection
        for agent in game.agents:
            if agent != mover:
                game.observe(agent)
        (legal,) = seen["action_mask"].nonzero()
        game.step(int(legal[int(next(shares) * len(legal))]))

    def work() -> int:
        for _ in range(steps):
            for game in games:
                move(game)
        return copies * steps

    return work


def raw_storing(make: Callable[[], Any], steps: int) -> Work:
    """One game, whose observations and state are copied into a new batch: the least that a collector has to do."""
    game = make()
    game.reset(seed=0)
    places = {agent: index for index, agent in enumerate(game.possible_agents)}
    shape, rng = game.observation_space(game.agents[0]).shape, np.random.default_rng(0)

    def work() -> int:
        seen = np.zeros((steps, len(places), *shape), np.float32)
        states = np.zeros((steps, *game.state_space.shape), np.float32)
        for step, row in enumerate(seen):
            actions = rng.integers(game.action_space(game.agents[0]).n, size=len(game.agents)).tolist()
            for agent, observation in game.step(dict(zip(game.agents, actions, strict=True)))[0].items():
                row[places[agent]] = observation
            states[step] = game.state()
            if not game.agents:
                game.reset()
        return steps

    return work


def supersuit(make: Callable[[], Any], copies: int, steps: int) -> Work:
    import supersuit

    env = supersuit.concat_vec_envs_v1(supersuit.pettingzoo_env_to_vec_env_v1(make()), copies, base_class="gymnasium")
    env.reset(seed=0)
    actions = np.random.default_rng(0).integers(env.action_space.n, size=(steps, env.num_envs))

    def work() -> int:
        for action in actions:
            env.step(action)
        return copies * steps

    return work


def torchrl(make: Callable[[], Any], copies: int, steps: int, state: bool) -> Work:
    from torchrl.envs import PettingZooWrapper, SerialEnv

    with warnings.catch_warnings(action="ignore"):  # It warns of any PettingZoo but the one that it was tested with.
        env = SerialEnv(copies, lambda: PettingZooWrapper(make(), return_state=state, categorical_actions=True))
        td = env.reset()

    def work() -> int:
        nonlocal td
        for _ in range(steps):
            _, td = env.step_and_maybe_reset(env.rand_action(td))
        return copies * steps

    return work


def _detail(rates: dict[str, float]) -> str:
    return "µs an env step: " + ", ".join(f"{name} {1e6 / rate:,.1f}" for name, rate in rates.items())


def run(clock: Callable[[], float] = time.perf_counter) -> Iterator[Result]:
    rates = race(
        {
            "ours": ours(Idle, 64, 100),
            "raw": raw_parallel(Idle, 64, 100, state=False),
            "SuperSuit": supersuit(Idle, 64, 25),
            "TorchRL": torchrl(Idle, 64, 5, state=False),
        },
        clock=clock,
    )
    for peer, goal in (("SuperSuit", 3), ("TorchRL", 40)):
        name = f"64 copies of a PettingZoo game that does nothing, against {peer}"
        yield Result(name, rates["ours"] / rates[peer], at_least=goal, detail=_detail(rates))

    rates = race(
        {
            "ours": ours(spread, 32, 25),
            "raw": raw_parallel(spread, 32, 25, state=True),
            "SuperSuit (no state)": supersuit(spread, 32, 25),
            "TorchRL": torchrl(spread, 32, 5, state=True),
        },
        rounds=20,
        clock=clock,
    )
    name = "32 copies of mpe/simple_spread, against a raw loop that also reads state()"
    yield Result(name, 100 * rates["ours"] / rates["raw"], "%", at_least=85, detail=_detail(rates))

    # Each turn is one batch, so that all are at the same point of the episode, with as many agents left.
    contenders = {
        "ours": ours(gather, 1, 20),
        "raw": raw_parallel(gather, 1, 20, state=True),
        "raw, storing": raw_storing(gather, 20),
    }
    rates = race(contenders, rounds=72, seconds=0, warm_ups=3, clock=clock)
    name = "magent2/gather (495 agents), against a raw loop that reads the same observations and state()"
    yield Result(name, 100 * rates["ours"] / rates["raw"], "%", at_least=80, detail=_detail(rates))
    name = "magent2/gather, against a raw loop that also stores them once (a batch holds them twice)"
    yield Result(name, 100 * rates["ours"] / rates["raw, storing"], "%", detail=_detail(rates))
    # The adapter builds the state faster than the game does. Without it, what shows is the cost of storing.
    contenders = {"ours": ours(gather, 1, 20, state=False), "raw": raw_parallel(gather, 1, 20, state=False)}
    rates = race(contenders, rounds=22, seconds=0, warm_ups=3, clock=clock)
    name = "magent2/gather without state(), against a raw loop that reads the same observations"
    yield Result(name, 100 * rates["ours"] / rates["raw"], "%", detail=_detail(rates))

    def connect_four() -> Any:
        return pettingzoo.make("aec", "classic/connect_four")

    rates = race({"ours": ours(connect_four, 32, 50), "raw": raw_turns(connect_four, 32, 50)}, rounds=40, clock=clock)
    name = "32 copies of classic/connect_four, against a raw loop that reads the same observations"
    yield Result(name, 100 * rates["ours"] / rates["raw"], "%", at_least=80, detail=_detail(rates))
