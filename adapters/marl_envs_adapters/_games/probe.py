"""Finds out what a game's specs need from its resets and steps, without using up anything of the game's."""

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from marl_envs.objects.code import branches_on, names
from marl_envs.objects.places import attributes
from marl_envs.objects.snapshot import equal
from marl_envs_adapters._games import trial
from marl_envs_adapters._games.carryover import Carryover
from marl_envs_adapters._games.conventions import MASK, Start, Step, declared_reward_size, declared_space, length
from marl_envs_adapters._games.driver import Driver
from marl_envs_adapters._games.episode import Episode
from marl_envs_adapters._games.game_rng import GameRng
from marl_envs_adapters._games.holdings import Holdings
from marl_envs_adapters._games.quirks import hides_its_generator, is_bundled, is_from, layers, with_later_infos
from marl_envs_adapters._games.space_changes import may_change_in_a_step
from marl_envs_adapters._games.spaces import Tree, infer, parse
from marl_envs_adapters._games.starts import Starter
from marl_envs_adapters._games.state import declared_state_space, state_space

_WATCHED_RESETS = 3
_SEEDING = {"seed", "_seed", "manual_seed", "default_rng", "RandomState", "Random", "seeding"}
_SPACES = {"observation_space", "observation_spaces", "action_space", "action_spaces", "state_space", "reward_space"}


