import json
import shutil

import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict

import marl_envs as me
from benchmarks import benchmarl_baseline
from marl_envs import baselines
from marl_envs.baselines import maddpg, qmix, replay, results
from marl_envs.baselines.networks import Reader
from marl_envs.cli.training import parse
from marl_envs_adapters import PettingZooEnv
from tests.games import ScriptedGame, ScriptedTurns
from tests.saved.training import FOLDER
from tutorials import two_step
from tutorials.recall import Recall
from tutorials.two_step import TwoStep

TWO_STEP = f"{two_step.__file__}:TwoStep"
DEATH = {"length": 3, "deaths": {"agent_1": 2}}  # The team is paid 2, 2 and 1.
TINY = "--num-envs 2 --updates 2 --batch-size 4 --buffer-size 10 --hidden 8 --evaluations 2 --eval-episodes 2"
SPREAD = f"--env pettingzoo:mpe/simple_spread max_cycles=4 --frames 24 {TINY}"
LINES = [f"qmix --pad-to 3 {SPREAD}", f"maddpg continuous_actions=True --steps 3 {SPREAD}"]
BOTH = pytest.mark.parametrize("line", LINES, ids=["qmix", "maddpg"])


@pytest.fixture(autouse=True)
def own_generator():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def run(line, out, compile=False, **how):
    baselines.train(parse([*line.split(), "--out", str(out)]), compile=compile, **how)
    return json.loads((out / "evaluations.json").read_text())


def batched(game):
    return me.SerialEnv(1, lambda: PettingZooEnv(game, group_map={"agents": game.possible_agents}, pad=True))


def play(env, pad_to=5, mixer="vdn", values=(10.0, 1.0, 5.0)):
    """A greedy episode in each env, by agents whose Q-values are always `values`. One that has left is worth 0."""
    settings = baselines.configure(mixer, hidden=8, device="cpu")
    env = settings.wrap(env)
    team = qmix.Team(env, settings).eval()
    team.input_norm.gain.fill_(1)
    team.mixer_gone.weight.data.zero_()
    if values:
        team.head.logits.weight.data.zero_()
        team.head.logits.bias.data = torch.tensor(values)
    episodes = next(me.Collector(env, team, episodes_per_batch=env.batch_size[0]))
    rows = qmix.cut(episodes, team.group, [*team.own.shapes, *team.state.shapes], pad_to)
    memory = rows.pop(("memory",))
    return team, TensorDict(rows, [len(memory), pad_to + 1]), memory, episodes


def loss_and_targets(monkeypatch, team, target, steps, memory, lmbda):
    found, returns = [], qmix.lambda_returns
    monkeypatch.setattr(qmix, "lambda_returns", lambda *given: found.append(returns(*given)) or found[-1])
    error = qmix.loss(team, target, steps, memory, 0.5, lmbda)
    return error.item(), found[0][steps["real"][:, :-1]].tolist()


@pytest.mark.parametrize("pad_to", [3, 5])
@pytest.mark.parametrize(
    ("options", "lmbda", "targets", "error"),
    [
        # The team's values are 20, 20 and 10, and 10 after the time limit.
        ({"end": "truncated"}, 0, [12, 7, 6], (64 + 169 + 16) / 3),
        ({"end": "terminated"}, 0, [12, 7, 1], (64 + 169 + 81) / 3),
        ({"end": "truncated"}, 1, [4.5, 5, 6], (15.5**2 + 225 + 16) / 3),
        # The one legal action is worth 10, 1 and 5 in turn, so the team's values are 20, 2 and 5.
        ({"end": "terminated", "masks": "info"}, 0, [3, 4.5, 1], (289 + 6.25 + 16) / 3),
        ({"end": "truncated", "masks": "info"}, 1, [4.5, 5, 6], (15.5**2 + 9 + 1) / 3),
    ],
)
def test_q_targets_with_a_death_masks_and_a_time_limit(options, lmbda, targets, error, pad_to, monkeypatch):
    team, steps, memory, _ = play(batched(ScriptedGame(**DEATH, **options)), pad_to)
    assert loss_and_targets(monkeypatch, team, team, steps, memory, lmbda) == (pytest.approx(error), targets)


