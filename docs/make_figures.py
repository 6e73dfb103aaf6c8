"""Draw the README's chart from its table of ratios, and its learning curve from `make bench ARGS=learning`."""

import csv
import re
from pathlib import Path

from matplotlib.figure import Figure

DOCS = Path(__file__).parent
CURVES = DOCS.parent / "runs" / "benchmarks"


def ratios() -> None:
    rows = re.findall(
        r"^\| (.+?) \| (.+?) \| \*\*([\d.]+)(?: to [\d.]+)?x\*\* \|$", (DOCS.parent / "README.md").read_text(), re.M
    )
    figure = Figure(figsize=(8, 0.5 * len(rows) + 0.8), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="speed, as a multiple of the peer's (the low end of each range)")
    labels = [f"{work}\nagainst {peer}".replace("`", "") for work, peer, _ in rows]
    bars = axes.barh(labels, [float(ratio) for *_, ratio in rows])
    axes.bar_label(bars, [f"{ratio}x" for *_, ratio in rows], padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.set_xlim(0.3, 2 * max(float(ratio) for *_, ratio in rows))
    axes.tick_params(axis="y", labelsize=8)
    axes.invert_yaxis()
    figure.savefig(DOCS / "images" / "speed.png", dpi=100)


def learning() -> None:
    figure = Figure(figsize=(4.8, 3.2), layout="constrained")
    axes = figure.add_subplot(
        title="MAPPO on VMAS navigation, three seeds", xlabel="frames", ylabel="return of an agent"
    )
    for name, label, colour in (("navigation", "plain", "C0"), ("navigation-compiled", "compiled", "C1")):
        for seed in range(3):
            with (CURVES / f"{name}-{seed}" / "curve.csv").open() as file:
                points = [(float(row["frames"]), float(row["agents/return"])) for row in csv.DictReader(file)]
            axes.plot(*zip(*points, strict=True), color=colour, linewidth=1, label=None if seed else label)
    axes.legend(loc="lower right")
    figure.savefig(DOCS / "images" / "learning.png", dpi=100)


if __name__ == "__main__":
    ratios()
    learning()
