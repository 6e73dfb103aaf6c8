"""`marl-envs check`."""

from argparse import Namespace

from marl_envs.cli.output import CommandError, Report
from marl_envs.cli.targets import Target
from marl_envs.envs import check_env_specs


def run(args: Namespace) -> Report:
    target = Target(args.id, args.options)
    # Only in a batch can the check see whether a partial reset disturbs other envs.
    num_envs = args.num_envs or (max(2, args.num_workers) if target.takes_batch_size or args.num_workers else None)
    with target.build(num_envs, args.num_workers, args.seed) as env:
        result = {"id": args.id, "batch_size": list(env.batch_size), "steps": args.steps}
        try:
            check_env_specs(env, steps=args.steps, seed=args.seed)
        except AssertionError as error:
            faults = str(error).split("\n- ")[1:]
            listed = faults[0] if len(faults) == 1 else " ".join(f"({i}) {each}" for i, each in enumerate(faults, 1))
            failure = CommandError(f"{args.id} fails the check: {listed}", **result, passed=False, faults=faults)
            raise failure from error.__cause__ or error
    text = f"{args.id} passes: {args.steps} steps at batch size {result['batch_size']}."
    return result | {"passed": True, "faults": []}, text
