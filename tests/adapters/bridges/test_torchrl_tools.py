"""TorchRL's own transforms, modules and runners on a bridged env, against raw loops."""

import mpe2  # noqa: F401 (it registers its games)
import numpy as np
import pettingzoo
import pytest
import torch
import torchrl.envs as rl
import torchrl.modules as modules
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.collectors import Collector
from torchrl.data import Unbounded

import marl_envs as me
from marl_envs_adapters import PettingZooEnv, to_torchrl
from tests.adapters.bridges.envs import Echo
from tests.adapters.bridges.test_torchrl import collect, mortal, zeros
from tests.games import ScriptedGame
from tests.scripted import assert_same

SEEN, ACTION, LEGAL = ("agents", "observation"), ("agents", "action"), ("agents", "action_mask")
LENGTHS, STEPS = (3, 4), 9


def spread(length):
    return PettingZooEnv("mpe/simple_spread", max_cycles=length)


def raw_episodes(length):
    """Each step's observations since the reset, ending with its next one, and its rewards since the reset."""
    game, steps = pettingzoo.make("parallel", "mpe/simple_spread", max_cycles=length), []
    seen, paid = [game.reset(seed=0)[0]], []
    for _ in range(STEPS):
        if not game.agents:
            seen, paid = [game.reset()[0]], []
        observations, rewards, *_ = game.step(dict.fromkeys(game.agents, 0))
        seen, paid = [*seen, observations], [*paid, rewards]
        steps.append([torch.tensor(np.array([list(each.values()) for each in part])).float() for part in (seen, paid)])
    return steps


def last(seen, count):
    return [seen[max(len(seen) - back, 0)] for back in range(count, 0, -1)]


TRANSFORMS = {
    "CatFrames": (
        lambda: rl.CatFrames(3, -1, [SEEN], reset_key="_reset"),
        SEEN,
        lambda seen, paid: torch.cat(last(seen, 3), -1),
    ),
    "TimeMaxPool": (
        lambda: rl.Compose(rl.ObservationNorm(9.0, 1.0, [SEEN]), rl.TimeMaxPool([SEEN], T=2, reset_key="_reset")),
        SEEN,
        lambda seen, paid: torch.maximum(*last(seen, 2)) + 9,
    ),
    "ObservationNorm": (lambda: rl.ObservationNorm(1.0, 2.0, [SEEN]), SEEN, lambda seen, paid: seen[-1] * 2 + 1),
    "DoubleToFloat": (rl.DoubleToFloat, SEEN, lambda seen, paid: seen[-1]),
    "RewardSum": (rl.RewardSum, ("agents", "episode_reward"), lambda seen, paid: paid.sum(0)[:, None]),
    "StepCounter": (rl.StepCounter, "step_count", lambda seen, paid: torch.tensor([len(paid)])),
    "TensorDictPrimer": (
        lambda: rl.TensorDictPrimer(
            {"memory": Unbounded((1,))}, default_value=7.0, expand_specs=True, reset_key="_reset"
        ),
        "memory",
        lambda seen, paid: torch.tensor([7.0]),
    ),
}


@pytest.mark.parametrize(
    ("name", "runner"),
    [*((name, "ours") for name in TRANSFORMS), ("CatFrames", "TorchRL's"), ("RewardSum", "TorchRL's")],
)
def test_a_transform_gives_what_a_raw_loop_does_across_partial_resets(name, runner):
    transform, key, expected = TRANSFORMS[name]
    if runner == "ours":
        env = to_torchrl(me.SerialEnv(2, [lambda n=n: spread(n) for n in LENGTHS]))
    else:
        env = rl.SerialEnv(2, [lambda n=n: to_torchrl(spread(n)) for n in LENGTHS])
    collector = Collector(rl.TransformedEnv(env, transform()), zeros, frames_per_batch=2 * STEPS, trust_policy=True)
    collector.set_seed(0, static_seed=True)
    collector.reset()
    got = next(iter(collector))["next", key]
    for row, length in zip(got, LENGTHS, strict=True):
        torch.testing.assert_close(row, torch.stack([expected(*step) for step in raw_episodes(length)]))


def test_with_groups_a_stateful_transform_asks_for_its_reset_key_as_on_torchrls_own_env():
    theirs = rl.PettingZooWrapper(pettingzoo.make("parallel", "mpe/simple_spread"))
    for env, group in ((to_torchrl(mortal()), "agents"), (theirs, "agent")):
        with pytest.raises(RuntimeError, match="Consider providing the reset key"):
            rl.TransformedEnv(env, rl.CatFrames(2, -1, [(group, "observation")])).reset()


def cartpole_features():
    env = to_torchrl(me.make("gym:CartPole-v1", max_episode_steps=3))
    return rl.TransformedEnv(
        env, rl.Compose(rl.ObservationNorm(0.0, 2.0, ["observation"]), rl.CatTensors(), rl.InitTracker())
    )


