"""The env that `PettingZooEnv` and `GymEnv` both are."""

import copy
import secrets
from collections.abc import Callable
from typing import Any

import numpy as np

import marl_envs as me
from marl_envs_adapters._games.episode import RECORD_LIMIT, Episode, episode_seed
from marl_envs_adapters._games.generators import PrivateGenerators
from marl_envs_adapters._games.info import LeftOut, declared_info, info_writer
from marl_envs_adapters._games.layout import Layout, read_roles
from marl_envs_adapters._games.play import Cast, Play
from marl_envs_adapters._games.quirks import close_game, history_eraser
from marl_envs_adapters._games.seats import Seat
from marl_envs_adapters._games.state import state_space, state_writer

_WATCHED_STEPS = 2
"""Standing in for the global generators costs more than a small game's step, so it goes on only if they are used."""


class GameEnv(me.RowEnv):
    """An unbatched env over `game`, which has the PettingZoo interface that `play` drives. `simulator` is the
    user's own object: `game` itself, or what it stands for.

    Every episode starts from a seed of its own, so that its seed and actions are all it takes to play it again.
    `twin` builds the same env with `render_mode="rgb_array"`, where that is possible.
    """

    def __init__(
        self,
        game: Any,
        play: type[Play],
        *,
        simulator: Any,
        name: str,
        identity: str,
        twin: "Callable[[], GameEnv] | None",
        seed: int | None,
        group_map: Any,
        pad: bool,
        state: bool | None,
        info_spec: Any,
        frame_skip: int,
        device: Any,
        run_type_checks: bool,
        at_root: bool = False,
    ) -> None:
        if isinstance(frame_skip, bool) or not isinstance(frame_skip, int | np.integer) or frame_skip < 1:
            raise ValueError(f"frame_skip must be a whole number, 1 or more, got {frame_skip!r}.")
        super().__init__(device=device, respawn=False, run_type_checks=run_type_checks)
        self._game, self._play_class, self._name, self._frame_skip = game, play, name, int(frame_skip)
        self._simulator, self._described, self._make_twin = simulator, identity, twin
        self._cast, self._erase_history = Cast(), history_eraser(self.unwrapped)
        self._episode: Episode | None = None
        self._set_seed(secrets.randbits(31))

        declared = declared_info({} if info_spec is None else info_spec)
        # Only a reset shows the infos. Its seed is fixed, so that all copies of a game get the same specs.
        self._generators, self._watched_steps = PrivateGenerators(), _WATCHED_STEPS
        with self._generators.installed(seed=1):
            observations, infos = play.restart(game, 0, None)
            roles = read_roles(game, play.glimpse(game, observations), infos, declared, name)
            self._state_space = None if state is False else state_space(game, name, required=bool(state))
        self._layout = Layout(
            roles, infos, declared, self._state_space, group_map, pad, at_root, getattr(game, "shares_info", False)
        )
        self._left_out = LeftOut(name, [key for key, spec in declared.items() if spec is None])
        self.observation_spec, self.action_spec, self.reward_spec, self.done_spec = self._layout.specs()
        self.group_map = self._layout.group_map
        if seed is not None:
            self.set_seed(seed)

    @property
    def unwrapped(self) -> Any:
        """The simulator, without its wrappers."""
        return getattr(self._simulator, "unwrapped", self._simulator)

    def __getattr__(self, name: str) -> Any:
        if not (name.startswith("_") or hasattr(type(self), name)) and "_simulator" in vars(self):
            for owner in (self._simulator, self.unwrapped):
                if hasattr(owner, name):
                    return getattr(owner, name)
            raise AttributeError(
                f"Neither {type(self).__name__} nor its game, {self._name}, has an attribute {name!r}."
            )
        return object.__getattribute__(self, name)

    def _set_seed(self, seed: int) -> None:
        self._first_seed, self._episodes = int(seed), 0

    def _bind_rows(self) -> None:
        rows, left_out = {**self.inputs, **self.outputs}, self._left_out
        seats = [
            Seat(agent, group, index, rows, left_out, self._name)
            for group in self._layout.groups
            for index, agent in enumerate(group.roles)
        ]
        shared = {key: rows[("info", *key)] for key in self._layout.root_info}
        inform_root = info_writer(shared, left_out) if shared else None
        self._play = self._play_class(self._game, self._name, self._cast, seats, inform_root, left_out)
        self._actions = [self.inputs[key] for key in sorted(self.inputs)]
        self._rewards = [self.outputs[(*group.key, "reward")] for group in self._layout.groups]
        self._write_state = None
        if self._state_space is not None:
            self._write_state = state_writer(
                self._game, self._state_space, rows, self._cast, self._name, self._play.has_terminated
            )

    def _reset_row(self, masks: Any, **options: Any) -> None:
        if self._episode is not None:
            self._left_out.warn()
        # `reset(options={...})` is how the games themselves spell it.
        options = options["options"] if list(options) == ["options"] else options
        self._episodes += 1
        self._begin(
            Episode(episode_seed(self._first_seed, self._episodes - 1), copy.deepcopy(options) if options else None)
        )

    def _begin(self, episode: Episode) -> None:
        self._episode = None
        self._isolated = self._generators.used or self._watched_steps > 0
        if self._isolated:
            with self._generators.installed(episode.seed):
                self._restart(episode)
        else:
            self._restart(episode)
        self._episode = episode

    def _restart(self, episode: Episode) -> None:
        if self._erase_history:
            self._erase_history(self.unwrapped)
        options = episode.options and copy.deepcopy(episode.options)
        try:
            start = self._play.restart(self._game, episode.seed, options)
        except Exception:
            if episode.seed < 2**31:
                raise
            # Hanabi, and games that call np.random.seed, take only 32 bits.
            start = self._play.restart(self._game, episode_seed(~episode.seed, 1), options)
        self._play.begin(*start)
        if self._write_state:
            self._write_state()

    def _step_row(self) -> None:
        record = (self._episode or self._open_episode()).actions
        if len(record) < RECORD_LIMIT:
            for array in self._actions:
                record += array.tobytes()
        try:
            if self._isolated or self._frame_skip > 1:
                self._advance()
            else:
                self._play.step()
                if self._write_state:
                    self._write_state()
        except BaseException:
            self._episode = None
            raise

    def _open_episode(self) -> Episode:
        if self._episode is None:
            raise RuntimeError(f"{self._name} was never reset, or has failed since. Call reset() first.")
        return self._episode

    def _advance(self) -> None:
        if self._isolated:
            with self._generators.installed():
                self._play_frames()
            self._watched_steps = max(self._watched_steps - 1, 0)
            self._isolated = self._generators.used or self._watched_steps > 0
        else:
            self._play_frames()

    def _play_frames(self) -> None:
        """Repeat the actions, but not past a change of cast: a newcomer has no action, and an end must show."""
        for rewards in self._rewards:
            rewards.fill(0)  # The last sum may be in the row of an agent whom this step does not mention.
        if not self._play.step() and self._frame_skip > 1:
            totals = [rewards.astype(np.float64) for rewards in self._rewards]
            for _ in range(self._frame_skip - 1):
                changed = self._play.step()
                for total, rewards in zip(totals, self._rewards, strict=True):
                    total += rewards
                if changed:
                    break
            for total, rewards in zip(totals, self._rewards, strict=True):
                rewards[...] = total
        if self._write_state:
            self._write_state()

    def _close(self) -> None:
        close_game(self._simulator, has_window=self._render_mode() == "human")
        self._left_out.warn()

    def _render_mode(self) -> Any:
        return getattr(self.unwrapped, "render_mode", None)
