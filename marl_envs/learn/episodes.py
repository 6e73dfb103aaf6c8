"""The returns, lengths and last infos of the episodes that end in collected batches."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from marl_envs.learn.scoring import final_info, share_of, shared_rewards
from marl_envs.learn.sequences import REAL_FRAMES, check_time_is_last, episode_starts, lost_frames, root_flag
from marl_envs.leaves import CPU, Key, Nodes, flatten, nest, return_key

Table = dict[Key, Tensor]
"""Tensors on the CPU, with a row for each episode."""

_ID, _LENGTH = ("traj_ids",), ("length",)
_MOST_OPEN = 2**18
"""An episode that a collector drops never ends, so beyond this many open ones the oldest are forgotten."""


class EpisodeStats:
    """Adds up episodes across batches. Give `update` every batch of one collector, once each and in order.

    Results are TensorDicts `[episodes]` on the CPU, with the keys of `evaluate`: `"length"`, a `"return"` beside each
    reward, and the last step's `info` and flags under `"final"`. An episode is the root's, so a return is all that
    the agent was paid in it: in all its lives, and after it has left. For an agent that ended early, `info` is that of
    its own last step, wherever the episode's last step has zeros.

    A return adds up the batch's rewards, scaled or not. For the game's own, put a `RewardSum` before the scaling, and
    read its `episode_reward` under `"final"`.

    Args:
        window: how many episodes `recent` holds.

    >>> import marl_envs as me
    >>> env, stats = me.make("pettingzoo:mpe/simple_spread", num_envs=2, max_cycles=3), EpisodeStats()
    >>> [stats.update(batch)["length"].tolist() for batch in me.Collector(env, frames_per_batch=4, total_frames=8)]
    [[], [3, 3]]
    >>> stats.recent["agents", "return"].shape
    torch.Size([2, 3, 1])
    """

    def __init__(self, window: int = 100) -> None:
        if not isinstance(window, int) or window < 1:
            raise ValueError(f"window must be a positive integer, got {window!r}.")
        self.window = window
        self.count = 0
        """The number of episodes that have ended so far."""
        self._open: Table = {_ID: torch.zeros(0, dtype=torch.int64, device="cpu")}
        self._recent: Table = {_LENGTH: self._open[_ID]}
        self._axes: dict[Key, tuple[int, ...]] = {}
        """The axes that each node adds to the root's batch."""

    def __repr__(self) -> str:
        """Show the mean length and returns of the `recent` episodes."""
        scores = {key: value for key, value in self._recent.items() if key[0] != "final" and self.count}
        means = "".join(f", {'/'.join(key)}={value.double().mean():.4g}" for key, value in scores.items())
        return f"{type(self).__name__}(window={self.window}, count={self.count}{means})"

    @property
    def recent(self) -> TensorDict:
        """The latest `window` episodes, or all of the last batch that ended any if those are more. Oldest first."""
        return self._nested(self._recent)

    @torch.no_grad()
    def update(self, batch: TensorDictBase) -> TensorDict:
        """Take in a batch `[*B, T]`, and return the episodes that ended in it, in the order of their ends.

        An episode that was lost with its worker, or dropped by a collector's `reset()`, is not among them.
        """
        check_time_is_last(batch)
        for name in ("is_init", ("next", "done")):
            if batch.get(name, None) is None:
                raise KeyError(f"EpisodeStats needs the root's {name!r} to find the episodes, and the batch lacks it.")
        nodes: Nodes = {}
        leaves = {key: value for key, value in flatten(batch.get("next"), nodes).items() if isinstance(value, Tensor)}
        axes = {key: tuple(shape[batch.ndim :]) for key, shape in nodes.items()}
        spans = _Spans(batch)

        rewards = _rewards(batch, leaves, axes)
        sums: Table = {_ID: spans.ids, _LENGTH: spans.lengths}
        sums |= {key: spans.sum(paid) for key, paid in rewards.items()}
        absent: Table = {}
        for key, leaf in leaves.items():
            if "info" in key[1:] and (gone := batch.get((*key[: key.index("info")], "done"), None)) is not None:
                sums["final", *key], absent["final", *key] = spans.last_unless(leaf, gone)
        whole, waiting = self._carry_into(sums, absent, fresh=spans.at(root_flag(batch, "is_init"), spans.first))
        done = spans.at(root_flag(batch, ("next", "done")), spans.last)
        still_open = _joined(waiting, _rows(sums, whole & ~done & spans.at_edge))

        ended = (whole & done & ~spans.at(lost_frames(batch), spans.last)).nonzero().flatten()
        ended = ended[(spans.last[ended] % batch.shape[-1]).argsort(stable=True)]
        totals, final = _rows(sums, ended), spans.last[ended]
        episodes: Table = {_LENGTH: totals[_LENGTH]}
        for key, paid in rewards.items():
            episodes[key] = totals[key].to(torch.promote_types(paid.dtype, torch.float32))
        for key, leaf in leaves.items():
            flag = leaves.get((*key[:-1], "done"))
            is_flag = flag is not None and (leaf.shape, leaf.dtype) == (flag.shape, flag.dtype)
            if is_flag or "info" in key or key[-1].startswith("episode_"):
                episodes["final", *key] = last = spans.at(leaf, final)
                if ("final", *key) in sums:
                    episodes["final", *key] = final_info(last, totals["final", *key])
        kept = max(self.window, len(ended) or len(self._recent[_LENGTH]))
        self._recent = _rows(_joined(self._recent, episodes), slice(-kept, None))
        self._open = _rows(still_open, slice(-max(_MOST_OPEN, 16 * batch.shape[:-1].numel()), None))
        self._axes, self.count = self._axes | axes, self.count + len(ended)
        return self._nested(episodes)

    def state_dict(self) -> dict[str, Any]:
        """Return the sums of the open episodes and the recent ones, to save beside the collector's state."""
        tables = {"open": self._open, "recent": self._recent}
        copies = {name: {key: value.clone() for key, value in table.items()} for name, table in tables.items()}
        return {**copies, "axes": dict(self._axes), "count": self.count}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a `state_dict()`."""
        if missing := {"open", "recent", "axes", "count"} - state_dict.keys():
            raise ValueError(f"This is not the state of an EpisodeStats: it lacks {sorted(missing)}.")
        self._open, self._recent = (
            {key: value.to("cpu", copy=True) for key, value in state_dict[name].items()} for name in ("open", "recent")
        )
        self._axes, self.count = dict(state_dict["axes"]), state_dict["count"]

    def _carry_into(self, sums: Table, absent: Table, fresh: Tensor) -> tuple[Tensor, Table]:
        """Add earlier batches' sums to `sums`. Return which rows are now whole, and the other open episodes.

        A key in `absent` is no sum: the earlier value is kept for the agents that this batch has not seen.
        """
        ids, open_ids = sums[_ID].numpy(), self._open[_ID].numpy()
        _, here, there = map(torch.from_numpy, np.intersect1d(ids, open_ids, return_indices=True))
        here, there = here[~fresh[here]], there[~fresh[here]]
        for key in (sums.keys() & self._open.keys()) - {_ID}:
            if key not in absent:
                sums[key].index_add_(0, here, self._open[key][there].to(sums[key].dtype))
            elif absent[key].any():
                earlier = self._open[key][there].to(sums[key].dtype)
                sums[key][here] = torch.where(absent[key][here], earlier, sums[key][here])
        whole = fresh.index_fill(0, here, True)
        if not whole.all():
            warnings.warn(
                "EpisodeStats leaves out episodes whose beginning it has not seen. Give it every batch once, and save "
                "its state_dict() with the collector's.",
                stacklevel=4,
            )
        return whole, _rows(self._open, torch.from_numpy(~np.isin(open_ids, ids)))

    def _nested(self, table: Table) -> TensorDict:
        sizes = {node: torch.Size((len(table[_LENGTH]), *axes)) for node, axes in ({(): ()} | self._axes).items()}
        sizes |= {("final", *node): size for node, size in sizes.items()}
        return nest({key: value.clone() for key, value in table.items()}, sizes, CPU)


class _Spans:
    """The runs of frames in a batch that belong to one episode each, without padding. Indices are into flat frames."""

    def __init__(self, batch: TensorDictBase) -> None:
        self._ndim, steps = batch.ndim, batch.shape[-1]
        starts = episode_starts(batch).cpu().flatten()
        self._frames = batch.get(REAL_FRAMES, torch.ones_like(starts)).cpu().flatten().nonzero().flatten()
        _, self._span_of, self.lengths = starts.cumsum(0)[self._frames].unique_consecutive(
            return_inverse=True, return_counts=True
        )
        stops = self.lengths.cumsum(0)
        self.first, self.last = self._frames[stops - self.lengths], self._frames[stops - 1]
        envs = self.first // steps
        self.at_edge = envs.diff(append=envs[-1:] + 1) > 0
        """Whether a span is its env's last, which the next batch may carry on."""
        ids = batch.get(("collector", "traj_ids"), None)
        # A rollout has no ids: there an episode goes on in the same row.
        self.ids = -1 - envs if ids is None else self.at(ids, self.first)

    def at(self, values: Tensor, frames: Tensor) -> Tensor:
        """Return some frames of `values`, `[*B, T, ...]`, on the CPU."""
        return values.flatten(0, self._ndim - 1)[frames.to(values.device)].cpu()

    def last_unless(self, values: Tensor, gone: Tensor) -> tuple[Tensor, Tensor]:
        """Return each entry's value on its span's last frame without the flag `gone`, and where there is none."""
        gone = gone[..., 0].reshape(*gone.shape[:-1], *[1] * (values.ndim - gone.ndim + 1))
        if not (at_last := self.at(gone, self.last)).any():
            return self.at(values, self.last), at_last
        rows, gone = self.at(values, self._frames), self.at(gone, self._frames)
        column = (-1, *[1] * (gone.ndim - 1))
        places = torch.arange(len(rows), device="cpu").view(column).masked_fill(gone, -1)
        last = places.new_full((len(self.lengths), *gone.shape[1:]), -1)
        last.scatter_reduce_(0, self._span_of.view(column).expand_as(places), places, "amax")
        return rows.take_along_dim(last.clamp(min=0), 0).masked_fill(last < 0, 0), last < 0

    def sum(self, values: Tensor) -> Tensor:
        """Add up `values`, `[*B, T, ...]`, over each span, in double precision."""
        rows = self.at(values, self._frames).double()
        return rows.new_zeros(len(self.lengths), *rows.shape[1:]).index_add_(0, self._span_of, rows)


def _rewards(batch: TensorDictBase, after: Table, axes: Mapping[Key, tuple[int, ...]]) -> Table:
    """Return what each step pays, under the key of its return."""
    # A floating-point key that exists only under "next" is taken for a reward.
    own = [
        key
        for key, value in after.items()
        if {"info", "observation", "state", "state_value"}.isdisjoint(key)
        and ("reward" in key or (value.is_floating_point() and batch.get(key, None) is None))
    ]
    shared = shared_rewards((node for node in axes if axes[node] and (*node, "done") in after), own)
    return {return_key(key): after[key] for key in own} | {
        key: share_of(after[reward], batch.get((*key[:-1], "done"))) for key, reward in shared.items()
    }


def _rows(table: Table, index: Tensor | slice) -> Table:
    return {key: value[index] for key, value in table.items()}


def _joined(first: Table, second: Table) -> Table:
    """Concatenate two tables. A key that only one has, such as an info that appeared late, is zero in the other."""
    parts = [(table, len(next(iter(table.values())))) for table in (first, second)]
    return {
        key: torch.cat([table[key] if key in table else like.new_zeros(n, *like.shape[1:]) for table, n in parts])
        for key, like in (first | second).items()
    }
