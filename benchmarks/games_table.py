"""Write docs/games.md by building and playing every installed game: `python -m benchmarks.games_table`."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path

from benchmarks import pettingzoo_table, suites_table, vmas_coverage, vmas_table

PAGE = Path(__file__).parents[1] / "docs" / "games.md"


def table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    lines = [list(header), *([cell.replace("|", r"\|") for cell in row] for row in rows)]
    lines.insert(1, ["---"] * len(lines[0]))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def pettingzoo_section() -> str:
    rows = ([f"`{row['id']}`", row["api"], row["groups"], row["limits"]] for row in pettingzoo_table.rows())
    return (
        f"## PettingZoo {version('pettingzoo')}, mpe2 {version('mpe2')} and magent2 {version('magent2')}\n\n"
        "The Atari games need ROMs, and have not been run. See [the adapter's page](pettingzoo.md).\n\n"
        + table(["Id", "Kind", "Groups: observation -> action", "Limits and corrections"], rows)
    )


def suites_section() -> str:
    packages = [f"{name} {version(name)}" for name in ("lbforaging", "rware", "gymnasium-robotics", "overcooked-ai")]
    rows = ([f"`{row['id']}`", row["groups"], row["state"], row["reward"]] for row in suites_table.rows())
    return (
        f"## Benchmark suites: {', '.join(packages)}\n\n"
        "Other sizes and layouts can be named too; see [their page](suites.md), which also has SMAC's maps. "
        f"`mamujoco:CoupledHalfCheetah-1p1` fails inside its package under MuJoCo {version('mujoco')}.\n\n"
        + table(["Id", "Groups: observation -> action", "State", "Reward"], rows)
        + "\n\n"
        + table(["Suite", "What the adapter corrects"], suites_table.CORRECTIONS.items())
    )


def smax_section() -> str:
    rows = ([f"`{row['id']}`", row["groups"], row["state"], row["reward"]] for row in suites_table.rows(["smax"]))
    return (
        "## SMAX\n\nThese battles are [written in torch](torch-games.md#smax), and need no other package.\n\n"
        + table(["Id", "Groups: observation -> action", "State", "Reward"], rows)
    )


def vmas_section() -> str:
    reasons, found = vmas_coverage.reasons(), list(vmas_table.rows())
    compiling = list(reasons.values()).count(None)
    rows = []
    for row in found:
        resets = f"`{row['resets']}`" + (f": {row['why']}" if row["why"] else "")
        reason = reasons[row["id"].removeprefix("vmas:")]
        rows.append(
            [
                f"`{row['id']}`",
                row["groups"],
                resets,
                f"no: {reason}" if reason else "yes",
                row["limits"],
            ]
        )
    return (
        f"## VMAS {version('vmas')}\n\n"
        f"[Partial resets](vmas.md) leave the other envs as they were in all {len(found)} scenarios, and {compiling} "
        "[compile](compiling.md).\n\n"
        + table(["Id", "Groups: observation -> action", "Partial resets", "Compiles", "Limits and corrections"], rows)
    )


if __name__ == "__main__":
    intro = "# Games\n\nEach game below was built with its default options and passed `check_env_specs`."
    intro += "\n`make table` writes this page. A group is shown as its name, its number of agents, and one agent's"
    intro += '\nobservation shape and action. "Corrected" marks a fault of the raw game that the adapter repairs.'
    PAGE.write_text("\n\n".join([intro, pettingzoo_section(), suites_section(), smax_section(), vmas_section()]) + "\n")
