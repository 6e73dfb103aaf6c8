"""The public `reset` and `step`: from a caller's TensorDict to a stepper's leaves, and back."""

from collections.abc import Mapping
from typing import Any

from tensordict import TensorDict, TensorDictBase

from marl_envs.envs.checks import check_form
from marl_envs.envs.completion import current_or_zeros
from marl_envs.envs.mdp import fitted_nodes, forget, require_fit, same_value
from marl_envs.envs.stepper import Stepper
from marl_envs.envs.transition import carried_memory, check_results, take_step
from marl_envs.episodes.levels import name_entry
from marl_envs.episodes.masks import read_masks
from marl_envs.episodes.rules import touched_envs
from marl_envs.leaves import Leaves, Nodes, cloned, flatten, nest, public_key, split_next

_STEPS_BETWEEN_MERGES = 32
"""When the user calls `step` in a loop, the copies in a runner merge their running statistics this often."""


def read(stepper: Stepper, td: TensorDictBase | None, nodes: Nodes | None, stepping: bool) -> Leaves:
    """Return a caller's leaves. An env that is not batch-locked takes its batch size and its state from them."""
    stepper.require_open()
    if td is None:
        return {}
    if not isinstance(td, TensorDictBase):
        raise TypeError(f"Expected a TensorDict, got {type(td).__name__}.")
    given, batch_size = flatten(td, nodes), stepper.specs.batch_size
    if not stepper.env.batch_locked:
        stepper.use_batch(td.batch_size)
        stepper.take_state(given, stepping)
    elif td.batch_size != batch_size and (stepping or td.batch_size):
        raise ValueError(f"Expected a TensorDict of batch size {list(batch_size)}, got {list(td.batch_size)}.")
    elif stepping and stepper.traits.unlocked:
        _require_current(stepper, given)
    return given


def reset(stepper: Stepper, td: TensorDictBase | None, seed: int | None, options: Mapping[str, Any]) -> TensorDict:
    """Do the work of `EnvBase.reset`."""
    nodes: Nodes = {}
    given = split_next(read(stepper, td, nodes, stepping=False))[0]
    if td is None:
        stepper.use_batch()
    specs, state = stepper.specs, stepper.state
    masks = read_masks(specs.levels, state.flags, given)
    touched = touched_envs(specs.levels, masks)
    if (unstarted := touched & ~masks[()] & ~state.started).any():
        raise RuntimeError(f"Cannot respawn in {name_entry(unstarted, len(specs.batch_size))}: it was never reset.")
    inputs = {key: value for key, value in given.items() if key[-1] != "_reset"}
    extra = {key: value for key, value in inputs.items() if key in specs.inputs and key not in specs.actions}
    for key, value in inputs.items():
        require_fit(key, value, specs.nodes)
        if key in extra and stepper.env.run_type_checks:
            check_form(key, value, specs.inputs[key], "The input")
    others = {key: value for key, value in inputs.items() if key not in specs.results and key not in specs.inputs}
    memory = forget(specs, others, masks) if len(inputs) < len(given) else {}
    if seed is not None:
        stepper.env.set_seed(seed)
    if touched.any():
        current = stepper.reset(masks, inputs, options)
        if stepper.state.unstarted is None:
            check_results(stepper, current)
            stepper.raise_pending()
    else:
        current = current_or_zeros(specs, state)
    return nest(cloned(memory | extra | current), fitted_nodes(nodes, stepper.specs), specs.device)


def step(stepper: Stepper, td: TensorDictBase, reset: bool) -> TensorDict:
    """Step, and add the results to `td`. With `reset`, restart what ended and return the next input."""
    nodes: Nodes = {}
    now, memory = split_next(read(stepper, td, nodes, stepping=True))
    if td.is_locked:
        raise RuntimeError("The TensorDict is locked, so the step's results cannot be added. Pass a clone.")
    specs = stepper.specs
    memory = {key: value for key, value in memory.items() if key not in specs.results}
    nodes = fitted_nodes(nodes, specs)
    for key, value in memory.items():
        require_fit(key, value, nodes)
    transition = take_step(stepper, now, reset)
    stepper.raise_pending()
    if stepper.run.steps % _STEPS_BETWEEN_MERGES == 0:
        stepper.share_statistics()
    if transition.has_lost_steps:
        td.update(nest(cloned(transition.now), nodes, specs.device))
    if stale := [key for key in now if key[-1] == "_reset"]:
        td.exclude(*stale, inplace=True)
    td.set("next", nest(memory | cloned(transition.results), nodes, specs.device))
    if not reset:
        return nest({}, nodes, specs.device)
    kept = {key: now[key] for key in now if not (key in specs.actions or key in specs.results or key in stale)}
    return nest(cloned(kept | carried_memory(stepper, memory) | stepper.state.current), nodes, specs.device)


def _require_current(stepper: Stepper, given: Leaves) -> None:
    current, specs = stepper.state.current, stepper.specs
    for key in specs.observations:
        if key in given and key in current and key not in specs.inputs and not same_value(current[key], given[key]):
            raise ValueError(
                f"{public_key(key)!r} is not the current one. A {type(stepper.env).__name__} steps only from its "
                "current state, even if the env inside has batch_locked=False. Step that env directly."
            )
