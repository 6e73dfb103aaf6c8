import pytest

from marl_envs_adapters._groups import group_agents
from marl_envs_adapters._install import require

AGENTS = {"red_0": 4, "red_1": 4, "blue 0": 6}


def test_default_groups():
    assert group_agents(AGENTS) == {"red": ["red_0", "red_1"], "blue": ["blue 0"]}
    assert group_agents({"player_1": 4, "player_2": 4}) == {"agents": ["player_1", "player_2"]}
    assert list(group_agents({"state_0": 4, "city_0": 4})) == ["state_group", "city"]


@pytest.mark.parametrize(
    ("group_map", "message"),
    [
        ({"red": ["red_0", "red_1"]}, r"drops \['blue 0'\]"),
        ({"red": ["red_0", "red_1"], "blue": ["blue 0", "red_0"]}, r"repeats \['red_0'\]"),
        ({"red": ["red_0", "red_1", "red_2"], "blue": ["blue 0"]}, r"unknown agents \['red_2'\]"),
        ({"all": list(AGENTS)}, "spaces differ.*pad=True"),
        ({"red": ["red_0", "red_1"], ("red", "spies"): ["blue 0"]}, "both a group and a team"),
        ({"next": ["red_0", "red_1"], "blue": ["blue 0"]}, "data layout needs"),
    ],
)
def test_a_bad_group_map_is_refused(group_map, message):
    with pytest.raises(ValueError, match=message):
        group_agents(AGENTS, group_map)


def test_a_missing_module_names_its_extra():
    with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[vmas\]"'):
        require("no_such_simulator", "vmas")