class Probe:
    """What `game`, which `driver` can play, shows when it is tried. `simulator` is the user's object behind it.

    A bundled game has no dataset, so it is tried itself. Any other is tried in a copy. A game with no faithful copy
    gets no trial episode, and is reset once at most unless a snapshot can undo its resets wholly.

    Args:
        options: those of every reset.
        seed: that of the first episode, if it is known already.
        needs_step: whether to take a step even in a game that gets no trial episode, to see its reward.
    """

    def __init__(
        self,
        game: Any,
        driver: type[Driver],
        simulator: Any,
        name: str,
        *,
        options: Mapping[str, Any] | None,
        seed: int | None,
        reseed: bool | None,
        state: bool | None,
        needs_step: bool = False,
    ) -> None:
        if not isinstance(options, Mapping | None):
            raise TypeError(f"reset_options must be a dict, as the game's reset takes for `options`, got {options!r}.")
        self.game, self.driver, self.simulator, self.name = game, driver, simulator, name
        self.options, self.seed, self._state, self._needs_step = dict(options or {}), seed, state, needs_step
        self._reseed = (
            True if reseed is None and hides_its_generator(getattr(simulator, "unwrapped", simulator)) else reseed
        )
        self.generators = GameRng(simulator)
        self.generators.search_for_draws()
        self.starter = Starter(game, driver, simulator, self.generators, name)
        self.error: Exception | None = None
        """What the first step raised."""
        self.follows_seed = True
        """False if two resets from one seed have shown different first observations."""
        self.takes_entries = False
        """Whether the game has no copy and its reset uses up an entry, so that no step could be tried."""
        holdings = None if all(map(is_bundled, layers(simulator))) else Holdings(simulator)
        self.carryover = Carryover(simulator, holdings)
        self.spaces_may_change = holdings is not None and may_change_in_a_step(holdings)
        if holdings is None:
            self._compare_streams(lambda: nullcontext(self.starter))
            self._describe(self.starter, self._start(self.starter))
        else:
            self._try(holdings, int(seed) if isinstance(seed, int | np.integer) and seed >= 0 else 0)
        if self._reseed is not None:
            self.starter.reseed = bool(self._reseed)

    def _try(self, holdings: Holdings, seed: int) -> None:
        """Describe a user's game from a copy if it has one, else from its declared spaces, else from one reset."""
        in_reset = Holdings(self.simulator, skipped="step")
        copied = None if in_reset.has_side_effects else trial.faithful_copy(self.game, self.simulator, holdings)
        if copied:
            with suppress(Exception):  # The game itself raises the error below, unless it was the copy's alone.
                with self._trying(copied, holdings) as starter:
                    self._play(starter, with_trial=not holdings.has_side_effects)
                self._compare_streams(partial(self._trying, copied, holdings))
                if self.error is None:
                    return
        self.error = None
        self.takes_entries, self.carryover.resets_to_watch = in_reset.takes_entries, _WATCHED_RESETS
        self.starter.reseed = _seeds_at_every_reset(self.simulator)
        leaves_a_trace = holdings.has_native or in_reset.has_side_effects
        if copied or not (leaves_a_trace and self._declarations_suffice(holdings)):
            self._reset_once(holdings, seed)
        if holdings.is_complete and not (leaves_a_trace or self.takes_entries):
            self._compare_streams(partial(self._trying, None, holdings))

    def _declarations_suffice(self, holdings: Holdings) -> bool:
        """Read the declared spaces, and say whether a reset could add nothing but info keys, which can join later."""
        try:
            self._describe(self.starter, None)
        except Exception:
            return False
        mask_is_declared = all(isinstance(space, dict) and MASK in space for space in self.observation_spaces.values())
        may_have_mask = MASK in holdings.mentioned or is_from(layers(self.simulator)[-1], "gymnasium.envs.toy_text")
        needs_step = (self._needs_step or max(self.reward_sizes.values()) > 1) and not self.takes_entries
        is_unsettled = _SPACES & holdings.assigned or (self._state and self.state_space is None)
        return not ((may_have_mask and not mask_is_declared) or needs_step or is_unsettled)

    def _reset_once(self, holdings: Holdings, seed: int) -> None:
        """Reset the game itself. If that takes an entry, it opens the first episode, and otherwise it is undone."""
        snapshot = holdings.snapshot()
        self._describe(self.starter, start := self._start(self.starter, seed if self.takes_entries else 0))
        if self.takes_entries:
            self.starter.opening = Episode(seed, self.options), start
            return
        self._take_steps(self.game, start, with_trial=False)
        if holdings.has_native:  # Python's side of a simulator must stay in step with it, so only counters go back.
            self.carryover.learn(self.simulator, self.carryover.first)
            self.carryover.write(self.carryover.saved(self.carryover.first))
        else:
            holdings.restore(snapshot)

    @contextmanager
    def _trying(self, copied: tuple[Any, Any] | None, holdings: Holdings) -> Iterator[Starter]:
        """Yield the starter of a new copy, or with None the game's own. On exit, restore what the game can reach."""
        snapshot = holdings.snapshot()
        try:
            with warnings.catch_warnings(action="ignore"):
                game, simulator = trial.deep_copy(copied) if copied else (self.game, self.simulator)
                yield Starter(game, self.driver, simulator, self.generators, self.name)
        finally:
            holdings.restore(snapshot)

    def _start(self, starter: Starter, seed: int = 0) -> Start:
        """Reset a game. The seed is fixed by default, so that all copies in a batch get the same specs."""
        self.generators.states = seed
        with self.generators.installed():
            return starter.start(Episode(seed, self.options))

    def _compare_streams(self, starters: Callable[[], AbstractContextManager[Starter]]) -> None:
        """Find out whether a seed also fixes the next episode. Many games take a fresh seed from the system instead."""
        runs = []
        for _ in range(2 if self._reseed is None else 0):
            with starters() as starter:
                runs.append(starter.two_starts(self.options))
        if runs and all(len(run) == 2 for run in runs):
            ((shown, seeded), (seen, later)), ((shown_again, seeded_again), (seen_again, later_again)) = runs
            # More seeds would not help a generator that ignores them, as the generator of a space does.
            paths = [path for path in later if equal(seeded.get(path), seeded_again.get(path))]
            repeats = equal(seen, seen_again) and all(equal(later[path], later_again.get(path)) for path in paths)
            self.follows_seed, self.starter.reseed = equal(shown, shown_again), not repeats

    def _describe(self, starter: Starter, start: Start | None) -> None:
        """Read the spaces of a game that has made `start`, or with None, of one that has not been reset."""
        game, name = starter.game, self.name
        self.tried = game
        """The game or the copy that the specs were read from."""
        with self.generators.installed():
            self.first_observation = start and copy.deepcopy(self.driver.first_observation(game, start))
            self.infos = with_later_infos(layers(starter.simulator)[-1], _copied(start.infos if start else {}))
            """The infos of a reset, and then each other form of them that the trial episode showed."""
            self.observation_spaces: dict[Any, Tree] = {}
            self.action_spaces: dict[Any, Tree] = {}
            for agent in game.possible_agents:
                self.observation_spaces[agent] = self._observation_space(game, agent, start)
                what = f"In {name}, the action space of {agent!r}"
                if (actions := declared_space(game, "action", agent)) is None:
                    raise TypeError(f"{what} is missing. Give the game an action_space(agent) method.")
                self.action_spaces[agent] = parse(actions, what)
            read_state = partial(state_space, required=bool(self._state)) if start else declared_state_space
            self.state_space = None if self._state is False else read_state(game, name)
        self.reward_sizes = {agent: declared_reward_size(starter.simulator, agent) for agent in game.possible_agents}

    def _observation_space(self, game: Any, agent: Any, start: Start | None) -> Tree:
        what = f"In {self.name}, the observation space of {agent!r}"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*should override the observation_space")
            if (declared := declared_space(game, "observation", agent)) is not None:
                return parse(declared, what)
        # An agent that joins later is assumed to see what the first agent sees.
        seen = start and self.driver.observation(game, start, agent)
        if (inferred := infer(self.first_observation if seen is None else seen, nested=True)) is None:
            raise TypeError(f"{what} is not declared, and its first observation, {seen!r:.80}, holds no numbers.")
        return inferred

    def _play(self, starter: Starter, with_trial: bool) -> None:
        """Describe a copy, play it, and learn from two more resets what it carries over."""
        self._describe(starter, start := self._start(starter))
        record = self.carryover.learn(starter.simulator, {})
        self._take_steps(starter.game, start, with_trial)
        for after_trial in (True, False):
            try:
                self._start(starter)
            except Exception:  # Its dataset is that short, so the game's own resets have to show the rest.
                self.carryover.resets_to_watch = _WATCHED_RESETS
                return
            record = self.carryover.learn(starter.simulator, record, after_trial)

    def _take_steps(self, game: Any, start: Start, with_trial: bool) -> None:
        """Take one step if only that shows the form of the reward, and then play the trial episode if there is one."""
        rng = np.random.default_rng(0)

        def choose(agent: Any, observation: Any, info: Any) -> Any:
            return trial.random_action(self.action_spaces[agent], observation, info, rng)

        steps = self.driver.play(game, start, choose, self.name)
        with self.generators.installed():
            if self._needs_step or max(self.reward_sizes.values()) > 1:
                try:
                    self._read_first_step(next(steps))
                except Exception as error:
                    self.error = error
            self.infos += trial.distinct_infos(steps) if with_trial else []

    def _read_first_step(self, step: Step) -> None:
        self.infos.append(_copied(step.infos))
        # A wrapper may sum the objectives that the game declares. A game that pays vectors may give an int 0 for none.
        unpaid = all(type(reward) is int and not reward for reward in step.rewards.values())
        if not unpaid and all(length(reward) in (None, 1) for reward in step.rewards.values()):
            self.reward_sizes = dict.fromkeys(self.reward_sizes, 1)


def _seeds_at_every_reset(simulator: Any) -> bool:
    """Say whether a `reset` seeds a generator without testing `seed`, so that None gives a seed from the system."""
    # SuperSuit's wrappers leave their work to a `modifier_class`.
    kinds = [
        attributes(layer).get("modifier_class", type(layer)) for layer in layers(simulator) if not is_bundled(layer)
    ]
    resets = (inspect.unwrap(vars(base).get("reset")) for kind in kinds for base in kind.__mro__)
    for code in (function.__code__ for function in resets if isinstance(function, FunctionType)):
        used = names(code)
        seeding = _SEEDING & (used.attributes | used.globals) - used.assigned
        seeding -= {"seed"} if _SPACES & used.attributes else set()  # `action_space.seed(seed)` changes no episode.
        if seeding and "seed" in code.co_varnames and not branches_on(code, "seed"):
            return True
    return False


def _copied(infos: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copy the dicts of `infos`, which the game may fill again."""
    return {name: _copied(value) if isinstance(value, dict) else value for name, value in infos.items()}
