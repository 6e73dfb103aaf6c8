"""The policy that plays, and that is saved, is the policy that was trained."""

import collections
import dataclasses
import enum
import functools
import io
import itertools
import types

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn

import marl_envs as me
from marl_envs.collectors.policy_paths import PolicyReach
from tests.collectors import hideouts, subjects
from tests.collectors.hideouts import network, run
from tests.collectors.subjects import arena
from tests.collectors.test_resume import through_a_file


def compiled(kind):
    net = network()
    if kind == "module":
        inner = torch.compile(net, backend="eager")
        return (lambda td: run(td, inner)), lambda: net
    inner = torch.no_grad()(torch.compile(lambda ones: net(ones), backend="eager"))
    return (lambda td: run(td, inner)), lambda: net


def wrapped(wrap):
    net = wrap(network())
    return (lambda td: run(td, net)), lambda: net


def with_a_graph(net):
    net.last_output = 2 * net(torch.ones(1))
    return net


def on_itself(policy):
    return policy, lambda: policy.net


CASES = {
    "class attribute": lambda: on_itself(hideouts.InClass()),
    "slots": lambda: on_itself(hideouts.InSlots()),
    "helper's global": lambda: (hideouts.through_a_helper, lambda: hideouts.NET),
    "deque": lambda: (hideouts.newest_opponent, lambda: hideouts.POOL[-1]),
    "computed name": lambda: (hideouts.by_name, lambda: hideouts.NET),
    "parametrized": lambda: wrapped(nn.utils.parametrizations.weight_norm),
    "keeps an output": lambda: wrapped(with_a_graph),
    "compiled module": lambda: compiled("module"),
    "compiled function": lambda: compiled("function"),
}
cases = pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.slow] * ("compiled" in name)) for name in CASES]
)


def train(net):
    for parameter in net.parameters():
        parameter.data += 1


def assert_plays(batch, net):
    assert (batch["value"] == net(torch.ones(1))).all()


@pytest.mark.slow
@cases
def test_workers_play_the_parents_weights_and_a_checkpoint_has_them(case):
    policy, net = CASES[case]()
    with me.MultiSyncCollector([arena], policy, frames_per_batch=4) as collector:
        assert_plays(next(collector), net())
        train(net())
        collector.update_policy_weights_()
        assert_plays(saved := next(collector), net())
        state = through_a_file(collector.state_dict())
        train(net())
        collector.update_policy_weights_()
        collector.load_state_dict(state)
        assert_plays(saved, net())
        assert_plays(next(collector), net())


@cases
def test_a_checkpoint_loads_into_a_policy_that_was_never_called(case):
    policy, net = CASES[case]()
    collector = me.Collector(arena, policy, frames_per_batch=4)
    saved, state = next(collector), through_a_file(collector.state_dict())
    train(net())
    collector = me.Collector(arena, CASES[case]()[0], frames_per_batch=4)
    collector.load_state_dict(state)
    assert next(collector)["value"].equal(saved["value"])


class Tabular:
    def __init__(self, table):
        self.table, self.replay = table, torch.zeros(3)

    def __call__(self, td):
        return hideouts.play(td, float(self.table[0]["q"] if isinstance(self.table, TensorDict) else self.table[0]))


TABLES = {
    "numpy": lambda: np.zeros(2),
    "tensor": lambda: torch.zeros(2),
    "tensordict": lambda: TensorDict(q=torch.zeros(2), batch_size=[2]),
}


@pytest.mark.parametrize("table", TABLES.values(), ids=TABLES)
def test_a_checkpoint_has_the_plain_arrays_that_the_policy_reads(table):
    policy, other = Tabular(table()), Tabular(table())
    policy.table += 1
    policy.replay += 1
    state = through_a_file(me.Collector(arena, policy, frames_per_batch=4).state_dict())
    collector = me.Collector(arena, other, frames_per_batch=4)
    collector.load_state_dict(state)
    assert (next(collector)["value"] == 1).all() and not other.replay.any()


