"""Envs and policies that keep state in Python give the plain collector's batches, compiled or not."""

import itertools
import logging
import math
import queue
import random
import threading
import types
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal

import marl_envs as me
from marl_envs.collectors.fused import FusedRollout
from marl_envs.tracing import kernels
from marl_envs_adapters import VmasEnv
from tests.adapters.vmas.compiled.scenarios import Chase
from tests.fused.parts import ACTION, OBSERVATION, Actor, Twins, Walkers, assert_same, collector

REWARD = ("agents", "reward")


def walkers(step=None, reset=None, length=None, **attributes):
    """Return a factory of `Walkers` whose reward gains `step(env)`, and whose reset first calls `reset(env, mask)`.

    With `length`, all episodes end together after that many steps. Each env calls the attributes' factories.
    """

    class Custom(Walkers):
        def __init__(self):
            super().__init__(respawn=length is None)
            if length:
                self.limit, self.speed = length, 0.01
            vars(self).update({name: make() for name, make in attributes.items()})

        def _step(self, tensordict):
            results = super()._step(tensordict)
            return results | {REWARD: results[REWARD] + (step(self) if step else 0)}

        def _reset(self, tensordict):
            if reset:
                reset(self, tensordict["_reset"])
            return super()._reset(tensordict)

    return Custom


def count(env):
    env.t += 1
    return env.t


def count_in_a_list(env):
    env.log.append(1)
    return len(env.log)


def lower_a_flag(env):
    paid, env.t = env.t == 0, 1
    return 5 * paid


def restart(env, mask):
    env.t = 0
    env.log.clear()


@pytest.mark.parametrize("length", [2, 6])
@pytest.mark.parametrize("step, name", [(count, "env.t"), (count_in_a_list, "env.log"), (lower_a_flag, None)])
def test_state_that_a_reset_puts_back(step, name, length):
    twins = Twins(walkers(step, restart, length, t=int, log=list))
    twins.compare()
    if name and length > 2:
        twins.assert_fell_back(f"changes {name}", "test_python_state.py:")


@pytest.mark.parametrize(
    "build, read",
    [
        (lambda x: {"loss": x}, lambda kept: kept["loss"]),
        (lambda x: [1, {"loss": x}], lambda kept: kept[1]["loss"]),
        (lambda x: types.SimpleNamespace(all=[x]), lambda kept: kept.all[0]),
        (lambda x: ({"loss": x},), lambda kept: kept[0]["loss"]),
    ],
    ids=["dict", "nested", "object", "tuple"],
)
def test_each_container_that_a_step_builds_is_a_new_one(build, read):
    def step(env):
        env.stats = env.also = build(env.place.sum())
        return 0

    twins, kept = Twins(walkers(step), steps=3), {True: [], False: []}
    for _ in range(4):
        twins.compare(1)
        twins.change(lambda each: kept[each.compiled].append(each.env.stats))
        assert read(twins.fused.env.stats) is read(twins.fused.env.also)
    twins.assert_fused()
    torch.testing.assert_close(list(map(read, kept[True])), list(map(read, kept[False])))


class Hourly(Chase):
    def prepare(self):
        self.hour = torch.zeros(())

    def observation(self, agent):
        return torch.stack([self.clock, self.hour.expand_as(self.clock)], -1)

    def post_step(self):
        super().post_step()
        self.hour += 1


class HourlyAtTimes(Hourly):
    def post_step(self):
        self.clock += 1
        self.hour += 5 * (self.clock[0] == 4)


class OpensAtTheHour(Hourly):
    def reset_world_at(self, env_index=None):
        super().reset_world_at(env_index)
        self.clock[slice(None) if env_index is None else env_index] = self.hour

    def observation(self, agent):
        return self.clock[:, None] + 0

    def post_step(self):
        self.hour = self.hour + 1


@pytest.mark.parametrize("scenario", [Hourly, HourlyAtTimes, OpensAtTheHour])
def test_starts_are_not_drawn_ahead_of_what_a_reset_reads(scenario):
    fused = collector(VmasEnv(scenario, num_envs=3, max_steps=5), None, steps=25)
    assert next(fused)[OBSERVATION][0, ::5, 0, -1].tolist() == [0, 5, 10, 15, 20]
    assert fused.compiled and fused._fused.steps >= 23


