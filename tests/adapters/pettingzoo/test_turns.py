import pickle

import pytest
import torch
from pettingzoo.utils import BaseWrapper, turn_based_aec_to_parallel
from supersuit import frame_skip_v0, sticky_actions_v0

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from tests.adapters.pettingzoo.oracle import raw_game, require_turns_match
from tests.games import ScriptedTurns
from tests.scripted import assert_same

pytestmark = pytest.mark.filterwarnings("error")


def movers(rollout):
    assert (rollout["agents", "mask"].sum(-1) == 1).all()
    return rollout["agents", "mask"].int().argmax(-1).tolist()


def script(moves):
    moves = iter(moves)
    return lambda td: td.set(("agents", "action"), torch.full((2,), next(moves)))


def test_the_losers_reward_appears_on_the_winning_move():
    rollout = PettingZooEnv("classic/tictactoe").rollout(9, script([0, 3, 1, 4, 2]))
    assert movers(rollout) == [0, 1, 0, 1, 0]
    assert rollout["next", "agents", "reward"][..., 0].tolist() == [[0, 0]] * 4 + [[1, -1]]
    assert rollout["agents", "action_mask"].sum(-1).tolist() == [[9, 9], [9, 8], [7, 9], [9, 6], [5, 9]]
    assert not rollout["next", "agents", "mask"][-1].any()
    assert (rollout["next", "terminated"][-1].item(), rollout["next", "truncated"][-1].item()) == (True, False)


def test_an_illegal_move_keeps_the_causes_that_the_game_gave():
    last = PettingZooEnv("classic/tictactoe").rollout(9, script([0, 0]))[-1]["next"]
    assert last["agents", "reward"].flatten().tolist() == [0, -1]
    assert last["agents", "terminated"].all() and last["agents", "truncated"].all()
    assert (last["terminated"].item(), last["truncated"].item()) == (True, False)


@pytest.mark.parametrize("dead_first", [True, False])
def test_the_empty_turn_of_an_early_death_is_taken_inside(dead_first):
    game = ScriptedTurns(6, 3, deaths={"player_2": 1}, dead_first=dead_first, masks=True)
    rollout = PettingZooEnv(game).rollout(20)
    assert movers(rollout) == [0, 1, 0, 1, 0, 1]
    assert game.received.count(("player_2", None)) == 1
    assert rollout["next", "agents", "observation"][:, 2, 0].tolist() == [1, 0, 0, 0, 0, 0]
    assert rollout["next", "agents", "reward"][..., 0].tolist() == [
        [1, 10, 10],
        *[[10, 1, 0], [1, 10, 0]] * 2,
        [10, 1, 0],
    ]
    assert rollout["next", "agents", "truncated"][-1].flatten().tolist() == [True, True, False]
    assert rollout["next", "truncated"][-1]


def test_joining_never_joining_and_coming_back():
    game = ScriptedTurns(7, 4, joins={"player_2": 2, "player_3": 99}, deaths={"player_1": 2}, returns={"player_1": 4})
    rollout = PettingZooEnv(game).rollout(20)
    assert movers(rollout) == [0, 1, 2, 0, 1, 2, 0]
    after = rollout["next", "agents"]
    assert after["observation"][..., 0].T.tolist()[1:] == [[1, 2, 0, 4, 5, 6, 7], [0, 2, 3, 4, 5, 6, 7], [0] * 7]
    assert after["terminated"][:, 1, 0].tolist() == [False, True, True, False, False, False, False]
    assert after["is_init"][..., 0].nonzero().tolist() == [[3, 1]]
    assert after["truncated"][-1].all()


class Phoenix(ScriptedTurns):
    """Brings an agent back on its own empty turn."""

    def step(self, action):
        mover = self.agent_selection
        super().step(action)
        if action is None and self.moves < self.length:
            self._add(mover)
            self._select()


def test_an_end_and_a_return_within_one_move_show_on_two_steps():
    after = PettingZooEnv(Phoenix(4, 3, deaths={"player_0": 1})).rollout(20)["next", "agents"]
    assert after["terminated"][:, 0, 0].tolist() == [True, False, False, False]
    assert after["is_init"][:, 0, 0].tolist() == [False, True, False, False]


def test_such_an_agent_cannot_also_be_the_next_mover():
    with pytest.raises(RuntimeError, match="'player_1' and gave it the next move"):
        PettingZooEnv(Phoenix(4, 3, deaths={"player_1": 1})).rollout(20)


def test_a_game_that_never_removes_its_dead_is_an_error_and_not_a_hang():
    game = ScriptedTurns(deaths={"player_1": 1})
    game._was_dead_step = lambda action: game._clear_rewards()
    with pytest.raises(RuntimeError, match="keeps selecting"):
        PettingZooEnv(game).rollout(20)


