import types
from collections import Counter, deque

import numpy as np
import pytest

from marl_envs.objects.snapshot import Snapshot
from marl_envs.tracing.engine import Engine
from marl_envs.tracing.guard import StateGuard
from marl_envs.tracing.scope import Scope


@pytest.mark.parametrize("kind", [dict, Counter, lambda entries: deque(entries.values())])
def test_a_snapshot_puts_back_what_a_container_held(kind):
    root = types.SimpleNamespace(counts=kind({0: 1, 1: 2}))
    guard = StateGuard(root, Scope(Engine()), everything=True)
    before = Snapshot(guard.places)
    root.counts[1] += 5
    assert not guard.holds()
    before.restore()
    assert root.counts == kind({0: 1, 1: 2})
    assert guard.holds()


def test_numpys_masked_constant_can_be_watched():
    assert StateGuard([np.ma.masked], Scope(Engine()), everything=True).holds()