SHARED = types.SimpleNamespace()


def class_counter(env, *_):
    type(env).calls = getattr(type(env), "calls", 0) + 1
    return env.calls


def module_counter(env, *_):
    SHARED.calls += 1
    return SHARED.calls


@pytest.mark.parametrize("hook", ["step", "reset", "transform"])
@pytest.mark.parametrize(
    "use",
    [
        class_counter,
        module_counter,
        lambda *_: SHARED.numpy.random(),
        lambda *_: SHARED.python.random(),
        lambda *_: next(SHARED.levels),
        lambda *_: next(SHARED.streams[0]),
        lambda *_: SHARED.waiting.get(),
    ],
    ids=["class", "module", "numpy", "python", "iterator", "in a list", "queue"],
)
@pytest.mark.filterwarnings("ignore:The collector goes on")
def test_a_trial_leaves_classes_and_modules_as_they_were(use, hook):
    outcomes = []
    for compile in (True, False):

        class Using(me.Transform):
            def on_reset(self, td, masks):
                use(self)

        vars(SHARED).update(calls=0, numpy=np.random.default_rng(0), python=random.Random(0), levels=itertools.count())
        SHARED.streams, SHARED.waiting = [itertools.count()], queue.SimpleQueue()
        list(map(SHARED.waiting.put, range(99)))
        env = owner = walkers(**{} if hook == "transform" else {hook: use})()
        if hook == "transform":
            env = me.TransformedEnv(env, Using())
            (owner,) = env.transforms
        outcomes.append((next(collector(env, Actor(), compile=compile)), use(owner)))
    assert_same(outcomes[0][0], outcomes[1][0])
    assert outcomes[0][1] == outcomes[1][1]


def test_a_modules_torch_generator_is_compiled_with_its_draws():
    batches = []
    for compile in (True, False):
        vars(SHARED).clear()
        SHARED.dice = torch.Generator().manual_seed(0)
        each = collector(walkers(lambda env: torch.rand((), generator=SHARED.dice))(), Actor(), compile=compile)
        batches.append(next(each))
        assert each.compiled == compile
    assert_same(*batches)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_network():
    def make():
        actor = Actor()
        actor.body.append(torch.jit.script(nn.Dropout(0.5)))
        return actor

    twins = Twins(make_policy=make)
    twins.compare(1)
    twins.change(lambda each: each.policy.eval())
    twins.compare(1)
    twins.assert_fell_back("RecursiveScriptModule whose state cannot be watched")


@pytest.mark.parametrize("holder", [lambda: nn.Parameter(torch.ones(())), lambda: torch.ones(())])
def test_a_number_that_is_kept_on_a_tensor(holder):
    def make():
        weight = holder()
        weight.lr_scale = 1.0
        return weight

    twins = Twins(walkers(lambda env: env.weight * env.weight.lr_scale, weight=make))
    for scale in (2.0, 3.0):
        twins.compare(1)
        twins.change(lambda each: setattr(each.env.weight, "lr_scale", scale))  # noqa: B023
    twins.compare(1)
    twins.assert_fused()


def test_a_reset_that_binds_two_names_to_one_tensor():
    def reset(env, mask):
        env.total = env.previous = torch.zeros(())

    def step(env):
        env.total += 1
        gain, env.previous = env.total - env.previous, env.total.clone()
        return gain

    Twins(walkers(step, reset, 12), steps=20).compare()


@pytest.mark.parametrize("trainable", [False, True])
def test_a_reset_that_writes_a_parameter(trainable):
    def reset(env, mask):
        env.level.data += 1

    twins = Twins(
        walkers(lambda env: env.level.detach(), reset, 4, level=lambda: nn.Parameter(torch.ones(()), trainable))
    )
    twins.compare()


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_a_network_under_torch_compile(whole):
    def make():
        actor = Actor()
        actor.body = torch.compile(actor.body, backend="eager")
        return torch.compile(Actor(), backend="eager") if whole else actor

    twins = Twins(make_policy=make)
    twins.compare()
    twins.assert_fused()


