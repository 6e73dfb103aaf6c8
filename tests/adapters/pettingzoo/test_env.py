import subprocess
import sys

import pytest
import torch

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from tests.games import ScriptedGame


@pytest.mark.parametrize(
    ("name", "groups"),
    [
        ("mpe/simple_spread", {"agents": 3}),
        ("mpe/simple_spread_v4", {"agents": 3}),
        ("mpe/simple_speaker_listener-v4", {"speaker": 1, "listener": 1}),
        ("classic/go", {"black": 1, "white": 1}),
        ("magent2/battlefield_v5", {"red": 12, "blue": 12}),
    ],
)
def test_names_and_default_groups(name, groups):
    assert {key: len(agents) for key, agents in PettingZooEnv(name).group_map.items()} == groups


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("mpe/simple_spred", "mpe/simple_spread"),
        ("simple_spread", "mpe/simple_spread"),
        ("mpe/simple_spread_v3", "mpe/simple_spread-v4"),
        ("magent2/batle", "magent2/battle"),
        ("tictactoe", "classic/tictactoe"),
    ],
)
def test_an_unknown_name_lists_near_matches(name, hint):
    with pytest.raises(ValueError, match=f"Did you mean.*'{hint}'"):
        me.make(f"pettingzoo:{name}")


@pytest.mark.parametrize(
    ("name", "option", "hint"),
    [
        ("mpe/simple_spread", "max_cycle", "max_cycles"),
        ("classic/go", "boardsize", "board_size"),
        ("magent2/battle", "mapsize", "map_size"),
        ("sisl/pursuit", "n_evader", "n_evader"),
    ],
)
def test_a_misspelt_keyword_is_an_error(name, option, hint):
    with pytest.raises(TypeError, match=f"option of {name}.*'{hint}'"):
        PettingZooEnv(name, **{option: 9})


@pytest.mark.parametrize(
    ("name", "module", "extra"),
    [
        ("mpe/simple", "mpe2", "pettingzoo"),
        ("classic/go", "pettingzoo", "pettingzoo"),
        ("classic/chess", "chess", "games"),
        ("sisl/multiwalker", "Box2D", "games"),
        ("magent2/battle", "magent2", "games"),
    ],
)
def test_a_missing_simulator_names_its_extra(monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    assert name not in PettingZooEnv.available()
    with pytest.raises(ModuleNotFoundError, match=f"extra '{extra}'"):
        PettingZooEnv(name)


@pytest.mark.slow
def test_mpe_loads_with_no_other_family_and_nothing_is_imported_early():
    script = """
import sys
from marl_envs_adapters import GymEnv, PettingZooEnv
assert not {"pettingzoo", "gymnasium", "gym"} & set(sys.modules)
sys.modules.update(dict.fromkeys(["chess", "rlcard", "shimmy", "pyspiel", "pymunk", "Box2D", "magent2", "gym"]))
print(len(PettingZooEnv("mpe/simple_spread").rollout(99)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=200).split() == ["25"]


def test_a_game_of_ones_own_in_the_registry(monkeypatch):
    import pettingzoo

    for version in (2, 10):
        spec = pettingzoo.EnvSpec(f"mine/clock-v{version}", ScriptedGame, {"length": version})
        monkeypatch.setitem(pettingzoo.parallel_registry, spec.id, spec)
    assert [len(me.make(f"pettingzoo:mine/{name}").rollout(99)) for name in ("clock", "clock_v2")] == [10, 2]


@pytest.mark.parametrize(
    ("game", "arguments", "error", "message"),
    [
        (ScriptedGame(), {"lenght": 3}, TypeError, "lenght.*already built"),
        (ScriptedGame, {}, TypeError, "Call a class"),
        (ScriptedGame(agents=0), {}, ValueError, "possible_agents"),
        (ScriptedGame(), {"frame_skip": 0}, ValueError, "frame_skip"),
        (ScriptedGame(), {"frame_skip": 1.5}, ValueError, "frame_skip"),
        (ScriptedGame(), {"frame_skip": True}, ValueError, "frame_skip"),
        (ScriptedGame(), {"state": True}, ValueError, "no working state"),
        (ScriptedGame(), {"group_map": {"a": ["agent_0"]}}, ValueError, "drops.*agent_1"),
        (ScriptedGame(), {"group_map": {"a": ["agent_0", "agent_1"], "b": ["agent_0"]}}, ValueError, "repeats"),
        (ScriptedGame(), {"info_spec": {"score": 3}}, TypeError, r"info_spec\['score'\]"),
    ],
)
def test_bad_arguments_are_refused_at_construction(game, arguments, error, message):
    with pytest.raises(error, match=message):
        PettingZooEnv(game, **arguments)


def test_state_is_there_where_the_game_has_one_unless_turned_off():
    class Undeclared(ScriptedGame):
        def state(self):
            return torch.tensor([self.steps, 7]).numpy()

    assert PettingZooEnv("mpe/simple_spread").reset()["state"].shape == (54,)
    assert "state" not in PettingZooEnv("mpe/simple_spread", state=False).reset()
    assert "state" not in PettingZooEnv("classic/rps").reset()
    assert PettingZooEnv(Undeclared()).rollout(2)["next", "state"].tolist() == [[1, 7], [2, 7]]


def test_the_simulator_and_its_attributes_can_be_read():
    env = PettingZooEnv("mpe/simple_spread", max_cycles=7)
    assert (env.max_cycles, env.possible_agents[0]) == (7, "agent_0")
    assert env.world is env.unwrapped.world
    with pytest.raises(AttributeError, match="simple_spread.*'wrold'"):
        _ = env.wrold


def test_reset_options_reach_the_game_and_close_closes_it():
    game = ScriptedGame()
    with PettingZooEnv(game) as env:
        assert env.unwrapped is game
        env.reset(level=3)
        assert game.options == {"level": 3}
        env.reset(options={"level": 4})
        assert game.options == {"level": 4}
    assert game.closed


@pytest.mark.cuda
def test_data_goes_to_the_device():
    on_gpu = PettingZooEnv("mpe/simple_spread", seed=0, device="cuda")
    assert on_gpu.rollout(3)["next", "agents", "observation"].is_cuda
    assert (on_gpu.reset(seed=1).cpu() == PettingZooEnv("mpe/simple_spread", seed=1).reset()).all()
