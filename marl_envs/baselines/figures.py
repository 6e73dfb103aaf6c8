"""Draws learning curves at the size of a paper's page."""

import math
import os
import textwrap
from collections import defaultdict
from collections.abc import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator

from marl_envs.baselines.scores import Curve, interquartile_mean, normalized

_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.xmargin": 0,
    "grid.color": "0.92",
    "lines.linewidth": 1.3,
    "legend.frameon": False,
    "text.parse_math": False,  # A name with dollar signs stays text.
    "text.usetex": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
"""Okabe and Ito's, which colour-blind readers can tell apart. Dashes do the same in grey print."""
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2)))


def curves(curves: Sequence[Curve], published: Mapping[str, float] | None = None, pooled: bool = True) -> Figure:
    """Draw a panel for each task and side, and one for all tasks where they can be `pooled`.

    A line is the interquartile mean over seeds, in its 95% interval. `published` gives a task a level line.
    """
    panels: dict[tuple[str, str, str], dict[str, tuple[np.ndarray, list[np.ndarray]]]] = defaultdict(dict)
    for curve in curves:
        panels[curve.task, "frames", curve.metric][curve.algorithm] = curve.frames, [curve.scores]
    for name, tasks in normalized(curves if pooled else ()).items():
        share = np.linspace(0, 100, tasks[0].shape[1])
        panels[f"{len(tasks)} tasks pooled", "% of the run", "score, scaled from 0 to 1"][name] = share, tasks
    names = sorted({curve.algorithm for curve in curves})
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    rows, width = math.ceil(len(panels) / columns), 3.3 if columns == 1 else 6.75  # One or two columns of text.
    labels = {name: textwrap.fill(name, 45) for name in names}
    longest = max(len(line) for label in labels.values() for line in label.splitlines())
    across = max(1, int(width / (0.6 + 0.07 * longest)))
    legend_lines = math.ceil((len(names) + bool(published)) / across) * max(s.count("\n") + 1 for s in labels.values())

    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, 2.1 * rows + 0.17 * legend_lines + 0.1), layout="constrained")
        handles = {}
        for index, ((title, xlabel, ylabel), lines) in enumerate(panels.items()):
            axes = figure.add_subplot(rows, columns, index + 1, xlabel=xlabel, ylabel=ylabel)
            axes.set_title(_wrapped(title, int(13 * width / columns)))
            for name, (x, tasks) in lines.items():
                number, (mean, low, high) = names.index(name), interquartile_mean(tasks)
                color, dashes = _COLORS[number % len(_COLORS)], _DASHES[number % len(_DASHES)]
                (handles[name],) = axes.plot(x, mean, color=color, linestyle=dashes, marker="o" * (len(x) == 1))
                axes.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)
            if published and title in published:
                handles["published"] = axes.axhline(published[title], color="0.35", linestyle="--", linewidth=0.8)
            axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10], integer=True))
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        shown = sorted(handles, key=lambda name: (name not in labels, name))
        texts = [labels.get(name, name) for name in shown]
        figure.legend([handles[name] for name in shown], texts, loc="outside lower center", ncols=across)
    return figure


def _wrapped(title: str, width: int) -> str:
    """Break a long title after its adapter's name, and then between its options."""
    parts = title.replace(":", ":\n", len(title.split()[0]) > width).splitlines()
    return "\n".join(textwrap.fill(part, width, break_on_hyphens=False) for part in parts)


def save(figure: Figure, path: str | os.PathLike[str]) -> None:
    """Write `path`.pdf, with its fonts embedded, and `path`.png at 300 dots an inch."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure.savefig(f"{path}.pdf", metadata={"CreationDate": None})
        figure.savefig(f"{path}.png", dpi=300)
