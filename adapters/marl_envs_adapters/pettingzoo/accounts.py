"""Makes what a turn-based game pays through `rewards` add up to what its `last()` gives."""

from typing import Any

import numpy as np


def last_reward(game: Any) -> Any:
    """Return the reward that `last()` gives the selected agent, or None if the game keeps none for it."""
    try:
        try:
            return game.last(observe=False)[1]
        except TypeError:  # A game's own `last` may take no argument.
            return game.last()[1]
    except (AttributeError, KeyError):
        return None


class Accounts:
    """Tracks each agent's total reward in one episode, both so far and as of its latest turn.

    Some games pay only through `last()`, and others add a bonus there. The difference is paid when the agent's turn
    comes, as that is when `last()` shows it.
    """

    def __init__(self) -> None:
        self.unpaid: dict[Any, Any] = {}
        """Rewards that `last()` showed right after the reset. A reset has no reward, so the first step pays them."""
        self._total: dict[Any, Any] = {}
        self._at_last_turn: dict[Any, Any] = {}
        self._uses_rewards = self._uses_last = False

    def open_step(self, rewards: dict[Any, Any]) -> dict[Any, Any]:
        """Return the game's `rewards` for a move, with what is still unpaid."""
        self._uses_rewards = self._uses_rewards or any(map(np.count_nonzero, rewards.values()))
        while self.unpaid:
            agent, amount = self.unpaid.popitem()
            rewards[agent] = rewards.get(agent, 0) + amount
        return rewards

    def reconcile(self, agent: Any, owed: Any, rewards: dict[Any, Any]) -> None:
        """If `owed`, the reward from `last()`, differs from what `agent` was paid, add the difference to `rewards`."""
        total = self._total.get(agent, 0) + rewards.get(agent, 0)
        # If a game never fills in the reward of `last()`, or never clears it, trust its `rewards` instead.
        self._uses_last = self._uses_last or bool(np.count_nonzero(owed))
        if self._uses_last and not (self._uses_rewards and _close(owed, total)):
            paid = total - self._at_last_turn.get(agent, 0)
            if not _close(owed, paid):
                rewards[agent], total = rewards.get(agent, 0) + (owed - paid), total + (owed - paid)
        self._at_last_turn[agent] = total

    def close_step(self, rewards: dict[Any, Any]) -> dict[Any, Any]:
        """Add this step's `rewards` to the totals, and return them."""
        for agent, amount in rewards.items():
            self._total[agent] = self._total.get(agent, 0) + amount
        return rewards


def _close(first: Any, second: Any) -> bool:
    """Say whether two sums differ only by rounding, as a game may add in float32."""
    apart = abs(first - second) > 1e-5 * (abs(first) + abs(second)) + 1e-9
    return not np.count_nonzero(apart | np.isnan(first))
