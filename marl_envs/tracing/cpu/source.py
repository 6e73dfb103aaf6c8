"""Writes the C++ of a schedule."""

import math
from collections.abc import Sequence
from typing import cast

import torch

from marl_envs.tracing.cpu.compiler import LANES
from marl_envs.tracing.cpu.loops import (
    SELECT,
    Accumulate,
    Array,
    Call,
    Constant,
    Eager,
    Expression,
    Load,
    Loop,
    Outer,
    Product,
    Routine,
    Step,
)
from marl_envs.tracing.cpu.operators import TYPES, literal
from marl_envs.tracing.cpu.schedule import Schedule

_STEPS_IN_A_FUNCTION = 16  # Compile time grows faster than a function's length.
_PARAMETERS = "void* const* __restrict arrays, f32* __restrict scratch, int team"


class Source:
    """`calls` lists, in order, the names of the functions that `text` defines and the operators that torch runs.

    A function takes the addresses of `arrays`, the address of `scratch_size` vectors for each of the `threads`, and
    how many threads may really run. The results do not depend on that last number.
    """

    def __init__(self, schedule: Schedule, arrays: Sequence[Array], batch: int, threads: int) -> None:
        self.calls: list[str | Eager] = []
        strips = [_strip(step) for each in schedule.passes for step in each.tiled]
        self.scratch_size = schedule.scratch_size + max(strips, default=0)
        self._schedule, self._batch, self._threads = schedule, batch, threads
        self._numbers = {array: number for number, array in enumerate(arrays)}
        self._vectors = {*schedule.scratch, *schedule.by_tile}
        self._functions: list[str] = []
        statements: list[str] = []
        for before, tiled in schedule.passes:
            for step in before:
                if isinstance(step, Eager):
                    self._export(statements)
                    self.calls.append(step)
                else:
                    statements.append(self._statement(step))
            statements += [self._pass(tiled)] if tiled else []
        self._export(statements)
        self.text = "\n".join(self._functions)

    def _split(self, statements: list[str], tile: str) -> str:
        """Put the statements into short functions, and return the calls of those."""
        calls = ""
        for start in range(0, len(statements), _STEPS_IN_A_FUNCTION):
            name, body = f"steps_{len(self._functions)}", "\n".join(statements[start : start + _STEPS_IN_A_FUNCTION])
            self._functions.append(f"OUTLINE void {name}({_PARAMETERS}, Tile tile) {{\n{body}\n}}")
            calls += f"{name}(arrays, scratch, team, {tile});\n"
        return calls

    def _export(self, statements: list[str]) -> None:
        if statements:
            name, body = f"run_{len(self.calls)}", self._split(statements, "{}")
            self._functions.append(f'extern "C" void {name}({_PARAMETERS}) {{\n{body}}}')
            self.calls.append(name)
            statements.clear()

    def _pass(self, steps: Sequence[Step]) -> str:
        body, threads = self._split(list(map(self._statement, steps)), "tile"), self._threads
        return (
            f"{{ f32* all = scratch;\n{'#pragma omp parallel for num_threads(team)' * (threads > 1)}\n"
            f"for (int thread = 0; thread < {threads}; thread++) {{\n"
            f"f32* scratch = all + thread * {self.scratch_size};\n"
            f"FOR_TILES({self._batch}, thread, {threads}) {{\n{body}}} }} }}"
        )

    def _statement(self, step: Step) -> str:
        if (flag := self._schedule.only_if.get(step)) is None:
            return self._work(step)
        return "{{ {} if ({}[0]) {{ {} }} }}".format(*self._evaluate(flag), self._work(step))

    def _work(self, step: Step) -> str:
        if isinstance(step, Routine):
            return step.code.format(*map(self._start, (step.target, *step.operands))) + ";"
        if isinstance(step, Product):
            return self._product(step)
        return self._outer(step) if isinstance(step, Outer) else self._loop(cast(Loop, step))

    def _loop(self, step: Loop) -> str:
        *sizes, length = step.value.layout.shape
        if rows := self._rows(step) or self._into_rows(step):
            return rows
        loops = [f"for (int64_t i{dim} = 0; i{dim} < {size}; i{dim}++)" for dim, size in enumerate(sizes)]
        if (
            len(sizes) > 1 and sizes[-1] <= 4 and math.prod(sizes) >= 64
        ):  # A layer's units for a few agents are like this.
            loops[-1] = f"UNROLLED {loops[-1]}"
        outer, inner = loops[: len(loops) - step.reduced], loops[len(loops) - step.reduced :]
        outer += [f"FOR_TILES({length}, 0, 1)"] * (length != self._batch)
        body, value = self._evaluate(step.value)
        combine, identity = step.reduction or ("", "")
        if inner:
            running = self._store(step.target, "total") if step.target.layout.stride(-2) else ""
            body = f"{body} total = {combine.format('total', value)}; {running}"
            body, value = f"auto total = {identity}; {' '.join(inner)} {{ {body} }}", "total"
            if running:
                return f"{' '.join(outer)} {{ {body} }}"
        if isinstance(step, Accumulate):
            body += f" auto at = {self._start(step.target)}{_indexed(step.target, 1)} + tile.thread * LANES;"
            value = f"where(is_new<{min(length, LANES)}>(tile), {value}, {identity})"
            store = f"store<LANES, 1>(at, {combine.format('load<LANES, 1>(at)', value)});"
        else:
            store = self._store(step.target, value)
        return f"{' '.join(outer)} {{ {body} {store} }}"

    def _rows(self, step: Loop) -> str | None:
        """Return faster code for a loop that only copies whole rows: each env's own, or those that an index picks."""
        value, (*sizes, length) = step.value, step.value.layout.shape
        if not (isinstance(value, Load) and value.dtype == torch.float32 and length == self._batch and len(sizes) == 1):
            return None
        if step.reduction or value.array in self._vectors or value.layout.stride(0) != 1 or sizes[0] < LANES:
            return None
        if not value.offsets:
            body, offsets = "", f"lane_numbers() * {value.layout.stride(1)}"
        elif value.layout.stride(1) == value.offsets.layout.stride(0) == 0:
            body, name = self._evaluate(value.offsets)
            offsets = f"{name} * {value.step}"
        else:
            return None
        start = f"{self._start(value)} + tile.lane * {value.layout.stride(1)}"
        return (
            f"{{ {body} gather_rows<{sizes[0]}, {min(length, LANES)}>({start}, {offsets},\n"
            f"[=](int64_t i0, f32 row) ALWAYS {{ {self._store(step.target, 'row')} }}); }}"
        )

    def _into_rows(self, step: Loop) -> str | None:
        """Return faster code for a loop whose target has the batch as its first axis, which stores whole rows."""
        target, (*sizes, length) = step.target, step.value.layout.shape
        count = math.prod(sizes)
        fits = target.dtype == torch.float32 and length == self._batch >= LANES and (count == 2 or count >= LANES)
        if not fits or step.reduction or not target.layout.movedim(-1, 0).is_contiguous():
            return None
        places = " ".join(f"int64_t i{d} = i / {target.layout.stride(d)} % {size};" for d, size in enumerate(sizes))
        body, value = self._evaluate(step.value)
        return (
            f"store_rows<{count}>({self._start(target)} + tile.lane * {count},\n"
            f"[=](int64_t i) ALWAYS {{ {places} {body} return {value}; }});"
        )

    def _product(self, step: Product) -> str:
        weights = step.weights.layout
        sizes = ", ".join(
            map(str, (int(step.bfloat16), *weights.shape, step.target.layout.shape[1], *weights.stride()))
        )
        return (
            f"multiply<{sizes}>({self._start(step.weights)}, scratch + {self._schedule.scratch_size},\n"
            f"{self._function(step.value)},\n"
            f"[=](int64_t i0, int64_t i1, f32 sum) ALWAYS {{ {self._store(step.target, 'sum')} }});"
        )

    def _outer(self, step: Outer) -> str:
        sizes = step.left.layout.shape[0], *step.value.layout.shape[:2], step.span, min(self._batch, LANES)
        sums = f"{self._start(step.target)} + tile.thread * {step.target.layout.stride(0)}"
        return (
            f"add_outer_products<{int(step.bfloat16)}, {', '.join(map(str, sizes))}>({sums},\n"
            f"scratch + {self._schedule.scratch_size}, tile, {self._function(step.left)},\n"
            f"{self._function(step.value)});"
        )

    def _function(self, matrix: Expression) -> str:
        body, value = self._evaluate(matrix)
        return f"[=](int64_t i0, int64_t i1) ALWAYS {{ {body} return {value}; }}"

    def _evaluate(self, expression: Expression) -> tuple[str, str]:
        """Return statements that compute each distinct term of an expression once, and the name of the result."""
        names: dict[str, str] = {}

        def name(term: Expression) -> str:
            if isinstance(term, Constant):
                return literal(term.value, term.dtype)
            if isinstance(term, Call) and term.code == SELECT:
                flag, one, other = term.operands
                lazy = "[&]() ALWAYS {{ {} return {}; }}()".format(*self._evaluate(one))
                code = SELECT.format(name(flag), lazy, name(other))
            elif isinstance(term, Call):
                code = term.code.format(*map(name, term.operands))
            elif term.offsets:
                code = self._through_index(term, term.offsets, name(term.offsets))
            elif term.array in self._vectors:
                code = self._vector(term)
            elif _is_alternate(term):
                code = f"load_alternate({self._start(term)}{_indexed(term, 1)} + tile.lane * 2)"
            else:
                code = f"load{self._suffix(term)}{self._in_memory(term)})"
            return names.setdefault(code, f"x{len(names)}")

        value = name(expression)
        return " ".join(f"auto {name} = {code};" for code, name in names.items()), value

    def _through_index(self, load: Load, offsets: Load, name: str) -> str:
        """Return a read through an index. If every env has the same index, that is a plain load of one vector."""
        shared = offsets.layout.stride(-1) == 0
        if load.array not in self._vectors:
            if shared:
                return f"load{self._suffix(load)}{self._in_memory(load)} + {name}[0] * {load.step})"
            return f"gather{self._in_memory(load)}, {name} * {load.step})"
        first, step, lanes = f"&{self._vector(load)}", load.step // self._batch, min(self._batch, LANES)
        if shared:
            return f"({first})[{name}[0] * {step}]"
        element = "int32_t" if load.dtype.itemsize < 4 else TYPES[load.dtype].element
        return f"gather<{lanes}, 1>(({element}*){first}, {name} * {step * LANES})"

    def _store(self, target: Load, value: str) -> str:
        if target.array in self._vectors:
            return f"{self._vector(target)} = {value};"
        return f"store{self._suffix(target)}{self._in_memory(target)}, {value});"

    def _start(self, load: Load) -> str:
        return f"({TYPES[load.dtype].element}*)arrays[{self._numbers[load.array]}] + {load.layout.storage_offset()}"

    def _suffix(self, load: Load) -> str:
        length, stride = load.layout.shape[-1], load.layout.stride(-1)
        return "" if stride == 0 or length == 1 or (stride == 1 and length >= LANES) else "_lanes"

    def _in_memory(self, load: Load) -> str:
        """Return the template's arguments for a load or a store, and its first argument."""
        length, stride = load.layout.shape[-1], load.layout.stride(-1)
        address = f"{self._start(load)}{_indexed(load, 1)} + tile.lane * {stride}"
        return f"<{min(length, LANES)}, {stride * (length > 1)}>({address}"

    def _vector(self, load: Load) -> str:
        if (size := self._schedule.by_tile.get(load.array)) is not None:
            place = f"(f32*)arrays[{self._numbers[load.array]}] + TILES(tile.lane) * {size}"
        else:
            place = f"scratch + {self._schedule.scratch[load.array]}"
        start = f"({TYPES[load.dtype].vector}*)({place})"
        return f"({start})[{load.layout.storage_offset() // self._batch}{_indexed(load, self._batch)}]"


def _is_alternate(load: Load) -> bool:
    """Return whether a load takes every second float, such as the x of each position."""
    return load.dtype == torch.float32 and load.layout.stride(-1) == 2 and load.layout.shape[-1] >= LANES


def _indexed(load: Load, unit: int) -> str:
    return "".join(f" + i{dim} * {stride // unit}" for dim, stride in enumerate(load.layout.stride()[:-1]) if stride)


def _strip(step: Step) -> int:
    """Return how many vectors of scratch memory a matrix product needs."""
    if isinstance(step, Outer):
        return 3 * (step.left.layout.shape[0] + step.span)
    return 3 * step.value.layout.shape[0] if isinstance(step, Product) else 0
