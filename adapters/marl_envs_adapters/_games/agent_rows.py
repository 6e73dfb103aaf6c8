"""Reads and writes one agent's part of the rows."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from marl_envs_adapters._games.action_masks import mask_writer, move_check
from marl_envs_adapters._games.conventions import MASK
from marl_envs_adapters._games.info import ExtraInfo, info_writer
from marl_envs_adapters._games.layout import Group
from marl_envs_adapters._games.spaces import Key, NumericParts
from marl_envs_adapters._games.values import Writer, checked, joined, reader, writer

_FLOAT = np.dtype(np.float64)


class AgentRow:
    """Reads one agent's action from the rows, and writes what the game says about it.

    `reward`, `terminated`, `truncated`, `acts` and `is_init` are memoryviews of one element: they are quicker to
    write than an array, and refuse None and strings, which NumPy would turn into numbers.
    """

    def __init__(
        self, agent: Any, group: Group, index: int, rows: Mapping[Key, np.ndarray], extra_info: ExtraInfo, game: str
    ) -> None:
        def view(path: Key) -> np.ndarray:
            array = rows[(*group.key, *path)]
            return array[index, ...] if group.key else array

        def cell(name: str) -> Any:
            return view((name,)).reshape(1).data

        def describe(what: str) -> str:
            return f"In {game}, the {what}" + (f" of {agent!r}" if group.key else "")

        self.agent, self.describe = agent, describe
        self.group_observations: Any = rows.get((*group.key, "observation"))
        """The array that has this agent's observation at `index`; None if observations have several parts."""
        self.index = index
        self.terminated, self.truncated = cell("terminated"), cell("truncated")
        paid = rows["reward",] if group.shares_reward else view(("reward",))
        self._reward_shape = paid.shape if paid.size > 1 else ()
        self.reward: Any = _VectorCell(paid, self.amount) if self._reward_shape else paid.data
        # A single agent at the root has no mask, and cannot come back.
        self.acts: Any = cell("mask") if group.key else [False]
        self.is_init: Any = cell("is_init") if group.key else [False]
        self._views = [view(path) for path in group.observation_specs]

        own = group.spaces[agent]
        self.action = reader(own.action, view, ("action",))
        self._actions = [view(path) for path in group.actions]
        self.has_a_move: Callable[[], bool] | None = None
        """Says whether the game's mask allows this agent anything; None without a mask, or for a single agent."""
        write_mask = None
        if group.has_action_mask:
            masks = {path: view((MASK, *path[1:])) for path in group.actions}
            write_mask = mask_writer(own.action, group.actions, masks.__getitem__, ("action",), describe(MASK))
            if own.mask_in and group.key:
                self.has_a_move = move_check(own.action, group.actions, masks.__getitem__)

        what, parts = describe("observation"), own.parts
        if parts is None:
            self.observe = writer(own.observation, view, ("observation",), what)
        else:
            nests = list(parts) != ["observation"]
            keys = {name: ("observation", str(name)) if nests else ("observation",) for name in parts}
            writers = [(name, writer(part, view, keys[name], f"{what}[{name!r}]")) for name, part in parts.items()]
            lifted = [(MASK, write_mask)] if write_mask and own.mask_in == "observation" else []
            self.observe = joined(writers + lifted, what, exact=not isinstance(own.observation, NumericParts))
        self.inform = info_writer(group.level, (index,) if group.key else (), rows, extra_info)
        self.needs_info = bool(group.level.info_keys) or own.mask_in == "info"

        if write_mask and own.mask_in:
            self.inform = _without_mask(
                self.inform, write_mask if own.mask_in == "info" else None, bool(group.level.info_keys)
            )
        elif write_mask:
            self.observe = _with_padding(self.observe, write_mask)

    def amount(self, reward: Any) -> Any:
        """Return `reward` as a float, or as a new array if the game pays vectors."""
        if isinstance(reward, (float, int, np.floating, np.integer)) and not (self._reward_shape and reward):
            return float(reward)
        amount = checked(reward, self._reward_shape, _FLOAT, self.describe("reward"))
        return amount.copy() if self._reward_shape else float(amount)

    def sit_out(self) -> None:
        """Replace the action with the first value of each choice, as Gymnasium's `sample` gives for an empty mask."""
        for view in self._actions:
            view.fill(0)

    def clear(self) -> None:
        """Show this agent as absent."""
        self.reward[0] = 0
        for view in self._views:
            view.fill(0)


class _VectorCell:
    """Takes a vector reward as a memoryview of one element takes a number."""

    def __init__(self, view: np.ndarray, convert: Callable[[Any], Any]) -> None:
        self._view, self._convert = view, convert

    def __setitem__(self, index: int, reward: Any) -> None:
        self._view[...] = self._convert(reward)


def _without_mask(inform: Writer, write_mask: Writer | None, has_info_keys: bool) -> Writer:
    def write(info: Any) -> None:
        if write_mask and not has_info_keys and type(info) is dict and len(info) == 1 and MASK in info:
            write_mask(info[MASK])  # The usual case, with nothing else to write.
            return
        mask = None
        if isinstance(info, Mapping) and MASK in info:
            info = dict(info)
            mask = info.pop(MASK)
        if write_mask:
            write_mask(mask)
        inform(info)

    return write


def _with_padding(observe: Writer, write_mask: Writer) -> Writer:
    def write(observation: Any) -> None:
        observe(observation)
        write_mask(None)

    return write
