"""The floor plans. As text, each character is a tile, and 1 and 2 are the floor on which the cooks start."""

TILES = " PXOTDS"
FLOOR, POT, COUNTER, ONIONS, TOMATOES, DISHES, HATCH = range(len(TILES))

LAYOUTS = {
    "cramped_room": """
        XXPXX
        O  2O
        X1  X
        XDXSX""",
    "asymmetric_advantages": """
        XXXXXXXXX
        O XSXOX S
        X   P 1 X
        X2  P   X
        XXXDXDXXX""",
    "coordination_ring": """
        XXXPX
        X 1 P
        D2X X
        O   X
        XOSXX""",
    "forced_coordination": """
        XXXPX
        O X1P
        O2X X
        D X X
        XXXSX""",
    "counter_circuit_o_1order": """
        XXXPPXXX
        X  2   X
        D XXXX S
        X  1   X
        XXXOOXXX""",
}


class Layout:
    """A checked floor plan. Its cells are numbered down each column in turn: `x * height + y`."""

    def __init__(self, grid: str) -> None:
        if not isinstance(grid, str) or not grid.strip():
            raise ValueError(f"grid must be text with a line for each row of the kitchen, got {grid!r}.")
        self.rows = [row.strip() for row in grid.strip().split("\n")]
        self.width, self.height = len(self.rows[0]), len(self.rows)
        if any(len(row) != self.width for row in self.rows):
            raise ValueError(f"The rows of grid must have one length and a tile at each end, got {self.rows}.")
        cells = "".join(map("".join, zip(*self.rows, strict=True)))
        if strange := set(cells) - set("XOPDS12 "):
            raise ValueError(f"grid has {min(strange)!r}. The torch game takes only X, O, P, D, S, 1, 2 and spaces.")
        if missing := set("OPDS") - set(cells):
            raise ValueError(f"grid has no {min(missing)!r}. It needs onions (O), a pot (P), dishes (D) and an S.")
        if cells.count("1") != 1 or cells.count("2") != 1:
            raise ValueError("grid must have one 1 and one 2, where the cooks start.")
        if set(self.rows[0] + self.rows[-1] + cells[: self.height] + cells[-self.height :]) & set("12 "):
            raise ValueError("grid must have no floor and no cook on its border.")
        self.starts = [cells.index(cook) for cook in "12"]
        self.tiles = [FLOOR if cell in "12" else TILES.index(cell) for cell in cells]