# Numbers that change between batches.


def traces_of(twins, monkeypatch):
    """Return a list that gains an entry for each later trace."""
    traces, trace = [], twins.fused._fused._step.trace
    monkeypatch.setattr(twins.fused._fused._step, "trace", lambda *args: traces.append(1) or trace(*args))
    return traces


@pytest.mark.parametrize(
    "use, values",
    [
        (lambda env: env.level * env.place, [0.5, 1, np.float64(0.25), -3.0]),
        (lambda env: env.place.clamp(0, max(0.05, 1 - env.level / 10)), [1, 2, 3, 5]),
        (lambda env: torch.where(env.clock[..., None] > env.level, 2**-env.level, env.place), [1, 2, 3, 4]),
        (lambda env: Normal(env.place, env.level).log_prob(env.home), [0.5, 0.4, 0.3, 0.2]),
        (
            lambda env: torch.full((1,), env.level) / (env.home.new_tensor(env.level) - 9) / (env.level - env.home),
            [2.0, 3.0, 4.0, 5.0],
        ),
        (lambda env: torch.empty(3, 1).uniform_(-env.level, env.level, generator=env.rng), [2.0, 3.0]),
        (lambda env: torch.empty(3, 1).normal_(1, env.level, generator=env.rng), [2.0, 3.0]),
        (lambda env: torch.normal(env.place, env.level, generator=env.rng) + env.place.abs() ** env.level, [2.0, 3.0]),
    ],
    ids=["scale", "schedule", "integer", "distribution", "filled", "uniform_", "normal_", "normal"],
)
def test_a_number_that_keeps_changing_is_traced_once_more(use, values, monkeypatch):
    twins = Twins(walkers(use, level=lambda: 7.5), steps=4)
    twins.compare(1)
    for value in values:
        twins.change(lambda each: each.set_attr("level", value))  # noqa: B023
        twins.compare(1)
    traces = traces_of(twins, monkeypatch)
    for step in (1, 2, 3):
        twins.change(lambda each: each.set_attr("level", values[-1] + step))  # noqa: B023
        twins.compare(1)
    twins.assert_fused()
    assert not traces


@pytest.mark.parametrize(
    "use",
    [
        lambda env: env.place if env.level > 2.5 else -env.level * env.place,
        lambda env: math.exp(-env.level),
        lambda env: float(np.sqrt(env.level)),
        lambda env: env.place[:, : int(env.level)].sum(),
        lambda env: [1.0, 2.0, 4.0, 8.0, 16.0][round(env.level)],
        lambda env: len(f"{env.level:.{int(env.level)}f}") + isinstance(env.level, float),
        lambda env: env.place.double().mul(1e-3 + env.level).frac().float(),
        lambda env: 1 / (env.level - 3) if env.level != 3 else 0.0,
    ],
    ids=["branch", "math", "numpy", "slice", "index", "text", "double", "division"],
)
def test_python_sees_each_value_of_a_number(use):
    twins = Twins(walkers(use, level=lambda: 1.0), steps=3)
    for value in (1.0, 2.0, 3.0, 2.0, 4.0):
        twins.change(lambda each: each.set_attr("level", value))  # noqa: B023
        twins.compare(1)
    twins.assert_fused()


class Greedy(Actor):
    def __init__(self):
        super().__init__()
        self.epsilon = 1.0

    def forward(self, td):
        greedy = super().forward(td)[ACTION]
        return td.set(
            ACTION, torch.where(torch.rand(greedy.shape) < self.epsilon, torch.randint(3, greedy.shape), greedy)
        )


def test_an_annealed_epsilon_resumes_exactly(monkeypatch):
    twins, resumed = Twins(make_policy=Greedy, steps=4), collector(Walkers(), Greedy(), steps=4, seed=1)
    for batch in range(40):
        if batch == 2:
            traces = traces_of(twins, monkeypatch)
        twins.change(lambda each: setattr(each.policy, "epsilon", 0.95**batch))  # noqa: B023
        twins.compare(1)
    twins.assert_fused()
    assert not traces
    resumed.load_state_dict(twins.fused.state_dict())
    resumed.policy.epsilon = twins.fused.policy.epsilon = 0.1
    assert_same(next(resumed), next(twins.fused), tolerance=0)
    assert resumed._fused._current.guard.numbers.keys() == twins.fused._fused._current.guard.numbers.keys()


