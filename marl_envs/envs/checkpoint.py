"""Saves and loads an env, either exactly or with only its statistics and settings."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from marl_envs import upgrade
from marl_envs.envs.run_state import Options, loaded_options, saved_setting
from marl_envs.envs.stepper import Stepper, saved_copies, saved_size
from marl_envs.envs.wrapper_stepper import WrapperStepper
from marl_envs.saving import State, checksum, load_or_roll_back, readable, seal, unseal
from marl_envs.seeds import copy_seed

Sealed = Mapping[str, Any]
INEXACT = "load_state_dict(state, exact=False) keeps the statistics and settings, and starts new episodes."


def saved(stepper: Stepper, exact: bool) -> State:
    """Return the state of an env, with its format version and a description of the env."""
    stepper.require_open()
    if exact:
        return seal(stepper.describe(), stepper.save())
    return seal(
        {"env": stepper.identity()}, stepper.save_settings() | {"generators": [stepper.run.action_rng.get_state()]}
    )


def opened(stepper: Stepper, sealed: Sealed) -> State:
    """Return the state in `sealed`, or raise if this env cannot resume from it exactly."""
    sealed, source = readable(sealed), stepper.describe()
    skipped = {"device type", *upgrade.specs_changed_since(sealed, source)}
    if "ledger" not in sealed["state"]:
        raise ValueError(f"This state was saved with exact=False, so it has no episodes. {INEXACT}")
    try:
        return unseal(source, sealed, lambda name: name not in skipped and "'info'" not in name)  # Info may grow.
    except ValueError as error:
        raise ValueError(f"{error} {INEXACT}") from None


def load_exactly(stepper: Stepper, sealed: Sealed) -> None:
    """Resume from `sealed`. If that fails, the env is left as it was."""
    stepper.require_open()
    state, marks = opened(stepper, sealed), _marks(stepper)
    try:
        load_or_roll_back(stepper.load, state, stepper.save)
    except Exception as error:
        if stepper.state.unstarted is None:  # The old state was restored, so a collector can continue in the env.
            _set_marks(stepper, marks)
        error.add_note(INEXACT)
        raise


def load_inexactly(stepper: Stepper, sealed: Sealed | Sequence[Sealed]) -> None:
    """Load the statistics and settings of one or more saved envs, and reseed so that no episode is replayed."""
    stepper.require_open()
    states = [unseal({}, each, lambda _: False) for each in ([sealed] if isinstance(sealed, Mapping) else sealed)]
    own = stepper.save_settings()
    if (theirs := _count_transforms(states[0])) != (ours := _count_transforms(own)):
        raise ValueError(f"This state was saved from an env with {theirs} transforms, and this one has {ours}.")
    stepper.load_settings(states)
    if options := dealt_options(states, [own]):
        stepper.set_reset_options(options)
    stepper.share_statistics()
    if (seed := stepper.run.last_seed) is not None:
        stepper.env.set_seed(copy_seed(seed, checksum(states)), stepper.run.static_seed)


def dealt_options(saved: list[State], own: list[State]) -> list[Options] | None:
    """Return the reset options of each of the `own` envs, if the `saved` envs did not all have the same.

    Env `i` takes those of saved env `i`, however either side is split among runners and workers. A batch of another
    size keeps its own list if it has one, and otherwise cycles through the saved list.
    """
    try:
        theirs, ours = _options_of_each(saved), _options_of_each(own)
    except (KeyError, ValueError):  # The state has no reset options, or they could not be saved.
        return None
    if not _differ(theirs):
        return None
    return ours if len(ours) != len(theirs) and _differ(ours) else [theirs[i % len(theirs)] for i in range(len(ours))]


def _options_of_each(states: list[State]) -> list[Options]:
    found = []
    for each in saved_copies(states):
        if isinstance(each["own"], dict) and isinstance(base := each["own"].get("base"), dict) and "own" in base:
            found += _options_of_each([base])
        else:
            options = loaded_options(each)
            found += options if isinstance(options, list) else [options] * saved_size(each)
    return found


def _differ(options: list[Options]) -> bool:
    return len({checksum(saved_setting(each)) for each in options}) > 1


def _count_transforms(state: State) -> int:
    own = saved_copies([state])[0]["own"]
    is_transformed = isinstance(own, dict) and own.keys() >= {"base", "transforms"}
    return len(own["transforms"]) + _count_transforms(own["base"]) if is_transformed else 0


class _Mark(NamedTuple):
    version: int
    last_seed: int | None
    static_seed: bool
    inner_version: int | None


class SavedEnv:
    """A copy of an env's state. After `restore`, a collector with open episodes in the env sees no change."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._marks = stepper, _marks(stepper)
        self._state = stepper.env.state_dict()

    def restore(self) -> None:
        self._stepper.env.load_state_dict(self._state)
        _set_marks(self._stepper, self._marks)


def _marks(stepper: Stepper) -> list[_Mark]:
    return [
        _Mark(each.state.version, each.run.last_seed, each.run.static_seed, getattr(each, "inner_version", None))
        for each in stepper.layers()
    ]


def _set_marks(stepper: Stepper, marks: list[_Mark]) -> None:
    for layer, mark in zip(stepper.layers(), marks, strict=True):
        layer.state = layer.state._replace(version=mark.version)
        layer.run.last_seed, layer.run.static_seed = mark.last_seed, mark.static_seed
        if isinstance(layer, WrapperStepper):
            layer.inner_version = mark.inner_version
