import copy
import warnings

import mpe2  # noqa: F401 (it registers its games)
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from pettingzoo.test import parallel_api_test, parallel_seed_test

import marl_envs as me
from marl_envs_adapters import PettingZooEnv, to_pettingzoo
from tests.adapters.bridges.envs import Echo, EndFirstAgent, Walk, zoo
from tests.games import ScriptedGame, ScriptedTurns
from tests.scripted import Arena, RowArena, assert_same

ENVS = {
    "unbatched": lambda: Arena(respawn=False, noise=0.5),
    "batch of one": lambda: Arena((1, 1), respawn=False, noise=0.5),
    "serial": lambda: me.SerialEnv(1, lambda: RowArena(respawn=False, noise=0.5)),
    "transformed": lambda: me.TransformedEnv(Arena(respawn=False), me.StepCounter(3), me.RewardSum()),
    "every spec": zoo,
    "every spec, batch of one": lambda: zoo((1,)),
    "state in the data": Walk,
    "joiner": lambda: PettingZooEnv(ScriptedGame(5, 3, deaths={"agent_0": 1}, joins={"agent_2": 2}, noise=True)),
    "turns": lambda: PettingZooEnv(ScriptedTurns(agents=3, deaths={"player_0": 3})),
    "tictactoe": lambda: me.make("pettingzoo:classic/tictactoe"),
    "mpe": lambda: me.make("pettingzoo:mpe/simple_speaker_listener", max_cycles=4, continuous_actions=True),
    "padded": lambda: me.make("pettingzoo:mpe/simple_speaker_listener", max_cycles=4, pad=True),
    "vmas": lambda: me.make("vmas:simple_tag", num_envs=1, max_steps=4),
    "gym": lambda: me.make("gym:Taxi-v4", max_episode_steps=5),
}


def legal_actions(game, observations, infos):
    def mask(agent):
        seen = observations[agent]
        return (seen if isinstance(seen, dict) and "action_mask" in seen else infos[agent]).get("action_mask")

    return {agent: game.action_space(agent).sample(mask(agent)) for agent in game.agents}


@pytest.mark.parametrize("name", ENVS)
def test_passes_pettingzoos_tests(name):
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", "The env's reset takes no option 'options'")
        parallel_api_test(to_pettingzoo(ENVS[name]()), num_cycles=30)
    if name != "padded":  # That test ignores action masks, and the env refuses an action that is padding.
        parallel_seed_test(lambda: to_pettingzoo(ENVS[name]()), num_cycles=10)


@pytest.mark.parametrize("name", ENVS)
def test_observations_and_state_are_in_their_spaces(name):
    game = to_pettingzoo(ENVS[name]())
    observations, infos = game.reset(seed=0)
    for _ in range(3):
        assert observations and all(
            game.observation_space(agent).contains(seen) for agent, seen in observations.items()
        )
        assert not hasattr(game, "state_space") or game.state_space.contains(game.state())
        observations, *_, infos = game.step(legal_actions(game, observations, infos))


RAW = {
    "mpe": lambda: pettingzoo.make("parallel", "mpe/simple_tag", max_cycles=6),
    "continuous": lambda: pettingzoo.make("parallel", "mpe/simple_spread", max_cycles=6, continuous_actions=True),
    "deaths": lambda: pettingzoo.make("parallel", "sisl/multiwalker", terminate_on_fall=False, max_cycles=90),
    "scripted": lambda: ScriptedGame(
        6,
        3,
        deaths={"agent_0": 1},
        returns={"agent_0": 4},
        masks="observation",
        state=True,
        info=lambda agent, steps: {"big": 16777217 + steps},
    ),
}


@pytest.mark.parametrize("name", RAW)
def test_a_round_trip_is_the_raw_game(name):
    raw, game = RAW[name](), to_pettingzoo(PettingZooEnv(RAW[name](), state=name != "deaths"))
    assert game.possible_agents == raw.possible_agents
    for agent in raw.possible_agents:
        assert game.action_space(agent) == raw.action_space(agent)
        assert game.observation_space(agent) == raw.observation_space(agent)
        game.action_space(agent).seed(0)
    sizes = set()
    for seed in (0, 1):
        observations, infos = got = game.reset(seed=seed)
        np.testing.assert_equal(got, raw.reset(seed=seed))
        while raw.agents:
            assert set(game.agents) == set(raw.agents)
            sizes.add(len(game.agents))
            if name != "deaths":
                np.testing.assert_equal(game.state(), raw.state())
            actions = legal_actions(game, observations, infos)
            observations, *_, infos = got = game.step(copy.deepcopy(actions))
            seen, paid, *rest = raw.step(actions)
            if name == "scripted":  # Every action is legal for an agent that has terminated.
                seen = {a: o | {"action_mask": np.ones(3)} if rest[0][a] else o for a, o in seen.items()}
            np.testing.assert_equal(got, (seen, {agent: np.float32(value) for agent, value in paid.items()}, *rest))
        assert not game.agents
    assert (len(sizes) > 1) == (name in ("deaths", "scripted"))


