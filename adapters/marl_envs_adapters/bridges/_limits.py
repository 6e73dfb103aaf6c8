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
    """Refuses an env in which an agent or a team would restart while its episode goes on.

    A group or team that respawns is refused at once if it declares done flags. If it declares none, only a transform
    can end it before its episode ends, so `check` refuses it on the step where that happens.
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
