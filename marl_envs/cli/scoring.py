"""`marl-envs eval` and `marl-envs crossplay`."""

import math
from argparse import Namespace
from typing import Any

import torch

from marl_envs import baselines
from marl_envs.baselines import tables
from marl_envs.baselines.algorithms import trainer_of
from marl_envs.baselines.results import means
from marl_envs.cli.output import Report
from marl_envs.registry import parse_options
from marl_envs.video import record


def run(args: Namespace) -> Report:
    return _evaluate(args) if args.command == "eval" else _crossplay(args)


def _evaluate(args: Namespace) -> Report:
    policy: Any = baselines.load(args.run, args.device, env=args.env)
    changes = _given(eval_episodes=args.episodes, eval_actions=args.actions, seed=args.seed)
    settings = policy.settings.replace(options=_options(policy.settings, args), **changes, **_how(args))
    if args.video:
        with baselines.make_test_env(settings, 1) as env:
            policy.train(settings.eval_actions == "sampled")
            record(env, policy, args.video, episodes=3, max_steps=1000, seed=settings.seed + 1000)
    scores = trainer_of(settings.algorithm).evaluate(policy, settings)
    errors = {name: _error(torch.tensor(scores[name])) for name in means(scores)}
    rows = [[name, f"{mean:z.3f}", _text(errors[name])] for name, mean in means(scores).items()]
    game = " ".join([settings.env, *(f"{key}={value}" for key, value in settings.options.items())])
    table = tables.markdown(["Metric", "Mean", "Standard error"], rows)
    text = f"{args.run} on {game}, over {settings.eval_episodes} episodes:\n\n{table}"
    text += f"\nThe video is in {args.video}." if args.video else ""
    result = {"env": settings.env, "options": {key: repr(value) for key, value in settings.options.items()}}
    return result | {"scores": means(scores), "episodes": {name: scores[name] for name in errors}}, text.rstrip()


def _crossplay(args: Namespace) -> Report:
    first = baselines.load_settings(args.runs[0], **_given(env=args.env))
    how = _given(episodes=args.episodes, seed=args.seed, actions=args.actions, env=args.env) | _how(args)
    matrices = baselines.crossplay(args.runs, args.agents, options=_options(first, args), device=args.device, **how)
    parts = []
    for agents, returns in matrices.items():
        cells = [[f"{each.mean():z.3f} ± {_text(_error(each))}".removesuffix(" ± ") for each in row] for row in returns]
        rows = [[f"{number + 1}: {run}", *cells[number]] for number, run in enumerate(args.runs)]
        table = tables.markdown(["Run", *range(1, len(rows) + 1)], rows)
        parts.append(f"The return of {agents}, played by the row's run. The column's run plays the others.\n\n{table}")
    result = {
        "runs": args.runs,
        "returns": {agents: returns.mean(-1).tolist() for agents, returns in matrices.items()},
        "standard_errors": {agents: [[*map(_error, row)] for row in returns] for agents, returns in matrices.items()},
    }
    return result, "\n".join(parts).rstrip()


def _options(settings: baselines.Settings, args: Namespace) -> dict[str, Any]:
    return parse_options(settings.env, args.options)


def _how(args: Namespace) -> dict[str, Any]:
    return _given(eval_steps=args.steps, num_envs=args.num_envs, num_workers=args.num_workers)


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _error(values: torch.Tensor) -> float | None:
    return values.double().std().item() / math.sqrt(len(values)) if len(values) > 1 else None


def _text(error: float | None) -> str:
    return "" if error is None else f"{error:.3f}"
