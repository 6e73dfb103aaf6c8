"""Lays a table out as Markdown, CSV or LaTeX. Whatever a cell holds stays text."""

import io
import re
from collections.abc import Sequence
from csv import writer

Cells = Sequence[object]

_LATEX = str.maketrans(
    {sign: "\\" + sign for sign in "&%$#_{}"}
    | {sign: f"{{{sign}}}" for sign in "[]*"}  # At the start of a row, these would be arguments of the `\\` before.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", '"': r"\texttt{\char34}", "`": r"\textasciigrave{}"}
)
_NUMBERS = re.compile(r"-?\d[\d,.]*(( to | ± | )-?\d[\d,.]*)*")


def markdown(header: Cells, rows: Sequence[Cells]) -> str:
    """Pad the columns, so that the table also reads well in a terminal."""
    # An underscore inside a word is no markup.
    markup = re.compile(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])")
    cells = [[markup.sub(r"\\\g<0>", _line(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in cells)


def csv(header: Cells, rows: Sequence[Cells]) -> str:
    """Write numbers in full. Text that a spreadsheet would run as a formula gets an apostrophe in front."""

    def guarded(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple("=+-@")) else cell

    writer(text := io.StringIO(), lineterminator="\n").writerows(map(guarded, row) for row in (header, *rows))
    return text.getvalue()


def latex(header: Cells, rows: Sequence[Cells]) -> str:
    """Return a `tabular` for the package booktabs, with its columns of numbers set to the right."""

    def escaped(cell: object) -> str:
        if _NUMBERS.fullmatch(text := _line(cell)):
            return text.replace("-", "$-$").replace("±", r"$\pm$")
        return re.sub(r"-(?=-)", "-{}", text.translate(_LATEX))  # Two hyphens would join into a dash.

    columns = [[_line(row[index]) for row in rows] for index in range(len(header))]
    aligned = "".join("r" if all(_NUMBERS.fullmatch(cell) for cell in cells if cell) else "l" for cells in columns)
    first, *others = (" & ".join(map(escaped, row)) + r" \\" for row in (header, *rows))
    lines = [rf"\begin{{tabular}}{{{aligned}}}", r"\toprule", first, r"\midrule", *others, r"\bottomrule"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def _line(cell: object) -> str:
    return " ".join(str(cell).split())