@pytest.mark.parametrize(("pad_to", "targets"), [(1, [12, 7, 6]), (2, [5.5, 7, 6])])
def test_a_row_that_cuts_an_episode_bootstraps_from_the_step_after_it(pad_to, targets, monkeypatch):
    team, steps, memory, _ = play(batched(ScriptedGame(**DEATH, end="truncated")), pad_to)
    assert loss_and_targets(monkeypatch, team, team, steps, memory, 1)[1] == targets


@pytest.mark.parametrize("pad_to", [2, 3, 5])
def test_q_targets_read_the_final_observation_and_the_target_networks_value_of_the_greedy_action(pad_to, monkeypatch):
    team, steps, memory, _ = play(batched(ScriptedGame(length=3)), pad_to)
    target = play(batched(ScriptedGame(length=3)))[0]
    target.unroll = lambda steps, memory: steps["agents", "observation"].expand(-1, -1, -1, 8)
    target.head.logits.forward = lambda clock: clock[..., :1] * torch.tensor([1.0, 100, 100])
    assert loss_and_targets(monkeypatch, team, target, steps, memory, 0)[1] == [3, 4, 5]


@pytest.mark.parametrize("game", [ScriptedGame(**DEATH), ScriptedTurns(4)], ids=["dead", "waiting"])
def test_actions_that_were_never_played_do_not_reach_the_q_loss(game):
    team, steps, memory, _ = play(batched(game), mixer="qmix", values=None)
    changed = steps.clone()
    changed["agents", "action"] = (steps["agents", "action"] + ~steps["agents", "mask"]) % 3
    assert qmix.loss(team, team, changed, memory, 0.9, 0.5) == qmix.loss(team, team, steps, memory, 0.9, 0.5)


@pytest.mark.parametrize("pad_to", [1, 5, 14])
def test_training_unrolls_the_memory_that_acted_through_respawns_and_cuts(pad_to):
    team, steps, memory, episodes = play(Recall(3, max_steps=12), pad_to, values=None)
    assert episodes["agents", "is_init"][:, 1:].any()
    unrolled = team.unroll(steps, memory)[:, :-1][steps["real"][:, :-1, 0]]
    torch.testing.assert_close(unrolled, episodes["next", "agents", "memory"].flatten(0, 1))


def test_exploration_is_legal():
    env = batched(ScriptedGame(length=6, masks="info"))
    team = qmix.Team(env, baselines.configure("qmix", epsilon=1))
    assert env.rollout(6, team)["agents", "action"][0, :, 0].tolist() == [0, 1, 2, 0, 1, 2]


def test_the_mixer_rises_with_each_agents_value():
    values = torch.randn(100, 3, requires_grad=True)
    state = Reader(me.Composite({"state": me.Unbounded((1, 4))}, shape=(1,)), [("state",)], 1, baselines.Settings())
    qmix.Mixer(3, state)(values, [torch.randn(100, 4)]).sum().backward()
    assert (values.grad > 0).all()


def test_sampled_evaluations_explore_with_the_final_epsilon_from_the_start(tmp_path):
    line = f"qmix {SPREAD} --lr 0 --eval-actions both --epsilon 0 --anneal 5"
    assert all(record["return"] == record["sampled_return"] for record in run(line, tmp_path))


def test_the_two_step_game_pays_its_matrices():
    me.check_env_specs(TwoStep(2))
    moves = torch.cartesian_prod(*[torch.arange(2)] * 4).view(16, 2, 2)
    turns = iter(moves.unbind(1))
    paid = TwoStep(16).rollout(5, lambda td: td.set(("agents", "action"), next(turns)))["next", "agents", "reward"]
    assert paid.sum((1, 2, 3)).tolist() == [7] * 8 + [0, 1, 1, 8] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "score"), [("qmix", 8), ("vdn", 7)])
def test_qmix_solves_the_two_step_game_and_vdn_does_not(tmp_path, mixer, score):
    line = f"qmix --env {TWO_STEP} --mixer {mixer} --frames 1000 --pad-to 2 --epsilon 1 --lmbda 0 --batch-size 64"
    assert set(run(f"{line} --evaluations 1", tmp_path)[-1]["return"]) == {score}


class Pushes(ScriptedGame):
    """With continuous actions between 0 and 4. With `uneven`, agent 1 has one and agent 0 two."""

    uneven = False

    def action_space(self, agent):
        return spaces.Box(0, 4, (2 if self.uneven and agent == "agent_0" else 1,), np.float32)


