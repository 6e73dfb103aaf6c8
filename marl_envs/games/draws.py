"""Turns uniform draws from [0, 1) into random choices, with operators that compile well."""

import torch
from torch import Tensor


def distinct(draws: Tensor, among: int) -> Tensor:
    """Turn each row of `draws` `[B, count]` into different whole numbers below `among`, in random order, as int32.

    Each draw is a rank among the numbers that are left, and is then stepped past those drawn before it.

    >>> distinct(torch.zeros(1, 3), among=5).tolist()
    [[0, 1, 2]]
    """
    turn = torch.arange(draws.shape[1], dtype=torch.int32, device=draws.device)
    drawn = (draws * (among - turn)).int()
    for earlier in reversed(range(len(turn) - 1)):
        drawn = drawn + ((turn > earlier) & (drawn >= drawn[:, earlier, None]))
    return drawn


def pick(allowed: Tensor, draw: Tensor) -> Tensor:
    """Keep one True in each row of `allowed`, if it has any. A `draw` for each, `[..., 1]`, makes all equally likely.

    >>> pick(torch.tensor([[True, False, True, True]]), torch.tensor([[0.5]])).tolist()
    [[False, False, True, False]]
    """
    counted = allowed.cumsum(-1, dtype=torch.int32)
    return allowed & (counted == (draw * counted[..., -1:]).int() + 1)
