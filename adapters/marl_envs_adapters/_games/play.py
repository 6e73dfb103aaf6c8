"""Keeping track of who is in a game: what parallel and turn-based play have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from marl_envs_adapters._games.crowd import Crowd
from marl_envs_adapters._games.info import LeftOut
from marl_envs_adapters._games.seats import Seat
from marl_envs_adapters._games.spaces import flattened
from marl_envs_adapters._games.values import Writer, checked

_FLOAT = np.dtype(np.float64)


class Cast:
    """Who is playing, who has ended and who has yet to join. It outlives the seats, which move with the rows."""

    def __init__(self) -> None:
        self.live: list[Any] = []
        self.ended: set[Any] = set()
        self.leaving: list[Any] = []
        """Those who ended on the latest step."""
        self.stale: list[Any] = []
        """Those who are not playing, but whose rows still hold a final observation or a reward."""
        self.mover: Any = None
        self.listed: list[Any] | None = None
        """The game's own list of agents when `live` was worked out."""


class Play(ABC):
    """Resets and steps `game`, through the seats."""

    crowd: Crowd | None = None
    """A quicker way to the same rows, for a game of many agents who act at once."""

    def __init__(
        self, game: Any, name: str, cast: Cast, seats: list[Seat], inform_root: Writer | None, left_out: LeftOut
    ) -> None:
        self.game, self.name, self.cast, self.left_out = game, name, cast, left_out
        self.seats = {seat.agent: seat for seat in seats}
        self._inform_root = inform_root
        self._needs_info = inform_root is not None or any(seat.needs_info for seat in seats)
        self._seat(cast.live)

    @staticmethod
    @abstractmethod
    def restart(game: Any, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Mapping[Any, Any]]:
        """Reset `game` and return its observations, if it gives them at once, and its infos."""

    @staticmethod
    @abstractmethod
    def glimpse(game: Any, observations: Any) -> Any:
        """Return one agent's observation, or None, given what `restart` returned."""

    @abstractmethod
    def begin(self, observations: Any, infos: Mapping[Any, Any]) -> None:
        """Write the start of an episode into rows that are all zero."""

    @abstractmethod
    def step(self) -> bool:
        """Take one step, and say whether anyone ended, joined or came back."""

    def is_over(self) -> bool:
        return self.cast.ended.issuperset(self.cast.live)

    def has_terminated(self) -> bool:
        """Say whether the episode is over for good, so that no value is bootstrapped from this step."""
        return self.is_over() and all(self.seats[agent].terminated[0] for agent in self.cast.leaving)

    def _open(self) -> None:
        cast = self.cast
        cast.ended, cast.leaving, cast.stale, cast.listed = set(), [], [], list(self.game.agents)
        if not cast.listed:
            raise ValueError(f"{self.name} has no agents after its reset. At least one must be there from the start.")
        if cast.listed != cast.live:
            self._seat(cast.listed)

    def _seat(self, agents: Iterable[Any]) -> None:
        self.cast.live = list(agents)
        try:
            self._live = list(map(self.seats.__getitem__, self.cast.live))
        except KeyError as error:
            self.cast.live = []
            raise ValueError(
                f"{self.name} brought in the agent {error.args[0]!r}, which is not in its possible_agents. "
                "List there everyone who may ever join."
            ) from None

    def _clear_stale(self) -> None:
        for agent in self.cast.stale:
            self.seats[agent].clear()
        self.cast.leaving, self.cast.stale = [], []

    def _end(self, seat: Seat, terminated: bool, truncated: bool) -> None:
        seat.terminated[0], seat.truncated[0], seat.acts[0] = terminated, truncated, False
        self.cast.ended.add(seat.agent)
        self.cast.leaving.append(seat.agent)
        self.cast.stale.append(seat.agent)

    def _bring_back(self, seat: Seat) -> None:
        self.cast.ended.remove(seat.agent)
        seat.terminated[0], seat.truncated[0], seat.is_init[0] = False, False, True

    def _finish(self) -> None:
        """End those who never joined, with the cause that the episode gets, so that they do not change it."""
        if len(self.cast.ended) < len(self.seats):
            cut = not self.has_terminated()
            for agent, seat in self.seats.items():
                if agent not in self.cast.ended:
                    seat.terminated[0], seat.truncated[0] = not cut, cut

    def _inform(self, seats: Iterable[Seat], infos: Any) -> None:
        try:
            if not (self._needs_info or (infos and any(infos.values()))):
                return
        except ValueError:  # An array, under a key that is no agent's.
            pass
        infos = infos or {}
        for seat in seats:
            seat.inform(infos.get(seat.agent))
        shared = {name: info for name, info in infos.items() if name not in self.seats}
        if self._inform_root:
            self._inform_root(shared)
        elif shared:
            for key, value in flattened(shared).items():
                self.left_out.note(key, value)

    def _pay_absent(self, agents: Iterable[Any], rewards: Mapping[Any, Any]) -> None:
        """Pass on what is paid to those who are not playing. The core keeps it for one who has yet to join."""
        for agent in agents:
            if (seat := self.seats.get(agent)) and (amount := self._amount(seat, rewards[agent])):
                seat.reward[0] = amount
                self.cast.stale.append(agent)

    @staticmethod
    def _amount(seat: Seat, reward: Any) -> float:
        if isinstance(reward, (float, int, np.floating, np.integer)):
            return float(reward)
        return float(checked(reward, (), _FLOAT, seat.describe("reward")))
