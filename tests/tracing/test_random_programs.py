"""Seeded random programs give what torch gives. Their axes often have the batch's size, or a multiple of it.

`python -m tests.tracing.test_random_programs 0 100` tries the seeds of that range.
"""

import contextlib
import math
import random
import sys

import pytest
import torch
import torch.nn.functional as F

from tests.tracing.test_cpu import check

BATCHES = [17, 3, 16, 1, 64, 2, 15, 35]
DTYPES = [torch.float32] * 4 + [torch.float64, torch.int64, torch.int32, torch.bool, torch.uint8]
BINARY = "add sub mul maximum minimum lt eq logical_and bitwise_xor".split()  # noqa: SIM905


def axis(r, a):
    return r.randrange(-a.ndim, a.ndim)


def axes(r, a):
    return r.sample(range(a.ndim), r.randint(1, a.ndim))


def span(r, a):
    dim = r.randrange(a.ndim)
    start, length = r.choice([0, 1, a.shape[dim] // 2]), r.choice([0, 1, 2, a.shape[dim] // 2, 99, 99, 99])
    return (*[slice(None)] * dim, slice(start, start + length, r.choice([1, 1, 2])))


def split(r, a):
    dim = axis(r, a)
    return a.unflatten(dim, (r.choice([n for n in range(1, a.shape[dim] + 1) if a.shape[dim] % n == 0]), -1))


def take(b, *shape):
    """Return a tensor of `shape` that is made of the elements of `b`."""
    count = math.prod(shape)
    return b.flatten().repeat(-(-count // b.numel()))[:count].view(shape)


def index(b, size):
    return torch.atleast_1d(b).long() * 7 % size


def write(r, a, b):
    part = (a := a.clone())[span(r, a)]
    r.choice([part.copy_, part.add_, part.mul_])(b if r.random() < 0.5 else take(b, *part.shape))
    return a


def linear(r, a, b):
    weight = take(b, r.choice([1, 5, len(a), 33]), a.shape[-1]).float()
    return F.linear(a.float(), weight, r.choice([None, weight[:, 0]]))


def cell(r, a, b):
    """Work on flattened rows, as a recurrent cell does."""
    rows = linear(r, a.flatten(0, -2), b)
    one = rows.chunk(r.choice([1, 2]), 1)[-1]
    other = take(b, *r.choice([one.shape, (len(one), 1), one.shape[1:], (), (3, one.shape[1])]))
    return r.choice([torch.add, torch.mul, lambda *both: torch.cat(both, 1)])(*r.sample([one, other], 2))


def backward(r, a, b):
    width = r.choice([1, 5, len(a), 33])
    given = [each.detach().float().requires_grad_() for each in (a, take(b, width, a.shape[-1]), take(b, width))]
    out = F.linear(*given).relu()
    return r.choice(torch.autograd.grad(out, given, take(b, *out.shape).sign().float()))


def gather(r, a, b):
    shape, dim = list(a.shape), axis(r, a)
    shape[dim] = r.choice([1, 1, 3, len(a)])
    return a.gather(dim, index(take(b, *shape), a.shape[dim]))


def scatter(r, a, b):
    shape, dim = list(a.shape), axis(r, a)
    shape[dim] = r.choice([1, 2, 3])
    places, values = index(take(b, *shape), a.shape[dim]), take(a, *shape)
    return r.choice([a.scatter, a.scatter_add])(dim, places, values)


def several(r, a, b):
    """Return a key of several indices, of which the first may name each row."""
    shape = r.choice([(len(a),), (len(a), 2), (3,)])
    key = [index(take(b, *shape) + dim, size) - r.randrange(2) for dim, size in enumerate(a.shape)]
    key = [r.choice([each, each, slice(None)]) for each in key]
    if r.random() < 0.6:
        key[0] = torch.arange(len(a)).view(-1, *[1] * (len(shape) - 1))
    return tuple(key[: r.randint(1, a.ndim)])


def put(r, a, b):
    a, key = a.clone(), several(r, a, b)
    a[key] = r.choice([1, a[key] + 1])
    return a


# These keep whole numbers whole, so that no comparison can tip.
EXACT = {
    "binary": lambda r, a, b: getattr(torch, r.choice(BINARY))(a, b),
    "broadcast": lambda r, a, b: getattr(torch, r.choice(BINARY))(a, b.amax(axis(r, b), keepdim=True)),
    "number": lambda r, a, b: getattr(torch, r.choice(["add", "mul", "gt", "remainder"]))(a, r.choice([2, -3, 2.0])),
    "where": lambda r, a, b: torch.where(b > 0, a, r.choice([b, 1])),
    "cast": lambda r, a, b: a.abs().to(r.choice(DTYPES)),
    "permute": lambda r, a, b: a.permute(r.sample(range(a.ndim), a.ndim)),
    "slice": lambda r, a, b: a[span(r, a)],
    "select": lambda r, a, b: a.select(axis(r, a), r.choice([0, -1])),
    "flatten": lambda r, a, b: a.flatten(dim := r.randrange(a.ndim), dim + 1),
    "rows": lambda r, a, b: a.flatten(0, -2),
    "split": lambda r, a, b: split(r, a),
    "expand": lambda r, a, b: torch.stack([a] * r.choice([1, 2, 3]), r.randint(0, a.ndim)),
    "diagonal": lambda r, a, b: a.diagonal(r.choice([0, 1]), axis(r, a), axis(r, a)),
    "cat": lambda r, a, b: torch.cat([a, r.choice([b, a[span(r, a)]])], axis(r, a)),
    "write": write,
    "reduce": lambda r, a, b: getattr(a, r.choice(["sum", "sum", "amax", "amin", "any"]))(axes(r, a), r.random() < 0.5),
    "first": lambda r, a, b: r.choice([a.argmax(axis(r, a)), *a.min(axis(r, a))]),
    "cumsum": lambda r, a, b: a.cumsum(axis(r, a)),
    "reorder": lambda r, a, b: r.choice(
        [a.flip(axes(r, a)), *a.sort(axis(r, a)), a.roll(r.randint(-9, 9), axis(r, a))]
    ),
    "grow": lambda r, a, b: r.choice([F.pad(a, (1, 2)), a.repeat(*(r.randint(1, 2) for _ in range(a.ndim + 1)))]),
    "torch's own": lambda r, a, b: a.cummax(axis(r, a)).values,
    "linear": linear,
    "cell": cell,
    "backward": backward,
    "matmul": lambda r, a, b: a.float() @ b.float().transpose(-1, -2),
    "gradient": lambda r, a, b: a.float().flatten(0, -2).t() @ b.float().flatten(0, -2),
    "index": lambda r, a, b: a[*[slice(None)] * (dim := r.randrange(a.ndim)), index(b, a.shape[dim]) - r.randrange(2)],
    "index_select": lambda r, a, b: a.index_select(dim := axis(r, a), index(b.flatten()[: len(b)], a.shape[dim])),
    "embedding": lambda r, a, b: F.embedding(index(b, len(a)), a.flatten(1)),
    "gather": gather,
    "scatter": scatter,
    "several": lambda r, a, b: a[several(r, a, b)],
    "put": put,
}
ROUNDED = {
    "softmax": lambda r, a, b: r.choice([torch.softmax, torch.log_softmax, torch.logsumexp])(a / 8, axis(r, a)),
    "mean": lambda r, a, b: r.choice([torch.mean, torch.norm])(a / 8, dim=axes(r, a)),
    "layer_norm": lambda r, a, b: F.layer_norm(a / 8, a.shape[-1:], eps=0.1),
    "divide": lambda r, a, b: (a / (b + 0.5)).tanh(),
}


def program(seed, length):
    """Return some functions that share their steps, and their inputs."""
    r, generator, batch = random.Random(seed), torch.Generator().manual_seed(seed), BATCHES[seed % len(BATCHES)]
    some = [r.choice([1, 2, 3, 5, 19, batch, batch, 2 * batch]) for _ in range(2)]
    shapes = [(batch, some[0]), (batch, *some), (batch, 3, some[1]), some, (some[0], batch), (batch,)]
    inputs = [torch.randint(-4, 5, shape, generator=generator).to(r.choice(DTYPES[:-1])) for shape in shapes]
    pool = [(value, f"x{i}", lambda *inputs, i=i: inputs[i]) for i, value in enumerate(inputs)]
    functions, operators = {}, EXACT | ROUNDED
    while len(pool) < length:
        name, own = r.choice(list(operators)), r.random()
        (a, left, first), (b, right, second) = r.choice(pool[-r.choice([2, length]) :]), r.choice(pool)

        def function(*inputs, operator=operators[name], own=own, first=first, second=second):
            return operator(random.Random(own), first(*inputs), second(*inputs))

        with contextlib.suppress(RuntimeError, IndexError, TypeError, ValueError, ZeroDivisionError):
            if a.numel() * b.numel() > 2e7 or len(text := f"{name}({left}, {right})") > 300:
                continue
            value = operators[name](random.Random(own), a, b)
            if value.numel() < 20_000 and value.ndim < 6 and not (value.double().abs() > 250).any():
                if r.random() < 0.5:  # The others are used just once, or not at all.
                    functions.pop(left, None)
                functions[text] = function
                pool += [(value, text, function)] * (name in EXACT)
    return functions, inputs


def try_seed(seed, length=60):
    functions, inputs = program(seed, length)
    check(functions, *inputs)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_random_program(seed):
    try_seed(seed)


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        print(seed, flush=True)
        try_seed(seed)
