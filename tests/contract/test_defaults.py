"""Defaults that keep the data right in every runner, whatever the game, the factory or the policy does."""

import copy
import functools
import io

import numpy as np
import pytest
import torch

import marl_envs as me
from tests.scripted import Arena, RowArena, assert_same

SEEN, ACTION, PAID = ("agents", "observation"), ("agents", "action"), ("next", "agents", "reward")
RUNNERS = {"serial": me.SerialEnv, "parallel": functools.partial(me.ParallelEnv, num_workers=2)}


@pytest.fixture(params=RUNNERS)
def runner(request):
    built = []

    def build(*arguments, **options):
        built.append(RUNNERS[request.param](*arguments, **options))
        return built[-1]

    yield build
    for env in built:
        env.close()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def play_on(env, steps):
    return env.rollout(steps, auto_reset=False, break_when_any_done=False)


class Stateless(Arena):
    """Steps from the observation that it is handed."""

    def _step(self, tensordict):
        self.age = tensordict[SEEN].clone()
        return super()._step(tensordict)


@pytest.mark.parametrize("rebinds", [False, True])
@pytest.mark.parametrize(
    "build", [lambda: Stateless((2,), lives=(99,)), lambda: me.SerialEnv(2, lambda: Stateless(lives=(99,)))]
)
def test_a_policy_that_scales_its_observation_does_not_move_the_env(build, rebinds):
    def policy(td):
        td.set(SEEN, td[SEEN] * 10) if rebinds else td[SEEN].mul_(10)
        return td.set(ACTION, torch.zeros(td["agents"].shape, dtype=torch.int64))

    env = build()
    td, by_hand = env.reset(), []
    for _ in range(3):
        step, td = env.step_and_maybe_reset(policy(td))
        by_hand.append(step)
    for batch in (torch.stack(by_hand, 1), env.rollout(3, policy), next(me.Collector(env, policy, frames_per_batch=6))):
        assert batch[SEEN][0].flatten().tolist() == [0, 10, 20]
        assert batch["next"][SEEN][0].flatten().tolist() == [1, 2, 3]


def test_a_nan_is_named_with_its_env_and_agent(arenas):
    env = arenas(4, 4)
    with pytest.raises(ValueError, match=r"\('agents', 'observation'\) is NaN in env 0, agent 0 \('agent_0'\)"):
        env.reset(start=float("nan"))
    env.run_type_checks = False
    assert env.reset(start=float("nan"))[SEEN].isnan().all()


class Faulty(RowArena):
    """On its second step, `fault` spoils the second agent's reward or action mask."""

    def __init__(self, fault=None):
        super().__init__(lives=(99, 99))
        self.observation_spec["agents", "action_mask"] = me.Binary((2, 3))
        self.fault = fault

    def _reset_row(self, masks):
        super()._reset_row(masks)
        self.outputs["agents", "action_mask"][...] = True

    def _step_row(self):
        super()._step_row()
        if self.clock == 2 and self.fault:
            self.outputs["agents", self.fault][1] = np.nan if self.fault == "reward" else False


class Mend(me.Transform):
    def on_step(self, td):
        td["agents", "reward"].nan_to_num_(7)
        td["agents", "action_mask"][..., 0] = True


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "error"), [("reward", "is NaN"), ("action_mask", "allows no action")])
def test_a_bad_step_never_reaches_a_batch_unless_a_transform_mends_it(runner, fault, error):
    env = runner(2, [Faulty, lambda: Faulty(fault)])
    with pytest.raises(ValueError, match=rf"'{fault}'\) {error} in env 1, agent 1 \('agent_1'\)"):
        next(me.Collector(env, frames_per_batch=8))
    assert me.TransformedEnv(env, Mend()).rollout(3)[PAID][1, 1, 1] == (7 if fault == "reward" else 1)


@pytest.mark.slow
def test_reset_options_hold_for_later_resets_and_are_saved(arenas):
    env, other = arenas(2, 3, lives=(99,)), arenas(2, 3, lives=(99,))
    env.rollout(1)
    env.set_reset_options([{"start": 10.0}, {"start": 20.0}])
    other.load_state_dict(through_a_file(env.state_dict()))
    for each in (env, other):
        assert play_on(each, 4)[SEEN].flatten(1).tolist() == [[1, 10, 11, 10], [1, 2, 20, 21]]
    assert env.reset(start=5.0)[SEEN].flatten().tolist() == [5, 5]
    env.set_reset_options({"start": 7.0})
    assert env.reset()[SEEN].flatten().tolist() == [7, 7]
    with pytest.raises(ValueError, match="list of 3 reset options for 2 envs"):
        env.set_reset_options([{}] * 3)


