"""The C++ of torch's dtypes and pointwise operators. The functions that it calls are in simd.h."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from marl_envs.tracing.cpu.loops import Call, Expression, Unsupported, constant


class Type(NamedTuple):
    element: str
    vector: str


TYPES = {
    torch.float32: Type("float", "f32"),
    torch.float64: Type("double", "f64"),
    torch.int32: Type("int32_t", "i32"),
    torch.int64: Type("int64_t", "i64"),
    torch.bool: Type("bool", "i32"),
    torch.uint8: Type("uint8_t", "i32"),
    torch.int8: Type("int8_t", "i32"),
    torch.int16: Type("int16_t", "i32"),
    # Tensors of these dtypes are only copied. torch does their arithmetic.
    torch.float16: Type("int16_t", "i32"),
    torch.bfloat16: Type("int16_t", "i32"),
    torch.uint16: Type("int16_t", "i32"),
    torch.uint32: Type("int32_t", "i32"),
    torch.uint64: Type("int64_t", "i64"),
    torch.complex64: Type("int64_t", "i64"),
}
_NARROW = {torch.uint8, torch.int8, torch.int16}  # These are computed in 32 bits, and each result is wrapped around.
_FLOATS, _INTEGERS, _MASKS = {torch.float32, torch.float64}, {torch.int32, torch.int64, *_NARROW}, {torch.bool}
_NUMBERS = _FLOATS | _INTEGERS
COMPUTED = _NUMBERS | _MASKS

_FUNCTIONS = "sqrt exp expm1 log log1p erf sin cos tan asin acos atan tanh floor ceil trunc".split()  # noqa: SIM905
_LARGER, _SMALLER = "maximum({0}, {1})", "minimum({0}, {1})"
# Each table is for the dtypes that its operands are cast to. {zero}, {one} and {top} are constants of the same dtype,
# and {top} is the number of the highest bit.
_OPERATORS: list[tuple[set[torch.dtype], dict[str, str]]] = [
    (_FLOATS, {name: f"{name}({{0}})" for name in _FUNCTIONS}),
    (_FLOATS, {name: f"{name}({{0}}, {{1}})" for name in ("atan2", "pow", "fmod")}),
    (
        _FLOATS,
        {
            "div": "{0} / {1}",
            "reciprocal": "{one} / {0}",
            "rsqrt": "{one} / sqrt({0})",
            "round": "nearbyint({0})",
            "sigmoid": "{one} / ({one} + exp(-{0}))",
            "silu": "{0} / ({one} + exp(-{0}))",
            "threshold_backward": "where({1} <= {2}, {zero}, {0})",
            "tanh_backward": "{0} * ({one} - {1} * {1})",
            "sigmoid_backward": "{0} * ({one} - {1}) * {1}",
            "lerp": "where({2} + {2} < {one}, {0} + {2} * ({1} - {0}), {1} - ({1} - {0}) * ({one} - {2}))",
        },
    ),
    (
        _NUMBERS,
        {
            "add": "{0} + {1}",
            "sub": "{0} - {1}",
            "mul": "{0} * {1}",
            "neg": "-{0}",
            "abs": "where({0} <= {zero}, {zero} - {0}, {0})",
            "sign": "where({0} > {zero}, {one}, where({0} < {zero}, -{one}, {zero}))",
            "relu": "where({0} < {zero}, {zero}, {0})",
            "lt": "{0} < {1}",
            "le": "{0} <= {1}",
            "gt": "{0} > {1}",
            "ge": "{0} >= {1}",
        },
    ),
    (_NUMBERS, {"maximum": _LARGER, "clamp_min": _LARGER, "minimum": _SMALLER, "clamp_max": _SMALLER}),
    (COMPUTED, {"eq": "{0} == {1}", "ne": "{0} != {1}"}),
    (_INTEGERS | _MASKS, {"bitwise_and": "{0} & {1}", "bitwise_or": "{0} | {1}", "bitwise_xor": "{0} ^ {1}"}),
    (_INTEGERS | _MASKS, {"bitwise_not": "~{0}"}),
    (_INTEGERS, {"quotient": "quotient({0}, {1})", "fmod": "{0} - quotient({0}, {1}) * {1}"}),
    (_INTEGERS, {"__lshift__": "where(({1} < {zero}) | ({1} > {top}), {zero}, {0} << ({1} & {top}))"}),
    (_INTEGERS, {"__rshift__": "where(({1} < {zero}) | ({1} > {top}), {0} >> {top} >> {one}, {0} >> {1})"}),
    (_MASKS, {"add": "{0} | {1}", "maximum": "{0} | {1}", "mul": "{0} & {1}", "minimum": "{0} & {1}"}),
]
_CODE = {(name, dtype): code for dtypes, table in _OPERATORS for name, code in table.items() for dtype in dtypes}
_TESTS = {"lt", "le", "gt", "ge", "eq", "ne"}


def literal(value: Any, dtype: torch.dtype) -> str:
    """Return a vector with `value` in every lane.

    >>> literal(0.5, torch.float32), literal(-math.inf, torch.float64), literal(True, torch.bool)
    ('splat((float)0x1.0000000000000p-1)', 'splat((double)-INFINITY)', 'splat((bool)1ull)')
    """
    if not dtype.is_floating_point:
        text = f"{int(bool(value) if dtype == torch.bool else value) % 2**64}ull"
    else:
        text = float(value).hex().replace("inf", "INFINITY").replace("nan", "NAN")
    return f"splat(({TYPES[dtype].element}){text})"


def code_of(name: str, dtype: torch.dtype) -> str:
    if (name, dtype) not in _CODE:
        raise Unsupported
    code = _CODE[name, dtype]
    for word, number in (("{zero}", 0), ("{one}", 1), ("{top}", 8 * dtype.itemsize - 1)):
        code = code.replace(word, literal(number, dtype))
    return code if name in _TESTS else _wrapped(code, dtype)


def _wrapped(code: str, dtype: torch.dtype) -> str:
    return f"wrap<{TYPES[dtype].element}>({code})" if dtype in _NARROW else code


def cast(value: Expression, dtype: torch.dtype) -> Expression:
    source = value.dtype
    if source == dtype:
        return value
    if dtype not in COMPUTED or source not in COMPUTED:
        raise Unsupported
    if dtype == torch.bool:
        return Call(f"{{0}} != {TYPES[source].vector}()", (value,), dtype)
    return Call(_wrapped(f"to_{TYPES[dtype].vector}({'-' * (source == torch.bool)}{{0}})", dtype), (value,), dtype)


def apply(name: str, *operands: Any, dtype: torch.dtype | None = None) -> Expression:
    """Apply the operator `name` to numbers and expressions of one shape, in `dtype` or else in their common dtype."""
    values = [each for each in operands if isinstance(each, Expression)]
    dtype = dtype or functools.reduce(torch.promote_types, (each.dtype for each in values))
    for number in (each for each in operands if not isinstance(each, Expression)):
        if type(number) not in (bool, int, float):
            raise Unsupported
        dtype = torch.result_type(torch.empty(1, dtype=dtype, device="cpu"), number)
    code, shape = code_of(name, dtype), values[0].layout.shape
    if f"{{{len(operands) - 1}}}" not in code:  # The last operand is an option, such as round's decimals.
        raise Unsupported
    given = (cast(each, dtype) if isinstance(each, Expression) else constant(each, dtype, shape) for each in operands)
    return Call(code, tuple(given), torch.bool if name in _TESTS else dtype)


def where(mask: Expression, one: Expression, other: Expression) -> Expression:
    return Call("where({0}, {1}, {2})", (cast(mask, torch.bool), one, other), one.dtype)


def pointwise(name: str, dtype: torch.dtype, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Expression:
    """Return a pointwise operator's result as `dtype`. The caller has broadcast the operands to one shape."""
    if name.startswith("logical_"):
        return apply(name.replace("logical", "bitwise"), *args, dtype=torch.bool)
    if name == "where":
        return where(args[0], cast(args[1], dtype), cast(args[2], dtype))
    if name.startswith(("clamp", "hardtanh")) and dtype in _INTEGERS:
        limits = torch.iinfo(dtype)
        # What a bound outside the dtype's range does depends on the release of torch.
        if any(type(bound) is int and not limits.min <= bound <= limits.max for bound in args):
            raise Unsupported
    if dtype != torch.bool:
        args = tuple(cast(each, dtype) if isinstance(each, Expression) else each for each in args)
    function = _COMPOSED.get(name, lambda *operands: apply(name, *operands))
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        raise Unsupported from None
    return cast(function(*args, **kwargs), dtype)


