import ctypes.util

import numpy as np
import pytest

from tests.adapters.vmas.scenarios import advance, make
from tests.scripted import assert_same


@pytest.mark.filterwarnings("ignore:The scenario's extra_render is left out")
def test_frames_show_the_chosen_env_and_change_no_episode():
    with make("simple_spread") as env, make("sampling", 1, xdim=0.25, ydim=0.25, grid_spacing=0.125) as other:
        first = env.render(0)
        assert (first.shape, first.dtype) == ((700, 700, 3), np.uint8) and len(np.unique(first)) > 2
        assert len(np.unique(other.render(0))) > 2
        assert (first != env.render(1)).mean() > 0.01
        assert (first != env.render(0)).mean() < 0.0001
        assert_same(advance(env), advance(make("simple_spread")))


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr(ctypes.util, "find_library", lambda name: None if name == "GLU" else name)
    with pytest.raises(RuntimeError, match=r"libGLU\. On Debian or Ubuntu: apt-get install libglu1-mesa"):
        make("simple").render(0)
