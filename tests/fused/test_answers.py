"""The compiled collector gives the plain one's batches."""

import copy
import io
import os
import pickle
import tempfile
from functools import partial

import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

import marl_envs as me
from marl_envs.collectors.fused import FusedRollout
from marl_envs.learn import ValueNorm
from marl_envs.tracing import kernels
from tests.fused.parts import ACTION, HIDDEN, OBSERVATION, Actor, Twins, Walkers, assert_same, collector


@pytest.mark.parametrize(
    "options",
    [{}, {"respawn": False}, {"masked": True}, {"noise": 0.1}, {"batch_size": ()}, {"batch_size": (2, 3)}],
    ids=str,
)
def test_a_torch_env(options):
    twins = Twins(partial(Walkers, **options))
    batch = twins.compare()
    twins.assert_fused()
    assert batch["next", "done"].any()
    assert batch["next", "agents", "terminated"].any() or options.get("batch_size") == ()
    torch.testing.assert_close(twins.fused.env.place, twins.plain.env.place)


@pytest.mark.parametrize("how", ["categorical", "tanh_normal"])
def test_a_policy_draws_what_it_does_in_a_plain_collector(how):
    continuous = how != "categorical"
    twins = Twins(
        partial(Walkers, continuous=continuous, masked=not continuous), partial(Actor, how, 2, 1 if continuous else 3)
    )
    twins.compare()
    twins.assert_fused()


@pytest.mark.parametrize("options", [{"masked": True}, {"continuous": True}], ids=str)
def test_random_play(options):
    twins = Twins(partial(Walkers, **options), lambda: None)
    assert twins.compare()["collector", "random"].all()
    twins.assert_fused()


@pytest.mark.parametrize("cell", ["GRUCell", "LSTMCell", "GRU", "LSTM"])
def test_memory(cell):
    twins = Twins(make_policy=partial(Actor, cell=cell))
    batch = twins.compare()
    twins.assert_fused()
    starting = batch["agents", "is_init"][..., 0]
    assert not batch[HIDDEN][starting].any() and batch[HIDDEN][~starting].all()


class Clipped(me.Transform):
    def setup(self, specs):
        self.seen = torch.zeros(())

    def on_reset(self, td, masks):
        self.seen += 100

    def on_step(self, td):
        self.seen += 1
        td["agents", "reward"] = td["agents", "reward"].clamp(max=0.5) + self.seen
        td["agents", "terminated"] |= td[OBSERVATION][..., :1] < -0.7


@pytest.mark.parametrize(
    "transforms, inputs",
    [
        (lambda: [me.RewardSum(), me.StepCounter(5), me.RewardScale(0.5), me.ClipAction(), me.TeamReward()], 2),
        (lambda: [me.ObservationNorm(), me.RewardNorm(), me.GlobalState()], 2),
        (lambda: [me.AgentId(), me.FrameStack(3), me.ObservationNorm(per_env=True)], 15),
        (lambda: [Clipped(), me.RewardSum()], 2),
    ],
    ids=["counters", "statistics", "observations", "own"],
)
@pytest.mark.parametrize("respawn", [True, False])
def test_transforms(transforms, inputs, respawn):
    def make():
        first, *rest = transforms()
        return me.TransformedEnv(me.TransformedEnv(Walkers(continuous=True, respawn=respawn), first), *rest)

    twins = Twins(make, partial(Actor, "tanh", inputs, 1))
    twins.compare(tolerance=1e-4)
    twins.assert_fused()
    torch.testing.assert_close(twins.fused.statistics(), twins.plain.statistics(), atol=1e-5, rtol=1e-5)


def test_warm_up_and_forced_resets():
    twins = Twins(make_policy=partial(Actor, cell="GRUCell"), init_random_frames=70, reset_at_each_iter=True)
    assert twins.compare(3)["next", "done"][:, -1].all()
    twins.assert_fused(eager_steps=14 + 1 + 2)


def test_batches_of_one_step_and_a_reset_of_the_collector():
    twins = Twins(steps=1)
    twins.compare(6)
    twins.change(me.Collector.reset)
    twins.compare(6)
    twins.assert_fused(eager_steps=2)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_goes_on_as_the_original_does(duplicate):
    original = collector(Walkers(noise=0.1), Actor("categorical", cell="GRUCell"))
    next(original)
    other = duplicate(original)
    assert_same(next(other), next(original), tolerance=0)
    assert other.compiled and other._fused.steps == 12


def test_inference_mode():
    twins = Twins(make_policy=partial(Actor, "categorical"))
    with torch.inference_mode():
        twins.compare()
    twins.assert_fused()