def test_workers_resume_with_the_arrays_of_the_last_update():
    with me.MultiSyncCollector([arena], policy := Tabular(np.ones(2)), frames_per_batch=4) as collector:
        policy.table += 1
        state = through_a_file(collector.state_dict())
        policy.table += 1
        collector.update_policy_weights_()
        collector.load_state_dict(state)
        assert (next(collector)["value"] == 1).all() and (policy.table == 2).all()


def test_a_pool_that_grows_is_sent_and_restored(monkeypatch):
    monkeypatch.setattr(hideouts, "POOL", pool := collections.deque([network()], maxlen=4))
    with me.MultiSyncCollector([arena], hideouts.newest_opponent, frames_per_batch=4) as collector:
        pool.append(played := network())
        collector.update_policy_weights_()
        assert_plays(next(collector), played)
        pool.append(unpublished := network())
        state = through_a_file(collector.state_dict())
        monkeypatch.setattr(hideouts, "POOL", collections.deque([network()], maxlen=4))
        collector.load_state_dict(state)
        assert_plays(next(collector), played)
    assert len(hideouts.POOL) == 3 and hideouts.POOL[2].weight.equal(unpublished.weight)


@pytest.mark.slow
@pytest.mark.parametrize("build", [lambda: hideouts.behind_a_cache, hideouts.BuiltOnFirstCall])
def test_a_worker_refuses_weights_that_it_was_not_sent(build):
    with me.MultiSyncCollector([arena], build(), frames_per_batch=8) as collector:
        for _ in range(2):
            with pytest.raises(ValueError, match=r"parameter of shape \[1, 1\] that this worker built"):
                next(collector)


@pytest.mark.slow
def test_a_worker_refuses_them_beside_compiled_code():
    double = torch.compile(lambda value: 2 * value, backend="eager")
    policy = lambda td: run(td, lambda ones: double(hideouts.cached()(ones)) / 2)  # noqa: E731
    collector = me.MultiAsyncCollector([arena], policy, frames_per_batch=2)
    with collector, pytest.raises(ValueError, match="that this worker built"):
        next(collector)


def test_a_network_behind_a_cache_is_saved_once_it_is_declared():
    def collector(**options):
        return me.Collector(arena, hideouts.behind_a_cache, frames_per_batch=2, **options)

    next(undeclared := collector())
    with pytest.raises(RuntimeError, match="policy_state="):
        undeclared.state_dict()
    declared = collector(policy_state={"actor": hideouts.cached()})
    saved, state = next(declared), declared.state_dict()
    train(hideouts.cached())
    declared.load_state_dict(state)
    assert next(declared)["value"].equal(saved["value"])


def test_a_network_that_the_first_call_builds_is_saved_and_loads_after_a_call():
    saver, loader = (me.Collector(arena, hideouts.BuiltOnFirstCall(), frames_per_batch=2) for _ in range(2))
    next(saver)
    with pytest.raises(ValueError, match="call it once before loading"):
        loader.load_state_dict(saver.state_dict())
    me.evaluate(arena, loader.policy, episodes=1)
    loader.load_state_dict(saver.state_dict())
    assert_plays(next(loader), saver.policy.net)


def test_settings_in_imported_modules_arrive(monkeypatch):
    with me.MultiSyncCollector([arena], hideouts.exploring, frames_per_batch=2) as collector:
        assert (next(collector)["rates"] == 1).all()
        monkeypatch.setattr(hideouts, "EPSILON", 2.0)
        monkeypatch.setitem(hideouts.CONFIG.rates, "noise", 3.0)
        monkeypatch.setattr(hideouts.Schedule, "temperature", 4.0)
        monkeypatch.setattr(hideouts.exploring, "bonus", 5.0)
        monkeypatch.setattr(subjects, "RATE", 6.0)
        collector.update_policy_weights_()
        assert next(collector)["rates"][0, 0, 0].tolist() == [2, 3, 4, 5, 6]


