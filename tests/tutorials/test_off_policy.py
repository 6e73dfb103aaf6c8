import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

import marl_envs as me
from benchmarks import benchmarl_baseline, scores
from marl_envs_adapters import PettingZooEnv
from tests.games import ScriptedGame, ScriptedTurns
from tutorials import maddpg, qmix
from tutorials.recall import Recall
from tutorials.two_step import TwoStep

TWO_STEP = f"{Path(qmix.__file__).with_name('two_step.py')}:TwoStep"
DEATH = {"length": 3, "deaths": {"agent_1": 2}}  # The team is paid 2, 2 and 1.
TINY = "--num-envs 2 --updates 2 --batch-size 4 --buffer-size 10 --hidden 8 --evaluations 2 --eval-episodes 2"
SPREAD = f"--env pettingzoo:mpe/simple_spread max_cycles=4 --frames 24 {TINY}"
SCRIPTS = pytest.mark.parametrize(
    ("script", "line"),
    [(qmix, f"--pad-to 5 {SPREAD}"), (maddpg, f"--steps 3 --env vmas:navigation max_steps=4 --frames 24 {TINY}")],
    ids=["qmix", "maddpg"],
)


@pytest.fixture(autouse=True)
def own_generator():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def run(script, line, out):
    return script.main([*line.split(), "--out", str(out)])


def batched(game):
    return me.SerialEnv(1, lambda: PettingZooEnv(game, group_map={"agents": game.possible_agents}, pad=True))


def play(env, pad_to=5, mixer=False, values=(10.0, 1.0, 5.0)):
    """One greedy episode in each env, by agents whose Q-values are `values` whatever they see."""
    env = me.TransformedEnv(env, me.TeamReward(), me.GlobalState())
    team = qmix.Team(env, 8, mixer).eval()
    if values:
        team.head.weight.data.zero_()
        team.head.bias.data = torch.tensor(values)
    return team, next(me.Collector(env, team, episodes_per_batch=env.batch_size[0], pad_to=pad_to))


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
def test_q_targets_with_a_death_masks_and_a_time_limit(options, lmbda, targets, error, pad_to):
    team, episodes = play(batched(ScriptedGame(**DEATH, **options)), pad_to)
    assert qmix.loss(team, team, episodes, 0.5, lmbda).item() == pytest.approx(error)
    assert episodes["value_target"].flatten().tolist() == targets + [0] * (pad_to - 3)


@pytest.mark.parametrize("pad_to", [3, 5])
def test_q_targets_read_the_final_observation_and_the_target_networks_value_of_the_greedy_action(pad_to):
    team, episodes = play(batched(ScriptedGame(length=3)), pad_to)
    target = play(batched(ScriptedGame(length=3)))[0]
    target.unroll = lambda clock, _: (clock * torch.tensor([1.0, 100, 100]), None)
    qmix.loss(team, target, episodes, 0.5, 0)
    assert episodes["value_target"][0, :3, 0].tolist() == [3, 4, 5]


@pytest.mark.parametrize("game", [ScriptedGame(**DEATH), ScriptedTurns(4)], ids=["dead", "waiting"])
def test_actions_that_were_never_played_do_not_reach_the_q_loss(game):
    team, episodes = play(batched(game), mixer=True, values=None)
    changed = episodes.clone()
    changed["agents", "action"] = (episodes["agents", "action"] + ~episodes["agents", "mask"]) % 3
    assert qmix.loss(team, team, changed, 0.9, 0.5) == qmix.loss(team, team, episodes, 0.9, 0.5)


def test_training_unrolls_the_memory_that_acted_through_respawns():
    team, episodes = play(Recall(3, max_steps=12), pad_to=14, values=None)
    acted = team.head(episodes["next", "agents", "memory"])[:, :12]
    unrolled, unroll = [], team.unroll
    team.unroll = lambda *steps: unrolled.append(unroll(*steps)) or unrolled[-1]
    qmix.loss(team, team, episodes, 0.9, 0)
    assert episodes["agents", "is_init"][:, 1:].any()
    torch.testing.assert_close(unrolled[0][0][:, :12], acted)


def test_exploration_is_legal():
    env = me.TransformedEnv(batched(ScriptedGame(length=6, masks="info")), me.GlobalState())
    assert env.rollout(6, qmix.Team(env, 8, True))["agents", "action"][0, :, 0].tolist() == [0, 1, 2, 0, 1, 2]