def seeded(seed, static=False, kind=RowArena):
    env = kind(noise=1.0, lives=(99,))
    env.set_seed(seed, static_seed=static)
    return env


def test_copies_that_a_factory_seeds_alike_get_their_own_streams(runner):
    fixed, batch = runner(3, lambda: seeded(0)), me.SerialEnv(3, lambda: seeded(5))
    batch.set_seed(0)
    assert_same(fixed.rollout(6, break_when_any_done=False), batch.rollout(6, break_when_any_done=False))
    assert len(fixed.reset()[SEEN].unique()) == 3


def test_distinct_seeds_stay_and_twins_can_be_asked_for():
    starts = me.SerialEnv(3, [lambda seed=seed: seeded(seed) for seed in (0, 0, 1)]).reset()[SEEN].flatten()
    assert len(starts.unique()) == 3
    assert starts[2] == seeded(1).reset()[SEEN].item()
    assert len(me.SerialEnv(3, lambda: seeded(0, static=True)).reset()[SEEN].unique()) == 1
    nested = me.SerialEnv(2, lambda: me.SerialEnv(2, [lambda: seeded(0), lambda: seeded(1)]))
    assert len(nested.reset()[SEEN].unique()) == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Arena, RowArena])
def test_what_set_attr_set_is_saved(runner, kind):
    env, other = (runner(2, lambda: me.TransformedEnv(seeded(0, kind=kind), me.RewardSum())) for _ in range(2))
    env.rollout(1)
    earlier = env.state_dict()
    env.set_attr("noise", np.float32(100))
    other.load_state_dict(through_a_file(env.state_dict()))
    assert other.get_attr("noise") == [100, 100]
    assert_same(play_on(other, 6), play_on(env, 6))
    env.load_state_dict(earlier)
    assert env.get_attr("noise") == [1, 1]


def test_an_attribute_that_cannot_be_saved_must_be_set_again():
    env, other = (me.SerialEnv(2, lambda: type("Judged", (Arena,), {"judge": None})()) for _ in range(2))
    env.set_attr("judge", max)
    with pytest.raises(ValueError, match=r"Call set_attr\('judge', ...\) before loading"):
        other.load_state_dict(env.state_dict())
    other.set_attr("judge", max)
    other.load_state_dict(env.state_dict())
    assert other.get_attr("judge") == [max, max]


class Late(RowArena):
    """Its `score` is an integer at first and a fraction from step `limit - 1` on; `won` comes on the last step."""

    def __init__(self, limit):
        super().__init__(lives=(99, 99), limit=limit)
        self.observation_spec["agents", "info", "score"] = me.Unbounded((2,), torch.int64)

    def _step_row(self):
        super()._step_row()
        self.outputs["agents", "info", "score"][...] = 2**24 + 1
        if self.clock >= self.limit - 1:
            self.late_outputs["agents", "info", "score"] = np.full(2, 0.5, np.float32)
        if self.clock == self.limit:
            self.late_outputs["info", "won"] = np.array(True)


class Idle(me.Transform):
    def on_observation(self, td):
        pass


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda env: env, lambda env: me.TransformedEnv(env, me.RewardSum(), Idle())])
def test_info_that_comes_late_is_kept(runner, wrap):
    env, other = (wrap(runner(2, [lambda: Late(3), lambda: Late(4)])) for _ in range(2))
    batch = next(me.Collector(env, frames_per_batch=12))
    big = 2**24 + 1
    assert batch["next", "info", "won"].int().tolist() == [[0, 0, 1, 0, 0, 1], [0, 0, 0, 1, 0, 0]]
    assert batch["next", "agents", "info", "score"][1, :, 0].tolist() == [big, big, 0.5, 0.5, big, big]
    assert batch["agents", "info", "score"][1, :, 0].tolist() == [0, big, big, 0.5, 0, big]
    assert not batch["info", "won"].any()
    assert env.observation_spec["info", "won"] == me.Unbounded((2,), torch.bool)
    other.load_state_dict(through_a_file(env.state_dict()))
    assert_same(play_on(other, 5), play_on(env, 5))