def test_declared_names_outlast_the_code_around_them():
    first, second, critics = network(), network(), [network(), network()]
    saver = me.Collector(
        arena, lambda td: run(td, first), frames_per_batch=2, policy_state={"a": first, "c": critics[0]}
    )
    loader = me.Collector(
        arena, lambda td: run(td, second), frames_per_batch=2, policy_state={"a": second, "c": critics[1]}
    )
    loader.load_state_dict(saver.state_dict())
    assert_plays(next(loader), first)
    assert critics[0].weight.equal(critics[1].weight)
    with pytest.raises(TypeError, match="'rate': float"):
        me.Collector(arena, frames_per_batch=2, policy_state={"rate": 0.1})


def test_a_state_without_declarations_loads_with_them():
    first, second = hideouts.InSlots(), hideouts.InSlots()
    loader = me.Collector(arena, second, frames_per_batch=2, policy_state={"actor": second.net})
    loader.load_state_dict(me.Collector(arena, first, frames_per_batch=2).state_dict())
    assert_plays(next(loader), first.net)


def test_a_state_of_the_first_release_loads_though_it_lacks_a_network():
    collector = me.Collector(arena, hideouts.InSlots(), frames_per_batch=2)
    state = collector.state_dict()
    state["format_version"], state["state"]["policy"] = 1, {"weights": {}, "generators": {}}
    with pytest.warns(UserWarning, match="did not find policy.net.weight"):
        collector.load_state_dict(state)


@pytest.mark.slow
@pytest.mark.parametrize("as_module", [True, False])
def test_a_state_loads_with_or_without_compile(as_module):
    def build():
        stamp = subjects.Stamp()
        return stamp, (stamp if as_module else lambda td: stamp(td))

    (trained, plain), (fresh, wrapped) = build(), build()
    trained.fill(3)
    with me.MultiSyncCollector([arena], plain, frames_per_batch=2) as collector:
        state = collector.state_dict()
    with me.MultiSyncCollector([arena], torch.compile(wrapped), frames_per_batch=2) as collector:
        collector.load_state_dict(state)
        assert (next(collector)["weights"] == 3).all() and isinstance(fresh, nn.Module) and fresh.first == 3


class Remembering(nn.Module):
    """Shows how many steps its episode has had, which it counts in one of several ways."""

    def __init__(self, way):
        super().__init__()
        self.way, self.log, self.device = way, [], "cpu"
        self.hidden, self.total, self.counts, self.history = None, torch.zeros(()), {"calls": 0}, collections.deque()
        self.helper = types.SimpleNamespace(calls=0)

    def forward(self, td):
        self.log.append(td.shape)
        if self.way == "tensor":
            self.hidden = torch.zeros(()) if self.hidden is None else self.hidden + 1
            value = self.hidden
        elif self.way == "in place":
            value = self.total.add_(1) - 1
        elif self.way == "dict":
            counts = self.counts
            value, counts["calls"] = counts["calls"], counts["calls"] + 1
        elif self.way == "history":
            value = len(self.history)
            self.history.append(torch.ones(1))
        elif self.way == "helper":
            value, self.helper.calls = self.helper.calls, self.helper.calls + 1
        else:
            value = self.late = getattr(self, "late", -1) + 1
        return hideouts.play(td, float(value)).to(self.device)


Pair = collections.namedtuple("Pair", "count other")
Phase = enum.Enum("Phase", {f"P{number}": number for number in range(99)})


@dataclasses.dataclass
class Memory:
    count: int


class Rebuilding:
    """Counts its calls in a memory that it builds anew in each, and that begins as its class's default."""

    memory = None

    def __init__(self, build, read):
        self.build, self.read = build, read

    def __call__(self, td):
        self.memory = self.build(0 if self.memory is None else int(self.read(self.memory)) + 1)
        return hideouts.play(td, float(self.read(self.memory)))


class Counting:
    """Counts its calls in `table[b"state"][0]`."""

    def __init__(self, table):
        self.table = table

    def __call__(self, td):
        self.table[b"state"][0] += 1
        return hideouts.play(td, float(self.table[b"state"][0]) - 1)