@pytest.mark.parametrize("build", [cartpole_features, lambda: rl.SerialEnv(2, cartpole_features)])
def test_cat_tensors_joins_no_flag_and_init_tracker_adds_it(build):
    env = build()
    rl.check_env_specs(env)
    data = env.rollout(5, break_when_any_done=False)
    assert data["observation_vector"].shape[-1] == env.observation_spec["observation_vector"].shape[-1] == 4
    assert data["is_init"].reshape(-1, 5)[0].tolist() == [True, False, False, True, False]


def test_cat_tensors_joins_no_mask_or_info_but_an_observation_of_that_name():
    class Extras(me.Transform):
        def setup(self, specs):
            specs.observation_spec["info", "position"] = me.Unbounded(2, torch.float64)
            specs.observation_spec["state", "mask"] = me.Binary(3)

        def on_observation(self, td):
            td["info", "position"], td["state", "mask"] = torch.ones(2).double(), torch.ones(3).bool()

    game = me.TransformedEnv(PettingZooEnv("mpe/simple_spread", state=False), Extras())
    env = rl.TransformedEnv(to_torchrl(game), rl.Compose(rl.DoubleToFloat(), joined := rl.CatTensors()))
    rl.check_env_specs(env)
    assert joined.in_keys == [("state", "mask")]


def test_a_plain_module_gets_the_observation_alone():
    assert to_torchrl(me.make("gym:Pendulum-v1")).rollout(
        2, torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Tanh())
    )["action"].shape == (2, 1)


def test_torchrls_collector_adds_is_init_for_a_recurrent_policy():
    env, (policy, _) = to_torchrl(me.make("gym:Pendulum-v1", max_episode_steps=3)), make_policy("gru")
    batch = next(iter(Collector(env, policy, frames_per_batch=5, auto_register_policy_transforms=True)))
    assert batch["is_init"].flatten().tolist() == [True, False, False, True, False]


def test_vecnorm_sees_the_same_data_as_on_torchrls_own_env():
    def play(env, group):
        env = rl.TransformedEnv(env, rl.VecNormV2([(group, "observation"), (group, "reward")]))
        policy = lambda td: td.set((group, "action"), torch.ones(3, dtype=torch.int64))  # noqa: E731
        return env.rollout(5, policy, auto_reset=False, tensordict=env.reset(seed=0))["next", group]

    ours, theirs = (
        play(to_torchrl(spread(9)), "agents"),
        play(rl.PettingZooWrapper(pettingzoo.make("parallel", "mpe/simple_spread")), "agent"),
    )
    assert_same(ours.select("observation", "reward"), theirs.select("observation", "reward"))


def masked():
    """Two games that raise at an illegal action. The one legal action is the episode's step count modulo 3."""
    return me.SerialEnv(2, [lambda n=n: PettingZooEnv(ScriptedGame(n, masks="info")) for n in (4, 5)])


LEGAL_PLAY = [[0, 1, 2, 0, 0, 1, 2], [0, 1, 2, 0, 1, 0, 1]]


def test_action_mask_keeps_random_play_and_the_spec_legal():
    env = rl.TransformedEnv(to_torchrl(masked()), rl.ActionMask(ACTION, LEGAL))
    for policy in (None, lambda td: td.update(env.full_action_spec.rand())):
        assert env.rollout(7, policy, break_when_any_done=False)[ACTION][..., 0].tolist() == LEGAL_PLAY


@pytest.mark.parametrize("collector", ["ours", "TorchRL's"])
def test_epsilon_greedy_follows_the_masks(collector):
    env = to_torchrl(masked())
    spec = env.full_action_spec_unbatched
    explore = modules.EGreedyModule(spec, 1.0, 1.0, action_key=ACTION, action_mask_key=LEGAL)
    policy = TensorDictSequential(TensorDictModule(lambda seen: seen[..., 0].long(), [SEEN], [ACTION]), explore)
    batch = (
        next(me.Collector(masked(), policy, frames_per_batch=14)) if collector == "ours" else collect(env, 7, policy)
    )
    assert batch[ACTION][..., 0].tolist() == LEGAL_PLAY


def pendulums():
    return me.SerialEnv(2, [lambda n=n: me.make("gym:Pendulum-v1", max_episode_steps=n) for n in LENGTHS])


def make_policy(name):
    """Return the policy, and the module that needs a primer if there is one."""
    torch.manual_seed(0)
    head = TensorDictModule(torch.nn.Sequential(torch.nn.Linear(3, 1), torch.nn.Tanh()), ["features"], ["action"])
    if name in ("gru", "lstm"):
        core = (modules.GRUModule if name == "gru" else modules.LSTMModule)(
            3, 3, in_key="observation", out_key="features"
        )
        return TensorDictSequential(core, head), core
    spec = to_torchrl(pendulums()).action_spec_unbatched
    noise = (modules.AdditiveGaussianModule if name == "gaussian" else modules.OrnsteinUhlenbeckProcessModule)(spec)
    return TensorDictSequential(TensorDictModule(torch.clone, ["observation"], ["features"]), head, noise), None


