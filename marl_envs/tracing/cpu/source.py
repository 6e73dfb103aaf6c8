"""Writes the C++ of a schedule."""

from collections.abc import Sequence

from marl_envs.tracing.cpu.loops import Array, Call, Constant, Eager, Expression, Load, Loop, Product, Routine, terms
from marl_envs.tracing.cpu.operators import TYPES, literal
from marl_envs.tracing.cpu.schedule import Schedule

_STEPS_IN_A_FUNCTION = 16  # compile time grows faster than a function's length
_WORK_FOR_A_THREAD = 2**18  # vector operations; fewer do not pay for waking it
_PARAMETERS = "void* const* arrays, f32* scratch"


class Source:
    """`text` defines a function for each name in `calls`, which are to be taken in turn with the eager steps there.

    Each takes the addresses of `arrays`, the scratch memory, and a number of threads.
    """

    def __init__(self, schedule: Schedule, arrays: Sequence[Array], batch: int, lanes: int) -> None:
        self.calls: list[str | Eager] = []
        self.threads = 1
        """The most that it has a use for. Each needs `scratch_size` vectors."""
        depths = [step.weights.layout.shape[1] for each in schedule.passes for step in each.tiled if type(step) is Product]
        self.scratch_size = schedule.scratch_size + 3 * max(depths, default=0)
        self._schedule, self._batch, self._lanes = schedule, batch, lanes
        self._numbers = {array: number for number, array in enumerate(arrays)}
        self._functions: list[str] = []
        statements: list[str] = []
        for before, tiled in schedule.passes:
            for step in before:
                if isinstance(step, Eager):
                    self._export(statements)
                    self.calls.append(step)
                else:
                    statements.append(self._routine(step) if isinstance(step, Routine) else self._loop(step))  # type: ignore[arg-type]
            statements += [self._pass(tiled)] if tiled else []
        self._export(statements)
        self.text = "\n".join(self._functions)

    def _split(self, statements: list[str], parameter: str) -> str:
        """Put the statements into short functions, and return the calls of those."""
        calls = ""
        for start in range(0, len(statements), _STEPS_IN_A_FUNCTION):
            name, body = f"steps_{len(self._functions)}", "\n".join(statements[start : start + _STEPS_IN_A_FUNCTION])
            self._functions.append(f"OUTLINE void {name}({_PARAMETERS}, int64_t {parameter}) {{\n{body}\n}}")
            calls += f"{name}(arrays, scratch, {parameter});\n"
        return calls

    def _export(self, statements: list[str]) -> None:
        if statements:
            name, body = f"run_{len(self.calls)}", self._split(statements, "threads")
            self._functions.append(f'extern "C" void {name}({_PARAMETERS}, int64_t threads) {{\n{body}}}')
            self.calls.append(name)
            statements.clear()

    def _pass(self, steps: list[Loop | Product]) -> str:
        body = self._split([self._loop(s) if isinstance(s, Loop) else self._product(s) for s in steps], "lane")
        tiles = -(-self._batch // self._lanes)
        threads = min(tiles, sum(map(_work, steps)) // self._lanes // _WORK_FOR_A_THREAD)
        self.threads = max(self.threads, threads)
        if threads < 2:
            return f"{self._across(self._batch, '0', tiles)}\n{body}}}"
        return (
            f"{{ int64_t count = threads < {threads} ? threads : {threads}; f32* all = scratch;\n"
            "#pragma omp parallel for num_threads(count) if(count > 1)\n"
            f"for (int64_t part = 0; part < count; part++) {{ f32* scratch = all + part * {self.scratch_size};\n"
            f"{self._across(self._batch, f'part * {tiles} / count', f'(part + 1) * {tiles} / count')}\n{body}}} }} }}"
        )

    def _across(self, length: int, start: object, stop: object) -> str:
        """Open a loop over tiles. The last one overlaps the one before it, rather than being short."""
        last = max(0, length - self._lanes)
        return (
            f"for (int64_t tile = {start}; tile < {stop}; tile++) "
            f"{{ int64_t lane = tile * LANES < {last} ? tile * LANES : {last};"
        )

    def _loop(self, step: Loop) -> str:
        *sizes, length = step.value.layout.shape
        loops = [f"for (int64_t i{dim} = 0; i{dim} < {size}; i{dim}++)" for dim, size in enumerate(sizes)]
        outer, inner = loops[: len(loops) - step.reduced], loops[len(loops) - step.reduced :]
        outer.append("{" if length == self._batch else self._across(length, 0, -(-length // self._lanes)))
        body, value = self._evaluate(step.value)
        if step.identity and inner:
            start = f"auto total = {literal(step.identity.value, step.identity.dtype)};"
            body = f"{start} {' '.join(inner)} {{ {body} total = {step.combine.format('total', value)}; }}"
            value = "total"
        return f"{' '.join(outer)} {body} {self._store(step.target, value)} }}"

    def _product(self, step: Product) -> str:
        (rows, depth), strides = step.weights.layout.shape, step.weights.layout.stride()
        sizes = ", ".join(map(str, (rows, depth, step.target.layout.shape[1], *strides)))
        body, value = self._evaluate(step.value)
        return (
            f"multiply<{sizes}>({self._start(step.weights)}, scratch + {self._schedule.scratch_size},\n"
            f"  [=](int64_t i0, int64_t i1) __attribute__((always_inline)) {{ {body} return {value}; }},\n"
            f"  [=](int64_t i0, int64_t i1, f32 sum) __attribute__((always_inline)) {{ {self._store(step.target, 'sum')} }});"
        )

    def _routine(self, step: Routine) -> str:
        return step.code.format(*map(self._start, (step.target, *step.operands))) + ";"

    def _evaluate(self, expression: Expression) -> tuple[str, str]:
        """Return statements that compute an expression, each distinct term once, and the name of its value."""
        names: dict[str, str] = {}

        def name(term: Expression) -> str:
            if isinstance(term, Constant):
                return literal(term.value, term.dtype)
            if isinstance(term, Call):
                code = term.code.format(*map(name, term.operands))
            elif term.array in self._schedule.scratch:
                code = self._in_scratch(term)
            elif term.offsets:
                code = f"gather{self._in_memory(term)}, {name(term.offsets)})"
            else:
                code = f"load{self._suffix(term)}{self._in_memory(term)})"
            return names.setdefault(code, f"x{len(names)}")

        value = name(expression)
        return " ".join(f"auto {name} = {code};" for code, name in names.items()), value

    def _store(self, target: Load, value: str) -> str:
        if target.array in self._schedule.scratch:
            return f"{self._in_scratch(target)} = {value};"
        return f"store{self._suffix(target)}{self._in_memory(target)}, {value});"

    def _start(self, load: Load) -> str:
        return f"({TYPES[load.dtype].element}*)arrays[{self._numbers[load.array]}] + {load.layout.storage_offset()}"

    def _suffix(self, load: Load) -> str:
        length, stride = load.layout.shape[-1], load.layout.stride(-1)
        return "" if stride == 0 or length == 1 or (stride == 1 and length >= self._lanes) else "_lanes"

    def _in_memory(self, load: Load) -> str:
        """Return the template's arguments for a load or a store, and its first argument."""
        length, stride = load.layout.shape[-1], load.layout.stride(-1)
        address = f"{self._start(load)}{_indexed(load, 1)} + lane * {stride}"
        return f"<{min(length, self._lanes)}, {stride * (length > 1)}>({address}"

    def _in_scratch(self, load: Load) -> str:
        start = f"({TYPES[load.dtype].vector}*)(scratch + {self._schedule.scratch[load.array]})"
        return f"({start})[{load.layout.storage_offset() // self._batch}{_indexed(load, self._batch)}]"


def _indexed(load: Load, unit: int) -> str:
    return "".join(f" + i{dim} * {stride // unit}" for dim, stride in enumerate(load.layout.stride()[:-1]) if stride)


def _work(step: Loop | Product) -> int:
    products = step.weights.layout.shape[0] if isinstance(step, Product) else 0
    return step.value.layout.numel() * (len(list(terms(step.value))) + products)