class League:
    """Plays the next network of its pool on each call. Each one returns its own index."""

    def __init__(self):
        self.pool = [nn.Linear(1, 1) for _ in range(5)]
        for index, net in enumerate(self.pool):
            net.load_state_dict({"weight": torch.zeros(1, 1), "bias": torch.tensor([index])})
        self.opponent = self.pool[-1]

    def __call__(self, td):
        self.opponent = self.pool[(self.pool.index(self.opponent) + 1) % 5]
        return run(td, self.opponent)


TABLES = {
    "nested defaultdict": lambda: Counting(collections.defaultdict(lambda: collections.defaultdict(float))),
    "defaultdict of arrays": lambda: Counting(collections.defaultdict(lambda: np.zeros(2))),
    "large table": lambda: Counting({key: [0.0] for key in (*range(300), b"state")}),
    "large table of arrays": lambda: Counting({key: np.zeros(2) for key in (*range(300), b"state")}),
}
MEMORIES = {
    "named tuple": lambda: Rebuilding(lambda n: Pair(torch.tensor(n), None), lambda memory: memory.count),
    "dataclass": lambda: Rebuilding(lambda n: Memory(n), lambda memory: memory.count),
    "TensorDict": lambda: Rebuilding(lambda n: TensorDict(count=n), lambda memory: memory["count"]),
    "enum": lambda: Rebuilding(lambda n: Phase(n), lambda memory: memory.value),
    "bounded deque": lambda: Rebuilding(lambda n: collections.deque([n], 1), lambda memory: memory[0] * memory.maxlen),
    "current opponent": League,
}


def counting_in_a_closure():
    calls = -1

    def policy(td):
        nonlocal calls
        calls += 1
        return hideouts.play(td, float(calls))

    return policy


WAYS = ("tensor", "in place", "dict", "history", "helper", "late attribute")
COUNTERS = {way: functools.partial(Remembering, way) for way in WAYS} | {"closure": counting_in_a_closure}
COUNTERS |= TABLES | MEMORIES
counters = pytest.mark.parametrize("build", COUNTERS.values(), ids=COUNTERS)


def counts(batch):
    return batch["value"].reshape(-1, batch.shape[-1])[0].tolist()


@counters
def test_neither_a_dry_run_nor_an_evaluation_moves_a_policys_own_state(build):
    policy = build()
    me.evaluate(arena, policy, episodes=2)
    collector = me.Collector(arena, policy, frames_per_batch=4, init_random_frames=4)
    next(collector)
    assert counts(next(collector)) == [0, 1]
    me.evaluate(arena, policy, episodes=2)
    assert counts(next(collector)) == [2, 3]


@pytest.mark.parametrize("build", TABLES.values(), ids=TABLES)
def test_a_table_that_was_learnt_outlasts_an_inexact_load(build):
    saver, loader = (me.Collector(arena, build(), frames_per_batch=4) for _ in range(2))
    next(saver)
    loader.load_state_dict(through_a_file(saver.state_dict(exact=False)), exact=False)
    assert counts(next(loader)) == [2, 3]


def test_a_replay_buffer_beside_the_policy_is_not_searched():
    policy = Remembering("tensor")
    before = len(PolicyReach(policy).places)
    policy.replay = [Memory(number) for number in range(1000)]
    assert len(PolicyReach(policy).places) == before + 1


def test_an_evaluation_keeps_statistics_unless_training_counts_in_them_too():
    trainer, seen, total = types.SimpleNamespace(steps=0), collections.Counter(), 0

    def act(td):
        trainer.steps += 1
        return hideouts.play(td, float(bool(trainer)))

    def watched(td):
        nonlocal total
        seen["calls"] += 1
        total += 1
        return act(td)

    with me.Collector(arena, act, frames_per_batch=4):
        me.evaluate(arena, watched, episodes=2)
    assert seen["calls"] == total > 0 and trainer.steps == 0
    me.evaluate(arena, act, episodes=2)
    assert trainer.steps > 0


def test_an_evaluation_keeps_what_the_policy_logs():
    me.evaluate(arena, policy := Remembering("tensor"), episodes=2)
    assert policy.log and policy.hidden is None