# Operators that have options, or are made of others.


def times(value: Any, factor: Any) -> Any:
    if factor == 1:
        return value
    return apply("mul", value, factor) if isinstance(value, Expression) else value * factor


def _wrong_sign(rest: Expression, divisor: Any) -> Expression:
    """Return where C++'s remainder, which has the dividend's sign, differs from Python's, which has the divisor's."""
    negative = apply("lt", divisor, 0) if isinstance(divisor, Expression) else divisor < 0
    return apply("bitwise_and", apply("ne", rest, 0), apply("ne", apply("lt", rest, 0), negative))


def _div(value: Any, divisor: Any, rounding_mode: str | None = None) -> Expression:
    if rounding_mode is None:
        return apply("div", value, divisor)
    quotient = apply("quotient", value, divisor)
    if rounding_mode == "trunc":
        return quotient
    return apply("sub", quotient, _wrong_sign(apply("fmod", value, divisor), divisor))


def _remainder(value: Any, divisor: Any) -> Expression:
    rest = apply("fmod", value, divisor)
    return where(_wrong_sign(rest, divisor), apply("add", rest, divisor), rest)


def _clamp(value: Expression, low: Any = None, high: Any = None) -> Expression:
    value = value if low is None else apply("maximum", value, low)
    return value if high is None else apply("minimum", value, high)