def test_the_turn_based_form_of_a_parallel_game_gives_the_same_returns():
    from mpe2 import simple_tag_v4

    def still(td):
        return td.update({(group, "action"): torch.ones(len(agents), dtype=int) for group, agents in groups.items()})

    parallel, turns = PettingZooEnv("mpe/simple_tag", seed=5), PettingZooEnv(simple_tag_v4.env(), seed=5)
    groups = parallel.group_map
    whole, by_moves = parallel.rollout(200, still), turns.rollout(200, still)
    assert len(by_moves) == 4 * len(whole)
    for group in groups:
        assert torch.equal(by_moves["next", group, "reward"][3::4], whole["next", group, "reward"])
        assert torch.equal(by_moves["next", group, "observation"][3::4], whole["next", group, "observation"])
    assert by_moves["next", "agent", "reward"].count_nonzero() == whole["next", "agent", "reward"].count_nonzero() > 0


def test_a_batch_plays_legal_moves_through_resets():
    rollout = me.make("pettingzoo:classic/tictactoe", num_envs=4, seed=0).rollout(30, break_when_any_done=False)
    assert (rollout["agents", "mask"].sum(-1) == 1).all()
    assert not rollout["next", "agents", "truncated"].any()
    assert (rollout["next", "agents", "reward"].sum(-2) == 0).all()
    assert rollout["next", "done"].sum() >= 12


def test_frame_skip_is_refused():
    with pytest.raises(ValueError, match="turn-based"):
        PettingZooEnv(ScriptedTurns(), frame_skip=2)


def test_rewards_left_standing_over_an_empty_turn_are_paid_once():
    class Untidy(ScriptedTurns):
        def _clear_rewards(self):
            pass

    assert PettingZooEnv(Untidy(2)).rollout(9)["next", "agents", "reward"][..., 0].tolist() == [[1, 10], [10, 1]]


def test_a_game_may_show_nothing_to_those_who_wait():
    class Private(ScriptedTurns):
        def observe(self, agent):
            return super().observe(agent) if agent == self.agent_selection else None

    assert PettingZooEnv(Private()).rollout(3)["agents", "observation"][..., 0].tolist() == [[0, 0], [0, 1], [2, 0]]


def test_a_game_that_empties_its_list_at_the_limit_keeps_its_final_observations():
    class Abrupt(ScriptedTurns):
        def step(self, action):
            super().step(action)
            if self.moves == self.length:
                self.agents = []

    last = PettingZooEnv(Abrupt(4)).rollout(9)["next"][-1]
    assert last["truncated"]
    assert last["agents", "observation"].tolist() == [[4], [4]]


class OwnWrapper(BaseWrapper):
    pass


@pytest.mark.parametrize("wrap", [lambda game: game, OwnWrapper, turn_based_aec_to_parallel])
def test_go_boards_of_two_sizes_play_side_by_side(wrap):
    games = [wrap(raw_game("classic/go", board_size=size)) for size in (3, 5)]
    envs = [pickle.loads(pickle.dumps(PettingZooEnv(games[0], seed=0))), PettingZooEnv(games[1], seed=0)]
    inputs, steps = [env.reset() for env in envs], [[], []]
    for _ in range(30):
        for index, env in enumerate(envs):
            step, inputs[index] = env.step_and_maybe_reset(env.rand_action(inputs[index]))
            steps[index].append(step)
    for env in envs:
        env.load_state_dict(env.state_dict())
    for size, played in zip((3, 5), steps, strict=True):
        alone = PettingZooEnv(wrap(raw_game("classic/go", board_size=size)), seed=0)
        assert_same(torch.stack(played), alone.rollout(30, break_when_any_done=False))


def test_go_draws_its_own_board_after_another_was_built():
    env = PettingZooEnv("classic/go", board_size=3, screen_height=60, render_mode="rgb_array", seed=0)
    require_turns_match(env, env.rollout(3), raw_game("classic/go", board_size=3), 0)
    frame = env.render()
    raw_game("classic/go", board_size=5)
    assert (env.render() == frame).all()


@pytest.mark.parametrize("wrap", [lambda game: game, OwnWrapper, lambda game: sticky_actions_v0(game, 0)])
def test_hanabi_starts_with_the_player_that_it_draws(wrap):
    env = PettingZooEnv(wrap(raw_game("classic/hanabi", players=3, random_start_player=True)), seed=0)
    rollouts = [env.rollout(4) for _ in range(12)]
    assert {movers(rollout)[0] for rollout in rollouts} == {0, 1, 2}
    for rollout in rollouts:
        assert movers(rollout) == [(movers(rollout)[0] + move) % 3 for move in range(len(rollout))]
    env.load_state_dict(env.state_dict())
    env.set_seed(0)
    assert_same(env.rollout(4), rollouts[0])


def test_under_frame_skip_v0_each_episode_starts_with_the_games_first_mover():
    env = PettingZooEnv(frame_skip_v0(ScriptedTurns(2, 3), 1))
    env.rollout(1)
    assert [movers(env.rollout(9)) for _ in range(2)] == [[0, 1]] * 2
