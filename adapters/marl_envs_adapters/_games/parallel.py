"""Playing a game in which every live agent acts on every step, through PettingZoo's parallel interface."""

from collections.abc import Mapping
from itertools import compress, filterfalse
from typing import Any

from marl_envs_adapters._games.play import Play
from marl_envs_adapters._games.seats import Seat


class ParallelPlay(Play):
    @staticmethod
    def restart(game: Any, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Mapping[Any, Any]]:
        result = game.reset(seed=seed, options=options) if options else game.reset(seed=seed)
        if not (isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise TypeError(f"A parallel game's reset must return (observations, infos), got {result!r:.80}.")
        return result[0], result[1] or {}

    @staticmethod
    def glimpse(game: Any, observations: Any) -> Any:
        return next(iter(observations.values()), None)

    def begin(self, observations: Any, infos: Mapping[Any, Any]) -> None:
        self._open()
        for seat in self._live:
            seat.observe(_entry(observations, seat, "observation"))
            seat.acts[0] = True
        self._inform(self._live, infos)

    def step(self) -> bool:
        game, live, cast, crowd = self.game, self._live, self.cast, self.crowd
        if crowd:
            actions = crowd.actions(cast.live)
        else:
            actions = {}
            for seat in live:
                actions[seat.agent] = seat.action()
        observations, rewards, terminations, truncations, infos = self._step_game(actions)
        if (
            any(terminations.values())
            or any(truncations.values())
            or game.agents != cast.listed
            or len(rewards) != len(live)
            or cast.stale
        ):
            return self._take_stock(observations, rewards, terminations, truncations, infos)
        if not (crowd and crowd.show(set(cast.live), observations, rewards)):
            self._show(live, observations, rewards)
        self._inform(live, infos)
        return False

    def _step_game(self, actions: dict[Any, Any]) -> Any:
        return self.game.step(actions)

    def _show(self, seats: list[Seat], observations: Any, rewards: Any) -> None:
        try:
            for seat in seats:
                seat.observe(observations[seat.agent])
                seat.reward[0] = rewards[seat.agent]
            return
        except (KeyError, TypeError):
            pass  # The long way either copes or says what is wrong.
        for seat in seats:
            seat.observe(_entry(observations, seat, "observation"))
            seat.reward[0] = self._amount(seat, _entry(rewards, seat, "reward"))

    def _take_stock(self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> bool:
        """Finish a step on which the cast may have changed. Only those who came or went are handled one by one."""
        cast = self.cast
        self._clear_stale()
        cast.listed = list(self.game.agents)
        listed, acted = set(cast.listed), set(cast.live)
        terminated, truncated = (
            set(compress(terminations, terminations.values())),
            set(compress(truncations, truncations.values())),
        )
        flagged = terminated | truncated
        # Some games, Atari among them, leave agents in their list after flagging them.
        arrivals = {
            agent
            for agent in listed - acted
            if agent not in cast.ended or (agent in observations and agent not in flagged)
        }
        if arrivals:
            self._seat(cast.live + [agent for agent in cast.listed if agent in arrivals])
        present = self._live
        ending = (flagged & (acted | arrivals)) | (acted - listed)
        unusual = ending | arrivals
        if not (self.crowd and self.crowd.show(acted - ending, observations, rewards)):
            self._show([seat for seat in present if seat.agent not in unusual], observations, rewards)
        for agent in unusual:
            seat = self.seats[agent]
            if agent in cast.ended:
                self._bring_back(seat)
            seat.acts[0] = True
            if agent in ending:
                self._end(seat, agent in terminated or agent not in truncated, agent in truncated)
            if seat.terminated[0] and agent not in observations:
                seat.clear()  # Nothing is bootstrapped from a termination, so it can do without an observation.
            else:
                seat.observe(_entry(observations, seat, "observation"))
            owed = agent in acted and not seat.terminated[0]
            seat.reward[0] = self._amount(seat, _entry(rewards, seat, "reward") if owed else rewards.get(agent, 0))
        self._pay_absent(rewards.keys() - acted - arrivals, rewards)
        self._inform(present, infos)
        if len(ending) == len(present):
            self._finish()
        elif ending:
            self._seat(filterfalse(ending.__contains__, cast.live))
        return bool(unusual)


def _entry(values: Any, seat: Seat, what: str) -> Any:
    try:
        return values[seat.agent]
    except KeyError:
        raise ValueError(f"{seat.describe(what)} is missing: the game gave one only for {list(values)}.") from None