# The audit.


def spoilt_from(calls):
    """Return a backend whose results are right for that many calls, and then wrong."""
    made = itertools.count()

    def backend(module, examples, batch):
        def run(inputs):
            wrong = next(made) >= calls
            return [each + 0.01 * wrong if each.is_floating_point() else each for each in module.forward(*inputs)]

        return run

    return staticmethod(backend)


def test_code_that_goes_wrong_after_its_first_check_is_caught_before_its_batch_is_delivered(monkeypatch):
    monkeypatch.setattr(FusedRollout, "backend", spoilt_from(1))
    twins = Twins(partial(Walkers, noise=0.1), partial(Actor, "categorical"))
    twins.compare()
    twins.assert_fell_back("gave other results once compiled, in ")


def test_state_that_no_guard_sees_is_caught_at_the_first_reset(monkeypatch, caplog):
    # The globals of torch itself are not watched.
    monkeypatch.setattr(torch, "bonus_of_this_test", 0.0, raising=False)
    twins = Twins(walkers(lambda env: torch.bonus_of_this_test, length=8), steps=5)
    twins.compare(1)
    torch.bonus_of_this_test = 1.0
    with caplog.at_level(logging.INFO, "marl_envs.collectors"):
        twins.compare(2)
    assert "gave other results once compiled, in ('next', 'agents', 'reward')" in caplog.text


def test_a_write_that_only_the_eager_step_makes_is_caught(monkeypatch):
    def use(env):
        if torch.counts_in_this_test:
            env.count += 1
        return 0.0

    monkeypatch.setattr(torch, "counts_in_this_test", False, raising=False)
    # Other tests may have left threads behind.
    before = set(threading.enumerate()) - {threading.current_thread()}
    monkeypatch.setattr(threading, "enumerate", lambda real=threading.enumerate: set(real()) - before)
    twins = Twins(walkers(use, count=lambda: torch.zeros(())), steps=3)
    twins.compare(1)
    torch.counts_in_this_test, twins.fused._fused._until_audit = True, 0
    twins.compare(1)
    assert twins.fused.env.count == twins.plain.env.count == 3