@torch.no_grad()
def raw_actions(policy, batch):
    """Call the policy by hand on the batch's observations, carrying all that it writes."""
    td, actions = TensorDict(batch_size=[2]), []
    torch.manual_seed(1)
    for time, step in enumerate(batch.unbind(1)):
        first = torch.tensor([[time % length == 0] for length in LENGTHS])
        td = policy(td.update({"observation": step["observation"], "is_init": first}))
        actions.append(td["action"])
        td.update(td.pop("next", {}))
    return torch.stack(actions, 1)


@pytest.mark.parametrize("name", ["gru", "lstm", "gaussian", "ornstein-uhlenbeck"])
def test_torchrls_modules_play_through_the_bridge_as_in_a_raw_loop(name):
    policy, core = make_policy(name)
    env = rl.TransformedEnv(to_torchrl(pendulums()), rl.InitTracker())
    env = env.append_transform(core.make_tensordict_primer()) if core else env
    collector = Collector(env, policy, frames_per_batch=2 * STEPS)
    torch.manual_seed(1)
    batch = next(iter(collector))
    torch.testing.assert_close(batch["action"], raw_actions(policy, batch))


@pytest.mark.parametrize("name", ["gru", "lstm", "gaussian"])
def test_torchrls_modules_play_in_our_collector_as_in_a_raw_loop(name):
    policy, _ = make_policy(name)
    collector = me.Collector(pendulums(), policy, frames_per_batch=2 * STEPS)
    torch.manual_seed(1)
    batch = next(collector)
    torch.testing.assert_close(batch["action"], raw_actions(policy, batch))


def test_a_recurrent_modules_own_primer_serves_an_env_with_groups():
    core = modules.GRUModule(54, 2, in_key="state", out_key="features")
    env = rl.TransformedEnv(to_torchrl(me.SerialEnv(2, [lambda n=n: spread(n) for n in LENGTHS])))
    primer = core.make_tensordict_primer()
    primer.reset_key = "_reset"
    batch = env.append_transform(primer).rollout(5, lambda td: zeros(core(td)), break_when_any_done=False)
    assert (batch["recurrent_state"] == 0).flatten(2).all(-1).int().tolist() == [[1, 0, 0, 1, 0], [1, 0, 0, 0, 1]]


class EndAtTheRoot(rl.Transform):
    def _step(self, td, after):
        ended = after[SEEN][:, 1] >= 3
        return after.update({"done": ended, "terminated": ended})


@pytest.mark.parametrize("cause", ["truncated", "terminated"])
def test_an_end_that_a_transform_adds_reaches_the_running_agents_alone(cause):
    transform = rl.StepCounter(3) if cause == "truncated" else EndAtTheRoot()
    agents = collect(rl.TransformedEnv(to_torchrl(mortal(limit=99)), transform), 3)["next", "agents"][0, -1]
    assert agents["done"].all() and not agents["mask"].any()
    assert agents["terminated"].flatten().tolist() == [True, cause == "terminated"]
    assert agents["truncated"].flatten().tolist() == [False, cause == "truncated"]


@pytest.mark.parametrize("key", [("reward",), ("agents", "reward")])
def test_team_and_vector_rewards_are_summed(key):
    reward = {key: me.Unbounded((1,) if len(key) == 1 else (2, 3))}
    env = Echo(
        {SEEN: me.Unbounded((2, 1))},
        {ACTION: me.Categorical(2, (2,))},
        reward,
        nodes={("agents",): (2,)},
        batch_size=(2,),
    )
    env = rl.TransformedEnv(to_torchrl(env), rl.RewardSum())
    rl.check_env_specs(env)
    after = env.rollout(5)["next"]
    torch.testing.assert_close(after[*key[:-1], "episode_reward"], after[key].cumsum(1))


def test_standing_options_reach_torchrls_automatic_resets():
    env = mortal()
    env.set_reset_options({"start": 7.0})
    batch = collect(rl.TransformedEnv(to_torchrl(env), rl.StepCounter(2)), 4)
    assert batch[SEEN][0, :, 1, 0].tolist() == [7, 8, 7, 8]


@pytest.mark.parametrize("transformed", [False, True])
def test_a_lost_step_has_no_acting_agent(transformed):
    class MarkLost(me.Transform):
        """Marks the first env's steps as a runner with `restart=True` marks a lost one."""

        def setup(self, specs):
            specs.observation_spec["lost"] = me.Binary((2, 1))

        def on_observation(self, td):
            td["lost"] = torch.tensor([[True], [False]])

    env = to_torchrl(me.TransformedEnv(mortal(), MarkLost()))
    batch = collect(rl.TransformedEnv(env, rl.RewardSum()) if transformed else env, 2)
    assert batch["next", "agents", "mask"][:, 0].all()
    assert batch["agents", "mask"].flatten(1).tolist() == [[False] * 4, [True] * 4]