def _pow(base: Any, exponent: Any) -> Expression:
    if not isinstance(exponent, Expression) and exponent in (1, 2, 3):
        return functools.reduce(functools.partial(apply, "mul"), [base] * int(exponent))
    name = None if isinstance(exponent, Expression) else {0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}.get(exponent)
    return apply(name, base) if name else apply("pow", base, exponent)


def _logaddexp(a: Expression, b: Expression) -> Expression:
    rest = apply("log1p", apply("exp", apply("neg", apply("abs", apply("sub", a, b)))))
    same_infinity = apply("bitwise_and", apply("eq", a, b), apply("eq", apply("abs", a), math.inf))
    return where(same_infinity, a, apply("add", apply("maximum", a, b), rest))


def _softplus(x: Expression, beta: float = 1, threshold: float = 20) -> Expression:
    scaled = times(x, beta)
    return where(apply("gt", scaled, threshold), x, apply("div", apply("log1p", apply("exp", scaled)), beta))


def _elu(x: Expression, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Expression:
    return where(apply("gt", x, 0), times(x, scale), times(apply("expm1", times(x, input_scale)), alpha * scale))


def _nan_to_num(x: Expression, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Expression:
    if x.dtype not in _FLOATS:
        raise Unsupported
    most, result = torch.finfo(x.dtype).max, x
    cases = (
        (apply("ne", x, x), nan, 0),
        (apply("eq", x, math.inf), posinf, most),
        (apply("eq", x, -math.inf), neginf, -most),
    )
    for found, given, default in cases:
        result = where(found, constant(default if given is None else given, x.dtype, x.layout.shape), result)
    return result


_COMPOSED: dict[str, Callable[..., Expression]] = {
    "add": lambda a, b, alpha=1: apply("add", a, times(b, alpha)),
    "sub": lambda a, b, alpha=1: apply("sub", a, times(b, alpha)),
    "rsub": lambda a, b, alpha=1: apply("sub", b, times(a, alpha)),
    "div": _div,
    "floor_divide": lambda a, b: _div(a, b, "floor"),
    "remainder": _remainder,
    "clamp": _clamp,
    "hardtanh": lambda x, low=-1, high=1: _clamp(x, low, high),
    "pow": _pow,
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    "nan_to_num": _nan_to_num,
    "logaddexp": _logaddexp,
    "softplus": _softplus,
    "elu": _elu,
    "leaky_relu": lambda x, slope=0.01: where(apply("gt", x, 0), x, times(x, slope)),
    "gelu": lambda x: apply("mul", times(x, 0.5), apply("add", apply("erf", times(x, 0.5**0.5)), 1)),
}
