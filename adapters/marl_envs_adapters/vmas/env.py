"""`VmasEnv`: a VMAS scenario as a natively batched env."""

import contextlib
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

import marl_envs as me
from marl_envs import rng
from marl_envs.counts import checked_count
from marl_envs.envs.declared import stepper_of
from marl_envs.leaves import Form, Key
from marl_envs.objects.places import show
from marl_envs.objects.snapshot import Snapshot, equal
from marl_envs_adapters._forwarding import Forwarding
from marl_envs_adapters._info import declared_info
from marl_envs_adapters._naming import describe_named
from marl_envs_adapters.vmas import building, drawing, private, quirks, saving
from marl_envs_adapters.vmas.compiled import CompiledStep
from marl_envs_adapters.vmas.datasets import FirstReset
from marl_envs_adapters.vmas.fused import FusedVmas
from marl_envs_adapters.vmas.layout import ScenarioLayout
from marl_envs_adapters.vmas.resets import Resets
from marl_envs_adapters.vmas.resets.exact import shared_state
from marl_envs_adapters.vmas.resets.starts import observe
from marl_envs_adapters.vmas.scenario_info import ScenarioInfo
from marl_envs_adapters.vmas.scenario_rng import ScenarioRng
from marl_envs_adapters.vmas.skipping import repeat
from marl_envs_adapters.vmas.spaces import Spaces
from marl_envs_adapters.vmas.state import record
from marl_envs_adapters.vmas.stepping import EagerStep

# Asking torch about any tensor shows whether a function mode is active, such as the one that sets a default device.
_A_TENSOR = (torch.empty(0, device="cpu"),)


