"""`marl-envs list`."""

from argparse import Namespace

from marl_envs import registry
from marl_envs.cli.output import CommandError, Report, one_line, say


def run(args: Namespace) -> Report:
    ids: list[str] = []
    unavailable: dict[str, str] = {}
    adapters = registry.adapters()
    prefix = args.text.partition(":")[0]
    for adapter in [prefix] if prefix in adapters else adapters:  # Asking an adapter may import its simulator.
        try:
            names: list[str] = getattr(registry.load_adapter(adapter), "available", list)()
        except Exception as error:  # One broken simulator does not hide the others.
            unavailable[adapter] = one_line(error)
            continue
        ids += [f"{adapter}:{name}" for name in names]
        if not names:
            unavailable[adapter] = "it lists no games. Install its simulator, or the extra of that name."
    for adapter, reason in unavailable.items():
        say("note", f"{adapter}: {reason}")
    ids = [each for each in ids if args.text.lower() in each.lower()]
    if args.text and not ids:
        raise CommandError(f"No installed id contains {args.text!r}.")
    return {"ids": ids, "unavailable": unavailable}, "\n".join(ids)
