"""The CPU's generated code gives what torch gives: for each operator, at the edges of its range, and in any tile."""

import functools
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from marl_envs.tracing import cache, internals, kernels
from marl_envs.tracing.cpu import compiler, lowering, transpose
from marl_envs.tracing.cpu.transpose import copy_steps
from marl_envs.tracing.recorder import Recorder
from tests.adapters.vmas.compiled.test_graph import OPERATIONS

EDGES = [
    0.0,
    -0.0,
    0.5,
    -0.5,
    1.0,
    -1.0,
    1.5,
    2.5,
    -3.0,
    0.3,
    7.0,
    30.0,
    -30.0,
    1e-30,
    1e30,
    math.inf,
    -math.inf,
    math.nan,
]


def check(functions, *inputs, tolerance=1e-5):
    """Record on shuffled inputs, run on the real ones and compare. Return the operators that were left to torch."""
    examples = [each.flatten()[torch.randperm(each.numel())].view(each.shape) for each in inputs]
    recorder = Recorder(examples, len(inputs[0]), torch.device("cpu"))
    with internals.Intercept(recorder.run):
        results = [function(*examples) for function in functions.values()]
    assert recorder.refusal is None, recorder.refusal
    parts = kernels.partition([recorder.graph.plain(recorder.read(result)) for result in results])
    library = kernels.Library(kernels.compiled, len(inputs[0]), torch.device("cpu"))
    library.build(parts)
    kernel, given = library.link(parts), {node: inputs[i] for i, (node, _, _) in recorder.inputs.items()}
    for _ in range(2):  # Nothing may be left over from a run.
        outputs = kernel([given[node] for node in kernel.inputs])
    for (name, function), got in zip(functions.items(), outputs, strict=True):
        close = {"atol": tolerance, "rtol": tolerance} if got.is_floating_point() else {}
        torch.testing.assert_close(got, function(*inputs), equal_nan=True, msg=f"{name}: {{}}".format, **close)
    return library.torch_operators


def pairs(values, dtype):
    return [each.contiguous() for each in torch.meshgrid([torch.tensor(values, dtype=dtype)] * 2, indexing="ij")]


def by_name(unary, binary):
    functions = {name: lambda a, b, name=name: getattr(torch, name)(a) for name in unary.split()}
    return functions | {name: getattr(torch, name) for name in binary.split()}


ANY_NUMBER = by_name(
    "neg abs sign relu isnan isinf logical_not square clone",
    "add sub mul div rsub lt le gt ge eq ne maximum minimum logical_and logical_or logical_xor",
) | {
    "alpha": lambda a, b: torch.sub(a, b, alpha=2) + torch.add(a, 3, alpha=2),
    "scalars": lambda a, b: (3 - a) * 2 + (b > 0.5) + (a == 1) + b / 4,
    "clamp": lambda a, b: a.clamp(-1, 2) + a.clamp(min=0) + b.clamp(max=1),
    "clamp by tensors": lambda a, b: a.clamp(b, b + 1),
    "where": lambda a, b: torch.where(a > b, a, 2),
    "remainder": lambda a, b: a % 3,
    "cube": lambda a, b: a**3,
    "reductions": lambda a, b: torch.stack([a[:, :9].amax(1), b.amin(1), b[:, :9].sum(1), a.any(1), b.all(1)]),
    "across envs": lambda a, b: torch.stack([b.amax(0), a[:9].amin(0), (a > b).sum(0), (a > 7).any(0), b.all(0)]),
    "casts": lambda a, b: a.bool() + b.float() + a.double(),
}


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_floats(dtype):
    functions = ANY_NUMBER | by_name(
        "sqrt rsqrt reciprocal exp expm1 log log1p erf sin cos asin acos atan tanh sigmoid floor ceil trunc round",
        "atan2 pow logaddexp",
    )
    functions |= {name: lambda a, b, name=name: getattr(F, name)(a) for name in ("softplus", "elu", "leaky_relu")}
    functions |= {
        "bounded": lambda a, b: F.silu(a := F.hardtanh(a, -4, 4)) + F.gelu(a) + a.tan() + a.lerp(b.tanh(), 0.25),
        "powers": lambda a, b: torch.stack([a**0.5, a**-0.5, a**-1, a**1.5, 2**a]),
        "signed remainder": lambda a, b: torch.stack([a.clamp(-9, 9) % b, a.clamp(-9, 9).fmod(b), a.clamp(-9, 9) % -2]),
        "nan_to_num": lambda a, b: torch.stack([a.nan_to_num(), a.nan_to_num(1, 2, 3)]),
        "whole": lambda a, b: a.nan_to_num(0, 0, 0).clamp(-99, 99).long(),
        "norm": lambda a, b: b[:, :13].norm(dim=1) + a.mean(1),
        "logsumexp": lambda a, b: torch.stack([a, b], -1).float().logsumexp(-1),
        "first": lambda a, b: torch.stack([a, b, a], -1).float().min(-1).indices,
    }
    assert check(functions, *pairs(EDGES, dtype)) == set()


