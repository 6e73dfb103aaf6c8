import numpy as np
import torch

from marl_envs.recycling import LARGE, Recycler


def test_memory_comes_back_when_the_last_view_of_its_tensor_goes():
    recycler = Recycler()

    def take(value):
        return torch.from_numpy(recycler.empty("picture", (LARGE,), np.dtype(np.uint8))).fill_(value)

    view = take(1)[:4].numpy()[:2]
    address, other = view.ctypes.data, take(2)
    assert other.data_ptr() != address and view.tolist() == [1, 1]
    del view
    again = recycler.empty("picture", (LARGE,), np.dtype(np.uint8))
    assert again.ctypes.data == address and again.all()
