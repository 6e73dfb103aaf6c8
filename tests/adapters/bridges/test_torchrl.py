import gc
import pickle
import warnings

import pytest
import torch
import torchrl.envs as rl
from tensordict import TensorDict
from torchrl.collectors import Collector

import marl_envs as me
from marl_envs_adapters import PettingZooEnv, to_torchrl
from tests.adapters.bridges.envs import Echo, EndFirstAgent, Walk, zoo
from tests.games import ScriptedGame, ScriptedTurns
from tests.scripted import Arena, RowArena, assert_same


def mortal(limit=(3, 5), **options):
    """Two envs of different lengths, in each of which agent 0 dies on its second step."""
    return Arena((2,), limit=limit, respawn=False, **options)


ENVS = {
    "unbatched": lambda: Arena(respawn=False, noise=0.5),
    "batched": lambda: mortal(noise=0.5),
    "two batch dimensions": lambda: Arena((2, 2), limit=[[3, 4], [5, 6]], respawn=False),
    "serial": lambda: me.SerialEnv(2, [lambda n=n: RowArena(limit=n, respawn=False, noise=0.5) for n in (3, 5)]),
    "transformed": lambda: me.TransformedEnv(mortal(), me.StepCounter(4), me.RewardSum()),
    "every spec": lambda: zoo((2,)),
    "state in the data": lambda: Walk((3,)),
    "no reward": lambda: Echo({("observation",): me.Unbounded((2,))}, {("action",): me.Unbounded((1,))}),
    "comeback": lambda: PettingZooEnv(ScriptedGame(5, deaths={"agent_0": 1}, returns={"agent_0": 3}, masks="info")),
    "turns": lambda: PettingZooEnv(ScriptedTurns(masks=True, deaths={"player_0": 3})),
    "mpe": lambda: me.make("pettingzoo:mpe/simple_tag", num_envs=2, max_cycles=4),
    "vmas": lambda: me.make("vmas:simple_tag", num_envs=2, max_steps=5),
    "gym": lambda: me.make("gym:CartPole-v1", num_envs=2, max_episode_steps=5),
}


def replaying(data, keys):
    steps = iter(data.unbind(-1))
    return lambda td: td.update(next(steps).select(*keys).clone())


def zeros(td):
    return td.set(("agents", "action"), torch.zeros(td["agents"].shape, dtype=torch.int64))


def collect(env, steps, policy=zeros, **options):
    frames = steps * env.batch_size.numel()
    return next(iter(Collector(env, policy, frames_per_batch=frames, trust_policy=True, **options)))


def assert_plays_as(bridge, env, steps=12):
    """TorchRL's rollout and collector give the bits of our rollout, under the same seed and actions."""
    env.set_seed(3)
    expected = env.rollout(steps, break_when_any_done=False)
    if not env.batch_size and not env.specs.groups:
        expected = expected.exclude("is_init", ("next", "is_init"))
    bridge.set_seed(3)
    assert_same(bridge.rollout(steps, replaying(expected, env.action_keys), break_when_any_done=False), expected)
    playing = []
    collector = Collector(
        bridge,
        lambda td: playing[0](td) if playing else bridge.rand_action(td),
        frames_per_batch=expected.numel(),
        trust_policy=True,
    )
    playing.append(replaying(expected, env.action_keys))
    bridge.set_seed(3)
    collector.reset()
    assert_same(next(iter(collector)).exclude("collector"), expected)


@pytest.mark.parametrize("name", ENVS)
def test_passes_torchrls_check_and_gives_our_data(name):
    bridge = to_torchrl(ENVS[name]())
    rl.check_env_specs(bridge, break_when_any_done="both")
    assert_plays_as(bridge, ENVS[name]())


def test_workers_give_our_data():
    bridge = to_torchrl(me.ParallelEnv(2, [lambda n=n: RowArena(limit=n, respawn=False, noise=0.5) for n in (3, 5)], 1))
    rl.check_env_specs(bridge)
    assert_plays_as(bridge, ENVS["serial"]())
    bridge.close()


@pytest.mark.parametrize("name", [name for name in ENVS if name not in ("transformed", "no reward")])
def test_torchrls_transforms_agree_with_ours(name):
    ours = me.TransformedEnv(ENVS[name](), me.StepCounter(), me.RewardSum())
    theirs = rl.TransformedEnv(to_torchrl(ENVS[name]()), rl.Compose(rl.StepCounter(), rl.RewardSum(), rl.InitTracker()))
    rl.check_env_specs(theirs)
    ours.set_seed(0), theirs.set_seed(0)
    expected = ours.rollout(12, break_when_any_done=False)
    got = theirs.rollout(12, replaying(expected, ours.action_keys), break_when_any_done=False)
    if name == "comeback":  # TorchRL's sum runs over the whole episode, and ours over one life.
        assert got["next", "agents", "episode_reward"][4, 0] == 3
        assert expected["next", "agents", "episode_reward"][4, 0] == 2
        got, expected = got[:2], expected[:2]
    assert_same(got, expected)


