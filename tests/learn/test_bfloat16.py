"""`CompiledUpdate(bfloat16=True)` rounds the factors of matrix products, and changes nothing else."""

import copy
from itertools import pairwise

import pytest
import torch
from torch import nn

from marl_envs import learn
from marl_envs.learn import updates

pytestmark = pytest.mark.slow


class Layers:
    """Its update returns the outputs and the weights' gradients, which are all three kinds of product."""

    def __init__(self, widths, draw):
        self.weights = [nn.Parameter(draw(after, before)) for before, after in pairwise(widths)]

    def update(self, rows):
        for weight in self.weights:
            rows = nn.functional.linear(rows, weight)
        gradients = torch.autograd.grad(rows.sum(), self.weights)
        return {"outputs": rows, **dict(enumerate(gradients))}


def both_ways(widths, shape, draw):
    torch.manual_seed(0)
    layers, minibatches = Layers(widths, draw), [draw(*shape, widths[0]) for _ in range(6)]
    update = learn.CompiledUpdate(layers.update, bfloat16=True)
    got = update(minibatches)
    assert update.compiled and not update.torch_operators, update.compile_reason
    return update, got, list(map(layers.update, minibatches))


@pytest.mark.parametrize(("widths", "shape"), [((7, 81, 2, 1), (37, 3)), ((18, 40, 5), (11,)), ((33, 1, 64), (64, 2))])
def test_factors_that_bfloat16_holds_give_the_exact_products(widths, shape):
    _, got, expected = both_ways(widths, shape, lambda *sizes: torch.randint(-1, 2, sizes).float())
    torch.testing.assert_close(got, expected, atol=0, rtol=0)


def test_other_factors_are_rounded_where_the_processor_can_and_no_audit_minds():
    update, got, expected = both_ways((18, 40, 5), (11,), torch.randn)
    pairs = [(ours[key], plain[key]) for ours, plain in zip(got, expected, strict=True) for key in plain]
    errors = [(ours - plain).norm() / plain.norm() for ours, plain in pairs]
    least, most = (1e-4, 1e-2) if update.bfloat16 else (0, 1e-6)
    assert least <= min(errors) and max(errors) <= most


def test_a_nan_stays_a_nan_in_its_own_row():
    torch.manual_seed(0)
    update, rows = learn.CompiledUpdate(Layers((18, 40, 5), torch.randn).update, bfloat16=True), torch.randn(11, 18)
    update([rows] * 3)
    rows[4, 17] = torch.nan
    assert update([rows])[0]["outputs"].isnan().any(1).tolist() == [row == 4 for row in range(11)]


def test_a_copy_rounds_alike_unless_its_processor_cannot(monkeypatch):
    update, _, _ = both_ways((18, 40, 5), (11,), torch.randn)
    minibatches = list(torch.randn(4, 11, 18))
    torch.testing.assert_close(copy.deepcopy(update)(minibatches), update(minibatches), atol=0, rtol=0)
    monkeypatch.setattr(updates, "HAS_BFLOAT16", False)
    plain = list(map(update._eager.update, minibatches))
    torch.testing.assert_close(copy.deepcopy(update)(minibatches), plain, atol=1e-4, rtol=1e-5)


def test_it_is_off_unless_asked_for():
    assert not learn.CompiledUpdate(print).bfloat16