class Critic(torch.nn.Module):
    """Ten times the agent's clock, plus every control that it is shown, plus 100 once the agent has left."""

    def forward(self, inputs, bias):
        return 9 * inputs[0][..., :1] + inputs[0].sum(-1, keepdim=True) + bias[..., :1]


def pushing(game, respawn=False, **settings):
    """An episode as transitions, by agents whose every control is 0.5."""
    settings = baselines.configure("maddpg", hidden=8, noise=0, **settings)
    env = settings.wrap(batched(game))
    team = maddpg.Team(env, settings)
    team.actor[-1].weight.data.zero_()
    team.actor[-1].bias.data.fill_(np.arctanh(0.5))
    team.critic_gone.data.fill_(100)
    team.critic_role.data.zero_()
    team.critic, team.input_norm, team.outlives = Critic(), None, not respawn  # Its state is scaled to 0.
    return team, next(me.Collector(env, team, frames_per_batch=3)).flatten()


@pytest.mark.parametrize(("end", "last"), [("truncated", 1 + 30.5 / 2), ("terminated", 1)])
def test_maddpg_targets_end_with_the_life_of_an_agent_that_respawns(end, last):
    team, rows = pushing(Pushes(**DEATH, end=end), respawn=True)
    assert rows["agents", "action"][0].flatten().tolist() == pytest.approx([3, 3])
    targets = maddpg.value_targets(team, rows, 0.5)[..., 0]
    assert targets[:, 0].tolist() == pytest.approx([1 + 11 / 2, 1 + 20.5 / 2, last])
    assert targets[:2, 1].tolist() == pytest.approx([1 + 11 / 2, 1])

    rows["agents", "action"][2, 1] = torch.nan  # It is dead by then.
    critic_loss, actor_loss = maddpg.losses(team, team, rows, 0.5)
    values, wanted = np.array([1, 1, 11, 11, 20.5]), np.array([6.5, 6.5, 11.25, 1, last])
    assert critic_loss.item() == pytest.approx(np.square(values - wanted).mean())
    assert actor_loss.item() == pytest.approx(1e-3 * np.arctanh(0.5) ** 2 - values.mean())


@pytest.mark.parametrize("end", ["truncated", "terminated"])
@pytest.mark.parametrize(("team_reward", "paid"), [(False, [1, 1, 0]), (True, [2, 2, 1])])
def test_maddpg_targets_go_on_after_a_death_until_the_episode_ends(end, team_reward, paid):
    team, rows = pushing(Pushes(**DEATH, end=end), team_reward=team_reward)
    clock = rows["next", "agents", "observation"][:, 1, 0]
    future = (10 * clock + torch.tensor([1, 100.5, 100.5])) * torch.tensor([1, 1, end == "truncated"])
    torch.testing.assert_close(maddpg.value_targets(team, rows, 0.5)[:, 1, 0], torch.tensor(paid) + future / 2)


def test_maddpg_hides_the_padding_of_a_shorter_action_also_after_a_time_limit():
    game = Pushes(length=3)
    game.uneven = True
    team, rows = pushing(game)
    assert maddpg.value_targets(team, rows, 1)[:, 0, 0].tolist() == pytest.approx([12.5, 22.5, 32.5])


def numbered(*numbers):
    return {("number",): torch.tensor(numbers)}


@pytest.mark.parametrize(("size", "gib"), [(4, 1), (100, 4 * 8 / 2**30)], ids=["rows", "bytes"])
def test_a_buffer_keeps_the_latest_rows_through_a_save(size, gib):
    buffer = replay.Buffer(size, gib, "cpu")
    for rows, kept in [((1, 2), {1, 2}), ((3, 4, 5), {2, 3, 4, 5}), ((6,), {3, 4, 5, 6}), (range(9), {5, 6, 7, 8})]:
        state, buffer = buffer.state_dict(), replay.Buffer(size, gib, "cpu")
        buffer.load_state_dict(state)
        buffer.extend(numbered(*rows))
        assert set(buffer.rows["number",][buffer.draw(1, 100)[0]].tolist()) == kept


def ending(out):
    records = json.loads((out / "evaluations.json").read_text())
    weights = torch.load(out / "checkpoint.pt", map_location="cpu")["target"]
    return [(record["frames"], record["return"]) for record in records], [part.tolist() for part in weights.values()]


def halfway(policy, point):
    return point["frames"] >= 12


