"""Saves and draws a game by playing its open episode again.

Pickling a game would lose its episode. Many games can draw only if they were built with a render mode, and some of
them then draw on every step, so a second game, the twin, does the drawing.
"""

import copy
import warnings
import zlib
from collections import deque
from operator import attrgetter, is_
from typing import Any, NamedTuple

import numpy as np

from marl_envs import rng, upgrade
from marl_envs.envs.run_state import set_attribute
from marl_envs.objects.code import is_shared
from marl_envs.objects.places import attributes, show
from marl_envs.objects.snapshot import Snapshot
from marl_envs.workers import heartbeat
from marl_envs_adapters._games.carryover import Saved
from marl_envs_adapters._games.driver import LiveAgents
from marl_envs_adapters._games.env import GameEnv
from marl_envs_adapters._games.episode import RECORD_LIMIT, Episode, Setting
from marl_envs_adapters._games.holdings import Holdings
from marl_envs_adapters._games.quirks import draw_in_mode, is_bundled, is_from, keeps_native_state, takes_mode


class _BeforeEvaluation(NamedTuple):
    """A game and its open episode as they were before an evaluation."""

    game: Snapshot
    interface: dict[str, Any]
    episode: Episode | None
    agents: LiveAgents
    global_generators: Any


class ReplayedEnv(GameEnv):
    """A `GameEnv` with the hooks for exact resume and for rendering."""

    _twin: "ReplayedEnv | None" = None
    _followed: Episode | None = None
    """In a twin, the episode of the env that it draws for."""
    _before_evaluation: _BeforeEvaluation | None = None
    _loaded: tuple[Episode | None, int, dict[str, int]] = (None, 0, {})
    """The episode that the last load replayed, the length of its actions, and the checksums of that replay."""

    def _identity(self) -> str:
        return f"{self._described}, frame_skip={self._frame_skip}"

    def _attribute_was_set(self, name: str, old: Any, new: Any) -> None:
        self._set_names = tuple(dict.fromkeys((*self._set_names, name)))
        if self._episode is not None:
            self._episode.settings.append(Setting(len(self._episode.actions), name, old, copy.deepcopy(new)))

    def _attribute(self, name: str) -> Any:
        try:
            return attrgetter(name)(self.unwrapped)
        except AttributeError:
            return attrgetter(name)(self)

    def _keep_for_evaluation(self, keep: bool) -> None:
        """Record the game's objects for the load that ends an evaluation, or refuse if they might not come back."""
        self._before_evaluation = None
        if not keep:
            return
        holdings = Holdings(self._simulator)
        if holdings.is_complete and not holdings.hidden:
            rest = self._episode, copy.copy(self._agents), self._generators.states
            self._before_evaluation = _BeforeEvaluation(holdings.snapshot(), dict(attributes(self._game)), *rest)
        elif self._episode is not None and not self._driver.is_over():
            # Only a replay can bring this episode back, and by the time that one fails, the episode is gone.
            influence = holdings.outside_influence()
            if influence or not self._follows_seed or keeps_native_state(self.unwrapped):
                cause = "it depends on " + (influence or "its earlier episodes")
                raise ValueError(
                    f"{self._name} might not get its open episode back. It holds objects that cannot be copied, and it "
                    f"may not replay, because {cause if self._follows_seed else 'one seed gives it different starts'}."
                )

    def _take_back(self, kept: _BeforeEvaluation, replayed: bool) -> None:
        """Restore the game's objects. After a replay that worked, its logs and what it shares are left as they are."""
        game, shared = kept.game, set[Any]()
        for path, place in game.places.items():
            if path[:-1] in shared or is_shared(place) or place.key == "cell_contents":
                shared.add(path)
            now, before = game.values[path], game.contents.get(path)
            is_log = type(now) is list and before is not None and len(now) > len(before) and all(map(is_, now, before))
            if not (replayed and (is_log or path in shared)):
                game.restore_at(path)
        attributes(self._game).update(kept.interface)
        self._episode, self._agents, self._generators.states = kept.episode, kept.agents, kept.global_generators
        self._bind_rows()

    def _state_dict(self) -> dict[str, Any]:
        carryover = self._carryover
        if carryover.used_up and self._starter.resets:
            # After a RuntimeError `evaluate` would go ahead, and move the game through its training set.
            error = ValueError if self._episodes and self._episode is not None else RuntimeError
            raise error(
                f"{self._name} cannot be saved exactly: it takes entries out of `{show(next(iter(carryover.used_up)))}`"
                ", whose position cannot be read. Keep the entries in a list, and index it with a counter. "
                "state_dict(exact=False) saves the rest."
            )
        state: dict[str, Any] = {
            "seed": self._first_seed,
            "episodes": self._episodes,
            "reseed": self._starter.reseed,
            "uses_global_generators": self._generators.used,
            "watched_steps": self._watched_steps,
            "episode": None,
            "set_attributes": self._set_names,
            "carryover": carryover.saved(carryover.read()),
        }
        if self._episode is not None:
            if len(self._episode.actions) >= RECORD_LIMIT:
                raise RuntimeError(
                    f"{self._name} cannot be saved exactly: the actions of its open episode have outgrown the "
                    f"{RECORD_LIMIT >> 20} MiB that are kept to replay it. Limit episodes with StepCounter."
                )
            episode = self._episode.saved() | {"carryover": carryover.saved(self._episode.carryover)}
            # A load ends by writing the saved outputs, and an earlier release may have given others than a replay does.
            is_unplayed = self._loaded[:2] == (self._episode, len(self._episode.actions))
            state |= {"episode": episode, "checksums": self._loaded[2] if is_unplayed else self._checksums()}
        return state

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self._episode, carryover, fault = None, self._carryover, None
        kept, self._before_evaluation = self._before_evaluation, None
        self._generators.used, self._watched_steps = state["uses_global_generators"], 0
        self._starter.reseed, self._set_names = state["reseed"], tuple(state["set_attributes"])
        # A slot that the saved game had not learnt yet still had its first value there.
        unlearnt = carryover.saved(carryover.first, carryover.slots.keys() - state["carryover"].keys())
        episode = state["episode"] and Episode.loaded(state["episode"], self._attribute)
        with upgrade.iterators_advanced(state, self._starter, episode):
            if episode is None:
                carryover.write(unlearnt)
            elif not (fault := self._replay(episode, unlearnt | state["episode"]["carryover"])):
                self._loaded = self._episode, len(episode.actions), self._checksums()
                ends_a_turn = bool(self._agents.leaving) and self._agents.mover is not None
                expected = upgrade.checksums_of(state, self.unwrapped, is_bundled(self.unwrapped), ends_a_turn)
                fault = self._mismatch(expected)
        if kept:
            self._take_back(kept, replayed=not fault)
        elif fault:
            raise RuntimeError(
                f"{self._name} cannot be resumed exactly, because it does not replay: when its seed and actions were "
                f"played again, {fault}. It must be built as it was when saved, draw all its randomness from the seed "
                "given to reset(), and carry over only numbers and its place in a list from earlier episodes. If its "
                "generator is in native code, build it with reseed=True before saving."
            )
        # Other copies may have taken later entries from a dataset that they share with this one.
        carryover.write(state["carryover"])
        self._first_seed, self._episodes, self._watched_steps = state["seed"], state["episodes"], state["watched_steps"]
        self._isolated = self._generators.used or self._watched_steps > 0

    def _checksums(self) -> dict[str, int]:
        """Return a checksum of each output. Infos are left out, as they may hold such things as the time of day."""
        return {"/".join(key): zlib.crc32(self.outputs[key].tobytes()) for key in self._layout.essentials}

    def _mismatch(self, checksums: dict[str, int]) -> str | None:
        """Say how the end of a replay differs from `checksums`, if it does."""
        if differing := [key for key, value in self._checksums().items() if value != checksums.get(key, value)]:
            self._episode = None
            return f"it gave another {' and '.join(map(repr, differing))}"
        return None

    def _replay(self, episode: Episode, start: Saved, carry_on: bool = False) -> str | None:
        """Play `episode` from `start`, or with `carry_on` only its new steps. Return what went wrong, if anything."""
        carry_on = carry_on and self._episode is not None
        waiting = deque(episode.settings[len(self._open_episode().settings) if carry_on else 0 :])
        try:
            if not carry_on:
                for setting in reversed(waiting):
                    set_attribute(self, setting.name, copy.deepcopy(setting.old))
                heartbeat()
                for array in self.outputs.values():
                    array.fill(0)
                if not self._carryover.write(start) or episode.inherited is not None:
                    self._starter.rewind(episode)
                    self._carryover.write(start)
                self._begin(Episode(episode.seed, episode.options, episode.inherited, corrected=episode.corrected))
                if not episode.corrected and is_from(self.unwrapped, "magent2"):
                    self.unwrapped.team_sizes = [0] * len(self.unwrapped.team_sizes)  # Its own reset left them so.
            for _ in episode.steps(self._actions, len(self._open_episode().actions)):
                if self._driver.is_over():
                    self._episode = None
                    return "the episode ended early"
                heartbeat()
                while waiting and waiting[0].offset <= len(self._open_episode().actions):
                    self._set_again(waiting.popleft())
                self._step_row()
        except Exception as error:
            self._episode = None
            return f"it raised {error!r}"
        finally:
            for setting in waiting:
                self._set_again(setting)
            self._extra_info.forget()
            self.late_outputs.clear()
        return None

    def _set_again(self, setting: Setting) -> None:
        set_attribute(self, setting.name, copy.deepcopy(setting.new))
        if self._episode is not None:
            self._episode.settings.append(setting)

    def _render(self, index: int) -> np.ndarray:
        episode = self._open_episode()
        with rng.forked(repeatable=False):
            frame = self._draw() if self._make_twin is None else self._drawn_by_twin(episode)
        if not (isinstance(frame, np.ndarray) and frame.ndim == 3 and frame.shape[2] in (3, 4)):
            raise RuntimeError(
                f'{self._name} gave no RGB frame. Build the game with render_mode="rgb_array", '
                f"if that is among its render modes; it has render_mode={self._render_mode()!r}."
            )
        return np.ascontiguousarray(frame[..., :3]).copy()

    def _draw(self) -> Any:
        if takes_mode(self._simulator):
            return draw_in_mode(self.unwrapped)
        return self._simulator.render() if self._render_mode() != "human" else None

    def _drawn_by_twin(self, episode: Episode) -> Any:
        """Let a second game, built to draw, catch up with this one."""
        carryover = self._carryover
        if carryover.used_up:
            raise RuntimeError(f'Pass render_mode="rgb_array" to draw {self._name}: no copy can follow its dataset.')
        carried = carryover.saved(carryover.read())
        try:
            with warnings.catch_warnings(action="ignore"):  # The twin would only repeat this game's warnings.
                twin = self._twin or self._new_twin(episode)
                twin._generators.used |= self._generators.used
                twin._starter.reseed = self._starter.reseed
                for name in self._set_names if twin._followed is not episode else ():
                    set_attribute(twin, name, copy.deepcopy(self._attribute(name)))
                fault = twin._replay(episode, carryover.saved(episode.carryover), twin._followed is episode)
                fault, twin._followed = fault or twin._mismatch(self._checksums()), episode
        finally:
            carryover.write(carried)  # The two games may share their place in a dataset.
        if fault:
            raise RuntimeError(
                f'Pass render_mode="rgb_array" to draw {self._name}. Without it a second copy follows the episode and '
                f"does the drawing, but {fault}."
            )
        return twin._draw()

    def _new_twin(self, episode: Episode) -> "ReplayedEnv":
        twin: ReplayedEnv = self._make_twin(reset_options=episode.options)  # type: ignore[misc]
        twin.reset()
        self._twin = twin
        return twin

    def _close(self) -> None:
        if self._twin is not None:
            with warnings.catch_warnings(action="ignore"):
                self._twin.close()
        super()._close()
