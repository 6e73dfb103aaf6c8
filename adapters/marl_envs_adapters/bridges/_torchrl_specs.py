"""Converts marl_envs specs to TorchRL's."""

from typing import Any

import torch
import torchrl.data as rl

import marl_envs as me


def composite(spec: me.Composite, cls: Any = rl.Composite) -> Any:
    """Convert `spec` to a `cls`, leaving out nodes that hold nothing."""
    parts = {
        name: composite(part) if isinstance(part, me.Composite) else _leaf(part, spec.ndim)
        for name, part in spec.items()
        if not isinstance(part, me.Composite) or part.leaves()
    }
    return cls(parts, shape=spec.shape, device=spec.device)


def outputs(specs: me.EnvSpecs) -> tuple[Any, Any]:
    """Return TorchRL's observation spec and done spec.

    TorchRL's collector starts a new trajectory whenever any key of the done spec is set. A dead agent's `done` and
    `terminated` are set on every step, so below the root they are declared as observations. `truncated` stays, because
    StepCounter and `set_truncated` pass their ends, `done` included, only to levels that have a key in the done spec.

    An unbatched single-agent env gets no `is_init`, as TorchRL would take it for a feature of the observation.
    """
    observations, flags = specs.reset_spec, specs.done_spec.clone()
    for key in specs.done_spec.leaves():
        del (observations if len(key) == 1 or key[-1] == "truncated" else flags)[key]
    if not specs.batch_size and not specs.groups:
        del observations["is_init"]
    return composite(observations, rl.Composite if specs.batch_size else Observations), composite(flags)


class Observations(rl.Composite):
    """The observation spec of an unbatched env, in which `CatTensors()` finds no flag, mask or info.

    TorchRL carries a key from step to step, and through its runners, only if it is in this spec. `CatTensors()` joins
    and deletes each vector that `items(True, True)` gives, so that call leaves these out. All others still list them.
    """

    def items(self, *args: Any, **kwargs: Any) -> Any:
        items = super().items(*args, **kwargs)
        if args != (True, True) or kwargs:
            return items
        return [(key, spec) for key, spec in items if spec.ndim != 1 or not _is_bookkeeping(key, spec)]


def _is_bookkeeping(key: str | tuple[str, ...], spec: Any) -> bool:
    names = (key,) if isinstance(key, str) else key
    if "observation" in names or "state" in names:
        return False
    is_flag = spec.dtype == torch.bool and names[-1] in ("is_init", "mask", "lost", "done", "terminated")
    return is_flag or "info" in names or "action_mask" in names


class MaskableActions(rl.Composite):
    """An action spec that stays equal to its copies when `ActionMask` writes masks into them.

    `TransformedEnv` draws from the bridge's `rand_action` only while its own action spec equals the bridge's.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, rl.Composite) and self.shape == other.shape and _unmasked(self) == _unmasked(other)


def _unmasked(spec: Any) -> dict[Any, Any]:
    leaves = dict(spec.items(True, True))
    for key, leaf in leaves.items():
        if getattr(leaf, "mask", None) is not None:
            leaves[key] = leaf.clone()
            leaves[key].update_mask(None)
    return leaves


def _leaf(spec: me.Leaf, node_ndim: int) -> Any:
    form = {"shape": spec.shape, "dtype": spec.dtype, "device": spec.device}
    if isinstance(spec, me.Categorical):
        return rl.Categorical(spec.n, **form)
    if isinstance(spec, me.OneHot):
        return rl.OneHot(spec.n, **form)
    if isinstance(spec, me.MultiCategorical):
        return rl.MultiCategorical(spec.nvec.contiguous(), remove_singleton=False, **form)
    if isinstance(spec, me.Binary) and spec.dtype != torch.bool and spec.ndim > node_ndim:
        return rl.Binary(spec.shape[-1], **form)
    if isinstance(spec, me.Binary) or spec.dtype == torch.bool:
        return rl.Categorical(2, **form)
    if isinstance(spec, me.Bounded):
        return rl.Bounded(spec.low, spec.high, **form)
    if isinstance(spec, me.Unbounded):
        return rl.Unbounded(**form)
    raise TypeError(f"to_torchrl knows no TorchRL spec for {spec}. Declare it with one of marl_envs' own specs.")