@pytest.mark.slow
def test_late_info_passes_transforms_inside_a_runner_and_a_collectors_workers():
    def build(limit):
        return me.TransformedEnv(Late(limit), Idle())

    rollout = me.SerialEnv(2, [lambda: build(3), lambda: build(99)]).rollout(70, break_when_any_done=False)
    with me.MultiSyncCollector([lambda: build(3), lambda: build(99)], frames_per_batch=140) as collector:
        for batch in (rollout, next(collector)):
            assert batch["next", "info", "won"].sum(1).tolist() == [23, 0]
            assert batch["next", "agents", "info", "score"][:, 1, 0].tolist() == [0.5, 2**24 + 1]
    assert build(100).rollout(500)["next", "info", "won"].nonzero().tolist() == [[99]]


class Narrowing(Arena):
    """The upper bound of its action falls to `high` after the first step."""

    def __init__(self, high):
        super().__init__(limit=99)
        self.high = high
        self.action_spec["agents", "action"] = me.Bounded(0, 1, (2, 1))

    def _step(self, tensordict):
        spec = self.action_spec.clone()
        spec[ACTION] = me.Bounded(0, self.high, (2, 1))
        self.action_spec = spec
        return super()._step(tensordict)


@pytest.mark.slow
def test_runners_and_transforms_follow_a_range_that_changes(runner):
    env = me.TransformedEnv(runner(2, [lambda: Narrowing(0.1), lambda: Narrowing(0.5)]), me.RewardSum())
    env.set_seed(0)
    highest = env.rollout(30)[ACTION][:, 1:].flatten(1).amax(1)
    assert 0.05 < highest[0] <= 0.1 < 0.4 < highest[1] <= 0.5


def normalised(start):
    env = RowArena(lives=(999,), limit=99)
    env.set_reset_options({"start": start})
    return me.TransformedEnv(env, me.ObservationNorm(), me.RewardNorm())


def counts_and_means(statistics):
    return [(float(own[SEEN]["count"]), round(float(own[SEEN]["mean"]), 4)) for own in statistics]


def test_copies_share_one_set_of_statistics(runner):
    factories = [lambda: normalised(0.0), lambda: normalised(100.0)]
    env, resumed = runner(2, factories), me.SerialEnv(2, factories)
    collector = me.Collector(env, frames_per_batch=8)
    next(collector), next(collector)
    assert counts_and_means(norm.statistics() for norm, _ in env.get_attr("transforms")) == [(18, 54)] * 2
    env.rand_step()
    resumed.load_state_dict(through_a_file(env.state_dict()))
    assert_same(play_on(resumed, 3), play_on(env, 3))
    assert counts_and_means(norm.statistics() for norm, _ in resumed.get_attr("transforms")) == [(26, 56)] * 2


def test_a_loop_of_the_callers_own_shares_statistics_too():
    env = me.SerialEnv(2, [lambda: normalised(0.0), lambda: normalised(100.0)])
    env.reset()
    for _ in range(32):
        env.rand_step()
    assert counts_and_means(norm.statistics() for norm, _ in env.get_attr("transforms")) == [(66, 66)] * 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", [me.MultiSyncCollector, me.MultiAsyncCollector])
def test_workers_share_statistics_that_are_saved_and_serve_an_evaluation(kind):
    with kind([lambda: normalised(0.0), lambda: normalised(100.0)], frames_per_batch=8, seed=0) as collector:
        batches = [next(collector) for _ in range(6)]
        statistics, state = collector.statistics(), through_a_file(collector.state_dict())
    moments = statistics["ObservationNorm", 1, SEEN]
    if kind is me.MultiSyncCollector:
        assert (moments["count"].item(), moments["mean"].item()) == (50, pytest.approx(62))
        assert (batches[1][SEEN][0, 1:] < -0.5).all()
        assert (batches[1][SEEN][1, 1:] > 0.5).all()
    else:
        assert moments["count"].item() in (49, 50)  # One worker may have delivered them all.
    seen = []

    def policy(td):
        seen.append(td[SEEN].item())
        return td.set(ACTION, torch.zeros(1, dtype=torch.int64))

    me.evaluate(lambda: me.TransformedEnv(normalised(0.0), me.StepCounter(1)), policy, 1, statistics=statistics)
    assert seen == [pytest.approx((-moments["mean"] / moments["var"].sqrt()).item(), rel=1e-4)]
    smaller = me.Collector(me.SerialEnv(3, lambda: normalised(0.0)), frames_per_batch=3)
    smaller.load_state_dict(state, exact=False)
    torch.testing.assert_close(smaller.statistics(), statistics)


