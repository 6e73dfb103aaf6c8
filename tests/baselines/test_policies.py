import shutil

import pytest
import torch

import marl_envs as me
from marl_envs import baselines
from tests.baselines import puzzles
from tests.baselines.puzzles import PUZZLE
from tests.baselines.runs import RECALL, same_weights, train

pytestmark = pytest.mark.slow


def test_a_policy_loads_from_any_directory_and_draws_nothing(tmp_path, monkeypatch):
    shutil.copy(puzzles.__file__, tmp_path / "game.py")
    monkeypatch.chdir(tmp_path)
    trained = train(None, "observation=thousands", "game.py:puzzle")
    folder = trained.settings.out.resolve()
    monkeypatch.chdir(folder)
    generator = torch.get_rng_state()
    policy = baselines.load(".")
    assert same_weights(policy.state_dict(), trained.state_dict()) and torch.get_rng_state().equal(generator)
    assert not policy.training and policy.settings.options == {"observation": "thousands"}
    (tmp_path / "game.py").unlink()
    assert same_weights(baselines.load(".", env=PUZZLE).state_dict(), trained.state_dict())
    with pytest.raises(ValueError, match=r"There is no .*checkpoint\.pt"):
        baselines.load(tmp_path)


@pytest.mark.parametrize("agents", [1, 5])
def test_shared_weights_play_with_another_number_of_agents(tmp_path, agents):
    train(tmp_path, "action=10_to_30 --recurrent --lr 0.1", PUZZLE)
    policy, td = baselines.load(tmp_path), me.make(PUZZLE, 4, seed=0, action="10_to_30", agents=agents).reset()
    pair = me.make(PUZZLE, 4, action="10_to_30").reset()
    td["agents", "observation"][:], pair["agents", "observation"][:] = 1, 1
    expected = policy(pair)["agents", "action"]
    assert not expected[:, 0].equal(expected[:, 1])
    torch.testing.assert_close(policy(td)["agents", "action"], expected[:, torch.arange(agents) % 2])


@pytest.mark.parametrize(
    ("env", "line", "options", "message"),
    [
        (PUZZLE, "--separate", {"agents": 3}, "separate weights for 2 agents, got 3"),
        ("pettingzoo:mpe/simple_spread", "", {"N": 4}, r"'observation'\) of shape \[18\], got \[24\]"),
    ],
)
def test_an_env_that_does_not_fit_is_refused(tmp_path, env, line, options, message):
    train(tmp_path, line, env)
    with pytest.raises(ValueError, match=message):
        me.evaluate(me.make(env, 1, **options), baselines.load(tmp_path), 1)


@pytest.mark.parametrize(
    ("algorithm", "env", "line", "group"),
    [
        ("mappo", PUZZLE, "observation=thousands action=10_to_30 groups=2", ("blue",)),
        ("happo", PUZZLE, "observation=dict action=dict", ("agents",)),
        ("mappo", PUZZLE, "observation=picture action=box --image-size 8 groups=0", ()),
        ("ippo", PUZZLE, "action=bits", ("agents",)),
        ("mappo", RECALL, "--recurrent", ("agents",)),
    ],
)
def test_the_exported_actor_plays_one_agent_as_the_policy_does(tmp_path, algorithm, env, line, group):
    train(tmp_path, f"{line} --lr 0.05", env, algorithm=algorithm)
    policy, agent = baselines.load(tmp_path), 1 if group else 0
    torch.export.save(baselines.export(policy, group, agent), tmp_path / "actor.pt2")
    program = torch.export.load(tmp_path / "actor.pt2")
    assert not any("critic" in name for name in program.state_dict)

    with torch.no_grad():
        steps = me.make(env, 1, seed=0, **policy.settings.options).rollout(6, policy, break_when_any_done=False)[0]
    for step in steps.unbind(0):
        own, after = (each[group][agent] if group else each for each in (step, step["next"]))
        given = own.select("observation", "action_mask", "memory", strict=False).to_dict()
        expected = own.select("action").to_dict()["action"]
        found = program.module()(given.pop("observation"), **given)
        torch.testing.assert_close(found, (expected, after["memory"]) if "memory" in own else expected)