class VmasEnv(Forwarding, me.EnvBase):
    """A VMAS scenario as an env with batch size `[num_envs]` and a random stream of its own.

    A group of `n` agents holds `observation` `[B, n, ...]`, `action`, `reward` `[B, n, 1]`, flags and any `info`.
    `max_steps` truncates; the scenario's `done()` terminates, and its `agent_done(agent)`, if it has one, terminates
    one agent. Attributes of the simulator (`unwrapped`) and of its scenario can be read from the env.

    Args:
        scenario: a name, a `BaseScenario` or its class, or an env from `vmas.make_env`.
        num_envs: the batch size; 1 by default, and a built env's own.
        seed: the first episodes are those of the raw simulator's `reset(seed=seed)`.
        group_map: the agents of each group, whose key may be nested. By default agents are grouped by name.
        pad: let agents whose sizes differ share a group; with no `group_map`, all share "agents".
        info_spec: the spec of one agent's value for info keys that are to be there from the start; None drops a key.
        reset_options: keywords for the scenario's `reset_world_at`, on every reset.
        frame_skip: repeat each action this often, summing rewards, but not past an env's end.
        device: where the simulator runs.
        compile: run the step as one compiled graph, if that gives the same results; see `compiled`.
        fast_resets: False always resets part of the batch with the scenario's own `reset_world_at(i)`.
        shared_redraws: what a partial reset does with a new value that all envs share. "hold" keeps the old value, and
            "apply" lets the new one reach the open episodes. By default it is an error, except in bundled scenarios.
        run_type_checks: check keys, shapes, dtypes and action values on every step.
        options: VMAS's `max_steps`, `continuous_actions`, `multidiscrete_actions`, `clamp_actions` and `grad_enabled`,
            and the scenario's own keywords.

    >>> env = VmasEnv("simple_tag", num_envs=8, max_steps=5, seed=0)
    >>> env.group_map
    {'adversary': ['adversary_0', 'adversary_1', 'adversary_2'], 'agent': ['agent_0']}
    >>> env.rollout(100)["adversary", "observation"].shape
    torch.Size([8, 5, 3, 16])
    """

    natively_batched = True
    _info_may_grow = _flat = True
    _opened: Snapshot | None = None
    """What a reset reads, for as long as the constructor's reset has yet to start the first episodes."""

    def __init__(
        self,
        scenario: Any,
        num_envs: int | None = None,
        *,
        seed: int | None = None,
        group_map: Mapping[Any, Sequence[str]] | None = None,
        pad: bool = False,
        info_spec: Any = None,
        reset_options: Mapping[str, Any] | None = None,
        frame_skip: int = 1,
        device: torch.device | str | None = None,
        compile: bool = False,
        fast_resets: bool = True,
        shared_redraws: str | None = None,
        run_type_checks: bool = True,
        **options: Any,
    ) -> None:
        building.require_switches(options | {"compile": compile, "pad": pad, "fast_resets": fast_resets})
        with _own_defaults(torch.device(device or "cpu")):
            source, scenario = scenario, building.scenario_of(scenario)
        building.require_reset_options(scenario, reset_options := dict(reset_options or {}))
        built = building.is_built(source)
        if built:
            num_envs, device = _settled(source, num_envs, device, options)
        num_envs = checked_count("num_envs", 1 if num_envs is None else num_envs, 1)
        super().__init__([num_envs], device, respawn=False, run_type_checks=run_type_checks)
        self.frame_skip = checked_count("frame_skip", frame_skip, 1)
        declared = {
            ("info", *key): spec if spec is None else Form(spec.shape, spec.dtype)
            for key, spec in declared_info({} if info_spec is None else info_spec).items()
        }
        building.claim(scenario, self)
        self._name = building.name_of(scenario)
        self._stream = ScenarioRng(secrets.randbits(32), self.device)
        if shared_redraws not in (None, "hold", "apply"):
            raise ValueError(f"shared_redraws must be 'hold', 'apply' or None, got {shared_redraws!r}.")
        self.shared_redraws = shared_redraws or quirks.shared_redraws(scenario)
        if seed is not None:
            self.set_seed(seed)  # `make_world` may draw random numbers too.
        settings = {key: options.pop(key) for key in building.SIMULATOR_OPTIONS if key in options}
        with _own_defaults(self.device), FirstReset(seed is not None) as first_reset:
            with building.checked_keywords(scenario, options, VmasEnv) as keywords:
                with self._stream.installed():
                    arguments = settings, keywords, reset_options, first_reset
                    sim = source if built else building.build(scenario, num_envs, self.device, *arguments)
                private.set_reset_options(sim, reset_options)
                self._scenario_info = info = ScenarioInfo(sim, options, fast_resets)
            self._layout = ScenarioLayout(sim, info.observations, info.infos, group_map, pad, declared)
            self._eager = EagerStep(sim, self._layout, self._stream)
            self._eager.stack_infos(info.infos)  # This finds the info that must be left out.
            self._set_specs(sim)
            self._rewound = first_reset.rewind()
        self._resets = Resets(self._eager, info)
        self._compiled: Any = CompiledStep(self._eager) if compile else None
        self._fused: FusedVmas | None = None
        """Set while a compiled collector traces this env, or takes one of its eager steps."""
        self._rehearsed = False
        settings = {"max_steps": sim.max_steps, "frame_skip": self.frame_skip}
        settings |= {name: True for name in ("grad_enabled", "clamp_action") if getattr(sim, name)}
        self._description = describe_named(self._name, options | settings)
        self._reported = 0
        self._finished({})
        self.unwrapped = sim
        self.set_reset_options(reset_options)
        self._opened = record(info.find_for_reset()) if first_reset.opens_episodes else None
        if seed is not None:
            self.set_seed(seed)

    def _set_specs(self, sim: Any) -> None:
        self._spaces = spaces = Spaces(self._layout, self.device)
        names = ("action", "terminated") if self._layout.eliminates else ("action",)
        self._input_keys = [(*group.key, name) for group in self._layout.groups for name in names]
        self.observation_spec, self.action_spec, self.reward_spec = spaces.observation, spaces.action, spaces.reward
        self.done_spec = spaces.done
        self.group_map = self._layout.group_map
        if sim.clamp_action and sim.continuous_actions:
            self.clipped_keys = self.action_keys

    @staticmethod
    def available() -> list[str]:
        """Return the names of the scenarios that come with VMAS, or none if it is not installed."""
        return list(building.bundled())

    @property
    def compiled(self) -> bool:
        """Whether steps take the compiled path. It can turn False during a run, with a warning."""
        return self._compiled is not None and bool(self._compiled.active)

    @property
    def compile_reason(self) -> str | None:
        """Why `compiled` is False, or None if it is True."""
        return "compile=True was not passed" if self._compiled is None else self._compiled.reason

    @property
    def torch_operators(self) -> list[str]:
        """The operators in the compiled step that torch still runs, because they have no generated code."""
        return [] if self._compiled is None else self._compiled.torch_operators

    @property
    def reset_method(self) -> str:
        """How some envs are reset while others go on: "pool", "masked", "reset_at" or "whole_batch"."""
        return str(self._in_own_modes(lambda: self._resets.plan).method)

    @property
    def reset_reason(self) -> str:
        """What about the scenario decided `reset_method`."""
        return str(self._in_own_modes(lambda: self._resets.plan).reason)

    @property
    def reset_leaks(self) -> bool:
        """Whether resetting one env can disturb the others, which takes `shared_redraws="apply"`."""
        return self.shared_redraws == "apply" and self.leaking_state is not None

    @property
    def leaking_state(self) -> str | None:
        """The name of a value that all envs share and that a reset of one env changes, or None if there is none."""
        path = self._in_own_modes(shared_state, self._scenario_info)
        return None if path is None else show(path)

    @property
    def draws_depend_on_other_envs(self) -> bool:
        """Whether the state of other envs is known to decide which random numbers an env gets."""
        return quirks.draws_depend_on_other_envs(self.unwrapped.scenario)

    def set_reset_options(self, options: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None) -> None:
        """Hand `options` to the scenario's `reset_world_at` on every later reset, or refuse those it cannot take."""
        for each in options if isinstance(options, Sequence) else [options]:
            if isinstance(each, Mapping):  # The core refuses anything else.
                building.require_reset_options(self.unwrapped.scenario, each)
        super().set_reset_options(options)

    def _owners(self) -> tuple[Any, ...]:
        return (self.unwrapped, self.unwrapped.scenario) if "unwrapped" in vars(self) else ()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_resets": self._resets.state_dict()}  # The pool's NumPy views do not survive a copy.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _rehearsed=False)
        self._scenario_info.read_code()
        self._resets = Resets(self._eager, self._scenario_info)
        self._resets.load_state_dict(state["_resets"])

    def __repr__(self) -> str:
        return f"VmasEnv({self._name!r}, num_envs={self.batch_size[0]}, device={self.device})"

    def _check_inputs(self, inputs: Mapping[Key, Tensor]) -> None:
        self._spaces.refuse_changed_ranges(self.unwrapped, traced=self._fused is not None and self._fused.tracing)
        if self._layout.pad:
            self._spaces.refuse_padding(inputs, stepper_of(self, ()).state.current)

    def _step(self, tensordict: TensorDictBase) -> dict[Key, Tensor]:
        actions = {key: tensordict[key] for key in self._input_keys}
        if self.frame_skip == 1:
            return self._finished(self._in_own_modes(self._one_step, actions))
        return self._finished(self._in_own_modes(repeat, self._one_step, actions, self.frame_skip, self._scenario_info))

    def _one_step(self, actions: dict[Key, Tensor]) -> dict[Key, Tensor]:
        if self._fused is not None:
            return self._fused.step(actions)
        if self._compiled is not None:
            if not self._rehearsed:
                self._rehearse(actions)
            return self._compiled(actions)
        with self._stream.installed():
            return self._eager(actions)

    def _rehearse(self, actions: dict[Key, Tensor]) -> None:
        """Take the eager steps that are needed for compiling, and undo them.

        Eager steps round differently, so a resumed run that took them for real would differ from the saved run.
        """
        step, before = self._compiled, self._compiled.compiled_steps
        with self._scenario_info.rehearsal(self._stream):
            for _ in range(8):
                if step.active and step.compiled_steps == before:
                    step(actions)
        step.compiled_steps = before
        self._rehearsed = True

    def _reset(self, tensordict: TensorDictBase, **options: Any) -> dict[Key, Tensor]:
        if self._fused is not None and self._fused.tracing:
            return self._finished(self._fused.reset(tensordict["_reset",]))
        if options.keys() - private.reset_options(self.unwrapped).keys():
            building.require_reset_options(self.unwrapped.scenario, options)
        if self._opened is not None and self._takes_first_reset(options):
            self._stream.restart(rng.derived_seed(self._stream.seed, "opened"))  # Its seed's first draws may be spent.
            with self._stream.installed():
                return self._finished(self._in_own_modes(observe, self._eager, self._scenario_info))
        private.set_reset_options(self.unwrapped, options)
        targets = tensordict["_reset",].cpu().numpy().nonzero()[0]
        # A scenario whose dataset was rewound has no state yet that a partial reset could keep.
        if len(targets) < self._layout.num_envs and not self._rewound:
            return self._finished(self._in_own_modes(self._resets.some, targets, self.shared_redraws))
        self._rewound = False
        return self._finished(self._in_own_modes(self._resets.everything))

    def _takes_first_reset(self, options: dict[str, Any]) -> bool:
        """Say whether the constructor's reset is still what a reset with `options` would give. It is offered once."""
        opened, self._opened = self._opened, None
        if opened and not opened.changes() and equal(options, private.reset_options(self.unwrapped)):
            return True
        warnings.warn(
            f"A setting or a reset option of {self._name!r} has changed since the env was built, so the entries that "
            "its constructor's reset took are skipped. Give them to the constructor instead.",
            stacklevel=2,
        )
        return False

    def _trace_support(self) -> FusedVmas:
        return FusedVmas(self)

    def _in_own_modes(self, work: Callable[..., Any], *arguments: Any) -> Any:
        """Run `work` outside inference mode and any default device that the caller has set, as the simulator needs."""
        if not torch.is_inference_mode_enabled() and not torch.overrides.has_torch_function(_A_TENSOR):
            return work(*arguments)
        with _own_defaults(self.device):
            return work(*arguments)

    def _finished(self, outputs: dict[Key, Tensor]) -> dict[Key, Tensor]:
        """Add the constant action masks to `outputs`, and warn once about each info key that has been left out."""
        if len(self._layout.left_out) > self._reported:
            new = list(self._layout.left_out.items())[self._reported :]
            self._reported += len(new)
            warnings.warn(
                f"Info of the VMAS scenario {self._name!r} is left out: "
                + "; ".join(f"{'.'.join(key[1:])!r} ({reason})" for key, reason in sorted(new))
                + f". info_spec={{{new[0][0][-1]!r}: None}} drops a key quietly.",
                stacklevel=3,
            )
        return outputs | self._spaces.masks

    def _set_seed(self, seed: int) -> None:
        self._stream.restart(seed)
        if "unwrapped" in vars(self):
            self._in_own_modes(quirks.clear_last_seed, self.unwrapped.scenario)
            self._in_own_modes(self._resets.restart)

    def _render(self, index: int) -> np.ndarray:
        # A scenario may draw random numbers as it renders, and watching must not change the episode.
        with _own_defaults(self.device), self._scenario_info.trial_stream(), torch.no_grad():
            return drawing.frame(self.unwrapped, index)

    def _close(self) -> None:
        drawing.close(self.unwrapped)

    def _identity(self) -> str:
        return self._description

    def _state_dict(self) -> dict[str, Any]:
        return {
            "simulator": self._in_own_modes(saving.save, self._scenario_info),
            "stream": self._stream.state_dict(),
            "resets": self._in_own_modes(self._resets.state_dict),
            "rewound": self._rewound,
            "stepped_aside": self._compiled and self._compiled.reason,
        }

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self._in_own_modes(saving.load, self._scenario_info, state["simulator"])
        self._stream.load_state_dict(state["stream"])
        self._in_own_modes(self._resets.load_state_dict, state["resets"])
        self._rehearsed, self._opened, self._rewound = False, None, state["rewound"]
        if self.compiled and state["stepped_aside"]:
            self._compiled.reason = state["stepped_aside"]


@contextlib.contextmanager
def _own_defaults(device: torch.device) -> Iterator[None]:
    """Leave inference mode, whose tensors cannot be written in place later, and keep a CPU env's tensors on the CPU."""
    elsewhere = device.type == "cpu" and torch.get_default_device().type != "cpu"
    with contextlib.ExitStack() as stack:
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())
        if elsewhere:
            stack.enter_context(device)
        yield


def _settled(sim: Any, num_envs: int | None, device: Any, options: dict[str, Any]) -> tuple[int, torch.device]:
    """Return a built env's batch size and device, and refuse arguments that come too late to change it."""
    late = sorted(options)
    late += ["num_envs"] if num_envs not in (None, sim.num_envs) else []
    late += ["device"] if device is not None and torch.device(device).type != torch.device(sim.device).type else []
    if late:
        raise ValueError(f"This VMAS env is already built, so {late} cannot change it. Pass them to vmas.make_env.")
    return sim.num_envs, sim.device