def test_a_new_env_evaluates_a_policy_with_the_statistics_of_its_collector():
    def policy(td):
        seen.append(td[SEEN].item())
        return td.set(ACTION, torch.zeros(1, dtype=torch.int64))

    def one_step():
        return me.TransformedEnv(normalised(50.0), me.StepCounter(1))

    seen = []
    with me.Collector(normalised(0.0), policy, frames_per_batch=20) as collector:
        next(collector)
        moments = collector.statistics()["ObservationNorm", 1, SEEN]
        scores = me.evaluate(one_step, policy, 1)
    assert seen[-1] == pytest.approx(((50 - moments["mean"]) / moments["var"].sqrt()).item(), rel=1e-4)
    assert scores["agents", "return"].item() == 1  # Rewards stay unscaled.
    with pytest.raises(ValueError, match="ObservationNorm has seen no data.*statistics="):
        me.evaluate(one_step, policy, 1)


def test_an_inexact_load_keeps_statistics_and_settings_and_starts_new_episodes():
    def build(n):
        env = me.SerialEnv(n, lambda: RowArena(noise=1.0))
        env = me.TransformedEnv(env, me.RewardScale(1.0), me.ObservationNorm(), me.FrameStack(2), me.StepCounter(3))
        env.set_seed(0)
        return env

    env = build(2)
    env.rollout(3)
    env.set_attr("limit", 2)
    env.transforms[0].scale = 0.5
    for state in (env.state_dict(), env.state_dict(exact=False)):
        other = build(3)
        with pytest.raises(ValueError, match="exact=False"):
            other.load_state_dict(state)
        other.load_state_dict(through_a_file(state), exact=False)
        torch.testing.assert_close(other.transforms[1].statistics(), env.transforms[1].statistics())
        assert other.rollout(9)[PAID].flatten(1).tolist() == [[0.5] * 4] * 3
        assert not other.base_env.reset()[SEEN].equal(build(3).base_env.reset()[SEEN])
    with pytest.raises(ValueError, match="env with 4 transforms, and this one has 0"):
        Arena().load_state_dict(state, exact=False)


class Relabel(me.Transform):
    def __init__(self, level):
        self.level = level

    def on_step(self, td):
        td[(*self.level, "truncated")] |= td[(*self.level, "terminated")]
        td[(*self.level, "terminated")].fill_(False)


@pytest.mark.slow
@pytest.mark.parametrize(("level", "first"), [(("agents",), "truncated"), ((), "terminated")])
def test_a_transform_relabels_a_cause_and_the_other_levels_follow(arenas, level, first):
    env = me.TransformedEnv(arenas(9, lives=(1, 3), respawn=False), Relabel(level), Idle())
    after = env.rollout(9)["next"][0]
    assert after["agents", first][:, 0].flatten().tolist() == [True] * 3
    assert (after["agents", "terminated"] ^ after["agents", "truncated"]).equal(after["agents", "done"])
    for flags in (after["agents"][:, 1], after):
        assert (flags["truncated"].flatten().tolist(), flags["terminated"].any()) == ([False, False, True], False)


@pytest.mark.slow
def test_an_env_on_the_cpu_ignores_the_default_device(arenas):
    def collect():
        transforms = me.StepCounter(3), me.RewardSum(), me.ObservationNorm(), me.RewardNorm(), me.FrameStack(2)
        with torch.device("cpu"):
            base = arenas(2, 4)
        env = me.TransformedEnv(base, *transforms, me.AgentId(), me.GlobalState(), Idle())
        collector = me.Collector(env, frames_per_batch=8, seed=0)
        collector.load_state_dict(collector.state_dict())
        return next(collector), env.rollout(3), me.evaluate(env, episodes=2, seed=0)

    expected = collect()
    with torch.device("meta"):
        got = collect()
    for one, other in zip(got, expected, strict=True):
        assert_same(one, other)


@pytest.mark.parametrize(
    "spoil", [torch.Tensor.logical_not_, lambda flag: flag.numpy().fill(True), lambda flag: flag.unsqueeze_(-1)]
)
def test_flags_that_a_policy_or_a_hook_writes_to_are_clear_again_on_the_next_step(spoil):
    def look(td):
        seen.append(td["truncated"].tolist())
        spoil(td["truncated"])

    class Careless(Arena):
        def _step(self, td):
            look(td)
            return super()._step(td)

    def policy(td):
        look(td)
        return td.exclude("truncated").set(ACTION, torch.zeros(2, dtype=torch.int64))

    seen = []
    collector = me.Collector(Careless(lives=(99, 99), limit=99), frames_per_batch=1)
    next(collector)
    env = copy.deepcopy(collector.env)
    batch = env.rollout(5, policy, auto_reset=False)
    assert seen == [[False]] * 11
    assert not batch["truncated"].any() and not batch["next", "truncated"].any()