def test_the_mixer_rises_with_each_agents_value():
    values = torch.randn(100, 3, requires_grad=True)
    qmix.Mixer(3, 4)(values, torch.randn(100, 4)).sum().backward()
    assert (values.grad > 0).all()


def test_the_two_step_game_pays_its_matrices():
    me.check_env_specs(TwoStep(2))
    moves = torch.cartesian_prod(*[torch.arange(2)] * 4).view(16, 2, 2)
    turns = iter(moves.unbind(1))
    paid = TwoStep(16).rollout(5, lambda td: td.set(("agents", "action"), next(turns)))["next", "agents", "reward"]
    assert paid.sum((1, 2, 3)).tolist() == [7] * 8 + [0, 1, 1, 8] * 2


@pytest.mark.slow
@pytest.mark.parametrize(("mixer", "score"), [("qmix", 8), ("vdn", 7)])
def test_qmix_solves_the_two_step_game_and_vdn_does_not(tmp_path, mixer, score):
    line = f"--env {TWO_STEP} --mixer {mixer} --frames 1000 --pad-to 2 --epsilon 1 --lmbda 0 --batch-size 64"
    assert set(run(qmix, f"{line} --evaluations 1", tmp_path)[-1]["return"]) == {score}


class Pushes(ScriptedGame):
    """With continuous actions between 0 and 4. With `uneven`, agent 1 has one and agent 0 two."""

    uneven = False

    def action_space(self, agent):
        return spaces.Box(0, 4, (2 if self.uneven and agent == "agent_0" else 1,), np.float32)


class Critic(torch.nn.Module):
    """Ten times the agent's clock, plus every control that it is shown."""

    def forward(self, inputs):
        return 9 * inputs[..., :1] + inputs.sum(-1, keepdim=True)


def pushing(game):
    """An episode as transitions, by agents whose every control is 0.5."""
    env = me.TransformedEnv(batched(game), me.GlobalState())
    team = maddpg.Team(env, 8, 0.0)
    team.actor[-1].weight.data.zero_()
    team.actor[-1].bias.data.fill_(np.arctanh(0.5))
    team.critic, rows = Critic(), next(me.Collector(env, team, frames_per_batch=3)).flatten()
    rows["state"], rows["next", "state"] = 0 * rows["state"], 0 * rows["next", "state"]
    return team, rows


@pytest.mark.parametrize(("end", "last"), [("truncated", 1 + 30.5 / 2), ("terminated", 1)])
def test_maddpg_targets_with_a_death_and_a_time_limit(end, last):
    team, rows = pushing(Pushes(**DEATH, end=end))
    assert rows["agents", "action"][0].flatten().tolist() == pytest.approx([3, 3])
    targets = maddpg.value_targets(team, rows, 0.5)[..., 0]
    assert targets[:, 0].tolist() == pytest.approx([1 + 11 / 2, 1 + 20.5 / 2, last])
    assert targets[:2, 1].tolist() == pytest.approx([1 + 11 / 2, 1])

    rows["agents", "action"][2, 1] = torch.nan  # It is dead by then.
    critic_loss, actor_loss = maddpg.losses(team, team, rows, 0.5)
    values, wanted = np.array([1, 1, 11, 11, 20.5]), np.array([6.5, 6.5, 11.25, 1, last])
    assert critic_loss.item() == pytest.approx(np.square(values - wanted).mean())
    assert actor_loss.item() == pytest.approx(1e-3 * np.arctanh(0.5) ** 2 - values.mean())


def test_maddpg_hides_the_padding_of_a_shorter_action_also_after_a_time_limit():
    game = Pushes(length=3)
    game.uneven = True
    team, rows = pushing(game)
    assert maddpg.value_targets(team, rows, 1)[:, 0, 0].tolist() == pytest.approx([12.5, 22.5, 32.5])


class Aim(me.EnvBase):
    """Two agents each see a number between 0 and 4 and are paid for naming it. It cannot be saved."""

    def __init__(self, num_envs):
        super().__init__(batch_size=[num_envs])
        shape = (num_envs, 2, 1)

        def group(**specs):
            return me.Composite({"agents": me.Composite(specs, shape=shape[:2])}, shape=shape[:1])

        self.observation_spec = group(observation=me.Bounded(0, 4, shape))
        self.action_spec, self.reward_spec = group(action=me.Bounded(0, 4, shape)), group(reward=me.Unbounded(shape))
        self.done_spec = me.Composite({"terminated": me.Binary((num_envs, 1))}, shape=shape[:1])

    def _reset(self, tensordict):
        return {("agents", "observation"): 4 * torch.rand(*self.batch_size, 2, 1, generator=self.rng)}

    def _step(self, tensordict):
        seen, over = tensordict["agents", "observation"], torch.ones(*self.batch_size, 1, dtype=torch.bool)
        miss = (tensordict["agents", "action"] - seen).abs()
        return {("agents", "observation"): seen, ("agents", "reward"): -miss, ("terminated",): over}


