"""Playing a game in which every live agent acts on every step, through PettingZoo's parallel interface."""

from collections.abc import Mapping
from typing import Any

from marl_envs_adapters._games.play import Play
from marl_envs_adapters._games.seats import Seat


class ParallelPlay(Play):
    @staticmethod
    def restart(game: Any, seed: int, options: dict[str, Any] | None) -> tuple[Any, Mapping[Any, Any]]:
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
        game, live, cast = self.game, self._live, self.cast
        actions = {}
        for seat in live:
            actions[seat.agent] = seat.action()
        observations, rewards, terminations, truncations, infos = game.step(actions)
        if not (
            any(terminations.values())
            or any(truncations.values())
            or game.agents != cast.listed
            or len(rewards) != len(live)
            or cast.stale
        ):
            try:
                for seat in live:
                    seat.observe(observations[seat.agent])
                    seat.reward[0] = rewards[seat.agent]
                if self._needs_info or any(infos.values()):
                    self._inform(live, infos)
                return False
            except (KeyError, TypeError, ValueError, AttributeError):
                pass  # The long way either copes or says what is wrong.
        return self._take_stock(observations, rewards, terminations, truncations, infos or {})

    def _take_stock(self, observations: Any, rewards: Any, terminations: Any, truncations: Any, infos: Any) -> bool:
        cast, present = self.cast, self._live
        self._clear_stale()
        cast.listed = list(self.game.agents)
        listed, acted = set(cast.listed), set(cast.live)
        # Some games, Atari among them, leave agents in their list after flagging them.
        arrivals = [
            agent
            for agent in cast.listed
            if agent not in acted
            and (
                agent not in cast.ended
                or (agent in observations and not (terminations.get(agent) or truncations.get(agent)))
            )
        ]
        if arrivals:
            self._seat(cast.live + arrivals)
            present = self._live
            for agent in cast.ended.intersection(arrivals):
                self._bring_back(self.seats[agent])
        staying = []
        for seat in present:
            agent = seat.agent
            terminated, truncated = bool(terminations.get(agent)), bool(truncations.get(agent))
            if terminated or truncated or agent not in listed:
                terminated = terminated or not truncated
                self._end(seat, terminated, truncated)
            else:
                seat.acts[0] = True
                staying.append(agent)
            if terminated and agent not in observations:
                seat.clear()  # Nothing is bootstrapped from a termination, so it can do without an observation.
            else:
                seat.observe(_entry(observations, seat, "observation"))
            owed = agent in acted and not terminated
            seat.reward[0] = self._amount(seat, _entry(rewards, seat, "reward") if owed else rewards.get(agent, 0))
        self._pay_absent(rewards.keys() - acted - set(arrivals), rewards)
        self._inform(present, infos)
        if not staying:
            self._finish()
        elif cast.leaving:
            self._seat(staying)
        return bool(cast.leaving or arrivals)


def _entry(values: Any, seat: Seat, what: str) -> Any:
    try:
        return values[seat.agent]
    except KeyError:
        raise ValueError(f"{seat.describe(what)} is missing: the game gave one only for {list(values)}.") from None
