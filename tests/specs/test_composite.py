import pickle

import pytest
import torch

import marl_envs as me


@pytest.fixture
def spec():
    agents = me.Composite(
        {"action": me.Categorical(3, (4, 2)), ("seen", "x"): me.Bounded(0, 1, (4, 2, 5))}, shape=(4, 2)
    )
    return me.Composite({("red", "scouts"): agents, "state": me.Unbounded((4, 7))}, shape=(4,))


def test_nested_keys(spec):
    assert spec.keys(True, True) == [("red", "scouts", "action"), ("red", "scouts", "seen", "x"), "state"]
    assert spec["red"].shape == (4,)
    assert spec["red", "scouts", "seen"].shape == (4, 2)
    assert ("red", "scouts") in spec
    assert ("red", "nobody") not in spec
    with pytest.raises(KeyError, match="nobody"):
        spec["nobody"]


def test_values_have_each_nodes_batch_size(spec):
    value = spec.rand((6,))
    assert (value.batch_size, value["red", "scouts"].batch_size) == ((6, 4), (6, 4, 2))
    assert spec.is_in(value)
    value["red", "scouts", "seen", "x"] += 5
    assert not spec.is_in(value)
    assert spec.is_in(spec.project(value))
    assert not spec.is_in(spec.zero().exclude("state"))


def test_indexing_and_expanding_touch_only_the_batch(spec):
    assert spec[0]["red", "scouts", "action"] == me.Categorical(3, (2,))
    assert spec[..., :3]["state"].shape == (3, 7)
    assert spec.expand(9, 4)[5] == spec == pickle.loads(pickle.dumps(spec))
    with pytest.raises(IndexError):
        spec[0, 0]


def test_to_moves_every_leaf(spec):
    assert {leaf.device for leaf in spec.to("meta").values(True)} == {torch.device("meta")}


def test_a_shape_without_the_batch_is_refused(spec):
    with pytest.raises(ValueError, match=r"'goal', \[3\].*\[4\]"):
        spec["goal"] = me.Unbounded((3,))
