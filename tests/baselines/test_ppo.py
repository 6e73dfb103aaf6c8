import copy

import pytest
import torch

import marl_envs as me
from benchmarks.learning import right_answers
from marl_envs import baselines
from marl_envs.baselines.happo import SequentialPPO
from marl_envs.baselines.learner import build_policy
from marl_envs.baselines.networks import PerAgent
from marl_envs.baselines.ppo import PPO
from marl_envs.tracing import kernels
from marl_envs.tracing.compiled import CompiledFunction
from marl_envs_adapters import PettingZooEnv
from tests.baselines.puzzles import PUZZLE
from tests.baselines.runs import RECALL, curve, settings, train
from tests.games import ScriptedGame


class Zoo(me.EnvBase):
    """A nested group with every kind of observation and action, paid through its team. It refuses illegal moves."""

    def __init__(self, num_envs):
        super().__init__(batch_size=[num_envs])
        shape = (num_envs, 2)

        def group(**specs):
            return me.Composite({("red", "scouts"): me.Composite(specs, shape=shape)}, shape=[num_envs])

        seen = {"image": me.Bounded(0, 255, (*shape, 2, 2), torch.uint8), "kind": me.Categorical(3, shape)}
        legal = {"dials": me.Binary((*shape, 5)), "pick": me.Binary((*shape, 3)), "push": me.Binary((*shape, 2))}
        self.observation_spec = group(observation=seen, action_mask=legal)
        self.action_spec = group(
            action={
                "dials": me.MultiCategorical([2, 3], (*shape, 2)),
                "pick": me.OneHot(3, (*shape, 3)),
                "switches": me.Binary((*shape, 2, 2)),
                "push": me.Bounded([2, 0], [3, torch.inf], (*shape, 2)),
                "count": me.Bounded(-3, 3, shape, torch.int64),
                "free": me.Unbounded((*shape, 1)),
            }
        )
        self.reward_spec = me.Composite({("red", "reward"): me.Unbounded((num_envs, 1))}, shape=[num_envs])

    def _reset(self, tensordict):
        out = self.observation_spec.rand(generator=self.rng)
        legal = out["red", "scouts", "action_mask"]
        legal["dials"][:] = torch.tensor([False, True, True, False, True])
        legal["pick"][:] = torch.tensor([False, True, True])
        return out

    def _step(self, tensordict):
        action = tensordict["red", "scouts", "action"]
        assert (action["dials"] != torch.tensor([0, 1])).all() and not action["pick"][..., 0].any()
        return self._reset(tensordict).set(("red", "reward"), action["push"].mean((1, 2)).unsqueeze(-1))


GAMES = [
    ("vmas:navigation", "max_steps=7", ["agents"]),
    (
        "vmas:simple_speaker_listener",
        "continuous_actions=False multidiscrete_actions=true max_steps=4",
        ["speaker", "listener"],
    ),
    ("pettingzoo:mpe/simple_tag", "--ippo num_obstacles=1", ["adversary", "agent"]),
    ("pettingzoo:butterfly/knights_archers_zombies", "--recurrent max_cycles=10", ["archer", "knight"]),
    ("pettingzoo:classic/tictactoe", "--recurrent --chunk 4", ["agents"]),
    ("gym:Pendulum-v1", "--recurrent", [""]),
    ("gym:FrozenLake-v1", "", [""]),
    (f"{__file__}:Zoo", "", ["red"]),
    (f"{__file__}:Zoo", "--separate --recurrent --encoder conv", ["red"]),
    (PUZZLE, "--separate observation=picture --layers 3 --critic-hidden 5", ["agents"]),
    (RECALL, "--team-reward", ["agents", ""]),
    (RECALL, "--recurrent agents=1", ["agents"]),
]


@pytest.mark.filterwarnings("ignore:--resume will start new episodes")
@pytest.mark.parametrize(("env", "line", "levels"), GAMES, ids=[env.rpartition(":")[2] for env, _, _ in GAMES])
def test_trains_every_weight_and_replays_the_probabilities_it_acted_with(tmp_path, env, line, levels):
    first = {}

    def keep_the_first(policy, _):
        first.update({k: v.clone() for k, v in policy.named_parameters()} | first)

    policy = train(tmp_path, line, env, keep_the_first).train()
    assert [list(point) for point in curve(tmp_path)] == [["frames", *(f"{g}/return".lstrip("/") for g in levels)]] * 2
    for name, weight in policy.named_parameters():
        assert weight.isfinite().all() and ("gone" in name or not torch.equal(weight, first[name])), name

    with baselines.make_env(policy.settings, 3, seed=5) as game:
        batch = next(me.Collector(game, policy, frames_per_batch=42))
    for learner in policy:
        rows = learner.rows(batch, policy.settings)
        assert rows.moves.sum() == batch[*learner.group, "mask"].sum()
        assert learner.replay(rows)[0][rows.moves].abs().max() < 1e-4