@counters
@pytest.mark.parametrize("in_workers", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_checkpoint_has_a_policys_own_state(build, in_workers):
    def collector():
        kind, env = (me.MultiSyncCollector, [arena]) if in_workers else (me.Collector, arena)
        return kind(env, build(), frames_per_batch=4)

    with collector() as first, collector() as second:
        next(first)
        state = through_a_file(first.state_dict())
        assert counts(next(first)) == [2, 3]
        for loader in (first, second):
            loader.load_state_dict(state)
            assert counts(next(loader)) == [2, 3]


def test_a_setting_that_the_run_never_changed_is_the_loaders_to_choose():
    saver, loader = (me.Collector(arena, Remembering("helper"), frames_per_batch=4) for _ in range(2))
    next(saver)
    loader.policy.device = "meta"
    loader.load_state_dict(saver.state_dict(), exact=False)
    assert (loader.policy.device, loader.policy.helper.calls, loader.policy.log) == ("meta", 2, [])


@pytest.mark.parametrize("make", [itertools.count, lambda: itertools.cycle(range(9))], ids=["count", "cycle"])
def test_a_warm_up_uses_up_no_item_of_a_policys_iterator(make):
    numbers = make()
    collector = me.Collector(
        arena, lambda td: hideouts.play(td, float(next(numbers))), frames_per_batch=4, init_random_frames=4
    )
    assert counts(torch.cat([next(collector), next(collector)], -1))[2:] == [0, 1]


@pytest.mark.parametrize("mode", ["w", "w+", "a+", None])
def test_a_policy_that_only_writes_to_a_file_is_saved(tmp_path, mode):
    net = network()
    with (tmp_path / "log").open(mode) if mode else io.StringIO() as log:

        def policy(td):
            log.write(str(next(net.parameters()).device))
            return run(td, net)

        next(collector := me.Collector(arena, policy, frames_per_batch=4))
        assert collector.state_dict()["state"]["policy"]["weights"]


@pytest.mark.parametrize(
    ("make", "take"),
    [
        (itertools.count, next),
        (itertools.count, lambda items: sum(itertools.islice(items, 1))),
        (lambda: iter(torch.utils.data.DataLoader(range(99))), next),
        (lambda: io.StringIO("0\n1\n2\n"), lambda file: file.readline()),
    ],
    ids=["next", "islice", "data loader", "file"],
)
def test_a_policy_that_draws_from_an_iterator_is_refused_before_its_place_is_lost(make, take):
    numbers = make()
    collector = me.Collector(arena, policy := lambda td: hideouts.play(td, float(take(numbers))), frames_per_batch=4)
    for refused in (collector.state_dict, lambda: me.evaluate(arena, policy)):
        with pytest.raises(RuntimeError, match="iterator policy.numbers"):
            refused()
    with pytest.raises(RuntimeError, match=r"iterator policy\.policy\.numbers"):
        me.evaluate(arena, lambda td: policy(td))
    assert counts(next(collector)) == [0, 1]


@pytest.mark.parametrize("saved_as", ["policy.net", "policy.actor"])
def test_a_network_with_two_names_loads_under_either(saved_as):
    def build():
        net = actor = network()
        return me.Collector(arena, lambda td: run(td, actor or net), frames_per_batch=2), net

    (saver, trained), (loader, _) = build(), build()
    state = saver.state_dict()
    weights = {f"{saved_as}.{name}": value for name, value in trained.state_dict().items()}
    assert len(weights) == len(state["state"]["policy"]["weights"])
    state["state"]["policy"]["weights"] = weights
    loader.load_state_dict(state)
    assert_plays(next(loader), trained)


def test_a_policy_that_has_been_given_other_networks_in_turn_is_saved():
    policy, opponents = hideouts.InSlots(), [network() for _ in range(3)]
    collector = me.Collector(arena, policy, frames_per_batch=2)
    for policy.net in opponents:
        next(collector)
    assert collector.state_dict()["state"]["policy"]["weights"]["policy.net.bias"].equal(opponents[-1].bias)