@BOTH
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_stopped_run_resumes_exactly_and_goes_on_with_more_frames(tmp_path, line, device):
    line += f" --device {device} --resume"
    run(line, tmp_path / "whole")
    run(line, tmp_path / "parts", stop=halfway)
    assert [record["frames"] for record in run(line, tmp_path / "parts")][-1] == 24
    assert ending(tmp_path / "parts") == ending(tmp_path / "whole")
    assert run(f"{line} --frames 48", tmp_path / "parts")[-1]["frames"] == 48


@BOTH
@pytest.mark.cuda
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_goes_on_on_another_device(tmp_path, line, first, second):
    run(f"{line} --device {first}", tmp_path, stop=halfway)
    before = ending(tmp_path)[0]
    run(f"{line} --device {second} --resume", tmp_path)
    assert ending(tmp_path)[0][:-1] == before


@BOTH
@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_compiled_update_learns_what_the_plain_one_does(tmp_path, line, capsys):
    line += " backend=python --device cpu --anneal-lr --update-every 2"  # So that both play the same episodes.
    for compile in (True, False):
        run(line, tmp_path / str(compile), compile)
    assert "Compiling the update" in capsys.readouterr().out
    compiled, plain = (torch.load(tmp_path / name / "checkpoint.pt") for name in ("True", "False"))
    assert compiled["optimizer"]["state"][0]["step"] == 12
    torch.testing.assert_close(compiled["target"], plain["target"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["qmix", "maddpg"])
def test_a_released_checkpoint_plays_and_exports(name, tmp_path):
    shutil.copy(FOLDER / f"{name}.pt", tmp_path / "checkpoint.pt")
    policy = baselines.load(tmp_path)
    with baselines.make_env(policy.settings, 2) as env:
        seed = policy.settings.seed + 1
        returns = me.evaluate(env, policy, 2, seed=seed)["agents", "return"]
        played = policy(env.reset())["agents"][0, 1]
    # The script scored these weights on these episodes just before it saved them.
    scored = results.read_checkpoint(tmp_path)["evaluations"][-1]["return"]
    assert (returns.sum((1, 2)) if name == "qmix" else returns.mean((1, 2))).tolist() == pytest.approx(scored, abs=1e-4)
    memory = {"memory": torch.zeros(8)} if name == "qmix" else {}
    action = baselines.export(policy, agent=1).module()(played["observation"], **memory)
    torch.testing.assert_close(action[0] if memory else action, played["action"])


def test_a_released_buffer_gives_no_target_to_a_step_whose_next_mask_was_lost(tmp_path):
    saved = torch.load(FOLDER / "qmix.pt")
    rows = saved["buffer"]["_storage"]["_storage"]
    rows["agents.action_mask"] = rows["next.agents.action_mask"] = torch.ones(10, 5, 3, 5, dtype=torch.bool)
    rows["next.terminated"][0, 3] = True
    torch.save(saved, tmp_path / "checkpoint.pt")
    real = qmix.Qmix.open(results.read_checkpoint(tmp_path))["buffer"]["rows"]["real",]
    assert real.sum((1, 2)).tolist() == [4, 3, 3, 3]


@pytest.mark.parametrize(
    ("line", "refusal"),
    [
        ("qmix --env vmas:navigation", r"qmix needs one group .* discrete.* is Bounded"),
        ("vdn --env pettingzoo:mpe/simple_tag", r"vdn needs one group .*'adversary'"),
        ("qmix --env gym:CartPole-v1", "needs one group"),
        (f"maddpg --env {TWO_STEP}", r"maddpg needs one group .* continuous.* is Categorical"),
    ],
)
def test_an_env_of_the_wrong_kind_is_refused(tmp_path, line, refusal):
    with pytest.raises(ValueError, match=refusal):
        run(f"{line} --num-envs 1", tmp_path)


@pytest.mark.slow
def test_benchmarl_is_scored_like_our_trainers(tmp_path):
    line = "--algorithm maddpg --env vmas:navigation n_agents=2 --max-steps 4 --frames 300 --evaluations 1 --device cpu"
    benchmarl_baseline.main([*line.split(), "--out", str(tmp_path)])
    records = json.loads((tmp_path / "evaluations.json").read_text())
    assert [(record["frames"], len(record["return"])) for record in records] == [(0, 60), (300, 60)]