def played(chosen, frames=30):
    """Return an untrained policy whose inputs are scaled, and a batch that it played in two envs."""
    torch.manual_seed(0)
    with baselines.make_env(chosen, 2, seed=0) as env:
        policy = build_policy(env, chosen)
        collector = me.Collector(env, policy, frames_per_batch=frames)
        batch = next(collector)
        for learner in policy:
            learner.rescale(batch)
        return policy, next(collector)


def test_with_separate_weights_no_agents_rows_move_anothers_actor(tmp_path):
    chosen = settings(tmp_path, "--separate --recurrent")
    policy, batch = played(chosen)
    (learner,) = policy
    PPO(policy, chosen).loss(learner, learner.rows(batch, chosen, playing=torch.tensor([True, False]))).backward()
    layers = [layer for layer in learner.modules() if isinstance(layer, PerAgent)]
    assert len(layers) == 7
    for first, second in layers:
        assert all(weight.grad.any() for weight in first.parameters())
        assert not any(weight.grad.any() for weight in second.parameters())


def a_death():
    return PettingZooEnv(ScriptedGame(length=5, deaths={"agent_0": 2}, masks="observation"))


@pytest.mark.parametrize(("line", "after_death"), [("", 0), ("--team-reward", 1)])
def test_the_critic_learns_what_follows_a_death(tmp_path, line, after_death):
    chosen = settings(tmp_path, f"--gamma 0 {line}", f"{__file__}:a_death")
    (learner,), batch = played(chosen, frames=10)
    rows = learner.rows(batch, chosen)
    assert rows.moves[:5, 0].tolist() == [True, True, False, False, False] and rows.judged.all()
    assert rows.gone[:5, 0, 0].tolist() == [0, 0, 1, 1, 1]
    assert batch["agents", "value_target"][0, -1, 0] == after_death


def test_the_curve_counts_each_life_once_however_long_an_agent_lies_dead(tmp_path):
    train(tmp_path, env=f"{__file__}:a_death")
    assert curve(tmp_path) == [{"frames": 30, "agents/return": 3.5}, {"frames": 60, "agents/return": 3.5}]


@pytest.mark.parametrize(("algorithm", "central"), [("mappo", True), ("ippo", False)])
def test_only_the_central_critic_sees_the_other_agents(tmp_path, algorithm, central):
    chosen = settings(tmp_path, algorithm=algorithm)
    (learner,), batch = played(chosen)
    copy.deepcopy(learner).rows(batch, chosen)  # This moves the scale of the values.
    before = batch["agents", "state_value"][:, :, 0].clone()
    batch["agents", "observation"][:, :, 1] += 1
    learner.rows(batch, chosen)
    assert torch.equal(batch["agents", "state_value"][:, :, 0], before) != central


@pytest.mark.parametrize("algorithm", ["mappo", "happo"])
def test_the_unit_of_the_state_changes_no_weight(tmp_path, algorithm):
    lines = (f"state={unit} --frames 120" for unit in (1, 1024, 2**-20))
    runs = [
        dict(train(tmp_path / str(i), x, PUZZLE, algorithm=algorithm).named_parameters()) for i, x in enumerate(lines)
    ]
    assert runs[0]["0.critic_state.weight"].shape == (8, 2)
    torch.testing.assert_close(runs[1:], [runs[0]] * 2)


