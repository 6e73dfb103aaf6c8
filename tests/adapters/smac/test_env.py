"""`SmacEnv` over scripted simulators, with their raw loops as the oracle."""

import sys
from functools import partial
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch

import marl_envs as me
from marl_envs_adapters import SmacEnv
from tests.adapters.games.test_replay import through_a_file
from tests.adapters.smac.simulators import (
    FiveValues,
    GlobalDraws,
    Lite,
    PerAgent,
    Process,
    ScaledRewards,
    Skirmish,
    StarCraft2Env,
    WinsUnannounced,
)

pytestmark = pytest.mark.filterwarnings("error")

FORMS = {
    "SMAC's": Skirmish,
    "marked": partial(Skirmish, continuing_episode=True),
    "wins unannounced": WinsUnannounced,
    "five values": FiveValues,
    "per agent": PerAgent,
    "global draws": GlobalDraws,
    "SMAClite's": lambda **script: gymnasium.wrappers.TimeLimit(Lite(**script), 6),
    "StarCraft": StarCraft2Env,
}


def play(env, steps, **keywords):
    return env.rollout(steps, break_when_any_done=False, **keywords)


def require_equal(first, second):
    assert set(first.keys(True, True)) == set(second.keys(True, True))
    for key, value in first.items(True, True):
        assert torch.equal(value, second[key]), key


@pytest.mark.parametrize("kind", [Skirmish, StarCraft2Env])
@pytest.mark.parametrize("seeded_by", ["the adapter", "its constructor"])
def test_it_equals_the_raw_loop(kind, seeded_by):
    env = SmacEnv(kind(seed=99), seed=5) if seeded_by == "the adapter" else SmacEnv(kind(seed=5))
    raw = kind(seed=5)
    raw.reset()
    for td in play(env, 15).unbind(0):
        alive = [raw.alive(unit) for unit in range(3)]
        assert td["agents", "mask"].tolist() == alive
        assert np.array_equal(td["agents", "observation"], raw.get_obs())
        assert np.array_equal(td["agents", "action_mask"][alive], np.array(raw.get_avail_actions())[alive])
        assert np.array_equal(td["state"], raw.get_state())
        reward, done, info = raw.step((td["agents", "action"] * td["agents", "mask"]).tolist())
        assert td["next", "reward"].tolist() == [np.float32(reward)]
        assert np.array_equal(td["next", "agents", "observation"], raw.get_obs())
        assert np.array_equal(td["next", "state"], raw.get_state())
        assert (td["next", "done"], td["next", "info", "dead_allies"]) == (done, info["dead_allies"])
        if done:
            raw.reset()


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("script", "steps", "won", "truncated"),
    [
        ({}, 6, False, [True, False, True]),
        ({"deaths": {0: 6}}, 6, False, [False, True, True]),
        ({"win_at": 4}, 4, True, [False] * 3),
        ({"win_at": 6}, 6, True, [False] * 3),
        ({"deaths": {0: 1, 1: 3, 2: 3}}, 3, False, [False] * 3),
        ({"deaths": {0: 1, 1: 3, 2: 6}}, 6, False, [False] * 3),
    ],
    ids=["timeout", "a death at the timeout", "win", "win at the limit", "defeat", "defeat at the limit"],
)
def test_only_an_undecided_battle_is_truncated(form, script, steps, won, truncated):
    after = SmacEnv(FORMS[form](**script), seed=0).rollout(20)["next"]
    assert after["info", "battle_won"].dtype == torch.bool
    assert after["info", "battle_won"].tolist() == [False] * (steps - 1) + [won]
    assert (after["truncated"][-1], after["terminated"][-1]) == (any(truncated), not any(truncated))
    assert after["agents", "truncated"][-1, :, 0].tolist() == truncated
    assert after["agents", "terminated"][-1, :, 0].tolist() == [not each for each in truncated]
    assert after["reward"].shape == (steps, 1) and (after["reward"] > 0).all()


def test_a_dead_unit_is_sent_the_no_op_whatever_the_policy_says():
    rollout = SmacEnv(Skirmish()).rollout(9, lambda td: td.set(("agents", "action"), torch.ones(3, dtype=torch.long)))
    assert rollout["agents", "mask"][:, 1].tolist() == [True] * 2 + [False] * 4
    assert rollout["next", "agents", "terminated"][:, 1, 0].tolist() == [False] + [True] * 5


