"""The torch SMAX against JaxMARL, whose battles it replays with the same actions and draws."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats

import marl_envs as me
from benchmarks.jaxmarl_peer import interpreter
from marl_envs.games.smax import Smax
from marl_envs.games.smax.world import KINDS, STOP, TICK, TICKS
from marl_envs_adapters import SmacEnv
from tests.adapters.smac.simulators import Skirmish

BATTLES = 32
QUICK_TO_COMPILE = "--xla_backend_optimization_level=0 --xla_cpu_use_fusion_emitters=false"
CASES = {
    "smacv2_5_units": {},
    "5m_vs_6m": {  # A small map crowds the units.
        **{"map_width": 12, "map_height": 7, "max_steps": 8, "won_battle_bonus": 3.0},
        **{"attack_mode": "random", "see_enemy_actions": False, "walls_cause_death": False},
    },
}


def run_jaxmarl(file, cases, battles):
    cases = [[name, options, battles, options.get("max_steps", 100) + 1] for name, options in cases.items()]
    settings = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    settings |= {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": QUICK_TO_COMPILE}
    script = Path(__file__).with_name("smax_oracle.py")
    subprocess.run([interpreter(), "-P", script, file, json.dumps(cases)], env=settings, check=True)
    return dict(np.load(file))


@pytest.fixture(scope="module")
def jaxmarl(tmp_path_factory):
    return run_jaxmarl(tmp_path_factory.mktemp("smax") / "battles.npz", CASES, BATTLES)


def section(arrays, name):
    return {key.split("/")[1]: torch.tensor(value) for key, value in arrays.items() if key.startswith(f"{name}/")}


class Replay(Smax):
    """Has JaxMARL's starts and draws. Each step begins at JaxMARL's positions, so that rounding does not add up."""

    def __init__(self, name, theirs, **options):
        battles = theirs["done"].shape[1]
        self.theirs, self.time = theirs, torch.zeros((), dtype=torch.int64)
        self.first = {field: theirs[f"start_{field}"][:battles] for field in ("kind", "position", "health")}
        self.positions = torch.cat([self.first["position"][None], theirs["position"]])
        super().__init__(name, battles, **options)

    def _start(self):
        world = super()._start()
        vars(world).update(self.first, goal=self._size - self.first["position"][:, self._map.allies :])
        return world

    def _draws(self):
        delay, chase, aim = (self.theirs[name][self.time] for name in ("delay", "chase", "aim"))
        return delay, chase, aim if self.scenario.attack_mode == "random" else None

    def _step(self, tensordict):
        self.world.position = self.positions[self.time]
        outputs = super()._step(tensordict)
        self.time = self.time + 1
        return outputs

    def policy(self, td):
        return td.set(("agents", "action"), self.theirs["action"][self.time].long())


def replayed(name, options, theirs, compile):
    """Return our batch, which rows are in each env's first battle, and by key which of those differ from JaxMARL's."""
    env = Replay(name, theirs, **options)
    collector = me.Collector(env, env.policy, frames_per_batch=theirs["done"].numel(), compile=compile)
    batch = next(collector)
    assert collector.compiled == compile, collector.compile_reason
    theirs = {field: value if "start" in field else value.transpose(0, 1) for field, value in theirs.items()}
    allies, enemies = (theirs["health"] > 0).tensor_split([env._map.allies], 2)
    decided = ~allies.any(2) | ~enemies.any(2)
    expected = {
        ("agents", "observation"): theirs["observation"],
        ("agents", "action_mask"): theirs["action_mask"] | (~allies | decided[..., None])[..., None],
        ("agents", "mask"): allies & ~theirs["done"][..., None],
        ("agents", "terminated"): ~allies | decided[..., None],
        ("agents", "truncated"): allies & (theirs["done"] & ~decided)[..., None],
        ("info", "battle_won"): allies.any(2) & ~enemies.any(2),
        **{field: theirs[field] for field in ("state", "reward", "done")},
        "terminated": decided,
        "truncated": theirs["done"] & ~decided,
    }
    for key in ("agents", "observation"), ("agents", "action_mask"), ("state",):
        torch.testing.assert_close(batch[key][:, 0], theirs[f"start_{key[-1]}"][: len(batch)])
    rows, differ = theirs["done"].cumsum(1) - theirs["done"].long() == 0, {}
    for key, value in expected.items():
        ours, value = (each.reshape(*rows.shape, -1).float() for each in (batch["next"][key], value))
        differ[key] = rows & ~((ours - value).abs() <= 1e-3).all(2)
    return batch, rows, differ


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "compile"), [("smacv2_5_units", False), ("smacv2_5_units", True), ("5m_vs_6m", False)]
)
def test_battles_are_jaxmarls(jaxmarl, name, compile):
    batch, rows, differ = replayed(name, CASES[name], section(jaxmarl, name), compile)
    assert not {key: wrong.nonzero().tolist() for key, wrong in differ.items() if wrong.any()}
    after = batch["next"][rows]
    assert after["done"].sum() == BATTLES and after["truncated"].any() and after["terminated"].any()
    assert name == "5m_vs_6m" or after["info", "battle_won"].any()


@pytest.mark.slow
def test_the_maps_have_jaxmarls_armies(jaxmarl):
    armies = section(jaxmarl, "armies")
    assert sorted(armies) == sorted(Smax.available())
    for name, army in armies.items():
        env, (allies, *kinds) = me.make(f"smax:{name}"), army.tolist()
        assert len(env.group_map["agents"]) == allies and env.world.kind.shape == (1, len(kinds))
        assert name.startswith("smacv2") or env.world.kind[0].tolist() == kinds


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_starts_follow_jaxmarls_law(jaxmarl, name):
    def measures(kind, position):
        gaps = torch.cdist(position, position)
        places = position[:, [0, -1]].flatten(1).T
        return [
            *places,
            *gaps[:, 0].T[1:],
            gaps[:, -2, -1],
            gaps.mean((1, 2)),
            kind[:, 0],
            (kind == kind[:, :1]).sum(1),
        ]

    theirs, env = section(jaxmarl, name), me.make(f"smax:{name}", num_envs=4000, seed=0, **CASES[name])
    env.reset()
    samples = measures(env.world.kind, env.world.position), measures(theirs["start_kind"], theirs["start_position"])
    assert min(stats.ks_2samp(*pair, method="asymp").pvalue for pair in zip(*samples, strict=True)) > 1e-3


def test_the_layout_is_smac_envs():
    ours, smac = me.make("smax:3m"), SmacEnv(Skirmish())
    assert ours.group_map == smac.group_map
    assert ours.reward_spec[0] == smac.reward_spec and ours.done_spec[0] == smac.done_spec
    for key, spec in ours.observation_spec[0].items(True, True):
        theirs = smac.observation_spec[key]
        assert (type(spec), spec.dtype, len(spec.shape)) == (type(theirs), theirs.dtype, len(theirs.shape)), key
    assert ("agents", "action_mask") not in me.make("smax:3m", use_action_mask=False).reset()


def test_no_weapon_shoots_twice_in_a_step():
    """One reload is drawn for each unit and step, which relies on this."""
    assert min(kind.cooldown for kind in KINDS.values()) - TICK > (TICKS - 2) * TICK


def test_a_draw_pays_no_bonus():
    env = me.make("smax:3m", num_envs=2, seed=0)
    td = env.reset()
    env.world.position = torch.tensor([[14.0, 16], [1, 1], [2, 2], [17, 16], [3, 3], [4, 4]]).repeat(2, 1, 1)
    env.world.health = torch.tensor([[9.0, 0, 0, 9, 0, 0], [10, 0, 0, 9, 0, 0]])
    after = env.step(td.set(("agents", "action"), torch.full((2, 3), 5)))["next"]
    assert after["terminated"].all() and after["info", "battle_won"].tolist() == [False, True]
    assert after["reward"][:, 0].tolist() == pytest.approx([1 / 15, 1 + 1 / 15])


def test_attributes_change_the_rules():
    def stand(td):
        return td.set(("agents", "action"), torch.full((2, 3), STOP))

    collector = me.Collector(me.make("smax:3m", num_envs=2, seed=0, backend="torch"), stand, frames_per_batch=2 * 21)
    collector.set_attr("enemy_shoots", False)
    collector.set_attr("max_steps", 20)
    after = next(collector)["next"]
    assert after["done"].sum() == 2 and after["agents", "truncated"][:, -1].all()
    assert (after["agents", "observation"][..., -10] == 1).all(), "no ally is hurt"
    collector.set_attr("enemy_shoots", True)
    assert next(collector)["next", "terminated"].any()


@pytest.mark.parametrize(
    "option",
    [
        {"max_steps": 0},
        {"map_width": 2.5},
        {"attack_mode": "weakest"},
        {"won_battle_bonus": "1"},
        {"enemy_shoots": "no"},
    ],
    ids=str,
)
def test_a_bad_value_is_refused_by_name(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        me.make("smax:3m", **option)
    with pytest.raises(ValueError, match=next(iter(option))):
        me.Collector(me.make("smax:3m"), None, frames_per_batch=1).set_attr(*next(iter(option.items())))


def test_an_unknown_map_or_backend_is_refused():
    with pytest.raises(ValueError, match="no map '4m'.*'3m'"):
        me.make("smax:4m")
    with pytest.raises(ValueError, match="backend must be 'torch'"):
        me.make("smax:3m", backend="python")
