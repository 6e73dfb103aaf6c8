"""Reads what `load_state_dict(state, exact=False)` keeps from the state of any kind of collector."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from marl_envs.saving import State, readable, unseal
from marl_envs.seeds import copy_seed, next_seed

LOAD_HINT = "load_state_dict(state, exact=False) keeps the weights, counters and statistics, and starts new episodes."
SAVE_HINT = "state_dict(exact=False) saves the weights, counters and statistics alone."


class Progress(NamedTuple):
    """How far a run has got, apart from its open episodes."""

    policy: State
    policy_version: int
    frames: int
    unused_id: int
    """No trajectory has had this id, or a higher one."""
    envs: list[State]
    """The state of each worker's env."""
    seed: int | None
    generators: State | None
    """The policy's stream of global generators, if there was only one."""

    def new_seed(self, fallback: int) -> int:
        """Return a seed for the rest of the run, which does not repeat its start."""
        return copy_seed(next_seed(next_seed(fallback if self.seed is None else self.seed)), self.frames)


def progress_in(sealed: Mapping[str, Any]) -> Progress:
    state = unseal({}, sealed, lambda _: False)
    if "collector" not in sealed["source"]:
        raise ValueError("This state was saved from something different: its collector is absent.")
    workers = [each["state"] for each in state["workers"]] if "workers" in state else [state]
    return Progress(
        state["policy"],
        state["policy_version"],
        state["frames"],
        max(worker["episodes"] for worker in workers) * len(workers),
        [worker["env"] for worker in workers if worker["env"] is not None],
        state["seed"] if "workers" in state else state["stream_seed"],
        state.get("generators"),
    )


def exact_state(source: Mapping[str, str], sealed: Mapping[str, Any]) -> State:
    """Return a copy of the state in `sealed`, or raise if the collector `source` cannot resume from it exactly."""
    sealed = readable(sealed)
    with suggesting(LOAD_HINT):
        state = unseal(source, sealed)
        if not state.get("exact", True):
            raise ValueError("This state holds no open episodes, so it cannot be resumed exactly.")
    return state


@contextlib.contextmanager
def suggesting(advice: str) -> Iterator[None]:
    """Append `advice` to the message of an error, unless the message already suggests `exact=False`."""
    try:
        yield
    except (ValueError, RuntimeError) as error:
        if len(error.args) == 1 and "exact=False" not in str(error):
            error.args = (f"{error} {advice}",)
        raise