@pytest.mark.parametrize(
    "dtype", [torch.int64, *(pytest.param(x, marks=pytest.mark.slow) for x in (torch.int32, torch.int16, torch.uint8))]
)
def test_integers(dtype):
    functions = ANY_NUMBER | by_name("bitwise_not", "bitwise_and bitwise_or bitwise_xor")
    functions |= {
        "floor": lambda a, b: a // 3,
        "trunc": lambda a, b: a.div(3, rounding_mode="trunc"),
        "by a tensor": lambda a, b: torch.stack([a // (b := b + (b == 0)), a % b, a.fmod(b), 7 % b]),
        "shifts": lambda a, b: torch.stack([a << b, a >> b, a << 3, a >> 1]),
        "cumsum": lambda a, b: a.cumsum(0) + (b > 0).cumsum(1) + b.cumsum(1, dtype=dtype) + a.cumsum(0, dtype=dtype),
        "out of range": lambda a, b: torch.stack([a == -1, a < 300, a + 200 > b, a.to(torch.int8) > 0]),
        "first": lambda a, b: (a * b).argmax(1) + 20 * (a - b).min(1).indices,
        "masks": lambda a, b: ((a > 0) + (b > 0)) * ~(a > b) ^ ((a > 1) == (b > 1)),
    }
    if not dtype.is_signed:  # The next test covers a negative bound.
        functions["clamp"] = lambda a, b: a.clamp(1, 2) + a.clamp(min=0) + b.clamp(max=1)
    values = [0, 1, -1, 2, 3, -3, -4, 7, 100, torch.iinfo(dtype).max, torch.iinfo(dtype).min + 1]
    assert check(functions, *(each.to(dtype) for each in pairs(values, torch.int64))) == set()


@pytest.mark.slow
def test_a_bound_outside_the_dtypes_range_is_left_to_torch():
    """Under torch 2.13 such a bound wraps around, and under torch 2.16 it has no effect."""
    functions = {"both": lambda a, b: a.clamp(-1, 2) + b, "low": lambda a, b: a.clamp_min(-3) + b}
    assert check(functions, *pairs([0, 1, 5, 255], torch.uint8)) == {"clamp", "clamp_min"}


def test_what_has_no_loop_is_left_to_torch():
    functions = {
        "half": lambda a, b: torch.cat([a.half() * 2, b.half()], 1).float() + 1,
        "options": lambda a, b: (a / 7).round(decimals=1) + F.gelu(b / 7, approximate="tanh"),
        "some of several": lambda a, b: torch.ops.aten.convolution_backward(
            a[None, None] / 9,
            b[None, None] / 9,
            torch.ones(1, 1, 1, 1),
            [1],
            [1],
            [0],
            [1],
            False,
            [0],
            1,
            [False, True, True],
        )[2],
        "several": lambda a, b: (a - b).topk(2, 1).values,
    }
    left = check(functions, *pairs([0, 1, -2, 5, 9], torch.int64))
    assert left == {"convert_element_type", "mul", "round", "gelu", "topk", "convolution_backward"}


def put(x, key, values, accumulate=False):
    x = x.clone()
    if accumulate:
        return x.index_put_(key, values, accumulate=True)
    x[key] = values
    return x


def rows(x):
    return torch.arange(len(x))[:, None]


# Each takes a grid [envs, 5, 6, 2], scores [envs, 3, 20] and places [envs, 3], which are from -5 to 4.
GAME = {
    "best": lambda grid, x, at: torch.stack([x.argmax(-1), x.argmin(2), x.long().argmax(-1), (x > 0).max(-1).indices]),
    "best of all": lambda grid, x, at: x.argmax() + x.min(0).indices + x.max(1, keepdim=True).values,
    "softmax": lambda grid, x, at: x.softmax(-1) + x.double().log_softmax(-1) + x.logsumexp((1, 2), True),
    "cumsum": lambda grid, x, at: x.cumsum(-1) + x.cumsum(0) + x.int().cumsum(1, dtype=torch.int32),
    "sort": lambda grid, x, at: x.log().argsort(dim=-1, descending=True, stable=True) + x.sort(1).values,
    "ties": lambda grid, x, at: x[..., :16].log().argsort(),
    "flip": lambda grid, x, at: grid.flip(1, -1) + grid.flip(0),
    "roll": lambda grid, x, at: grid.roll((1, -8), (1, 2)) + grid.roll(3) + grid.roll(5, 1),
    "pad": lambda grid, x, at: F.pad(grid, (0, 0, 1, 2, 3, 0), value=7),
    "repeat": lambda grid, x, at: at.repeat(2, 1, 2) + at[:, :1].repeat(1, 6) + at.repeat_interleave(2, 1),
    "triangles": lambda grid, x, at: x.tril(2) + 2 * x.triu(-1),
    "own row": lambda grid, x, at: x[rows(x)[:, 0], at[:, 0] % 3] + x[rows(x), :, at].sum((1, 2))[:, None],
    "own cells": lambda grid, x, at: (grid + 1)[rows(x), at, at.flip(1)] + (grid > 0)[rows(x), at, 2],
    "two indices": lambda grid, x, at: grid[0][at, at // 2] + grid[at % len(x), at, 1] + grid[:, at[0], at[1]],
    "scatter": lambda grid, x, at: x[:, 0].scatter(1, at + 5, x[:, 1]) + x.scatter(2, at[..., None] + 9, 2.0)[:, 1],
    "scatter_add": lambda grid, x, at: x.long().scatter_add_(1, x.long() % 3, x.long().flip(2)),
    "mark cells": lambda grid, x, at: put(grid, (rows(x), at, at.flip(1)), x[..., :2]),
    "mark apart": lambda grid, x, at: put(grid, (rows(x), slice(None), at), 3),
    "count": lambda grid, x, at: put(grid, (rows(x), at), x[:, :, :6, None], accumulate=True),
    "shared places": lambda grid, x, at: put(grid, (slice(None), slice(None), at[0]), x[:, None, :, :2]),
    "shared apart": lambda grid, x, at: put(grid, (slice(None), at[0], slice(None), at[1] % 2), x[0, :, None, :6]),
    "flattened": lambda grid, x, at: F.linear(grid[:, None].repeat(1, 3, 1, 1, 1).flatten(-3), x[:2].flatten(1)),
    "split": lambda grid, x, at: F.linear(grid.flatten(-3), x[:2].flatten(1))[:, :, None] @ x[:, :1, :1],
}


@pytest.mark.parametrize("envs", [35, pytest.param(3, marks=pytest.mark.slow)])
def test_the_operators_of_grid_games_are_generated(envs):
    grid, scores = (torch.randint(-4, 5, shape).float() for shape in [(envs, 5, 6, 2), (envs, 3, 20)])
    assert check(GAME, grid, scores, torch.randint(-5, 5, (envs, 3))) == set()


def test_tanh_is_within_float32_rounding():
    x = torch.cat([torch.linspace(-12, 12, 99_000), torch.logspace(-30, 0, 1000)]).view(-1, 10)
    check(
        {"relative": lambda x: x.tanh().double() / x.double().tanh(), "bound": lambda x: x.tanh().abs() <= 1},
        x,
        tolerance=2.5e-7,
    )


def test_the_tails_of_functions_are_torchs():
    """Near 1 the distance from 1 matters, and near 0 the relative error does."""
    x = torch.linspace(4, 12, 4000).view(-1, 4)
    near_one = {"tanh": lambda x: x.tanh(), "negative": lambda x: (-x).tanh(), "erf": lambda x: (x / 3).erf()}
    check(near_one | {"sigmoid": lambda x: (2 * x).sigmoid()}, x, tolerance=6e-8)
    assert (x.tanh() < 1).sum() > 2000
    small = [torch.sigmoid, torch.exp, F.softplus, F.silu, lambda x: torch.logaddexp(x, x * 0)]
    logs = {i: lambda x, function=function: function(-7 * x).abs().log() for i, function in enumerate(small)}
    squashed = {"squashed": lambda x: (1 - torch.full_like(x, 8.2).minimum(x + 9).tanh() ** 2 + 1e-6).log()}
    check(logs | squashed, x, tolerance=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2_000_000, 1), (500_000, 4), (4, 500_000)], ids=str)
def test_long_sums_do_not_drift(shape):
    functions = {
        "mean": lambda x: x.mean() * 10,
        "along each axis": lambda x: x.sum(0).mean() + x.sum(1).mean(),
        "variance": lambda x: ((x - x.mean() / 2) ** 2).mean() * 400 + x.var(),
        "running": lambda x: x.cumsum(0)[-1, 0] + x.cumsum(1)[0, -1],
    }
    check(functions, torch.full(shape, 0.1), tolerance=2e-6)


@pytest.mark.slow
@pytest.mark.parametrize("envs", [1, 4, 37])  # one, as many as features, and tiles of which the last overlaps
def test_views_writes_and_indices(envs):
    check({name: each for name, each in OPERATIONS.items() if name != "one_hot"}, torch.rand(envs, 4) * 2 - 1)


def test_one_flattened_row_broadcasts_against_many():
    check({"sum": lambda x, many: x.flatten(0, 1) + many}, torch.randn(1, 1, 5), torch.randn(3, 5))


def test_a_buffer_that_is_only_indexed_is_not_copied(monkeypatch):
    sizes, allocate = [], lowering.allocate
    monkeypatch.setattr(
        lowering, "allocate", lambda shape, *rest: sizes.append(math.prod(shape)) or allocate(shape, *rest)
    )
    functions = {"rows": lambda i, buffer: buffer[i], "entries": lambda i, buffer: buffer[1:][i, i % 4]}
    check(functions, torch.randint(99, (4,)), buffer := torch.randn(101, 4, 3)[1:])
    assert [size for size in sizes if size > 100] == [buffer.numel()]  # the input itself


@pytest.mark.parametrize("envs", [35, pytest.param(5, marks=pytest.mark.slow)])
def test_positions_and_rows_with_the_batch_first(envs):
    functions = {
        "pairs": lambda place, wide: torch.stack([-place[:, 1], place[:, 0]], 1),
        "rows": lambda place, wide: wide * place[:, :1, None],
        "neither": lambda place, wide: wide[:, :, 0] + place[:, 1:],
    }
    check(functions, torch.randn(envs, 2), torch.randn(envs, 3, 7))


def layers(x, first, second, table, index):
    return F.linear(F.linear(x, first, first[:, 0]).relu(), second)


NETWORK = {
    "layers": layers,
    "gradient": lambda x, first, *_: F.linear(x, first).flatten(0, 1).t() @ x.flatten(0, 1),
    "sums": lambda x, *_: x.flatten(0, 1).sum(0) + x.amax((0, 1)) + x.mean(),
    "small": lambda x, *_: x[:, :, :2] @ x[:, :2, :3],
    "rows": lambda x, first, second, table, index: table[index[:, 0]] + table.index_select(0, index[:, 1] + 20),
    "entries": lambda x, first, second, table, index: table[:, 3][index] + F.embedding(index % 5, table[:5])[..., 0],
    "own": lambda x, first, second, table, index: (
        x.gather(2, index[..., None] % 19) + x[..., :5].gather(2, index[..., None] % 5)
    ),
    "flags": lambda x, first, second, table, index: (table > 0)[index[:, 0]],
}


def network_inputs(envs, agents, hidden):
    weights = torch.randn(hidden, 19) / 4, torch.randn(5, hidden) / 4
    return torch.randn(envs, agents, 19), *weights, torch.randn(40, 21), torch.randint(-20, 20, (envs, agents))


@pytest.mark.parametrize(
    "sizes", [(35, 3, 70), *(pytest.param(each, marks=pytest.mark.slow) for each in [(3, 2, 9), (16, 5, 16)])]
)
def test_networks_and_tables(sizes):
    assert check(NETWORK, *network_inputs(*sizes), tolerance=1e-4) == set()


@pytest.mark.slow
def test_threads_share_the_tiles(monkeypatch):
    monkeypatch.setattr(lowering, "_WORK_FOR_A_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    sources, load = [], compiler.load
    monkeypatch.setattr(compiler, "load", lambda code: sources.append(code) or load(code))
    check(NETWORK, *network_inputs(71, 4, 12), tolerance=1e-4)
    assert "thread < 3" in sources[0] and "#pragma omp parallel" in sources[0]


FORK = """
import os, signal
from tests.tracing.test_cpu import *
torch.set_num_threads(1)
torch.get_num_threads, lowering._WORK_FOR_A_THREAD = lambda: 2, 1  # Only the generated code has threads.
for _ in range(2):
    check({"sum": lambda x: x.sum(0)}, torch.rand(64, 3))
    torch.set_num_threads(2)
    if child := os.fork():
        raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    signal.alarm(60)
    torch.ones(2**20).exp()
"""


@pytest.mark.slow
def test_a_fork_after_a_threaded_step_runs():
    run = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, torch.float32, torch.int64])