def test_later_audits_come_ever_more_rarely(monkeypatch):
    clock = itertools.count()
    monkeypatch.setattr("time.perf_counter", lambda: next(clock))  # An audit takes as long as a batch.
    fused, audited = collector(Walkers(), Actor(), steps=1), []
    monkeypatch.setattr(fused._fused._step, "audit", lambda *_: audited.append(fused.frames // 5))
    for _ in range(330):
        next(fused)
    assert audited[2] < 8 and np.diff(audited[2:]).tolist() == [100, 200]


@pytest.mark.parametrize("make", [partial(Walkers, noise=0.1, scatter=0.2), partial(VmasEnv, Chase, 3, max_steps=4)])
def test_an_audit_changes_no_data(make, monkeypatch):
    runs = []
    for audits in (True, False):
        monkeypatch.setattr(FusedRollout, "_audit_is_due", lambda *_, **__: audits)  # noqa: B023
        each = collector(me.TransformedEnv(make(), me.ObservationNorm()), None, steps=3)
        runs.append(torch.cat([next(each) for _ in range(5)], 1))
        assert each.compiled and each._fused._resets
    assert_same(*runs, tolerance=0)


# No lasting harm.


@pytest.mark.parametrize("make", [partial(Walkers, scatter=0.2), partial(VmasEnv, Chase, 3, max_steps=4)])
def test_ctrl_c_while_compiling(make, monkeypatch):
    expected, errors = next(collector(make(), None)), [KeyboardInterrupt] * 7

    def backend(*arguments):
        if errors:
            raise errors.pop()
        return kernels.uncompiled(*arguments)

    monkeypatch.setattr(FusedRollout, "backend", staticmethod(backend))
    fused = collector(make(), None)
    while errors:
        with pytest.raises(KeyboardInterrupt):
            next(fused)
    assert_same(next(fused), expected, tolerance=0)
    assert fused.compiled and fused._fused._resets


@pytest.mark.slow
def test_a_compiler_that_is_interrupted_has_not_failed(compiler, monkeypatch, tmp_path):
    (program := tmp_path / "interrupted").write_text("#!/bin/sh\ncat > /dev/null\nexit 130\n")
    program.chmod(0o755)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", str(program))
    fused = collector(Walkers(), Actor())
    with pytest.raises(KeyboardInterrupt):
        next(fused)
    assert fused.compiled and fused._fused._resets


@pytest.mark.parametrize("compiler_there", ["no-such-compiler", "false"])
def test_a_checkpoint_from_a_machine_with_no_working_compiler(compiler_there, monkeypatch):
    with monkeypatch.context() as there, pytest.warns(UserWarning, match="compiler|could not be compiled"):
        there.setattr(FusedRollout, "backend", staticmethod(kernels.compiled))
        there.setenv("CXX", compiler_there)
        saved = collector(Walkers(), Actor())
        next(saved)
    resumed = collector(Walkers(), Actor())
    resumed.load_state_dict(saved.state_dict())
    assert_same(next(resumed), next(saved))
    assert resumed.compiled and resumed._fused._resets and resumed._fused.steps == 11


# Random envs and policies.

HOMES = {
    "attribute": lambda owner: owner,
    "class": type,
    "nested": lambda owner: owner.nested["a"][0],
    "on a tensor": lambda owner: owner.marker,
}
STARTS = {"int": int, "float": float, "list": list, "tensor": lambda: torch.zeros(()), "array": lambda: np.zeros(1)}
EDITS = {
    "none": lambda old: old,
    "grow": lambda old: [*old, 1] if isinstance(old, list) else old + 1,
    "in place": lambda old: old.__iadd__([1] if isinstance(old, list) else 1) if hasattr(old, "__iadd__") else old,
    "clear": lambda old: old * 0,
    "one": lambda old: [1] if isinstance(old, list) else old * 0 + 1,
}


def variable(name, home, start, in_step, in_reset, between):
    def edit(how, owner, *_):
        if how is not EDITS["none"]:
            setattr(home(owner), name, how(getattr(home(owner), name)))
        value = getattr(home(owner), name)
        return len(value) if isinstance(value, list) else float(value[0]) if isinstance(value, np.ndarray) else value

    edits = {"step": partial(edit, in_step), "reset": partial(edit, in_reset), "between": partial(edit, between)}
    return types.SimpleNamespace(start=lambda owner: setattr(home(owner), name, start()), **edits)


@pytest.mark.parametrize("seed", range(16))
def test_random_envs_and_policies_that_keep_state(seed):
    dice = random.Random(seed)

    def edit():
        return EDITS[dice.choice(["none"] * 4 + list(EDITS))]

    first, second, own = (
        variable(name, *(dice.choice(list(each.values())) for each in (HOMES, STARTS)), edit(), edit(), edit())
        for name in ("first", "second", "own")
    )
    length = dice.choice([None, 3, 5])

    def furnished(owner, *variables):
        vars(owner).update(nested={"a": [types.SimpleNamespace()]}, marker=torch.zeros(()))
        for each in variables:
            each.start(owner)
        return owner

    def make_env():
        step, reset = (
            lambda env: first.step(env) - 2 * second.step(env),
            lambda env, _: (first.reset(env), second.reset(env)),
        )
        return furnished(walkers(step, reset, length)(), first, second)

    def make_policy():
        class Stateful(Actor):
            def forward(self, td):
                return super().forward(td).set(("agents", "extra"), td[OBSERVATION] + own.step(self))

        return furnished(Stateful(), own)

    twins = Twins(make_env, make_policy, steps=dice.choice([2, 7]))
    for _ in range(4):
        twins.compare(1)
        twins.change(lambda each: (first.between(each.env), second.between(each.env), own.between(each.policy)))
    assert (
        twins.fused.compiled or "Python side" in twins.fused.compile_reason or "replaces" in twins.fused.compile_reason
    )