@pytest.mark.parametrize("transformed", [False, True])
def test_a_death_cuts_no_episode_and_starts_no_trajectory(transformed):
    env = to_torchrl(mortal())
    env = rl.TransformedEnv(env, rl.RewardSum()) if transformed else env
    assert env.rollout(100).shape == (2, 3)
    batch = collect(env, 6)
    assert batch["collector", "traj_ids"].tolist() == [[0, 0, 0, 2, 2, 2], [1, 1, 1, 1, 1, 3]]
    assert batch["agents", "mask"][1, :, 0].tolist() == [True, True, False, False, False, True]
    assert batch["next", "agents", "done"][1, :, 0, 0].tolist() == [False, True, True, True, True, False]
    assert not batch["next", "agents", "truncated"][:, :, 0].any()


@pytest.mark.parametrize("how", ["StepCounter", "max_frames_per_traj", "set_truncated", "in TorchRL's runner"])
def test_torchrls_time_limits_reach_the_agents(how):
    env = to_torchrl(mortal(limit=99))
    if how == "in TorchRL's runner":
        env = rl.SerialEnv(2, lambda: to_torchrl(Arena(limit=99, respawn=False)))
    options = {"max_frames_per_traj": {how: 3}, "set_truncated": {how: True}}.get(how, {})
    after = collect(env if options else rl.TransformedEnv(env, rl.StepCounter(3)), 3, **options)["next"]
    for flag in ("done", "truncated"):
        assert after[flag][0, :, 0].tolist() == after["agents", flag][0, :, 1, 0].tolist() == [False, False, True]
    assert not after["agents", "terminated"][:, :, 1].any()


def test_a_partial_reset_leaves_the_other_envs_alone():
    env = to_torchrl(mortal(limit=9))
    td = env.step_mdp(env.rollout(3)[:, -1])
    td = env.reset(td.set("_reset", torch.tensor([[True], [False]])))
    assert td["agents", "observation"][..., 0].tolist() == [[0, 0], [3, 3]]
    assert td["agents", "mask"].tolist() == [[True, True], [False, True]]
    alone = env.reset(TensorDict(_reset=torch.tensor([[False], [True]]), batch_size=[2]), start=7.0)
    assert alone["agents", "observation"][1, :, 0].tolist() == [7, 7]
    assert env.rand_step(td)["next", "agents", "observation"][..., 0].tolist() == [[1, 1], [8, 8]]


@pytest.mark.parametrize("name", ["unbatched", "batched", "two batch dimensions", "every spec"])
def test_the_fused_step_gives_what_torchrls_own_does(name):
    def play(step_and_maybe_reset):
        env = to_torchrl(ENVS[name]())
        env.set_seed(0), torch.manual_seed(0)
        td, seen, ones = env.reset(), [], torch.ones(env.batch_size)
        for _ in range(16):
            td["count"], td["extra", "count"] = td.get("count", ones) + 1, ones
            td["next", "guess"], td["next", "done"] = ones, ones[..., None].bool()
            step, td = step_and_maybe_reset(env, env.rand_action(td))
            seen += [step, td.clone()]
        return seen

    fused = play(lambda env, td: env.step_and_maybe_reset(td))
    for got, expected in zip(fused, play(rl.EnvBase.step_and_maybe_reset), strict=True):
        assert_same(got, expected)


def test_a_collector_can_reset_one_env():
    collector = Collector(to_torchrl(mortal(limit=9)), zeros, frames_per_batch=4, trust_policy=True)
    batches = iter(collector)
    next(batches)
    collector.reset([1])
    assert next(batches)["agents", "observation"][:, 0, 1, 0].tolist() == [2, 0]


def test_what_a_multi_agent_script_reads():
    env = rl.TransformedEnv(to_torchrl(mortal()), rl.RewardSum())
    assert (env.action_key, env.reward_key) == (("agents", "action"), ("agents", "reward"))
    assert (env.n_agents, env.num_envs, env.agent_names) == (2, 2, ["agent_0", "agent_1"])
    assert env.group_map == {"agents": ["agent_0", "agent_1"]}
    assert env.full_action_spec_unbatched[env.action_key].shape == (2,)
    assert env.action_spec_unbatched[env.action_key].space.n == 3
    assert env.observation_spec_unbatched["agents", "observation"].shape == (2, 1)
    assert env.render(1, mode="rgb_array").max() == 5
    with pytest.raises(ValueError, match="opens no window"):
        env.render(mode="human")
    actions = to_torchrl(zoo((4,))).full_action_spec_unbatched
    assert actions["blue", "action", "aim"].space.low.tolist() == [[1, 1], [2, 2], [3, 3]]
    assert actions["red", "scouts", "action"].nvec.tolist() == [[2, 3], [2, 3]]