def test_a_unit_that_only_waits_is_not_dead():
    class Waiting(Skirmish):
        def get_avail_actions(self):
            return [[1, *[int(self.steps % 2 == 0 and self.alive(unit))] * 3] for unit in range(3)]

    rollout = SmacEnv(Waiting()).rollout(9)
    assert rollout["agents", "mask"].sum(0).tolist() == [6, 2, 6]
    assert not rollout["agents", "action"][1::2, [0, 2]].any()
    assert rollout["next", "truncated"][-1]


def test_units_may_join_late_and_come_back():
    class Reinforced(Skirmish):
        def alive(self, unit):
            return [True, self.steps not in (2, 3), self.steps >= 1][unit]

    env = SmacEnv(Reinforced())
    rollout = env.rollout(9)
    assert rollout["agents", "mask"].T.int().tolist() == [[1] * 6, [1, 1, 0, 0, 1, 1], [0, 1, 1, 1, 1, 1]]
    assert np.allclose(rollout["next", "reward"][:, 0], rollout["next", "state"][:, :3].sum(-1))


@pytest.mark.parametrize("simulator", [Lite, Skirmish, StarCraft2Env])
def test_the_adapters_own_limit_truncates(simulator):
    rollout = play(SmacEnv(simulator(), episode_limit=3), 6)
    assert rollout["next", "truncated"][:, 0].tolist() == [False, False, True] * 2
    assert not rollout["next", "terminated"].any()


def test_a_limit_that_is_raised_in_mid_episode_is_followed():
    env = SmacEnv(Skirmish(episode_limit=2))
    env.reset()
    env.unwrapped.episode_limit = 4
    assert env.rollout(9, auto_reset=False)["next", "truncated"][:, 0].tolist() == [False] * 3 + [True]


@pytest.mark.slow
@pytest.mark.parametrize("form", [form for form in FORMS if form != "StarCraft"])
def test_a_seed_fixes_the_episodes_and_a_saved_state_goes_on(form):
    env, other = (SmacEnv(FORMS[form]()) for _ in range(2))
    me.check_env_specs(env, steps=8)
    for each in (env, other):
        each.set_seed(3)
    first = play(env, 9)
    require_equal(first, play(other, 9))
    assert not torch.equal(first["state"][0], first["state"][6])
    assert not torch.equal(first["state"][0], SmacEnv(FORMS[form](), seed=4).reset()["state"])
    for reseeded in (False, True):
        if reseeded:
            env.set_seed(8)
        resumed = SmacEnv(FORMS[form]())
        resumed.load_state_dict(through_a_file(env.state_dict()))
        require_equal(play(env, 10, auto_reset=False), play(resumed, 10, auto_reset=False))


def battle():
    return SmacEnv(Skirmish(seed=0, win_at=5))


@pytest.mark.slow
def test_runners_agree_and_resume_and_give_a_win_rate():
    with me.SerialEnv(3, battle) as serial, me.ParallelEnv(3, battle, 1) as parallel:
        for env in (serial, parallel):
            env.set_seed(1)
        first = play(serial, 8)
        require_equal(first, play(parallel, 8))
        assert first["state"][:, 0, 0].unique().numel() == 3
        state, expected = through_a_file(parallel.state_dict()), play(serial, 6, auto_reset=False)
        scores = me.evaluate(parallel, None, episodes=4, seed=0)
        assert scores["length"].tolist() == [5] * 4 and scores["final", "info", "battle_won"].all()
        require_equal(expected, play(parallel, 6, auto_reset=False))
        parallel.load_state_dict(state)
        require_equal(expected, play(parallel, 6, auto_reset=False))


def test_an_illegal_action_is_refused_and_nothing_is_lost():
    env = me.SerialEnv(2, battle)
    td = env.reset()
    with pytest.raises(ValueError, match=r"'agent_2' is 3, and only \[1, 2\]"):
        env.step(td.set(("agents", "action"), torch.tensor([[1, 1, 1], [1, 3, 3]])))
    assert env.step(td.set(("agents", "action"), torch.ones(2, 3, dtype=torch.long)))["next", "state"][:, 3].eq(1).all()


def test_it_draws_through_a_wrapper_that_drops_the_mode():
    class Wrapper:
        def __init__(self):
            self.env = Skirmish()

        def __getattr__(self, name):
            return getattr(self.env, name)

        def render(self):
            return self.env.render()

    for simulator in (Skirmish(), Wrapper()):
        with SmacEnv(simulator) as env:
            env.rollout(2)
            assert np.array_equal(env.render(), np.full((4, 6, 3), 2))


