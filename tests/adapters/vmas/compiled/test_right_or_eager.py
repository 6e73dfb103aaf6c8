"""Whatever a scenario does, however late, the results are the plain path's. `Twins.step` checks that on every step."""

import collections
import dataclasses
import functools
import itertools
import math
import random
import sys
import time
import types
import warnings

import numpy as np
import pytest
import torch

from tests.adapters.vmas.compiled.scenarios import Chase, chase, marked_line
from tests.adapters.vmas.compiled.twins import Twins, random_actions

pytestmark = pytest.mark.filterwarnings("error:VMAS goes on")

LATE = 25
PENALTY = 1.0
CALLS = 0
config = types.ModuleType("config")
config.weight = 1.0


def stays_compiled(twins, steps=6, studies=2):
    before = twins.fast.compiled_steps
    twins.step(steps)
    assert twins.fast.active
    assert twins.fast.compiled_steps - before >= steps - studies


def falls_back(twins, reason, function, steps=6):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        twins.step(steps)
    assert not twins.fast.active
    assert reason in twins.fast.reason
    assert f"({marked_line(function)})" in twins.fast.reason
    assert [str(each.message) for each in caught] == [f"VMAS goes on uncompiled: {twins.fast.reason}."]


def test_a_branch_first_taken_after_a_thousand_steps_is_taken():
    def bonus(self, agent, distance):
        if (self.clock == 1001).any():
            return 100.0
        return 0.0

    twins = Twins(chase(bonus))
    twins.step(2)
    actions = random_actions(twins.oracle.layout, twins.generator)
    paid = [twins.fast(actions)["agents", "reward"].min().item() > 50 for _ in range(1000)]
    assert [step + 3 for step, high in enumerate(paid) if high] == [1001]
    assert (twins.fast.active, twins.fast.compiled_steps) == (True, 999)


def test_a_branch_that_turns_for_good_falls_back_with_its_line():
    def bonus(self, agent, distance):
        assert (distance >= 0).all()
        if self.clock[0] > LATE:  # here
            return distance * 3
        return 0.0

    twins = Twins(chase(bonus))
    stays_compiled(twins, LATE)
    falls_back(twins, "branches on a tensor's value", bonus, steps=12)


def test_a_branch_that_differs_at_once_is_not_compiled_at_all():
    def bonus(self, agent, distance):
        return 1.0 if self.clock[0] % 2 else 0.0  # here

    twins = Twins(chase(bonus))
    falls_back(twins, "branches on a tensor's value", bonus, steps=2)


def test_a_late_assertion_still_fails():
    def bonus(self, agent, distance):
        assert (self.clock <= LATE).all(), "out of time"
        return 0.0

    twins = Twins(chase(bonus))
    stays_compiled(twins, LATE)
    with pytest.raises(AssertionError, match="out of time"):
        twins.fast(random_actions(twins.oracle.layout, twins.generator))


@pytest.mark.parametrize("bad", [float("nan"), 1.5])
def test_vmas_still_refuses_a_bad_action(bad):
    twins = Twins(Chase)
    stays_compiled(twins)
    actions = random_actions(twins.oracle.layout, twins.generator)
    actions["agents", "action"][3, 1, 0] = bad
    with pytest.raises(AssertionError):
        twins.fast(actions)


def counts_in_an_attribute(self, agent, distance):
    self.count += 1  # here
    return float(self.count > LATE)


def counts_in_a_list(self, agent, distance):
    self.log.append(1)  # here
    return float(len(self.log) > LATE)


def counts_in_an_array(self, agent, distance):
    self.array[0] += 1  # here
    return float(self.array[0] > LATE)


def counts_in_an_iterator(self, agent, distance):
    return float(next(self.ticks) > LATE)  # here


def counts_by_a_made_up_name(self, agent, distance):
    self.count += 0  # here
    setattr(self, "".join(["cou", "nt"]), self.count + 1)
    return float(self.count > LATE)


