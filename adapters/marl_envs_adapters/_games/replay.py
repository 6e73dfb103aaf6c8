"""Saves and draws a game by playing its open episode again.

Pickling a game loses its episode, and many draw only if built to, some of them then on every step.
"""

import copy
import re
import warnings
import zlib
from collections import deque
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from marl_envs import rng
from marl_envs.envs.run_state import set_attribute
from marl_envs.workers import heartbeat
from marl_envs_adapters._games.carryover import Values
from marl_envs_adapters._games.conventions import MASK
from marl_envs_adapters._games.driver import LiveAgents
from marl_envs_adapters._games.env import GameEnv
from marl_envs_adapters._games.episode import RECORD_LIMIT, Episode, Setting
from marl_envs_adapters._games.members import attributes
from marl_envs_adapters._games.quirks import is_from, unchanged_since_first_release
from marl_envs_adapters._games.snapshot import Snapshot


class _Loan(NamedTuple):
    """A game and its open episode as they were before an evaluation, whose first reset replaces the latter parts."""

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
    _set_names: tuple[str, ...] = ()
    """The attributes that `set_attr` has changed, which a twin needs too."""
    _loan: _Loan | None = None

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

    def _keep_for_evaluation(self, lent: bool) -> None:
        """Keep the game's objects for the load that ends an evaluation, which then does not depend on a replay."""
        self._loan = None
        if not lent:
            return
        game = Snapshot(self._simulator)
        if game.complete and not game.reaches_native:
            interface = dict(attributes(self._game))
            self._loan = _Loan(game, interface, self._episode, copy.copy(self._agents), self._generators.states)
        elif self._episode is not None and not self._starter.follows_seed:
            raise RuntimeError(
                f"{self._name} could not be put back: one seed gives it different starts, and it holds objects that "
                "cannot be copied."
            )

    def _take_back(self, loan: _Loan, replayed: bool) -> None:
        if replayed:
            loan.game.restore_own(keep_logs=True)
        else:
            loan.game.restore_all()
        attributes(self._game).update(loan.interface)
        self._episode, self._agents, self._generators.states = loan.episode, loan.agents, loan.global_generators
        self._bind_rows()

    def _state_dict(self) -> dict[str, Any]:
        carryover = self._carryover
        state: dict[str, Any] = {
            "seed": self._first_seed,
            "episodes": self._episodes,
            "reseed": self._starter.reseed,
            "uses_global_generators": self._generators.used,
            "watched_steps": self._watched_steps,
            "episode": None,
            "set_attributes": self._set_names,
            "carryover": self._saved_carryover(carryover.read()),
        }
        if self._episode is not None:
            if len(self._episode.actions) >= RECORD_LIMIT:
                raise RuntimeError(
                    f"{self._name} cannot be saved exactly: the actions of its open episode have outgrown the "
                    f"{RECORD_LIMIT >> 20} MiB that are kept to replay it. Limit episodes with StepCounter."
                )
            episode = self._episode.saved() | {"carryover": self._saved_carryover(self._episode.carryover)}
            state |= {"episode": episode, "checksums": self._checksums()}
        return state

    def _saved_carryover(self, values: Values) -> dict[str, Any]:
        try:
            return self._carryover.saved(values, self._name)
        except RuntimeError as error:
            if self._episodes and self._episode is not None:
                # `evaluate` takes a RuntimeError as leave to play on, which would move the game through its dataset.
                raise ValueError(f"{error} Until then, evaluate in a second env.") from None
            raise

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self._episode, carryover, fault = None, self._carryover, None
        loan, self._loan = self._loan, None
        self._generators.used, self._watched_steps = state["uses_global_generators"], 0
        self._starter.reseed, self._set_names = state["reseed"], tuple(state.get("set_attributes", ()))
        if state["episode"] is not None:
            episode, checksums = Episode.loaded(state["episode"], self._attribute), state["checksums"]
            episode.carryover = carryover.loaded(state["episode"].get("carryover", {}))
            if "carryover" not in state:
                checksums = unchanged_since_first_release(self.unwrapped, checksums)
            if is_from(self.unwrapped, "magent2"):  # Earlier releases saved a `state` with other walls.
                checksums = {key: value for key, value in checksums.items() if key != "state"}
            fault = self._replay(episode, checksums)
        if loan:
            self._take_back(loan, replayed=not fault)
        elif fault:
            raise RuntimeError(
                f"{self._name} cannot be resumed exactly, because it does not replay: played again from its seed and "
                f"actions, {fault}. It must be built as it was when saved, draw all its randomness from the seed given "
                "to reset(), and carry over only numbers and its place in a dataset from earlier episodes. If its "
                "generator is in native code, build it with reseed=True before saving."
            )
        # Other copies may have gone on through a dataset that they share with this one.
        carryover.write(carryover.loaded(state.get("carryover", {})))
        self._first_seed, self._episodes, self._watched_steps = state["seed"], state["episodes"], state["watched_steps"]
        self._isolated = self._generators.used or self._watched_steps > 0

    def _checksums(self) -> dict[str, int]:
        """Sum up what the game last gave. Infos are left out, as they may hold such things as the time of day."""
        sums = {"/".join(key): zlib.crc32(self.outputs[key].tobytes()) for key in self._layout.essentials}
        if self._agents.leaving and self._agents.mover is not None:
            # Earlier releases read final observations before the agents' empty turns, so their sums have other names.
            return {re.sub(f"/(observation|{MASK})", r"/final \1", key): value for key, value in sums.items()}
        return sums

    def _replay(self, episode: Episode, checksums: dict[str, int], carry_on: bool = False) -> str | None:
        """Play `episode`, or with `carry_on` only what is new in it. Return what went wrong, if anything did."""
        carry_on = carry_on and self._episode is not None
        waiting = deque(episode.settings[len(self._open_episode().settings) if carry_on else 0 :])
        try:
            if not carry_on:
                for setting in reversed(waiting):
                    set_attribute(self, setting.name, copy.deepcopy(setting.old))
                heartbeat()
                for array in self.outputs.values():
                    array.fill(0)
                if not self._carryover.write(episode.carryover) or episode.inherited is not None:
                    self._starter.rewind(episode)
                    self._carryover.write(episode.carryover)
                self._begin(Episode(episode.seed, episode.options, episode.inherited, corrected=episode.corrected))
                if not episode.corrected and is_from(self.unwrapped, "magent2"):
                    self.unwrapped.team_sizes = [0] * len(self.unwrapped.team_sizes)  # As its own reset leaves them.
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
        if differing := [
            key for key, checksum in self._checksums().items() if checksum != checksums.get(key, checksum)
        ]:
            self._episode = None
            return f"it gave another {' and '.join(map(repr, differing))}"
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
        return self._simulator.render() if self._render_mode() != "human" else None

    def _drawn_by_twin(self, episode: Episode) -> Any:
        """Let a second game, built to draw, catch up with this one."""
        carried = self._carryover.read()
        try:
            with warnings.catch_warnings(action="ignore"):  # It has nothing to say that this game has not said.
                twin = self._twin or self._new_twin(episode)
                twin._generators.used |= self._generators.used
                twin._starter.reseed = self._starter.reseed
                for name in self._set_names if twin._followed is not episode else ():
                    set_attribute(twin, name, copy.deepcopy(self._attribute(name)))
                start = twin._carryover.loaded(self._carryover.saved(episode.carryover, self._name))
                fault = twin._replay(replace(episode, carryover=start), self._checksums(), twin._followed is episode)
                twin._followed = episode
        finally:
            self._carryover.write(carried)  # The two may share their place in a dataset.
        if fault:
            raise RuntimeError(
                f'Pass render_mode="rgb_array" to draw {self._name}. Without it a second copy follows the episode and '
                f"does the drawing, but {fault}."
            )
        return twin._draw()

    def _new_twin(self, episode: Episode) -> "ReplayedEnv":
        twin: ReplayedEnv = self._make_twin(reset_options=episode.options)  # type: ignore[misc, assignment]
        twin.reset()
        self._twin = twin
        return twin

    def _close(self) -> None:
        if self._twin is not None:
            with warnings.catch_warnings(action="ignore"):
                self._twin.close()
        super()._close()
