"""What every torch game promises. Each family adds an id to `GAMES`, with options that make its episodes short."""

import io

import numpy as np
import pytest
import torch
from tensordict import TensorDict

import marl_envs as me
from marl_envs.collectors.fused import FusedRollout
from marl_envs.tracing import kernels
from tests.fused.parts import assert_same

STEPS = 12  # Every episode below is shorter than this.
GAMES = {
    "lbforaging:2s-8x8-4p-2f": {"max_episode_steps": 5},
    "rware:tiny-4ag": {"max_steps": 5},
    "overcooked:cramped_room": {"horizon": 5},
    "pettingzoo:mpe/simple_world_comm": {"max_cycles": 5},
    "smax:smacv2_5_units": {"max_steps": 5},
}

pytestmark = pytest.mark.parametrize("id", GAMES)


def make(id, seed=0, **options):
    return me.make(id, num_envs=3, seed=seed, backend="torch", **GAMES[id] | options)


def collector(env, **options):
    return me.Collector(env, None, frames_per_batch=3 * STEPS, seed=0, **options)


def play(env):
    return env.rollout(STEPS, break_when_any_done=False)


def reloaded(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def test_it_keeps_to_its_specs(id):
    me.check_env_specs(make(id))


def test_a_seed_fixes_the_episodes(id):
    batch = play(make(id))
    assert batch["next", "done"].any(1).all()
    assert_same(play(make(id)), batch, tolerance=0)
    assert (play(make(id, seed=1)) != batch).any()


def test_it_resumes_exactly(id):
    first, second = collector(make(id)), collector(make(id, seed=1))
    next(first)
    second.load_state_dict(reloaded(first.state_dict()))
    assert_same(next(second), next(first), tolerance=0)


def test_a_state_from_other_options_is_refused(id):
    env = make(id)
    env.reset()
    option, value = next(iter(GAMES[id].items()))
    with pytest.raises(ValueError, match=option):
        make(id, **{option: value + 1}).load_state_dict(env.state_dict())


def test_the_state_can_be_left_out(id):
    assert "state" in make(id).reset() and "state" not in make(id, state=False).reset()


def test_state_may_be_none_as_for_the_original(id):
    assert "state" in make(id, state=None).reset()


def test_a_masked_reset_leaves_the_other_envs_alone(id):
    env = make(id)
    before = env.rollout(2)["next", "state"][:, -1]
    after = env.reset(TensorDict(_reset=torch.tensor([[False], [True], [False]]), batch_size=[3]))["state"]
    assert torch.equal(after[::2], before[::2]) and env.world.steps[:, 0].tolist() == [2, 0, 2]


def test_torchs_default_dtype_changes_nothing(id):
    expected = play(make(id))
    torch.set_default_dtype(torch.float64)
    try:
        env = make(id)
        env.reset()
        for step in expected.unbind(1):
            played, _ = env.step_and_maybe_reset(step.select(*env.action_spec.keys(True, True)))
            assert_same(played["next"], step["next"], tolerance=0)
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_unknown_option_is_refused_by_name(id):
    with pytest.raises(TypeError, match="'gravity'"):
        make(id, gravity=1)


def test_it_records_a_clip(id, tmp_path):
    env = make(id)
    assert me.record(env, None, tmp_path / "clip.gif", index=1, max_steps=2, max_size=64) == 3
    env.reset()
    frame = env.render(0)
    assert frame.dtype == np.uint8 and frame.shape[2] == 3 and (frame != frame[0, 0]).any()


@pytest.mark.slow
def test_it_compiles_whole_and_resumes(id, monkeypatch):
    """The recorded graph is run one operator at a time. Each family's own tests build the C++."""
    monkeypatch.setattr(FusedRollout, "backend", staticmethod(kernels.uncompiled))
    first, second = collector(make(id), compile=True), collector(make(id, seed=1), compile=True)
    next(first)
    second.load_state_dict(reloaded(first.state_dict()))
    assert_same(next(second), next(first), tolerance=0)
    assert first.compiled, first.compile_reason
    assert first._fused.steps == 2 * STEPS - 1, "only the first step is eager"
    assert first._fused.state_dict()["resets"], "the resets are in the graph"


@pytest.mark.cuda
def test_it_plays_on_a_gpu_as_on_the_cpu(id):
    env = make(id, device="cuda")
    me.check_env_specs(env)
    assert play(env).device.type == "cuda" and env.render(0).ndim == 3
    assert all(value.device.type == "cuda" for value in vars(env.world).values())
