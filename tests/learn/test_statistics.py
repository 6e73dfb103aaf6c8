import pytest
import torch

from marl_envs.learn import ValueNorm, masked_mean, masked_normalize


@pytest.mark.parametrize("mask_shape", [(3,), (3, 1), (3, 3), (3, 3, 1), (3, 3, 3)])
def test_the_mask_lines_up_with_the_leading_dimensions(mask_shape):
    rng = torch.Generator().manual_seed(1)
    values, mask = torch.randn(3, 3, 3, generator=rng), torch.rand(mask_shape, generator=rng) < 0.5
    chosen = mask.squeeze(-1)
    assert chosen.any() and not chosen.all()
    torch.testing.assert_close(masked_mean(values, mask), values[chosen].mean())
    normalized = masked_normalize(values, mask)
    torch.testing.assert_close(
        normalized[chosen], (values[chosen] - values[chosen].mean()) / values[chosen].std(correction=0)
    )
    assert not normalized[~chosen].any()


def test_masked_out_values_reach_neither_the_mean_nor_the_gradient():
    values = torch.tensor([1.0, torch.nan, 5.0], requires_grad=True)
    mean = masked_mean(values, torch.tensor([True, False, True]))
    mean.backward()
    assert mean == 3 and values.grad.tolist() == [0.5, 0, 0.5]


def test_no_entry_one_entry_and_equal_entries_give_zeros():
    values = torch.full((1000,), 0.1)
    assert masked_mean(values, values < 0) == 0
    for count in (0, 1, 777):
        assert masked_normalize(values, torch.arange(1000) < count).abs().max() < 1e-6


def test_bools_and_halves_are_averaged_in_single_precision():
    assert masked_mean(torch.tensor([True, False, True]), torch.tensor([True, True, False])) == 0.5
    assert masked_mean(torch.full((1000,), 100.0).half(), torch.ones(1000, dtype=torch.bool)) == 100


def test_a_mask_that_does_not_fit_is_refused():
    with pytest.raises(ValueError, match=r"\[3\] does not go with values of shape \[2, 3\]"):
        masked_mean(torch.ones(2, 3), torch.ones(3, dtype=torch.bool))
    with pytest.raises(TypeError, match="bool"):
        masked_normalize(torch.ones(3), torch.ones(3))


def test_value_norm_has_the_statistics_of_all_that_counted():
    values = 1e4 + 3 * torch.randn(5, 20, 1, generator=torch.Generator().manual_seed(0))
    mask = torch.arange(20) < torch.tensor([[0], [1], [20], [7], [0]])
    norm = ValueNorm()
    assert torch.equal(norm.normalize(values), values)
    for part, counts in zip(values, mask, strict=True):
        norm.update(part, counts)
    torch.testing.assert_close(norm.mean, values[mask].double().mean())
    torch.testing.assert_close(norm.var, values[mask].double().var(correction=0))
    torch.testing.assert_close(norm.denormalize(norm.normalize(values)), values)
    restored = ValueNorm()
    restored.load_state_dict(norm.state_dict())
    assert torch.equal(restored.normalize(values), norm.normalize(values))


def test_value_norm_with_a_shape_scales_each_element_by_itself():
    values = torch.randn(4, 4, 4, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 10, 100, 1000])
    mask = torch.arange(4) < torch.tensor([[1], [4], [0], [3]])
    norm = ValueNorm(shape=[4])
    norm.update(values[:2], mask[:2])
    norm.update(values[2:], mask[2:, :, None])
    expected = (values - values[mask].mean(0)) / values[mask].std(0, correction=0)
    torch.testing.assert_close(norm.normalize(values), expected)
    for call in (norm.update, norm.normalize, norm.denormalize):
        with pytest.raises(ValueError, match=r"ends in \[4\], got \[4, 1\]"):
            call(torch.ones(4, 1))


def test_value_norm_forgets_at_its_decay():
    norm = ValueNorm(decay=0.5)
    norm.update(torch.zeros(2))
    norm.update(torch.full((2,), 3.0))
    assert (norm.mean.item(), norm.var.item()) == pytest.approx((2, 2))


def test_value_norm_survives_constant_and_refuses_broken_values():
    norm = ValueNorm(min_std=0.5)
    norm.update(torch.ones(4))
    with pytest.raises(ValueError, match="NaN"):
        norm.update(torch.tensor([0.0, torch.nan]))
    assert norm.normalize(torch.tensor([2.0])) == 2
    with pytest.raises(ValueError, match="decay=2"):
        ValueNorm(decay=2)