@pytest.mark.parametrize(
    "play",
    [
        lambda env: env.rollout(6),
        lambda env: collect(env, 6, env.rand_action),
        lambda env: collect(env, 6, init_random_frames=12),
    ],
)
def test_random_actions_are_legal(play):
    env = to_torchrl(me.SerialEnv(2, lambda: PettingZooEnv(ScriptedGame(6, masks="observation"))))
    batch = play(rl.TransformedEnv(env, rl.StepCounter()))
    assert batch["agents", "action"][1, :, 0].tolist() == [0, 1, 2, 0, 1, 2]


def test_torchrls_transforms_may_change_actions_and_observations():
    env = Echo({("observation",): me.Unbounded((2,))}, {("action",): me.Bounded(0, 1, (1,))})
    scale = rl.ObservationNorm(0.0, 1000.0, in_keys=["observation"])
    batch = rl.TransformedEnv(to_torchrl(env), rl.Compose(scale, rl.ActionDiscretizer(4))).rollout(2)
    assert env.got["action"].item() in (0.125, 0.375, 0.625, 0.875)
    torch.testing.assert_close(env.got["observation"] * 1000, batch["observation"][1])


def test_inputs_beside_the_actions_are_torchrls_state():
    env = Echo(
        {("observation",): me.Unbounded((2,))}, {("action",): me.Categorical(2)}, extra={("wind",): me.Unbounded((1,))}
    )
    bridge = to_torchrl(env)
    rl.check_env_specs(bridge)
    bridge.step(bridge.reset().update({"action": torch.tensor(1), "wind": torch.tensor([7.0])}))
    assert list(bridge.state_spec) == ["wind"] and env.got["wind"] == 7


def test_a_respawn_is_refused():
    with pytest.raises(ValueError, match="'agents' respawns.*TorchRL cannot.*respawn=False"):
        to_torchrl(Arena())
    env = to_torchrl(me.TransformedEnv(zoo((2,)), EndFirstAgent(("blue",), "terminated")))
    with pytest.raises(ValueError, match="'blue' respawns"):
        env.rollout(2)


@pytest.mark.parametrize("root", [{}, {"_reset": torch.tensor([[False], [True]])}])
def test_a_nested_reset_is_refused_where_torchrl_would_reset_all_or_nothing(root):
    env = to_torchrl(mortal())
    td = env.reset().update(root)
    td["agents", "_reset"] = torch.tensor([[[True], [False]], [[False], [False]]])
    with pytest.raises(ValueError, match="resets only whole envs"):
        env.reset(td)


def test_a_lone_truncation_warns_once_of_the_trajectory_ids():
    env = to_torchrl(me.TransformedEnv(mortal(limit=9), EndFirstAgent(("agents",), "truncated")))
    with pytest.warns(UserWarning, match="traj_ids") as caught:
        assert env.rollout(100).shape == (2, 9)
    assert len(caught) == 1
    with warnings.catch_warnings(action="error"):
        to_torchrl(mortal()).rollout(10, break_when_any_done=False)


def test_stepping_part_of_the_batch_is_refused():
    with pytest.raises(NotImplementedError, match="break_when_all_done"):
        to_torchrl(mortal()).rollout(10, break_when_all_done=True)


def test_our_checks_still_refuse_bad_actions():
    env = to_torchrl(mortal())
    td = env.reset()
    with pytest.raises(KeyError, match="action.* is missing"):
        env.step(td)
    with pytest.raises(ValueError, match="out of range in env 1"):
        env.step(td.set(("agents", "action"), torch.tensor([[0, 0], [0, 3]])))
    assert env.marl_env.steps == 0


def test_only_close_closes_the_env():
    env = mortal()
    to_torchrl(env).rollout(2)
    gc.collect()
    assert not env.is_closed
    rl.TransformedEnv(to_torchrl(env), rl.StepCounter()).close()
    with pytest.raises(RuntimeError, match="closed"):
        to_torchrl(env)
    with pytest.raises(TypeError, match="built marl_envs env"):
        to_torchrl(mortal)


def test_it_pickles():
    env = to_torchrl(mortal())
    assert_same(pickle.loads(pickle.dumps(env)).rollout(3, zeros), env.rollout(3, zeros))


@pytest.mark.cuda
def test_it_moves_to_a_gpu():
    env = to_torchrl(mortal()).to("cuda")
    rl.check_env_specs(env)
    assert env.rollout(6, break_when_any_done=False)["next", "agents", "observation"].is_cuda
