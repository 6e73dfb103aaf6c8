"""Two simulators of one scenario, stepped side by side: one by the compiled step, the other by the plain one."""

import contextlib
import importlib

import torch

from benchmarks.vmas_precheck import without_precheck
from marl_envs.objects.places import is_plain, show
from marl_envs.tracing import kernels
from marl_envs_adapters.vmas import private, state, stepping
from marl_envs_adapters.vmas.compiled import CompiledStep
from marl_envs_adapters.vmas.layout import ScenarioLayout
from marl_envs_adapters.vmas.scenario_rng import ScenarioRng


class TracedStep(CompiledStep):
    """Runs the recorded graph one operation at a time."""

    backend = staticmethod(kernels.uncompiled)


def build(scenario, num_envs, device="cpu", **options):
    if isinstance(scenario, str):
        scenario = importlib.import_module("vmas.scenarios").load(f"{scenario}.py").Scenario
    stream = ScenarioRng(0, torch.device(device))
    with stream.installed():
        sim = private.build(scenario(), num_envs, {"device": device, **options})
        _, observations, infos, *_ = stepping.play(sim, stepping.idle_actions(sim))
        private.reset(sim)
    return stepping.EagerStep(sim, ScenarioLayout(sim, observations, infos), stream)


def random_actions(layout, generator):
    actions = {}
    for group in layout.groups:
        space, shape = group.actions[0], (layout.num_envs, len(group.members))
        unit = torch.rand(*shape, space.size, generator=generator)
        if space.choices:
            action = (unit * torch.tensor(space.choices)).long()
            action = action.squeeze(-1) if layout.kind == "discrete" else action
        else:
            action = torch.tensor(space.low) + unit * (torch.tensor(space.high) - torch.tensor(space.low))
        actions[*group.key, "action"] = action
    return actions


class Twins:
    """`step` asserts that the results, and all the state that is left behind, agree."""

    def __init__(self, scenario, num_envs=5, kind=TracedStep, tolerance=1e-4, **options):
        self.oracle = build(scenario, num_envs, **options)
        self.fast = kind(build(scenario, num_envs, **options))
        self.sims = self.oracle.sim, self.fast.eager.sim
        self.tolerance, self.compare_state = tolerance, True
        self.steps = 0
        self.generator = torch.Generator().manual_seed(1)

    def step(self, times=1):
        for _ in range(times):
            actions = random_actions(self.oracle.layout, self.generator)
            actions = {key: action.to(self.oracle.sim.device) for key, action in actions.items()}
            # The first step, and those after a fallback, are VMAS's own, with its pre-check.
            exact = not self.fast.active or not self.steps
            with (
                self.oracle.stream.installed(),
                contextlib.nullcontext() if exact else without_precheck(self.oracle.sim),
            ):
                expected = self.oracle(actions)
            got = self.fast(actions)
            self.steps += 1
            close = {"atol": self.tolerance, "equal_nan": True}
            torch.testing.assert_close(got, expected, rtol=0, **close)
            if self.compare_state:
                self.compare_and_align(close)
        return got

    def compare_and_align(self, close):
        theirs, ours = map(state.walk, self.sims)
        assert ours.keys() == theirs.keys()
        for path, slot in theirs.items():
            want, have = slot.get(), ours[path].get()
            if isinstance(want, torch.Tensor):
                if want.dtype != have.dtype or not torch.equal(want, have):
                    # Contact forces are stiff: they magnify rounding many times more than positions do.
                    name = f"{show(path)}: {{}}".format
                    loose = {"atol": 100 * self.tolerance} if path[1] in ("forces_dict", "torques_dict") else {}
                    torch.testing.assert_close(have, want, rtol=self.tolerance, **close | loose, msg=name)
                    have.detach().copy_(want)  # rounding is not left to grow
            elif is_plain(want):
                assert have == want, show(path)

    def reset(self, index=None):
        for plain in self.oracle, self.fast.eager:
            with plain.stream.installed():
                private.reset(plain.sim, index)

    def change(self, edit):
        for sim in self.sims:
            edit(sim)