@pytest.mark.parametrize(
    ("bonus", "attributes", "reason"),
    [
        (counts_in_an_attribute, {"count": int}, "changes scenario.count"),
        (counts_in_a_list, {"log": list}, "changes scenario.log"),
        (counts_in_an_array, {"array": lambda: np.zeros(1)}, "changes scenario.array"),
        (counts_in_an_iterator, {"ticks": itertools.count}, "scenario.ticks, a count whose state cannot be watched"),
        (counts_by_a_made_up_name, {"count": int}, "changes scenario.count"),
    ],
)
def test_python_side_state_falls_back(bonus, attributes, reason):
    falls_back(Twins(chase(bonus, **attributes)), reason, bonus, steps=LATE)


def test_a_counter_in_a_global_falls_back():
    def bonus(self, agent, distance):
        global CALLS
        CALLS += 1  # here
        return 0.0

    falls_back(Twins(chase(bonus)), ".CALLS", bonus)


def test_a_counter_that_starts_late_falls_back():
    def bonus(self, agent, distance):
        if (self.clock > LATE).all():
            self.count += 1  # here
        return float(self.count)

    twins = Twins(chase(bonus, count=int))
    stays_compiled(twins, LATE)
    falls_back(twins, "changes scenario.count", bonus, steps=12)


def test_a_flag_that_each_reset_raises_costs_one_plain_step():
    class Opening(Chase):
        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            self.opening = True

        def bonus(self, agent, distance):
            paid, self.opening = 5.0 * self.opening, False
            return paid

    twins = Twins(Opening)
    stays_compiled(twins)
    for _ in range(8):
        twins.reset()
        stays_compiled(twins, 4, studies=1)


def test_a_counter_that_only_resets_use_does_not_matter():
    class Counting(Chase):
        episodes = 0

        def reset_world_at(self, env_index=None):
            super().reset_world_at(env_index)
            self.episodes += 1

    twins = Twins(Counting)
    stays_compiled(twins)
    for _ in range(3):
        twins.reset(1)
        stays_compiled(twins, 1, studies=0)


def late(self):
    return self.clock > LATE