def test_specs_become_each_agents_spaces():
    env = zoo()
    game = to_pettingzoo(env)
    assert sorted(game.possible_agents) == ["blue_0", "blue_1", "blue_2", "red_scouts_0", "red_scouts_1", "red_tanks_0"]
    assert isinstance(game.observation_space("red_scouts_0")["observation"]["pair"], spaces.Tuple)
    assert game.action_space("red_scouts_0") == spaces.MultiDiscrete([2, 3])
    assert game.action_space("red_tanks_0") == spaces.Discrete(4)
    assert game.action_space("blue_2") == spaces.Dict(
        move=spaces.Discrete(3), aim=spaces.Box(3, 4, (2,)), fire=spaces.MultiBinary(2)
    )


def test_each_agent_gets_its_own_entry_and_the_nearest_reward():
    env = zoo((1,))
    game = to_pettingzoo(env)
    actions = legal_actions(game, *game.reset(seed=0))
    actions |= {"red_scouts_1": [1, 2], "red_tanks_0": 2, "blue_1": {"move": 2, "aim": [2.5, 3], "fire": [1, 0]}}
    observations, rewards, _, _, infos = game.step(actions)
    got, shown = env.got[0], {key: value[0].numpy() for key, value in env.shown.items()}
    assert got["red", "scouts", "action"][1].tolist() == [1, 2]
    assert got["red", "tanks", "action"].tolist() == [[0, 0, 1, 0]]
    assert_same(got["blue", "action"][1], type(got)(move=2, aim=[2.5, 3.0], fire=[True, False], device="cpu"))

    scout, legal = observations["red_scouts_1"], shown["red", "scouts", "action_mask"][1]
    np.testing.assert_equal(scout["observation"]["image"], shown["red", "scouts", "observation", "image"][1])
    np.testing.assert_equal(scout["action_mask"], (legal[:2], legal[2:]))
    assert rewards["red_scouts_1"] == shown["red", "reward"] == infos["red_tanks_0"]["red/reward"]
    assert rewards["red_tanks_0"] == shown["red", "tanks", "reward"]
    assert rewards["blue_2"] == shown["blue", "reward"][2]
    assert infos["red_scouts_1"] == {
        "kills": shown["red", "scouts", "info", "kills"][1],
        "root/kills": shown["info", "kills"],
    }
    mask = {"move": shown["blue", "action_mask", "move"][2], "aim": None, "fire": None}
    np.testing.assert_equal(infos["blue_2"], {"kills": shown["info", "kills"], "action_mask": mask})


def test_a_group_with_no_observation_key_observes_its_other_keys():
    node = ("agents",)
    observation = {(*node, "position"): me.Unbounded((2, 3)), (*node, "info", "fuel"): me.Unbounded((2,))}
    game = to_pettingzoo(Echo(observation, {(*node, "action"): me.Categorical(2, (2,))}, nodes={node: (2,)}))
    observations, infos = game.reset()
    assert (list(observations["agent_1"]), list(infos["agent_1"])) == (["position"], ["fuel"])


def test_an_agent_is_reported_on_its_last_step_and_never_after():
    game = to_pettingzoo(Arena(respawn=False))
    game.reset()
    steps = [game.step({"agent_0": 0, "agent_1": 0}) for _ in range(4)]
    assert [step[2] for step in steps[1:3]] == [{"agent_0": True, "agent_1": False}, {"agent_1": False}]
    assert [step[0]["agent_1"].item() for step in steps] == [1, 2, 3, 4]
    assert (steps[3][3], game.agents, game.step({})) == ({"agent_1": True}, [], ({},) * 5)
    with pytest.raises(RuntimeError, match="Call reset"):
        game.step({"agent_1": 0})


def test_turns():
    game = to_pettingzoo(me.make("pettingzoo:classic/tictactoe"))
    game.reset(seed=0)
    for turn, cell in enumerate([0, 3, 1, 4]):
        mover, other = ("player_1", "player_2")[:: -1 if turn % 2 else 1]
        *_, infos = game.step({mover: cell})
        assert infos == {mover: {"waiting": True}, other: {}}
    assert game.step({"player_1": 2, "player_2": 8})[1] == {"player_1": 1, "player_2": -1}


def test_an_agent_waits_until_it_joins():
    game = to_pettingzoo(PettingZooEnv(ScriptedGame(joins={"agent_1": 1}, start=5)))
    assert game.reset() == ({"agent_0": 5, "agent_1": 0}, {"agent_0": {}, "agent_1": {"waiting": True}})
    assert game.step({"agent_0": 0, "agent_1": 2})[4] == {"agent_0": {}, "agent_1": {}}
    assert game.marl_env.unwrapped.received == [{"agent_0": 0}]


