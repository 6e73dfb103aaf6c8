"""Whether MAPPO reaches its goals, over three seeds.

Training returns lag behind the policy and are noisy, so a goal counts as reached only when the mean over fresh
episodes, in an env with another seed, clears it by two standard errors.
"""

import contextlib
import math
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import marl_envs as me
from benchmarks.timing import Result
from marl_envs import baselines
from marl_envs.cli.training import parse

SEEDS = (0, 1, 2)
CHECK_EVERY = 7_500


def returns(env: me.EnvBase, policy: nn.Module) -> Tensor:
    """The mean return of an agent in each episode, with actions sampled as in training."""
    return me.evaluate(env, policy, episodes=max(400, env.batch_size[0]))["agents", "return"].flatten(1).mean(1)


def games_not_lost(env: me.EnvBase, policy: nn.Module) -> Tensor:
    """1 for each game that the policy's best moves do not lose to random legal ones, in its worse seat."""

    def play_from(seat: int) -> Tensor:
        def both(td: TensorDictBase) -> TensorDictBase:
            action = env.rand_action(td.clone())["agents", "action"]
            action[:, seat] = policy.eval()(td)["agents", "action"][:, seat]
            return td.set(("agents", "action"), action)

        return (me.evaluate(env, both, episodes=1000)["agents", "return"][:, seat].flatten() >= 0).float()

    return min(map(play_from, (0, 1)), key=torch.mean)


def right_answers(env: me.EnvBase, policy: nn.Module) -> Tensor:
    """1 for each cue that an agent recalled."""
    after = env.rollout(100, policy.eval())["next", "agents"]
    return after["reward"][after["terminated"]]


@dataclass(frozen=True)
class Task:
    name: str
    arguments: str
    frames: int
    score: Callable[[me.EnvBase, nn.Module], Tensor]
    goal: float
    worth_checking: float = -math.inf
    """The training return below which no evaluation is spent."""
    stops_early: bool = True
    test_envs: int = 50


@dataclass
class Outcome:
    frames: float = math.inf
    """When the goal was first reached."""
    seconds: float = math.inf
    score: float = math.nan
    """At the end of the run, which for a task that stops early is when the goal was reached."""
    error: float = math.nan


NAVIGATION = Task("navigation", "--env vmas:navigation", 90_000, returns, 2.7, 2.5, stops_early=False, test_envs=1000)
COMPILED = replace(NAVIGATION, name="navigation-compiled", arguments=f"{NAVIGATION.arguments} --compile")
SPREAD = Task("simple_spread", "--env pettingzoo:mpe/simple_spread backend=python", 500_000, returns, -20, -19.8)
TICTACTOE = Task("tictactoe", "--env pettingzoo:classic/tictactoe --entropy 0.2", 90_000, games_not_lost, 0.95)
RECALL = Task("recall-recurrent", "--env tutorials/recall.py:Recall --recurrent", 30_000, right_answers, 0.95)
GUESSING = replace(RECALL, name="recall-feed-forward", arguments="--env tutorials/recall.py:Recall")


def train(task: Task, seed: int) -> Outcome:
    line = f"mappo --no-compile {task.arguments} --frames {task.frames} --seed {seed} --evaluations 0 --device cpu"
    settings = parse(line.split())
    outcome, evaluating = Outcome(), 0.0

    def measure(policy: nn.Module) -> None:
        with torch.no_grad():
            scores = task.score(env, policy)
        policy.train()
        outcome.score, outcome.error = float(scores.mean()), float(scores.std()) / len(scores) ** 0.5

    def stop(policy: nn.Module, point: dict[str, float]) -> bool:
        nonlocal evaluating
        due = not point["frames"] % CHECK_EVERY and point["agents/return"] >= task.worth_checking
        if not due or outcome.frames < math.inf:
            return False
        start = time.monotonic()
        measure(policy)
        if outcome.score - 2 * outcome.error >= task.goal:
            outcome.frames, outcome.seconds = point["frames"], point["seconds"] - evaluating
        evaluating += time.monotonic() - start
        return task.stops_early and outcome.frames < math.inf

    # The plain simulator judges the compiled one too.
    with (
        baselines.make_env(settings, task.test_envs, 1000 + seed) as env,
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(sys.stderr),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("error", ".* goes on uncompiled")  # It would be scored under the wrong name.
        policy = baselines.train(settings, stop=stop, out=folder).train()
        if not task.stops_early or outcome.frames == math.inf:
            measure(policy)
    return outcome


def report(task: Task, outcomes: list[Outcome]) -> Result:
    detail = "; ".join(
        f"seed {seed}: {o.frames:,.0f} frames, {o.seconds:.0f} s, ends at {o.score:.3f} ± {o.error:.3f}"
        for seed, o in zip(SEEDS, outcomes, strict=True)
    )
    slowest = max(outcome.frames for outcome in outcomes) / 1000
    name = f"MAPPO, {task.name}: frames to reach {task.goal:g}, slowest seed"
    return Result(name, slowest, "thousand", at_most=task.frames / 1000, detail=detail)


def run() -> Iterator[Result]:
    scores = {}
    for task in (NAVIGATION, COMPILED, SPREAD, TICTACTOE, RECALL):
        outcomes = [train(task, seed) for seed in SEEDS]
        scores[task] = statistics.mean(outcome.score for outcome in outcomes)
        yield report(task, outcomes)
    detail = f"compiled {scores[COMPILED]:.3f}, plain {scores[NAVIGATION]:.3f}: means of three seeds"
    gap = abs(scores[COMPILED] - scores[NAVIGATION])
    yield Result("MAPPO, navigation: gap in final return when compiled", gap, "", at_most=0.1, detail=detail)
    guesses = [train(GUESSING, seed).score for seed in SEEDS]
    detail = f"{', '.join(f'{score:.3f}' for score in guesses)}; chance is 0.25"
    yield Result("MAPPO, recall without memory: right answers, best seed", max(guesses), "", at_most=0.3, detail=detail)
