"""Drives a game in which every live agent acts on every step, through PettingZoo's parallel interface."""

from collections.abc import Iterator
from itertools import compress, filterfalse
from typing import Any

from marl_envs_adapters._games.agent_rows import AgentRow
from marl_envs_adapters._games.conventions import Start, Step, read_parallel_start, read_step
from marl_envs_adapters._games.driver import Choose, Driver


class ParallelDriver(Driver):
    """Sends the actions of all live agents at once, and writes what comes back.

    An agent whose action mask allows nothing sits the step out: it stays live, and its `mask` is False.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._has_masks = any(row.has_a_move for row in self.rows.values())

    @staticmethod
    def read_start(game: Any, result: Any) -> Start:
        return read_parallel_start(result)

    @staticmethod
    def is_over_at_start(game: Any, start: Start) -> bool:
        return not (len(game.agents) and start.observations)

    @staticmethod
    def observation(game: Any, start: Start, agent: Any) -> Any:
        return start.observations.get(agent)

    @staticmethod
    def first_observation(game: Any, start: Start) -> Any:
        return next(iter(start.observations.values()), None)

    @staticmethod
    def play(game: Any, start: Start, choose: Choose, name: str) -> Iterator[Step]:
        observations, infos = start
        ended: set[Any] = set()
        while live := [agent for agent in game.agents if agent not in ended]:
            actions = {agent: choose(agent, observations.get(agent), infos.get(agent)) for agent in live}
            yield (step := read_step(game.step(actions), live, name))
            observations, infos = step.observations, step.infos
            ended.update(agent for agent in live if step.terminations.get(agent) or step.truncations.get(agent))

    def begin(self, start: Start) -> None:
        self._open()
        for row in self._live:
            row.observe(_entry(start.observations, row, "observation"))
            row.acts[0] = True
        self._inform(self._live, start.infos)
        self._mark_actors()

    def step(self) -> bool:
        if self._has_masks:
            for row in self._live:
                if not row.acts[0]:
                    row.sit_out()
        return self._play_round() | self._mark_actors()

    def _mark_actors(self) -> bool:
        """Set the `mask` of each live agent, and say whether that changed any."""
        changed = False
        if self._has_masks:
            agents = self.agents
            for agent in agents.live + agents.leaving:
                row = self.rows[agent]
                if row.has_a_move and (acts := row.has_a_move()) != row.acts[0] and agent not in agents.ended:
                    row.acts[0], changed = acts, True
        return changed

    def _play_round(self) -> bool:
        live, agents = self._live, self.agents
        if self.group_rows and len(live) == len(self.rows):
            actions = self.group_rows.actions(agents.live)
        else:
            actions = {}
            for row in live:
                actions[row.agent] = row.action()
        result = self._step_game(actions)
        try:
            observations, rewards, terminations, truncations, infos = result
            usual = len(rewards) == len(live) and not (any(terminations.values()) or any(truncations.values()))
        except (AttributeError, TypeError, ValueError):
            usual = False
        if (
            not usual
            or self.game.agents != agents.listed
            or agents.stale
            or not self._wrote(live, observations, rewards)
        ):
            return self._update_agents(result)
        self._inform(live, infos)
        return False

    def _step_game(self, actions: dict[Any, Any]) -> Any:
        return self.game.step(actions)

    def _update_agents(self, result: Any) -> bool:
        """Finish a step on which agents may have ended, joined or come back, or whose values need converting."""
        agents = self.agents
        self._clear_stale()
        agents.listed = list(self.game.agents)
        listed, acted = set(agents.listed), set(agents.live)
        joining = [a for a in agents.listed if a not in acted and a not in agents.ended]
        observations, rewards, terminations, truncations, infos = read_step(result, agents.live + joining, self.name)
        terminated = set(compress(terminations, terminations.values()))
        truncated = set(compress(truncations, truncations.values()))
        flagged = terminated | truncated
        # Some games, Atari among them, leave agents in their list after flagging them.
        arrivals = {*joining, *(a for a in listed - acted if a in observations and a not in flagged)}
        if arrivals:
            self._set_live(agents.live + [agent for agent in agents.listed if agent in arrivals])
        present = self._live
        ending = (flagged & (acted | arrivals)) | (acted - listed)
        changing = ending | arrivals
        usual = self._wrote([row for row in present if row.agent not in changing], observations, rewards)
        for row in [row for row in present if row.agent in changing] if usual else present:
            agent = row.agent
            if agent in arrivals:
                if agent in agents.ended:
                    self._bring_back(row)
                row.acts[0] = True
            gone = False
            if agent in ending:
                gone = agent in terminated or agent not in truncated
                self._end(row, gone, agent in truncated)
            if gone and agent not in observations:
                row.clear()  # Nothing is bootstrapped from a termination, so it can do without an observation.
            else:
                row.observe(_entry(observations, row, "observation"))
            owed = agent in acted and not gone
            row.reward[0] = row.amount(_entry(rewards, row, "reward") if owed else rewards.get(agent, 0))
        self._pay_absent(rewards.keys() - acted - arrivals, rewards)
        self._inform(present, infos)
        if len(ending) == len(present):
            self._finish()
        elif ending:
            self._set_live(filterfalse(ending.__contains__, agents.live))
        return bool(ending or arrivals)

    def _wrote(self, rows: list[AgentRow], observations: Any, rewards: Any) -> bool:
        """Write these agents' observations and rewards, and return False if any is missing or needs converting."""
        if self.group_rows and len(rows) == len(self.rows) and self.group_rows.wrote(observations, rewards):
            return True
        try:
            for row in rows:
                row.observe(observations[row.agent])
                row.reward[0] = rewards[row.agent]
        except (LookupError, TypeError):
            return False
        return True


def _entry(values: Any, row: AgentRow, what: str) -> Any:
    try:
        return values[row.agent]
    except KeyError:
        raise ValueError(f"{row.describe(what)} is missing: the game gave one only for {list(values)}.") from None