def test_an_agent_is_paid_while_it_waits():
    game = to_pettingzoo(PettingZooEnv(ScriptedTurns(1, agents=3)))
    game.reset()
    assert game.step({"player_0": 0})[1] == {"player_0": 1, "player_1": 10, "player_2": 10}


@pytest.mark.parametrize(
    ("agent", "action"),
    [
        ("red_scouts_0", 1),
        ("red_scouts_0", [1.0, 1.9]),
        ("red_scouts_0", [0, 3]),
        ("red_tanks_0", 4),
        ("red_tanks_0", -1),
        ("red_tanks_0", [1]),
        ("red_tanks_0", None),
        ("blue_0", 0),
        ("blue_0", {"move": 0, "aim": [2, 2]}),
        ("blue_0", {"move": 0, "aim": [2, np.nan], "fire": [0, 0]}),
        ("blue_0", {"move": 0, "aim": [2, 2], "fire": [0, 2]}),
    ],
)
def test_a_bad_action_is_refused_and_nothing_is_stepped(agent, action):
    game = to_pettingzoo(zoo())
    actions = legal_actions(game, *game.reset())
    with pytest.raises(ValueError, match="The action"):
        game.step(actions | {agent: action})
    game.step(actions)
    assert game.marl_env.clock == 1


def test_calls_out_of_order_or_for_the_wrong_agents():
    game = to_pettingzoo(zoo())
    for call in (game.state, lambda: game.step({})):
        with pytest.raises(RuntimeError, match="reset"):
            call()
    game = to_pettingzoo(Arena(respawn=False))
    game.reset()
    with pytest.raises(KeyError, match="no action for .'agent_1'"):
        game.step({"agent_0": 0})
    with pytest.raises(KeyError, match="actions for .'agent_7'"):
        game.step({"agent_0": 0, "agent_1": 0, "agent_7": 0})
    with pytest.raises(TypeError, match="dict from agent name"):
        game.step([0, 0])
    with pytest.raises(NotImplementedError, match="no 'state'"):
        game.state()


def test_options_render_copy_and_close():
    game = to_pettingzoo(Arena((1,), respawn=False))
    with pytest.warns(UserWarning, match="no option 'colour'"):
        assert game.reset(options={"colour": 1, "start": 0.5})[0]["agent_0"] == 0.5
    np.testing.assert_equal(game.render(), np.full((4, 6, 3), 4, np.uint8))
    twin = copy.deepcopy(game)
    game.close()
    assert game.marl_env.is_closed and twin.reset()[0]["agent_0"] == 0


def test_changing_what_was_returned_changes_nothing_else():
    game = to_pettingzoo(Walk())
    game.reset()[0]["agent_0"] += 100
    assert game.step({"agent_0": 1})[0]["agent_0"] == 1


SEEN, ACT = {("a", "observation"): me.Unbounded((2, 1))}, {("a", "action"): me.Categorical(2, (2,))}
GROUP = {("a",): (2,)}


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Arena((2,), respawn=False), r"batch size \[2\].*num_envs=1"),
        (Arena, "'agents' respawns.*respawn=False"),
        (lambda: Echo(SEEN, {}, nodes=GROUP), "action_spec has no"),
        (lambda: Echo({}, ACT, nodes=GROUP), "observes nothing"),
        (lambda: Echo(SEEN, ACT | {("vote",): me.Categorical(2)}, nodes=GROUP), "'vote'.* belongs to no agent"),
        (lambda: Echo(SEEN, ACT, extra={("wind",): me.Unbounded()}, nodes=GROUP), "'wind'.* belongs to no agent"),
        (lambda: Echo(SEEN, ACT, {("a", "reward", "x"): me.Unbounded((2, 1))}, nodes=GROUP), "one number"),
        (lambda: Echo({}, {("a", "action"): me.Categorical(2, (2, 3))}, nodes={("a",): (2, 3)}), "one agent axis"),
    ],
)
def test_what_pettingzoo_cannot_express_is_refused(build, message):
    env = build()
    with pytest.raises(ValueError, match=message):
        to_pettingzoo(env)


def test_a_respawn_that_a_transform_causes_is_refused():
    game = to_pettingzoo(me.TransformedEnv(zoo(), EndFirstAgent(("blue",), "terminated")))
    with pytest.raises(ValueError, match="'blue' respawns"):
        game.step(legal_actions(game, *game.reset()))


@pytest.mark.cuda
def test_an_env_on_a_gpu_gives_arrays():
    game = to_pettingzoo(Arena(respawn=False).to(torch.device("cuda")))
    game.reset()
    np.testing.assert_equal(game.step({"agent_0": 0, "agent_1": 0})[0]["agent_0"], [1])