def test_starcraft_runs_in_one_process_at_a_time():
    before = Process.running
    with SmacEnv(StarCraft2Env(), seed=1) as env:
        starts = [env.reset()["state"] for _ in range(2)]
        env.set_seed(1)
        assert torch.equal(env.reset()["state"], starts[0]) and not torch.equal(*starts)
        assert Process.running == before + 1
        with pytest.raises(RuntimeError, match="exact=False"):
            env.state_dict()
    assert Process.running == before


@pytest.mark.parametrize("script", [{}, {"late": True}, {"mixed": True}])
@pytest.mark.parametrize("launched", [False, True])
def test_every_won_battle_pays_20(script, launched):
    simulator = ScaledRewards(seed=0, **script)
    if launched:
        simulator.reset()
    with SmacEnv(simulator) as env:
        for seed in range(3):
            assert play(env, 9)["next", "reward"].view(3, 3).sum(1).tolist() == pytest.approx([20] * 3)
            env.set_seed(seed)


def test_an_episode_does_not_start_with_the_last_ones_actions():
    rollout = play(SmacEnv(Lite(), episode_limit=2, seed=0), 6)
    assert not rollout["state"][::2, 4:].any()
    assert torch.equal(rollout["next", "state"][:, 4:], rollout["agents", "action"].float())


def test_a_crash_of_starcraft_is_a_truncation():
    last = SmacEnv(StarCraft2Env(crash_at=3)).rollout(9)["next"][2]
    assert last["truncated"] and not last["terminated"] and not last["info", "battle_won"]


def test_a_map_is_found_in_the_package(monkeypatch):
    maps = SimpleNamespace(get_smac_map_registry=lambda: {"3m": {}, "2s3z": {}})
    monkeypatch.setitem(sys.modules, "smac.env.starcraft2.maps.smac_maps", maps)
    monkeypatch.setitem(sys.modules, "smac.env.starcraft2.starcraft2", SimpleNamespace(StarCraft2Env=StarCraft2Env))
    assert {"2s3z", "3m"} <= set(SmacEnv.available())
    with me.make("smac:2s3z", win_at=2) as env:
        assert env.map_name == "2s3z" and env.rollout(9)["next", "info", "battle_won"].tolist() == [False, True]
    with pytest.raises(ValueError, match="Did you mean '2s3z'"):
        me.make("smac:2s3")


def test_listing_imports_neither_smac_nor_smacv2(tmp_path, monkeypatch):
    for package, maps in {"smac": {"3m": {}, "8m": {}}, "smacv2": {"10gen_zerg": {}, "3m": {}}}.items():
        (folder := tmp_path / package / "env/starcraft2/maps").mkdir(parents=True)
        (folder / "smac_maps.py").write_text(f"from pysc2.maps import lib\nmap_param_registry = {maps}")
        (tmp_path / package / "__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert [name for name in SmacEnv.available() if "/" not in name] == ["10gen_zerg", "3m", "8m"]
    assert not {"smac", "smacv2"} & sys.modules.keys()


def test_smacv2_is_refused_beside_smac(monkeypatch):
    monkeypatch.setitem(sys.modules, "smac.env.starcraft2.maps.smac_maps", SimpleNamespace())
    with pytest.raises(RuntimeError, match="needs smacv2, but this process has imported smac"):
        SmacEnv("10gen_zerg", capability_config={})


@pytest.mark.parametrize(("name", "package"), [("3m", "smac"), ("10gen_zerg", "smacv2"), ("smaclite/3m", "smaclite")])
def test_a_missing_package_is_named(name, package, monkeypatch):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match=rf"github.com/[\w-]+/{package}.git"):
        SmacEnv(name)


class TooFewRows(Skirmish):
    def get_obs(self):
        return super().get_obs()[:2]


class OwnRewards(Skirmish):
    def step(self, actions):
        return [1, 2, 3], *super().step(actions)[1:]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: SmacEnv(Skirmish), TypeError, "Call the class first"),
        (lambda: SmacEnv(gymnasium.make("CartPole-v1")), TypeError, "lacks get_obs, get_state"),
        (lambda: SmacEnv(Skirmish(), difficulty="7"), TypeError, "already built"),
        (lambda: SmacEnv(Skirmish(), episode_limit=0), ValueError, "episode_limit"),
        (lambda: SmacEnv(Skirmish(), frame_skip=2), ValueError, "step_mul"),
        (lambda: SmacEnv(TooFewRows()), ValueError, r"get_obs\(\) of TooFewRows should give 3 rows"),
        (lambda: SmacEnv(OwnRewards()).rollout(1), ValueError, "one reward to the team"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()