@pytest.mark.parametrize(
    ("env", "line"),
    [(PUZZLE, "groups=2 action=box"), (PUZZLE, "agents=3 end=turns"), (RECALL, "agents=3 --recurrent --chunk 4")],
    ids=["groups", "turns", "memory"],
)
def test_happo_weights_each_agents_advantage_by_the_ratios_of_those_before_it(tmp_path, monkeypatch, env, line):
    chosen = settings(tmp_path, f"--lr 0.05 {line}", env, "happo")
    policy, batch = played(chosen)
    ppo, descend, turns = SequentialPPO(policy, chosen), PPO.descend, []
    rows = {learner: learner.rows(batch, chosen) for learner in policy}

    def ratios():
        """Each agent's, from the whole group's policy as it is now. It is 1 where the agent did not move."""
        with torch.no_grad():
            each = [learner.replay(own)[0].exp().squeeze(-1).where(own.moves, 1) for learner, own in rows.items()]
        return torch.cat(each, -1)

    def watched(self, loss, actor, own, minibatches):
        turns.append((actor, own.advantage.flatten(-3), ratios()))
        descend(self, loss, actor, own, minibatches)

    monkeypatch.setattr(PPO, "descend", watched)
    ppo.improve(rows, [torch.arange(len(rows[policy[0]].moves))] * 3)
    advantages = torch.cat([own.advantage.squeeze(-1) for own in rows.values()], -1)
    actors, count = [actor for *_, actor in ppo.agents], advantages.shape[-1]
    order = [actors.index(actor) for actor, *_ in turns[:count]]
    assert sorted(order) == list(range(count))
    for agent, (_, advantage, before), (*_, after) in zip(order, turns, turns[1:], strict=False):
        torch.testing.assert_close(advantage.flatten(), (advantages[..., agent] * before.prod(-1)).flatten())
        assert (before != after).flatten(0, -2).any(0).nonzero().flatten().tolist() == [agent]
    assert (turns[count - 1][2].prod(-1) - 1).abs().max() > 0.01
    assert [critic for critic, *_ in turns[count:]] == list(policy) and ratios().equal(turns[count][2])

    orders = set()
    for _ in range(4):
        turns.clear()
        ppo.improve(rows, [])
        orders.add(tuple(actor for actor, *_ in turns))
    assert len(orders) > 1


def updated_twice(tmp_path, line, algorithm="mappo"):
    """Return a PPO after two batches. Each has minibatches of two sizes, and gradients large enough to be clipped."""
    chosen = settings(tmp_path, f"--minibatches 4 --hidden 12 --entropy 5 {line}", algorithm=algorithm)
    torch.manual_seed(0)
    with baselines.make_env(chosen, 2, seed=0) as env:
        ppo = (SequentialPPO if algorithm == "happo" else PPO)(build_policy(env, chosen), chosen)
        for index, batch in enumerate(me.Collector(env, ppo.policy, frames_per_batch=10, total_frames=20)):
            ppo.update(batch, index / 2)
    return ppo


@pytest.mark.slow
@pytest.mark.parametrize(
    ("algorithm", "line"), [("mappo", ""), ("mappo", "--recurrent --chunk 1 --separate"), ("happo", "--minibatches 2")]
)
def test_the_compiled_update_is_the_plain_one(tmp_path, monkeypatch, algorithm, line):
    if line:
        monkeypatch.setattr(CompiledFunction, "backend", staticmethod(kernels.uncompiled))
    compiled, plain = (updated_twice(tmp_path, f"--epochs 2 {line} {flag}", algorithm) for flag in ("--compile", ""))
    for update in compiled.updates:
        assert update.compile_reason is None and all(each.compiled_steps for each in update._by_size.values())
    assert len(compiled.updates) >= 2 and not plain.updates
    torch.testing.assert_close(compiled.policy.state_dict(), plain.policy.state_dict(), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(*(ppo.optimizer.state_dict()["state"] for ppo in (compiled, plain)))


def test_an_update_that_cannot_be_compiled_runs_plainly(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="goes on uncompiled: no C") as caught:
        fallen_back = updated_twice(tmp_path, "--compile")
    assert len({str(each.message) for each in caught}) == 1
    plain = updated_twice(tmp_path, "")
    torch.testing.assert_close(fallen_back.policy.state_dict(), plain.policy.state_dict(), atol=1e-5, rtol=1e-5)


@pytest.mark.slow
def test_only_a_recurrent_policy_recalls_the_cue(tmp_path):
    line = "longest_wait=2 --num-envs 20 --steps 12 --frames 4800 --epochs 4 --hidden 32 --lr 0.01"
    with me.make(RECALL, 20, seed=9, longest_wait=2) as env:
        assert right_answers(env, train(tmp_path / "memory", f"{line} --recurrent")).mean() > 0.95
        assert right_answers(env, train(tmp_path / "none", line)).mean() < 0.3


def test_the_recall_task_keeps_the_contract():
    env = me.make(RECALL, 3, seed=0)
    me.check_env_specs(env)
    steps = env.rollout(20)
    assert (steps["agents", "is_init"][:, 1:].sum(2) == 1).any() and not steps["is_init"][:, 1:].any()
