"""Drives a turn-based (AEC) game, one move for each step. An *empty turn* is a finished agent's `step(None)`."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from marl_envs_adapters._games.agent_rows import AgentRow
from marl_envs_adapters._games.conventions import EVERYONE, Start, Step, read_flags
from marl_envs_adapters._games.driver import Choose, Driver
from marl_envs_adapters._games.quirks import is_bundled, layers
from marl_envs_adapters.pettingzoo.accounts import Accounts, last_reward
from marl_envs_adapters.pettingzoo.wrappers import Checked, observes_only_on_turns


def _owed(game: Any, agent: Any) -> Any:
    return getattr(game, "_cumulative_rewards", {}).get(agent)


class TurnDriver(Driver):
    """Sends the mover's action, takes the empty turns of finished agents, and writes what every agent sees."""

    def __init__(self, game: Any, *arguments: Any) -> None:
        super().__init__(game, *arguments)
        self._checked = Checked(game)
        self._bare = self._checked.bare
        self._is_bundled = all(map(is_bundled, layers(game)))
        self._observes_only_on_turns = observes_only_on_turns(game)

    @staticmethod
    def read_start(game: Any, result: Any) -> Start:
        return Start(None, game.infos)

    @staticmethod
    def is_over_at_start(game: Any, start: Start) -> bool:
        terminations, truncations = read_flags(game.terminations, game.truncations, game.agents, type(game).__name__)
        return all(terminations.get(agent) or truncations.get(agent) for agent in game.agents)

    @staticmethod
    def observation(game: Any, start: Start, agent: Any) -> Any:
        return game.observe(agent) if agent in game.agents else None

    @staticmethod
    def first_observation(game: Any, start: Start) -> Any:
        return game.observe(game.agent_selection) if game.agents else None

    @staticmethod
    def play(game: Any, start: Start, choose: Choose, name: str) -> Iterator[Step]:
        while game.agents and not TurnDriver.is_over_at_start(game, start):
            mover = game.agent_selection
            ended = game.terminations[mover] or game.truncations[mover]
            game.step(None if ended else choose(mover, game.observe(mover), game.infos.get(mover)))
            paid = {game.agent_selection: last_reward(game)} if game.agents else {}
            yield Step({}, paid, game.terminations, game.truncations, game.infos)

    def begin(self, start: Start) -> None:
        self._open()
        agents = self.agents
        agents.accounts = None if self._is_bundled else Accounts()
        agents.unobservable = set(self.rows) if self._observes_only_on_turns else set()
        opening = self._settle({})
        if agents.accounts:
            agents.accounts.unpaid = opening
        # A reset cannot report an end, so an agent that is finished from the start is shown as one that never joins.
        agents.out_at_start = bool(agents.leaving)
        for agent in agents.leaving:
            self.rows[agent].terminated[0] = self.rows[agent].truncated[0] = False
        if agents.stale:
            self._clear_stale()

    def step(self) -> bool:
        agents = self.agents
        mover = self.rows[agents.mover]
        self._checked.step(mover.action())
        mover.acts[0] = False
        if agents.stale:
            self._clear_stale()
        # Read the rewards before `_settle`, because an empty turn zeroes them.
        if agents.accounts is None:
            rewards = self._settle(dict(self._bare.rewards))
        else:
            rewards = agents.accounts.close_step(self._settle(agents.accounts.open_step(self._rewards())))
        for row in self._live:
            row.reward[0] = row.amount(rewards.pop(row.agent, 0))
        if rewards:
            self._pay_absent(rewards, rewards)
        return True

    def _rewards(self) -> dict[Any, Any]:
        paid = getattr(self._bare, "rewards", {})
        return {agent: self.rows[agent].amount(reward) for agent, reward in paid.items() if agent in self.rows}

    def _settle(self, rewards: dict[Any, Any]) -> dict[Any, Any]:
        """Take the empty turns of finished agents until someone can move. Add what is paid meanwhile to `rewards`."""
        game, agents = self._bare, self.agents
        for empty_turns in range(2 * len(self.rows) + 1):
            if agents.unobservable:
                agents.unobservable = agents.unobservable - {game.agent_selection}
            terminations, truncations = game.terminations, game.truncations
            if game.agents != agents.listed or any(terminations.values()) or any(truncations.values()):
                all_at_once = terminations.get(EVERYONE) or truncations.get(EVERYONE)
                terminations, truncations = read_flags(terminations, truncations, game.agents, self.name)
                self._update_agents(terminations, truncations)
                if not game.agents or (all_at_once and not self._takes_empty_turns()):
                    break
            mover = agents.mover = game.agent_selection
            if agents.accounts and mover in self.rows and (owed := last_reward(self.game)) is not None:
                agents.accounts.reconcile(mover, self.rows[mover].amount(owed), rewards)
            if mover not in agents.ended:
                for row in self._live:
                    if row.agent == mover:
                        # The wrapper that checks moves caches the mover's observation, and would otherwise ask again.
                        row.observe(self._checked.ruled.observe(mover))
                    elif row.agent not in agents.unobservable and (seen := game.observe(row.agent)) is not None:
                        row.observe(seen)
                    else:
                        row.clear()
                self._inform(self._live, game.infos)
                self.rows[mover].acts[0] = True
                return rewards
            if not (terminations.get(mover) or truncations.get(mover)):
                raise RuntimeError(
                    f"{self.name} ended {mover!r} and gave it the next move, all within one move. One step cannot show "
                    "both its final and its fresh observation: let another agent move first, or do not flag it."
                )
            if empty_turns and mover in agents.leaving:
                # A wrapper that stacks or delays frames records an agent's final frame only when its turn comes.
                self._show_last(self.rows[mover], listed=True, truncated=not terminations.get(mover))
            self._take_empty_turn(rewards)
        if agents.live:
            raise RuntimeError(
                f"{self.name} keeps selecting agents that have ended, while {agents.live} wait. "
                "`step(None)` must remove a finished agent, as `AECEnv._was_dead_step` does."
            )
        self._finish()
        return rewards

    def _takes_empty_turns(self) -> bool:
        game = self._bare
        return bool(game.terminations.get(game.agent_selection) or game.truncations.get(game.agent_selection))

    def _take_empty_turn(self, rewards: dict[Any, Any]) -> None:
        """Step a finished agent, and add what that pays to `rewards`."""
        game, shown = self._bare, self._rewards()
        owed = {agent: copy.copy(_owed(game, agent)) for agent in shown}
        self.game.step(None)
        for agent, reward in self._rewards().items():
            # A game that removes its agents by hand may leave the last move's rewards standing. `last()` does not
            # count those again.
            if np.count_nonzero(reward) and not (
                np.array_equal(reward, shown.get(agent, 0)) and np.array_equal(owed.get(agent, 0), _owed(game, agent))
            ):
                rewards[agent] = rewards.get(agent, 0) + reward

    def _show_last(self, row: AgentRow, listed: bool, truncated: bool) -> None:
        """Write an agent's final observation. A terminated agent may lack one, as no critic bootstraps from it."""
        if row.agent in self.agents.unobservable:
            return
        try:
            seen = self._bare.observe(row.agent)
        except Exception as error:
            if listed or truncated:
                error.add_note(
                    f"{row.describe('final observation')} is needed: keep it observable until its empty turn."
                )
                raise
            seen = None
        if seen is None and not truncated:
            row.clear()
        else:
            row.observe(seen)

    def _update_agents(self, terminations: Mapping[Any, Any], truncations: Mapping[Any, Any]) -> None:
        game, agents = self._bare, self.agents
        agents.listed = list(game.agents)
        listed, just_ended = set(agents.listed), set(agents.leaving)
        self._set_live([*agents.listed, *(agent for agent in agents.live if agent not in listed)])
        staying, finishing = [], []
        for row in self._live:
            agent = row.agent
            terminated, truncated = bool(terminations.get(agent)), bool(truncations.get(agent))
            if terminated or truncated or agent not in listed:
                if agent not in agents.ended:
                    self._show_last(row, agent in listed, truncated and not terminated)
                    finishing.append(row)
                    row.reward[0] = 0
                    self._end(row, terminated or not truncated, truncated)
            elif agent in just_ended:
                agents.listed = None  # This step shows the agent's end, so check again and revive it on the next.
            else:
                if agent in agents.ended:
                    self._bring_back(row)
                staying.append(agent)
        if finishing:
            self._inform(finishing, game.infos)
        self._set_live(staying)
