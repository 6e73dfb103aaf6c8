"""`marl-envs record`."""

import re
from argparse import Namespace

from marl_envs.cli.output import Report
from marl_envs.cli.targets import Target
from marl_envs.factories import load
from marl_envs.video import record


def run(args: Namespace) -> Report:
    path = args.output or re.split(r"[:/\\]", args.id)[-1].removesuffix(".py") + ".gif"
    policy = None if args.policy is None else load(args.policy)
    settings = {name: getattr(args, name) for name in ("index", "episodes", "fps", "max_size")}
    with Target(args.id, args.options).build(args.num_envs, args.num_workers, args.seed) as env:
        pictures = record(env, policy, path, max_steps=args.steps, **settings)
    return {"id": args.id, "path": path, "pictures": pictures}, f"Wrote {pictures} pictures to {path}."