def torchrl_actor(kind):
    from torchrl.modules import MaskedCategorical, MultiAgentMLP, ProbabilisticActor, TanhNormal

    torch.manual_seed(0)
    net = MultiAgentMLP(2, 3 if kind == "masked" else 2, 3, centralised=False, share_params=kind != "unshared", depth=1)
    if kind == "masked":
        outputs, law = [("agents", "logits")], MaskedCategorical
        inputs = {"logits": outputs[0], "mask": ("agents", "action_mask")}
    else:
        net, law = nn.Sequential(net, NormalParamExtractor()), TanhNormal
        inputs = outputs = [("agents", "loc"), ("agents", "scale")]
    module = TensorDictModule(net, [OBSERVATION], outputs)
    return ProbabilisticActor(module, inputs, [ACTION], distribution_class=law, return_log_prob=True)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["shared", "unshared", "masked"])
def test_torchrls_actor(kind):
    twins = Twins(partial(Walkers, continuous=kind != "masked", masked=kind == "masked"), partial(torchrl_actor, kind))
    twins.compare(tolerance=1e-3)
    twins.assert_fused()


class Scaled(ValueNorm):
    def forward(self, values):
        return self.normalize(values)


def test_layers():
    def make():
        actor = Actor()
        actor.body.extend([nn.LayerNorm(8), nn.Dropout(0.25), nn.BatchNorm1d(3).eval(), nn.GELU(), Scaled()])
        return actor

    twins = Twins(make_policy=make)
    twins.compare()
    twins.assert_fused()


@pytest.mark.parametrize(("share", "training"), [(0.25, True), (1.0, True), (0.25, False)])
def test_the_dropout_operator_of_a_gpu(share, training):
    def policy(td):
        dropped, kept = torch.native_dropout(td[OBSERVATION], share, training)
        return td.update({ACTION: dropped.argmax(-1), ("agents", "dropped"): dropped, ("agents", "kept"): kept})

    twins = Twins(make_policy=lambda: policy)
    twins.compare()
    twins.assert_fused()


def test_new_weights_and_tensors_need_no_new_trace():
    twins = Twins()
    twins.compare(1)
    graph = twins.fused._fused._current.graph

    def learn(each):
        each.policy.head.weight.data.neg_()
        each.policy.body[0].weight = nn.Parameter(each.policy.body[0].weight * 2)
        each.env.home = -each.env.home
        each.env.limit += 1
        each.update_policy_weights_()

    twins.change(learn)
    twins.compare()
    twins.assert_fused()
    assert twins.fused._fused._current.graph is graph


def test_changed_numbers_take_effect_in_the_next_batch():
    twins = Twins(
        lambda: me.TransformedEnv(Walkers(continuous=True), me.RewardScale(2.0)), partial(Actor, "tanh", outputs=1)
    )
    for gain in (0.5, -2.0, 0.75, 1.5):
        twins.compare(1)
        twins.change(lambda each: setattr(each.policy, "gain", gain))  # noqa: B023
        twins.change(lambda each: setattr(each.env.base_env, "speed", gain / 8))  # noqa: B023
        twins.change(lambda each: setattr(each.env.transforms[0], "scale", gain))  # noqa: B023
    twins.compare(1)
    twins.assert_fused()
    assert twins.fused._fused._compiles == 2