@pytest.mark.parametrize("shape", [(19, 4, 3, 2), (35, 17), (8, 1), (1, 3, 5)])
def test_the_copy_of_steps(shape, dtype):
    envs, steps, *features = shape
    source = torch.randint(0, 3, (2 * steps, *features, envs)).to(dtype)[::2].movedim(-1, 0)
    got, expected = torch.zeros(2, envs, steps + 2, *features, dtype=dtype)
    copy_steps(got, source.transpose(0, 1), 1, 1)
    expected[:, 1:-1] = source
    assert torch.equal(got, expected)


@pytest.mark.parametrize("lanes", [4, 8, 16])
def test_blocks_are_transposed_at_every_width(lanes, monkeypatch):
    """The compiler splits a vector that is wider than this processor's."""
    monkeypatch.setattr(compiler, "LANES", lanes)
    monkeypatch.setattr(transpose, "_transpose", functools.cache(transpose._transpose.__wrapped__))
    for dtype in (torch.uint8, torch.float32, torch.int64):
        test_the_copy_of_steps((19, 4, 3, 2), dtype)


@pytest.mark.slow
@pytest.mark.parametrize("capability", ["default", *["avx2"] * (compiler.LANES > 8)])
def test_on_narrower_processors(capability):
    script = (
        "from tests.tracing.test_cpu import *; test_floats(torch.float32); test_integers(torch.int64); "
        "test_networks_and_tables((35, 3, 70)); test_the_copy_of_steps((19, 4, 3, 2), torch.float32); "
        "print(compiler.LANES)"
    )
    variables = os.environ | {"ATEN_CPU_CAPABILITY": capability}
    run = subprocess.run([sys.executable, "-c", script], env=variables, capture_output=True, text=True)
    assert run.stdout.split()[-1:] == ["8" if capability == "avx2" else "4"], run.stderr


