import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import marl_envs as me

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


@st.composite
def leaf_specs(draw):
    shape, n = draw(shapes), draw(st.integers(1, 5))
    low = draw(st.sampled_from([-math.inf, -3e38, -2.5, 0.0, 1.0]))
    high = draw(st.sampled_from([1.0, 7.0, 3e38, math.inf]))
    integer = draw(st.sampled_from([torch.int8, torch.uint8, torch.uint16, torch.int32, torch.int64]))
    return draw(
        st.sampled_from(
            [
                me.Unbounded(shape),
                me.Unbounded(shape, integer),
                me.Bounded(low, high, shape),
                me.Bounded(low, high, shape, torch.float64),
                me.Bounded([-1.0, low], [0.0, high], (*shape, 2)),
                me.Bounded(1, high, shape, integer),
                me.Categorical(n, shape),
                me.OneHot(n, (*shape, n)),
                me.MultiCategorical([n, 2], (*shape, 2)),
                me.Binary(shape),
                me.Binary(shape, torch.int8),
            ]
        )
    )


@given(leaf_specs(), shapes, st.integers(0, 99))
def test_draws_are_in_the_spec_and_follow_the_generator(spec, lead, seed):
    value, again = (spec.rand(lead, generator=torch.Generator().manual_seed(seed)) for _ in range(2))
    assert (value.shape, value.dtype) == (lead + spec.shape, spec.dtype)
    assert spec.is_in(value)
    assert torch.equal(value, again)
    assert torch.equal(spec.project(value), value)


@given(leaf_specs(), st.sampled_from([math.nan, math.inf, -math.inf, 1e30, -7.3, 0.4, 300.0]))
def test_any_value_projects_into_the_spec(spec, fill):
    assert spec.is_in(spec.project(torch.full(spec.shape, fill)))


@given(leaf_specs())
def test_expanding_indexing_moving_and_pickling_keep_the_spec(spec):
    big = spec.expand(4, 2, *spec.shape)
    assert big.shape == (4, 2, *spec.shape)
    assert big != spec
    assert big[3, 1] == big[0][0] == spec == spec.to("cpu") == pickle.loads(pickle.dumps(spec))
    assert big[1:3].shape == big[torch.tensor([True, False, True, False])].shape == (2, 2, *spec.shape)
    assert spec.zero((2,)).shape == (2, *spec.shape)
    assert type(spec).__name__ in repr(spec)


@pytest.mark.parametrize(
    ("spec", "value"),
    [
        (me.Bounded(0, 1, (1,)), torch.tensor([1.001])),
        (me.Bounded(0, 1, (1,)), torch.tensor([math.nan])),
        (me.Bounded(0, 1, (2,)), torch.tensor([0.5])),
        (me.Unbounded((1,)), torch.tensor([math.nan])),
        (me.Unbounded((1,)), torch.tensor([1])),
        (me.Categorical(3), torch.tensor(3)),
        (me.Categorical(3), torch.tensor(-1)),
        (me.OneHot(3), torch.tensor([1, 1, 0])),
        (me.MultiCategorical([2, 5]), torch.tensor([4, 1])),
        (me.Binary((1,), torch.int8), torch.tensor([2], dtype=torch.int8)),
    ],
)
def test_values_outside_the_spec(spec, value):
    assert not spec.is_in(value)


def test_ranges_take_part_in_equality_and_follow_an_index():
    spec = me.Bounded([0, 1], [2, 3])
    assert spec[1] == me.Bounded(1, 3, ())
    assert spec != me.Bounded([0, 1], [2, 4])
    assert spec[0].rand((200,)).min() < 1
    assert me.Categorical(3) != me.Categorical(4)


def test_integer_draws_reach_both_bounds():
    assert set(me.Bounded(-1, 1, (200,), torch.int64).rand().tolist()) == {-1, 0, 1}


@pytest.mark.parametrize(
    ("spec", "legal", "expected"),
    [
        (me.Categorical(3, (1,)), [[0, 0, 1]], [2]),
        (me.OneHot(3, (1, 3)), [[0, 1, 0]], [[0, 1, 0]]),
        (me.MultiCategorical([2, 3], (1, 2)), [[0, 1, 0, 0, 1]], [[1, 2]]),
    ],
)
def test_masked_draws_are_legal(spec, legal, expected):
    assert all(spec.rand_legal(torch.tensor(legal).bool()).tolist() == expected for _ in range(20))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: me.Bounded(1, 0, (2,)), "low <= high"),
        (lambda: me.Bounded([0, 0, 0], 1, (2,)), "do not fit"),
        (lambda: me.Bounded(0.5, 2, (), torch.int64), "whole numbers"),
        (lambda: me.Categorical(0), "at least one"),
        (lambda: me.OneHot(3, (2,)), "must end in 3"),
        (lambda: me.MultiCategorical([2, 3], (3,)), "must end in the shape of nvec"),
        (lambda: me.Unbounded((2, 3)).expand(5), "whole shape"),
        (lambda: me.Unbounded((-1,)), "negative"),
    ],
)
def test_bad_specs_are_refused(build, message):
    with pytest.raises(ValueError, match=message):
        build()