def test_a_policy_that_reads_its_collector():
    def make():
        def policy(td):
            td[ACTION] = torch.full((5, 3), policy.collector.frames // 60)

        return policy

    twins = Twins(make_policy=make)
    twins.change(lambda each: setattr(each.policy, "collector", each))
    assert (twins.compare(3)[ACTION] == 2).all()
    twins.assert_fused()


def test_a_trainers_own_counters_cause_no_new_trace():
    class Trainer:
        def __init__(self):
            self.actor, self.steps, self.results = Actor(), 0, []

        def act(self, td):
            return self.actor(td)

    trainer = Trainer()
    fused = collector(Walkers(), trainer.act)
    for _ in range(3):
        trainer.results.append(next(fused))
        trainer.steps += 1
    assert fused.compiled and len(fused._fused._graphs) == 1


class IgnoresTheMask(Walkers):
    def __init__(self):
        super().__init__(respawn=False)
        self.limit, self.speed, self.episode = 4, 0.05, torch.zeros(())

    def _reset(self, tensordict):
        self.episode = self.episode + 1
        self.place = self.home.expand_as(self.place) / self.episode
        self.clock.zero_()
        return self.observe()


class CountsItsResets(Walkers):
    resets = 0

    def _reset(self, tensordict):
        self.resets += 1
        return super()._reset(tensordict)


class DrawsOnlyWhatItNeeds(Walkers):
    def _reset(self, tensordict):
        mask = tensordict["agents", "_reset"]
        self.place[mask] = torch.rand(int(mask.sum()), generator=self.rng) - 0.5
        self.clock[tensordict["_reset"]] = 0
        return self.observe()


class LooksAtTheMask(Walkers):
    def _reset(self, tensordict):
        if tensordict["_reset"].any():
            self.clock[tensordict["_reset"]] = 0
        self.place.copy_(torch.where(tensordict["agents", "_reset"], self.home, self.place))
        return self.observe()


class KeepsATuple(Walkers):
    def __init__(self):
        super().__init__()
        self.last = (self.place.clone(), TensorDict(clock=self.clock.clone()))

    def _step(self, tensordict):
        results = super()._step(tensordict)
        results["agents", "reward"] = self.place - self.last[0] + self.last[1]["clock"][..., None]
        self.last = (self.place.clone(), TensorDict(clock=self.clock.clone()))
        return results


@pytest.mark.parametrize("env", [IgnoresTheMask, CountsItsResets, DrawsOnlyWhatItNeeds, LooksAtTheMask, KeepsATuple])
def test_envs_as_people_write_them(env):
    twins = Twins(env, partial(Actor, cell="GRUCell"), steps=24)
    twins.compare()
    twins.assert_fused(eager_steps=24 if env is LooksAtTheMask else 1)
    assert getattr(twins.fused.env, "resets", 0) == getattr(twins.plain.env, "resets", 0)


def test_reset_options():
    class Shifted(Walkers):
        def _reset(self, tensordict, shift=0.0):
            super()._reset(tensordict)
            self.place += shift * tensordict["agents", "_reset"]
            return self.observe()

    twins = Twins(Shifted)
    for options in ({"shift": 0.25}, [{"shift": i / 16} for i in range(5)]):
        twins.change(lambda each: each.env.set_reset_options(options))  # noqa: B023
        twins.compare()
    twins.assert_fused(eager_steps=2)


def noisy(env=Walkers, seed=0):
    transformed = me.TransformedEnv(
        env(noise=0.1, scatter=0.2), me.ObservationNorm(), me.StepCounter(6), me.RewardSum()
    )
    return collector(transformed, Actor("categorical", cell="GRUCell"), seed=seed)


def test_draws_are_fresh_and_repeat_under_a_seed():
    before = torch.get_rng_state()
    first, again, other = (torch.cat([next(each), next(each)], 1) for each in (noisy(), noisy(), noisy(seed=1)))
    assert_same(first, again, tolerance=0)
    assert not torch.equal(first[OBSERVATION], other[OBSERVATION])
    assert torch.equal(before, torch.get_rng_state())
    batch = next(collector(Walkers(scatter=0.1), Actor(), steps=40))
    starts = batch[OBSERVATION][..., 0][batch["agents", "is_init"][..., 0]]
    assert len(starts.unique()) == len(starts) > 50


@pytest.mark.parametrize("env", [Walkers, DrawsOnlyWhatItNeeds, LooksAtTheMask])
def test_resume_is_exact(env):
    run, resumed, file = noisy(env), noisy(env, seed=5), io.BytesIO()
    next(run)
    torch.save(run.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for _ in range(2):
        assert_same(next(resumed), next(run), tolerance=0)
    assert resumed.compiled


def test_a_state_moves_between_compiled_and_plain_collectors():
    twins = Twins(make_policy=partial(Actor, cell="GRUCell"))
    twins.compare(1)
    fused, plain = twins.fused.state_dict(), twins.plain.state_dict()
    twins.fused.load_state_dict(plain)
    twins.plain.load_state_dict(fused)
    twins.compare()
    twins.assert_fused(eager_steps=2)


@pytest.mark.slow
def test_with_the_compiler(compiler):
    def make():
        return me.TransformedEnv(Walkers((19,), masked=True, noise=0.1), me.ObservationNorm(), me.RewardSum())

    twins = Twins(make, partial(Actor, "categorical", cell="GRUCell"))
    first = twins.compare(1, tolerance=1e-4)
    kept = first.clone()
    twins.change(lambda each: each.policy.head.weight.data.neg_())
    twins.compare(tolerance=1e-4)
    twins.assert_fused()
    assert_same(first, kept, tolerance=0)


def marked_walkers(folder):
    """Build an env in a worker, which leaves a file in `folder` for each graph that it builds."""

    def backend(*arguments):
        os.close(tempfile.mkstemp(dir=folder)[0])
        return kernels.uncompiled(*arguments)

    FusedRollout.backend = staticmethod(backend)
    return me.TransformedEnv(Walkers(), me.ObservationNorm())


@pytest.mark.slow
@pytest.mark.filterwarnings("error:.*uncompiled")
def test_workers_take_new_weights_without_compiling_again(tmp_path):
    runs = []
    for compile in (True, False):
        policy, envs = Actor(cell="GRUCell"), [partial(marked_walkers, tmp_path)] * 2
        with me.MultiSyncCollector(envs, policy, frames_per_batch=80, seed=0, compile=compile) as workers:
            runs.append([next(workers).clone()])
            for _ in range(3):
                policy.head.weight.data.neg_()
                workers.update_policy_weights_()
                runs[-1].append(next(workers).clone())
    for got, expected in zip(*runs, strict=True):
        assert_same(got, expected, tolerance=1e-4)
    assert len(list(tmp_path.iterdir())) == 2 * 2  # The second graph also counts what the other worker has not seen.