@pytest.mark.slow
def test_maddpg_learns_to_aim(tmp_path):
    line = f"--env {__file__}:Aim --frames 6000 --buffer-size 6000 --batch-size 64 --evaluations 1"
    first, last = (np.mean(record["return"]) for record in run(maddpg, line, tmp_path))
    assert first < -0.8 and last > -0.3


def stopped(script, line, out, monkeypatch):
    """Run until the last evaluation begins."""
    calls, evaluate = iter(range(2, -1, -1)), me.evaluate
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(me, "evaluate", lambda *args, **kwargs: 1 / next(calls) and evaluate(*args, **kwargs))
        run(script, line, out)


def ending(out):
    records = scores.read_evaluations(out / "evaluations.json")
    weights = torch.load(out / "checkpoint.pt", map_location="cpu")["target"]
    return [(record["frames"], record["return"]) for record in records], [part.tolist() for part in weights.values()]


@SCRIPTS
@pytest.mark.parametrize("device", ["--device cpu", pytest.param("", marks=pytest.mark.cuda, id="gpu")])
def test_a_stopped_run_resumes_exactly(tmp_path, monkeypatch, script, line, device):
    line += f" {device} --resume"
    run(script, line, tmp_path / "whole")
    stopped(script, line, tmp_path / "parts", monkeypatch)
    run(script, line, tmp_path / "parts")
    assert ending(tmp_path / "parts") == ending(tmp_path / "whole")
    assert len(ending(tmp_path / "whole")[0]) == 3
    weights = torch.load(tmp_path / "whole" / "checkpoint.pt")["target"]
    assert {part.device.type for part in weights.values()} == {"cpu" if device else "cuda"}


@SCRIPTS
@pytest.mark.cuda
@pytest.mark.parametrize(("first", "second"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_a_run_goes_on_on_another_device(tmp_path, monkeypatch, script, line, first, second):
    stopped(script, f"{line} --device {first}", tmp_path, monkeypatch)
    before = ending(tmp_path)[0]
    run(script, f"{line} --device {second} --resume", tmp_path)
    assert ending(tmp_path)[0][:-1] == before


def test_an_env_that_cannot_be_saved_resumes_with_new_episodes(tmp_path, monkeypatch, capsys):
    line = f"--env {__file__}:Aim --frames 20 {TINY} --resume"
    stopped(maddpg, line, tmp_path, monkeypatch)
    assert [record["frames"] for record in run(maddpg, line, tmp_path)] == [0, 10, 20]
    assert "new episodes" in capsys.readouterr().out


@SCRIPTS
def test_a_run_is_not_overwritten_or_resumed_with_other_settings(tmp_path, script, line):
    run(script, line, tmp_path)
    before = ending(tmp_path)
    for extra in ("", "--resume --lr 0.5"):
        with pytest.raises(SystemExit, match="holds a run"):
            run(script, f"{line} {extra}", tmp_path)
    assert ending(tmp_path) == before


@pytest.mark.parametrize(
    ("script", "env"), [(qmix, "vmas:navigation"), (qmix, "pettingzoo:mpe/simple_tag"), (maddpg, TWO_STEP)]
)
def test_an_env_of_the_wrong_kind_is_refused(tmp_path, script, env):
    with pytest.raises(SystemExit, match="needs one group"):
        run(script, f"--env {env} --num-envs 1", tmp_path)


@pytest.mark.slow
def test_benchmarl_is_scored_like_the_tutorials(tmp_path):
    line = "--algorithm maddpg --env vmas:navigation n_agents=2 --max-steps 4 --frames 300 --evaluations 1 --device cpu"
    run(benchmarl_baseline, line, tmp_path)
    records = json.loads((tmp_path / "evaluations.json").read_text())
    assert [(record["frames"], len(record["return"])) for record in records] == [(0, 60), (300, 60)]
