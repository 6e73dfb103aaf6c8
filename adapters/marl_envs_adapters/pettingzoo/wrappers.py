"""Reading a game past PettingZoo's own wrappers, where that cannot change a result."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Any

from marl_envs_adapters._games.parallel import ParallelPlay

_RECORDS = ("agents", "agent_selection", "rewards", "terminations", "truncations", "infos", "_cumulative_rewards")

_HARMLESS_TO_OBSERVE = ("mpe2.", "pettingzoo.butterfly.", "pettingzoo.sisl.")
"""Looking at these games draws no random number and changes nothing."""


def beneath_checks(game: Any) -> Any:
    """Return a turn-based `game` without the checking wrappers, which change nothing that is read through them.

    Each layer that an attribute passes through costs microseconds, and a move reads six.
    """
    from pettingzoo.utils import wrappers

    checks = (
        wrappers.AssertOutOfBoundsWrapper,
        wrappers.ClipOutOfBoundsWrapper,
        wrappers.OrderEnforcingWrapper,
        wrappers.TerminateIllegalWrapper,
    )
    while type(game) in checks and vars(game).keys().isdisjoint((*_RECORDS, "observe", "last")):
        game = game.env
    return game


class ConvertedPlay(ParallelPlay):
    """Plays a parallel game. Most bundled ones are turn-based inside, and PettingZoo's conversion computes each
    observation twice: before the agent's move, only to drop it, and after the round. This spares them the first.
    """

    _direct: "_Direct | None" = None

    def begin(self, observations: Any, infos: Mapping[Any, Any]) -> None:
        self._direct = _Direct.of(self.game)
        super().begin(observations, infos)

    def _step_game(self, actions: dict[Any, Any]) -> Any:
        game, direct = self.game, self._direct
        if direct is None or game.aec_env is not direct.checked:
            return game.step(actions)
        game.aec_env = direct
        try:
            return game.step(actions)
        finally:
            game.aec_env = direct.checked


class _Direct:
    """Stands in for a turn-based game during a round. Moves go through its checks, and all else goes past them."""

    agents = property(attrgetter("bare.agents"))
    agent_selection = property(attrgetter("bare.agent_selection"))
    rewards = property(attrgetter("bare.rewards"))
    terminations = property(attrgetter("bare.terminations"))
    truncations = property(attrgetter("bare.truncations"))
    infos = property(attrgetter("bare.infos"))
    observe = property(attrgetter("bare.observe"))
    step = property(attrgetter("checked.step"))

    def __init__(self, checked: Any, bare: Any) -> None:
        self.checked, self.bare = checked, bare

    @classmethod
    def of(cls, game: Any) -> "_Direct | None":
        from pettingzoo.utils.conversions import aec_to_parallel_wrapper

        if type(game) is not aec_to_parallel_wrapper or "step" in vars(game):
            return None
        bare = beneath_checks(game.aec_env)
        code = [type(bare), bare.observe]
        if hasattr(bare, "scenario"):  # An MPE game leaves the work to this, which may be the user's.
            code.append(getattr(bare.scenario, "observation", None))
        bundled = all(str(getattr(each, "__module__", "")).startswith(_HARMLESS_TO_OBSERVE) for each in code)
        return cls(game.aec_env, bare) if bundled else None

    def last(self, observe: bool = True) -> Any:
        return self.bare.last(observe=False)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.checked, name)