@pytest.mark.parametrize(
    ("bonus", "reason"),
    [
        (lambda self, agent, distance: distance[late(self)].sum(), "size depends on the data"),
        (lambda self, agent, distance: len(distance[late(self)]), "size depends on the data"),
        (lambda self, agent, distance: distance[late(self)].shape[0], "size depends on the data"),
        (lambda self, agent, distance: agent.state.pos[late(self)].sum(0)[0], "size depends on the data"),
        (lambda self, agent, distance: agent.state.pos.T[:, late(self)].sum(), "size depends on the data"),
        (lambda self, agent, distance: setattr(self, "bonus_rows", distance[late(self)]) or 0, "size depends on"),
        (lambda self, agent, distance: len(late(self).nonzero()), "nonzero"),
        (lambda self, agent, distance: len(torch.where(late(self))[0]), "nonzero"),
        (lambda self, agent, distance: distance.masked_select(late(self)).sum(), "masked_select"),
        (lambda self, agent, distance: late(self).sum().item(), ".item()"),
        (lambda self, agent, distance: float(self.clock[0]) // LATE, ".item()"),
        (lambda self, agent, distance: float(torch.equal(late(self), distance < 0)), ".item()"),
        (lambda self, agent, distance: sum(late(self).tolist()), ".tolist()"),
        (lambda self, agent, distance: torch.tensor([self.clock[0] // LATE]), ".tolist()"),
        (lambda self, agent, distance: torch.Tensor([self.clock[0] // LATE]), "value into Python"),
        (lambda self, agent, distance: torch.LongTensor([late(self)[0].long()]), "value into Python"),
        (lambda self, agent, distance: torch.BoolTensor([late(self)[0]]).float(), "value into Python"),
        (lambda self, agent, distance: distance.new([self.clock[0] // LATE]), "value into Python"),
        (lambda self, agent, distance: torch.tensor(collections.deque([self.clock[0] // LATE])), "value into Python"),
        (lambda self, agent, distance: distance.tensor_split(late(self)[:1].long())[0].sum(), "value into Python"),
        (lambda self, agent, distance: torch.from_numpy(late(self).numpy()).float(), "NumPy"),
        (lambda self, agent, distance: float(np.asarray(self.clock)[0] > LATE), "NumPy"),
        (lambda self, agent, distance: float(np.random.rand() > 0.95), "NumPy's random generator"),
        (lambda self, agent, distance: float(random.random() > 0.95), "Python's random generator"),
        (lambda self, agent, distance: torch.multinomial(distance + 1, 2).sum(), "depends on the state"),
        (lambda self, agent, distance: torch.poisson(distance) + torch.rand(()), "after a Beta"),
        (lambda self, agent, distance: torch.default_generator.manual_seed(0) and torch.rand(()), "torch generator"),
        (lambda self, agent, distance: float(time.time() < 0), "time.time()"),
        (lambda self, agent, distance: print(end="") or 0, "print()"),
    ],
)
def test_what_a_graph_cannot_stand_for_falls_back_on_the_first_step(bonus, reason):
    twins = Twins(chase(bonus), tolerance=0)
    falls_back(twins, reason, bonus, steps=1)
    twins.change(lambda sim: sim.scenario.clock.fill_(LATE - 1))
    twins.step(3)


def test_a_numpy_generator_of_the_scenarios_own_falls_back():
    def bonus(self, agent, distance):
        return float(self.dice.random() > 0.9)  # here

    falls_back(Twins(chase(bonus, dice=lambda: np.random.default_rng(0))), "scenario.dice", bonus, steps=LATE)


def test_what_is_kept_in_a_cache_falls_back():
    settings = functools.cache(lambda: {"weight": 1.0})

    def bonus(self, agent, distance):
        return settings()["weight"]  # here

    falls_back(Twins(chase(bonus)), "cannot be watched", bonus)


def test_library_code_that_inspects_objects_does_not_break_the_watch():
    weights = dataclasses.make_dataclass("Weights", [("a", float, 1.0), ("b", float, 2.0)])
    twins = Twins(chase(lambda self, agent, distance: sum(dataclasses.astuple(self.weights)), weights=weights))
    with warnings.catch_warnings(action="ignore"):
        twins.step(4)
        twins.change(_set(lambda sim: sim.scenario.weights, "b", 7.0))
        assert twins.step(2)["agents", "reward"].min() > 5


def test_masked_writes_stay_compiled_while_the_mask_grows():
    def bonus(self, agent, distance):
        chosen = self.clock > torch.arange(len(distance)) + 4
        paid, shift = torch.zeros_like(distance), agent.state.pos.clone()
        paid[chosen] += distance[chosen] * 2 - self.clock[chosen].sqrt()
        paid[~chosen] = -1
        shift[chosen] = shift[chosen] / shift[chosen].norm(dim=-1).unsqueeze(-1)
        shift[chosen, 1] = distance[chosen]
        shift[shift > 0.5] -= 0.25
        shift[~chosen] *= torch.tensor([2.0, 3.0])
        shift[chosen][:, 0] = 9  # writes to a copy
        shift.T[:, chosen & (distance > 1)] = 7
        return paid + shift.sum(-1)

    stays_compiled(Twins(chase(bonus)), 12)


def test_masks_that_only_match_in_count_fall_back():
    def bonus(self, agent, distance):
        paid, chosen = torch.zeros_like(distance), self.clock > torch.arange(len(distance)) + 4
        paid[chosen] = distance[chosen.flip(0)]  # here
        return paid

    falls_back(Twins(chase(bonus)), "size depends on the data", bonus, steps=8)


def test_torch_draws_are_the_plain_paths_own_also_around_a_missed_branch():
    def bonus(self, agent, distance):
        noise = torch.randn_like(distance) + torch.rand(len(distance), generator=self.dice)
        noise += torch.empty(len(distance), 2).uniform_(-1, 1)[:, 0] + torch.randint(5, noise.shape)
        noise += torch.normal(distance, 0.1) + torch.distributions.Normal(distance, distance + 1).sample()
        return noise + torch.rand(()) if (self.clock == 7).all() else noise

    twins = Twins(chase(bonus, dice=lambda: torch.Generator().manual_seed(3)), u_noise=0.1)
    outside = torch.get_rng_state()
    stays_compiled(twins, 12, studies=3)
    assert torch.equal(torch.get_rng_state(), outside)


def _set(target, name, value):
    return lambda sim: setattr(target(sim), name, value)


def everything(self, agent, distance):
    python = self.weight + self.table["a"][0] + len(self.names) + float(self.array[1]) + self.options.weight
    python += self.settings["a"] + torch.from_numpy(self.array).sum().float() + torch.Tensor([1, 2]).sum()
    python += next(iter(self.queue.values()))
    return python + self.weights.sum() + self.pair[0].sum() + ("b" in self.chosen) + self.extra()


class Options:
    __slots__ = ("weight",)

    def __init__(self):
        self.weight = 1.0


EVERYTHING = {
    "weight": float,
    "table": lambda: {"a": [1.0]},
    "names": list,
    "queue": lambda: {"a": 1.0, "b": 5.0},
    "settings": lambda: collections.UserDict(a=1.0),
    "array": lambda: np.zeros(2),
    "options": Options,
    "weights": lambda: torch.ones(3),
    "pair": lambda: (torch.ones(2), 1),
    "chosen": set,
    "extra": lambda: lambda: 0.0,
}
CHANGES = {
    "a number": _set(lambda sim: sim.scenario, "weight", 4.0),
    "a number to a tensor": _set(lambda sim: sim.scenario, "weight", torch.arange(5.0)),
    "an attribute over the class's": _set(lambda sim: sim.scenario, "scale", 3.0),
    "the class's attribute": _set(lambda sim: type(sim.scenario), "scale", 3.0),
    "a method": _set(lambda sim: type(sim.scenario), "bonus", lambda self, agent, distance: 9.0),
    "a function": _set(lambda sim: sim.scenario, "extra", lambda: 2.0),
    "an item": lambda sim: sim.scenario.table["a"].__setitem__(0, 5.0),
    "a list's length": lambda sim: sim.scenario.names.append("a"),
    "a UserDict": lambda sim: sim.scenario.settings.update(a=4.0),
    "a dict's order": lambda sim: sim.scenario.queue.update(a=sim.scenario.queue.pop("a")),
    "a set": lambda sim: sim.scenario.chosen.add("b"),
    "an array": lambda sim: sim.scenario.array.fill(2),
    "a slot": _set(lambda sim: sim.scenario.options, "weight", 4.0),
    "a tensor in place": lambda sim: sim.scenario.weights.numpy().fill(5),
    "a tensor's shape": _set(lambda sim: sim.scenario, "weights", torch.ones(7)),
    "a tensor's dtype": _set(lambda sim: sim.scenario, "weights", torch.ones(3, dtype=torch.int64) * 2),
    "a tensor's strides": _set(lambda sim: sim.scenario, "weights", torch.arange(6.0)[::2]),
    "a tuple": _set(lambda sim: sim.scenario, "pair", (torch.full((2,), 4.0), 1)),
    "a mass": _set(lambda sim: sim.agents[0], "mass", 0.1),
    "a reference": lambda sim: setattr(sim.scenario, "goal", sim.agents[0]),
    "the time limit": _set(lambda sim: sim, "max_steps", 3),
    "a position": lambda sim: sim.agents[1].set_pos(torch.tensor([0.5, 0.5]), batch_index=None),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_picked_up(change):
    twins = Twins(chase(everything, module="abc", **EVERYTHING))  # as type() names it when left to itself
    stays_compiled(twins, 3)
    twins.change(CHANGES[change])
    stays_compiled(twins, 4)


def test_a_later_change_to_a_global_a_module_or_a_closure_is_picked_up(monkeypatch):
    factor = 1.0

    def bonus(self, agent, distance):
        return PENALTY + 10 * config.weight + 100 * factor

    twins = Twins(chase(bonus))
    stays_compiled(twins, 3)
    monkeypatch.setattr(sys.modules[__name__], "PENALTY", 2.0)
    stays_compiled(twins, 3)
    monkeypatch.setattr(config, "weight", 2.0)
    stays_compiled(twins, 3)
    factor = 2.0
    stays_compiled(twins, 3)


def test_a_tensor_that_is_resized_in_place_is_not_read_out_of_bounds():
    twins = Twins(chase(everything, **EVERYTHING))
    stays_compiled(twins, 3)
    twins.change(lambda sim: sim.scenario.weights.resize_(1))
    stays_compiled(twins, 4)


def test_a_curriculum_compiles_twice_however_often_it_changes_a_number():
    twins = Twins(Chase)
    for level in range(10):
        twins.change(_set(lambda sim: sim.scenario, "scale", 2.0 + level))
        stays_compiled(twins, 4)
    assert twins.fast._compiles == 2


def test_a_number_that_python_reads_and_that_changes_on_every_step_falls_back():
    twins = Twins(chase(lambda self, agent, distance: math.sqrt(self.scale)))
    with pytest.warns(UserWarning, match=r"reads scenario.scale, which keeps changing \(.*.py:\d+\)") as caught:
        for level in range(30):
            twins.change(_set(lambda sim: sim.scenario, "scale", 2.0 + level))
            twins.step()
    assert len(caught) == 1


def test_two_attributes_that_hold_one_tensor_may_part():
    class Trail(Chase):
        def prepare(self):
            self.last = self.clock.new_zeros(len(self.clock), 2)

        def pre_step(self):
            self.before = self.last

        def post_step(self):
            self.last = self.world.agents[0].state.pos

        def bonus(self, agent, distance):
            return (agent.state.pos - self.before).sum(-1)

    twins = Twins(Trail)
    stays_compiled(twins)
    twins.reset(2)  # writes the position in place, and so `last` too
    stays_compiled(twins, 2, studies=0)
    twins.reset()  # replaces the position, and not `last`
    stays_compiled(twins, 2, studies=0)


def test_a_write_in_place_reaches_an_alias_made_later():
    def bonus(self, agent, distance):
        return self.other  # here

    twins = Twins(chase(bonus, other=lambda: torch.zeros(5)))
    stays_compiled(twins)
    twins.change(lambda sim: setattr(sim.scenario, "other", sim.scenario.clock[:]))
    with pytest.warns(UserWarning, match="writes in place to scenario.clock, which shares its memory"):
        twins.step(12)


def test_tensors_that_the_user_keeps_behave_as_on_the_plain_path():
    twins = Twins(Chase)
    stays_compiled(twins)
    sim = twins.fast.eager.sim
    position, clock, results = sim.agents[0].state.pos, sim.scenario.clock, twins.step()
    kept = position.clone(), {key: value.clone() for key, value in results.items()}
    stays_compiled(twins, 4, studies=0)
    torch.testing.assert_close((position, results), kept, atol=0, rtol=0)
    assert clock is sim.scenario.clock
    assert clock.tolist() == [11] * 5


def test_a_network_in_the_scenario_follows_its_training_and_keeps_its_gradients():
    def network():
        layer = torch.nn.Linear(2, 1)
        torch.nn.init.ones_(layer.weight), torch.nn.init.zeros_(layer.bias)
        return layer

    twins = Twins(chase(lambda self, agent, distance: self.net(agent.state.pos).squeeze(-1), net=network))
    with torch.no_grad():
        stays_compiled(twins)
        twins.change(lambda sim: sim.scenario.net.weight.mul_(3))
        stays_compiled(twins, 2, studies=0)
    assert twins.step()["agents", "reward"].requires_grad
