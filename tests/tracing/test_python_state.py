"""Python state in VMAS's own compiled step and in a compiled update. tests/fused has the same for a collector."""

import copy
import types

import pytest
import torch
from torch import nn

from marl_envs.learn import CompiledUpdate
from marl_envs.tracing import kernels
from marl_envs.tracing.compiled import CompiledFunction
from marl_envs_adapters import VmasEnv
from tests.adapters.vmas.compiled.scenarios import Chase, chase
from tests.adapters.vmas.compiled.twins import Twins

pytestmark = pytest.mark.filterwarnings("error:.* goes on uncompiled", "ignore::DeprecationWarning")


@pytest.fixture(autouse=True)
def recorded_graph_only(monkeypatch):
    monkeypatch.setattr(CompiledFunction, "backend", staticmethod(kernels.uncompiled))


class Scenarios:
    """Two scenarios whose reward gains `extra(owner, distance)`, one compiled and one plain."""

    def __init__(self, extra, **attributes):
        self._twins = Twins(chase(lambda self, agent, distance: extra(self, distance), **attributes))
        self._twins.compare_state = False
        self.owners, self.driver = [sim.scenario for sim in self._twins.sims], self._twins.fast

    def step(self, times):
        with torch.no_grad():
            self._twins.step(times)


class Updates:
    """Two updates whose loss gains `extra(owner, errors)`, one compiled and one plain."""

    def __init__(self, extra, **attributes):
        def update_of(owner):
            def update(rows):
                errors = (rows * owner.trained - 1) ** 2
                owner.optimizer.zero_grad()
                loss = (errors * (1 + extra(owner, errors.detach()))).mean()
                loss.backward()
                owner.optimizer.step()
                return loss

            owner.trained = nn.Parameter(torch.zeros(()))
            owner.optimizer = torch.optim.SGD([owner.trained], 0.01)
            return update

        self.owners = [types.SimpleNamespace(**{name: make() for name, make in attributes.items()}) for _ in range(2)]
        self._plain, self._compiled = update_of(self.owners[0]), CompiledUpdate(update_of(self.owners[1]))

    @property
    def driver(self):
        return self._compiled._by_size[5]

    def step(self, times):
        for rows in [torch.linspace(0, 1, 5)] * times:
            torch.testing.assert_close(self._compiled([rows]), [self._plain(rows).detach()])
            torch.testing.assert_close(*(owner.trained for owner in self.owners))


both = pytest.mark.parametrize("kind", [Scenarios, Updates])


@both
def test_each_container_that_a_step_builds_is_a_new_one(kind):
    def extra(owner, values):
        owner.stats = {"loss": values.sum(), "parts": [types.SimpleNamespace(first=values[0])]}
        return 0.0

    pair, kept = kind(extra), []
    for _ in range(7):
        pair.step(1)
        kept.append([owner.stats for owner in pair.owners])
    for plain, compiled in kept:
        torch.testing.assert_close(*((each["loss"], each["parts"][0].first) for each in (compiled, plain)))
    assert pair.driver.compiled_steps >= 4


@both
def test_a_counter_that_is_put_back_between_steps(kind):
    def extra(owner, values):
        owner.t += 1
        return owner.t

    pair = kind(extra, t=int)
    with pytest.warns(UserWarning, match=r"changes .*\.t, which is state on the Python side"):
        for _ in range(3):
            pair.step(3)
            for owner in pair.owners:
                owner.t = 0


@both
def test_a_number_that_changes_on_every_step_is_an_input(kind):
    def weight():
        made = nn.Parameter(torch.ones(()), requires_grad=False)
        made.lr_scale = 1.0
        return made

    pair = kind(lambda owner, x: x * owner.weight.lr_scale + max(0.5, 1 - owner.level / 8), weight=weight, level=int)
    pair.step(3)
    for level in range(1, 30):
        for owner in pair.owners:
            owner.weight.lr_scale, owner.level = 1 / (1 + level), level
        pair.step(1)
    assert pair.driver.compiled_steps >= 29 and len(pair.driver._graphs) <= 4


@both
def test_a_scripted_network_falls_back(kind):
    pair = kind(lambda owner, values: owner.net(values), net=lambda: torch.jit.script(nn.Dropout(1.0)))
    with pytest.warns(UserWarning, match="net, a RecursiveScriptModule whose state cannot be watched"):
        pair.step(3)
    for owner in pair.owners:
        owner.net.eval()
    pair.step(2)


@pytest.mark.slow
@both
def test_a_network_under_torch_compile(kind):
    pair = kind(lambda owner, values: owner.net(values), net=lambda: torch.compile(nn.Tanh(), backend="eager"))
    pair.step(6)
    assert pair.driver.compiled_steps >= 3


@both
def test_an_audit_finds_a_change_that_no_guard_sees(kind, monkeypatch):
    monkeypatch.setattr(torch, "bonus_of_this_test", 0.0, raising=False)  # The globals of torch itself are not watched.
    pair = kind(lambda owner, values: torch.bonus_of_this_test)
    pair.step(6)
    torch.bonus_of_this_test, pair.driver._until_audit = 1.0, 0
    with pytest.warns(UserWarning, match="gave other results once compiled, in .*(reward|returned)"):
        pair.step(2)


@both
def test_an_audit_that_runs_out_of_memory_does_not_count_as_passed(kind, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError

    pair = kind(lambda owner, values: 0.5)
    pair.step(6)
    monkeypatch.setattr("marl_envs.tracing.rounding.disagreement", out_of_memory)
    pair.driver._until_audit = 0
    with pytest.warns(UserWarning, match="no memory left to audit it"):
        pair.step(2)


def test_the_step_after_a_first_reset_is_audited(monkeypatch):
    monkeypatch.setattr(torch, "bonus_of_this_test", 0.0, raising=False)
    twins = Twins(chase(lambda *_: torch.bonus_of_this_test))
    twins.step(6)
    torch.bonus_of_this_test = 1.0
    twins.reset()
    with pytest.warns(UserWarning, match="gave other results"):
        twins.step(1)


def test_an_audit_changes_no_data(monkeypatch):
    runs = []
    for audits in (True, False):
        monkeypatch.setattr(CompiledFunction, "_audit_is_due", lambda *_, **__: audits)  # noqa: B023
        env = VmasEnv(Chase, 3, max_steps=4, seed=0, compile=True, u_noise=0.1)
        runs.append(env.rollout(10, break_when_any_done=False))
        assert env._compiled.compiled_steps >= 7
    assert (runs[0] == runs[1]).all()


def test_a_copy_from_a_machine_with_no_compiler_compiles(monkeypatch):
    with monkeypatch.context() as there, pytest.warns(UserWarning, match=r"no C\+\+ compiler"):
        there.setattr(CompiledFunction, "backend", staticmethod(kernels.compiled))
        there.setenv("CXX", "no-such-compiler")
        env = VmasEnv(Chase, 3, seed=0, compile=True)
    other = copy.deepcopy(env)
    other.rollout(5)
    assert other.compiled and other._compiled.compiled_steps >= 2