def test_the_cache_is_where_the_user_says(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "a folder"))
    code = 'extern "C" int answer() { return 42; }'
    assert compiler.load(code).answer() == 42
    assert [path.suffix for path in tmp_path.rglob("*") if path.is_file()] == [".so"] and not (
        tmp_path / "home"
    ).exists()
    monkeypatch.setattr(subprocess, "run", None)
    assert compiler.load(code).answer() == 42

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    assert cache.cache_folder() == tmp_path / "home/marl_envs/compiled"
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert os.access(cache.cache_folder(), os.W_OK)


def test_a_compiler_with_its_own_options_and_no_openmp(tmp_path, monkeypatch):
    (script := tmp_path / "compile").write_text('case "$*" in *-fopenmp*) exit 1;; esac; exec "$@"')
    monkeypatch.setenv("CXX", f"sh {script} {' '.join(compiler._command())} -march=native")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "LANES", 4)
    assert compiler.missing() is None
    assert compiler.load('extern "C" int size() {\n#pragma omp barrier\nreturn sizeof(f32); }').size() == 16


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_library_that_is_cut_short_is_built_again(kept, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    code = 'extern "C" int answer() { return 42; }'
    with monkeypatch.context() as unloaded:
        unloaded.setattr(compiler.ctypes, "CDLL", Path)
        library = compiler.load(code)
    os.truncate(library, int((size := library.stat().st_size) * kept))
    assert compiler.load(code).answer() == 42
    assert size in [path.stat().st_size for path in tmp_path.rglob("*.so")]


@pytest.mark.slow
@pytest.mark.parametrize("options", ["-ffast-math", "-Ofast", "-ffinite-math-only -funsafe-math-optimizations"])
def test_options_in_cxx_do_not_change_the_arithmetic(options, monkeypatch):
    monkeypatch.setenv("CXX", f"{' '.join(compiler._command())} {options}")
    functions = by_name("nan_to_num isnan isinf tanh", "maximum") | {"order": lambda a, b: (a + b) - b}
    check(functions, *pairs(EDGES, torch.float32))
    assert sys.float_info.min / 2 > 0  # Loading the library did not make the process flush tiny numbers to zero.


def test_a_compiler_that_forces_fast_math_is_refused(tmp_path, monkeypatch):
    (script := tmp_path / "compile").write_text('exec "$@" -ffast-math')
    monkeypatch.setenv("CXX", f"sh {script} {' '.join(compiler._command())}")
    with pytest.raises(RuntimeError, match="forces -ffast-math"):
        compiler.load("")


def test_the_compilers_error_is_passed_on(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with pytest.raises(RuntimeError, match=r"^.*error.*no_such_name"):
        compiler.load("int answer() { return no_such_name; }")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
