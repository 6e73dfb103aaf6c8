"""Checks that both bridges share: the env is built and open, and no agent respawns in mid-episode."""

from tensordict import TensorDictBase

import marl_envs as me
from marl_envs.leaves import Key, public_key


def require_env(env: object, bridge: str) -> None:
    if not isinstance(env, me.EnvBase):
        raise TypeError(
            f"{bridge} takes a built marl_envs env, got {env!r}. Build one with marl_envs.make or an adapter."
        )
    if env.is_closed:
        raise RuntimeError(f"{bridge} got a {type(env).__name__} that is closed.")


class RespawnGuard:
    """Refuses an env whose agents or teams respawn, from its specs or on the first step where one of them ends alone.

    A level that declares no flags ends only with its parent, unless a transform ends it.
    """

    def __init__(self, specs: me.EnvSpecs, reason: str) -> None:
        self.reason = reason
        self.levels = sorted(specs.respawn)
        declaring = {key[:-1] for key, flag in specs.done_spec.leaves().items() if not flag.implied}
        for level in self.levels:
            if any(other[: len(level)] == level for other in declaring):
                raise self._refusal(level)

    def check(self, results: TensorDictBase) -> None:
        for level in self.levels:
            done = results.get((*level, "done"))
            if done.any() and (done.flatten(results.ndim) & ~results.get("done")).any():
                raise self._refusal(level)

    def _refusal(self, level: Key) -> ValueError:
        return ValueError(
            f"{public_key(level)!r} respawns in this env, and {self.reason}. Build the env with "
            "respawn=False, so that what ends stays out until the episode ends, or collect with marl_envs.Collector."
        )
