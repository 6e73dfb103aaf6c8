"""The base class of the parallel and the turn-based driver, which tracks the agents that are in a game."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from marl_envs_adapters._games import quirks
from marl_envs_adapters._games.agent_rows import AgentRow
from marl_envs_adapters._games.conventions import Start, Step, infos_by_agent
from marl_envs_adapters._games.group_rows import GroupRows
from marl_envs_adapters._games.values import Writer

Choose = Callable[[Any, Any, Any], Any]
"""Gives an action for an agent, its observation and its info."""


class LiveAgents:
    """Who is playing, who has ended and who has yet to join. It is kept when new arrays need a new driver."""

    def __init__(self) -> None:
        self.live: list[Any] = []
        self.ended: set[Any] = set()
        self.leaving: list[Any] = []
        """The agents that ended on the latest step."""
        self.stale: list[Any] = []
        """The agents that are not playing, but whose rows still hold a final observation or a reward."""
        self.out_at_start = False
        """Whether an agent in `ended` was already out at the reset, and so has no flag yet."""
        self.mover: Any = None
        self.unobservable: set[Any] = set()
        """The agents that have no observation until their first turn."""
        self.listed: list[Any] | None = None
        """The game's own list of agents when `live` was worked out."""
        self.accounts: Any = None
        """What a turn-based game has paid each agent in this episode."""


class Driver(ABC):
    """Steps `game`, and writes what it gives into each agent's row. The static methods need no rows."""

    group_rows: GroupRows | None = None

    def __init__(
        self, game: Any, name: str, agents: LiveAgents, rows: list[AgentRow], inform_root: Writer, has_root_info: bool
    ) -> None:
        self.game, self.name, self.agents = game, name, agents
        self.rows = {row.agent: row for row in rows}
        self._inform_root = inform_root
        self._needs_info = has_root_info or any(row.needs_info for row in rows)
        self._has_root_info = has_root_info
        self._set_live(agents.live)

    @staticmethod
    @abstractmethod
    def read_start(game: Any, result: Any) -> Start:
        """Return the start of `game`, whose `reset` has just returned `result`."""

    @staticmethod
    @abstractmethod
    def is_over_at_start(game: Any, start: Start) -> bool:
        """Say whether nobody can act after this reset."""

    @staticmethod
    @abstractmethod
    def observation(game: Any, start: Start, agent: Any) -> Any:
        """Return the first observation of `agent`, or None if it has none."""

    @staticmethod
    @abstractmethod
    def first_observation(game: Any, start: Start) -> Any:
        """Return the first observation of an agent that is to act, or None."""

    @staticmethod
    @abstractmethod
    def play(game: Any, start: Start, choose: Choose, name: str) -> Iterator[Step]:
        """Play an episode of `game` as a raw loop does, and yield each step."""

    @abstractmethod
    def begin(self, start: Start) -> None:
        """Write the start of an episode into rows that are all zero."""

    @abstractmethod
    def step(self) -> bool:
        """Take one step, and say whether anyone ended, joined or came back."""

    def state_method(self) -> Callable[[], Any]:
        """Return a function that gives the game's global state."""
        return quirks.state_method(self.game)

    def is_over(self) -> bool:
        return self.agents.ended.issuperset(self.agents.live)

    def has_terminated(self) -> bool:
        """Say whether the episode is over for good, so that no value is bootstrapped from this step."""
        return self.is_over() and all(self.rows[agent].terminated[0] for agent in self.agents.leaving)

    def _open(self) -> None:
        agents = self.agents
        agents.ended, agents.leaving, agents.stale, agents.listed = set(), [], [], list(self.game.agents)
        self._set_live(agents.listed)

    def _set_live(self, agents: Iterable[Any]) -> None:
        self.agents.live = list(agents)
        try:
            self._live = list(map(self.rows.__getitem__, self.agents.live))
        except KeyError as error:
            self.agents.live = []
            raise ValueError(
                f"{self.name} brought in the agent {error.args[0]!r}, which is not in its possible_agents. "
                "List there everyone who may ever join."
            ) from None

    def _clear_stale(self) -> None:
        for agent in self.agents.stale:
            self.rows[agent].clear()
        self.agents.leaving, self.agents.stale = [], []

    def _end(self, row: AgentRow, terminated: bool, truncated: bool) -> None:
        row.terminated[0], row.truncated[0], row.acts[0] = terminated, truncated, False
        self.agents.ended.add(row.agent)
        self.agents.leaving.append(row.agent)
        self.agents.stale.append(row.agent)

    def _bring_back(self, row: AgentRow) -> None:
        self.agents.ended.remove(row.agent)
        row.terminated[0], row.truncated[0], row.is_init[0] = False, False, True

    def _finish(self) -> None:
        """Give the agents that never joined the episode's own flags, so that they do not change how it ends."""
        if len(self.agents.ended) < len(self.rows) or self.agents.out_at_start:
            cut = not self.has_terminated()
            for row in self.rows.values():
                if not (row.terminated[0] or row.truncated[0]):
                    row.terminated[0], row.truncated[0] = not cut, cut

    def _inform(self, rows: Iterable[AgentRow], infos: Any) -> None:
        """Write the infos of `rows`, of agents who have left, and of the root."""
        try:
            if not (self._needs_info or (infos and any(infos.values()))):
                return
        except (AttributeError, ValueError):  # `infos` is a list, or has an array under a key that is no agent's.
            pass
        agents = self.agents
        if type(infos) is not dict:
            infos = infos_by_agent(infos, agents.live, self.name)
        for row in rows:
            row.inform(infos.get(row.agent))
        shared = {}
        for name, info in infos.items():
            if name not in self.rows:
                shared[name] = info
            elif name in agents.ended and isinstance(info, Mapping) and info and name not in agents.leaving:
                self.rows[name].inform(info)
                agents.stale.append(name)
        if shared or self._has_root_info:
            self._inform_root(shared)

    def _pay_absent(self, absent: Iterable[Any], rewards: Mapping[Any, Any]) -> None:
        """Write what is paid to agents who have left or have yet to join."""
        for agent in absent:
            if (row := self.rows.get(agent)) and np.count_nonzero(amount := row.amount(rewards[agent])):
                row.reward[0] = amount
                self.agents.stale.append(agent)
