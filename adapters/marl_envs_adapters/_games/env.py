"""The base class of `PettingZooEnv` and `GymEnv`."""

import copy
import secrets
from collections.abc import Iterable, Mapping
from functools import partial, wraps
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict

import marl_envs as me
from marl_envs.counts import checked_count
from marl_envs.leaves import Key
from marl_envs.objects.snapshot import equal
from marl_envs_adapters._forwarding import Forwarding
from marl_envs_adapters._games import group_rows
from marl_envs_adapters._games.agent_rows import AgentRow
from marl_envs_adapters._games.driver import LiveAgents
from marl_envs_adapters._games.episode import RECORD_LIMIT, Episode, episode_seed
from marl_envs_adapters._games.info import ExtraInfo, info_writer
from marl_envs_adapters._games.layout import AgentSpaces, GameLayout, with_action_masks
from marl_envs_adapters._games.padding import PaddingCheck
from marl_envs_adapters._games.probe import Probe
from marl_envs_adapters._games.quirks import close_game, is_bundled, layers
from marl_envs_adapters._games.space_changes import ActionSpaceCheck
from marl_envs_adapters._games.state import state_writer
from marl_envs_adapters._info import declared_info

_WATCHED_STEPS = 2
"""Swapping the global generators costs more than a small step, so after this many it stops unless they are used."""


class Shaping(NamedTuple):
    """The keywords that shape a game's data, which every adapter takes."""

    group_map: Any
    pad: bool
    info_spec: Any
    use_action_mask: bool
    frame_skip: int


class GameEnv(Forwarding, me.RowEnv):
    """An unbatched env over the game that `probe` has tried.

    Args:
        remake: builds the game again by its name, so that a twin can draw it.
        unwanted_info: keys to leave out, beside those that `info_spec` drops.
    """

    _at_root = _shares_info = _shares_reward = False
    """What belongs to the root rather than to a group; see `GameLayout`."""
    _set_names: tuple[str, ...] = ()
    """The attributes that `set_attr` has changed."""

    def __init__(
        self,
        probe: Probe,
        identity: str,
        shaping: Shaping,
        device: Any,
        run_type_checks: bool,
        remake: "partial[Any] | None" = None,
        unwanted_info: Iterable[Key] = (),
    ) -> None:
        group_map, pad, info_spec, use_action_mask, frame_skip = shaping
        frame_skip = checked_count("frame_skip", frame_skip, 1)
        super().__init__(device=device, respawn=False, run_type_checks=run_type_checks)
        name = self._name = probe.name
        self._game, self._simulator, self._driver_class = probe.game, probe.simulator, probe.driver
        self._starter, self._carryover, self._state_space = probe.starter, probe.carryover, probe.state_space
        self._generators, self._watched_steps = probe.generators, _WATCHED_STEPS
        self._described, self._frame_skip, self._make_twin = identity, frame_skip, None
        if remake and remake.keywords.get("render_mode") != "rgb_array":
            self._make_twin = partial(remake, reseed=True, render_mode="rgb_array", **shaping._asdict())
        self._agents, self._follows_seed = LiveAgents(), probe.follows_seed
        self._episode: Episode | None = None
        self._set_seed(secrets.randbits(31))
        self.set_reset_options(probe.options)

        keeps_its_spaces = all(map(is_bundled, layers(probe.simulator)))
        self._check_spaces = None if keeps_its_spaces else ActionSpaceCheck(probe.game, probe.action_spaces, name)
        self._checks_each_step = probe.spaces_may_change
        self._is_plain = frame_skip == 1 and not self._checks_each_step

        declared = dict.fromkeys(unwanted_info) | declared_info({} if info_spec is None else info_spec)
        spaces = {
            agent: AgentSpaces(observation, probe.action_spaces[agent], reward_size=probe.reward_sizes[agent])
            for agent, observation in probe.observation_spaces.items()
        }
        spaces = with_action_masks(spaces, probe.first_observation, probe.infos, declared, name, use_action_mask)
        sharing = self._at_root, self._shares_info, self._shares_reward
        self._layout = GameLayout(spaces, probe.infos, declared, self._state_space, group_map, pad, *sharing)
        unwanted = [key for key, spec in declared.items() if spec is None]
        self._extra_info = ExtraInfo(name, unwanted, self._layout.ragged_info)
        self.observation_spec, self.action_spec, self.reward_spec, self.done_spec = self._layout.specs()
        self.group_map = self._layout.group_map
        self._padding = PaddingCheck(self._layout.groups, name)
        if self._padding.padded:
            # It is set on the instance, so that a runner skips this check in games that have no padding.
            self._check_inputs = self._padding  # type: ignore[method-assign]
        if probe.seed is not None:
            self.set_seed(probe.seed)

    @property
    def unwrapped(self) -> Any:
        """The simulator, without its wrappers."""
        return getattr(self._simulator, "unwrapped", self._simulator)

    def _owners(self) -> tuple[Any, ...]:
        return (self._simulator, self.unwrapped) if "_padding" in vars(self) else ()

    def _set_seed(self, seed: int) -> None:
        self._first_seed, self._episodes = int(seed), 0

    def _bind_rows(self) -> None:
        rows, layout, extra_info = {**self.inputs, **self.outputs}, self._layout, self._extra_info
        self._padding.rows = self.outputs
        agent_rows = [
            AgentRow(agent, group, index, rows, extra_info, self._name)
            for group in layout.groups
            for index, agent in enumerate(group.spaces)
        ]
        inform_root = info_writer(layout.root, (), rows, extra_info)
        driver = self._driver = self._driver_class(
            self._game, self._name, self._agents, agent_rows, inform_root, bool(layout.root.info_keys)
        )
        if group_rows.suit(layout.groups, rows):
            driver.group_rows = group_rows.GroupRows(layout.groups, rows)
        self._actions = [self.inputs[key] for key in sorted(self.inputs)]
        self._rewards = [self.outputs[key] for key in layout.rewards]
        self._write_state = None
        if self._state_space is not None:
            self._write_state = state_writer(self._state_space, rows, driver)

    def _reset_row(self, masks: Any, **options: Any) -> None:
        if (opening := self._starter.opening) and (self._set_names or not equal(options, opening[0].options)):
            raise ValueError(
                f"The constructor had to reset {self._name}, which took an entry that cannot be put back. That reset "
                "opens the first episode, so other reset options and set_attr come too late for it. Pass "
                "reset_options= to the constructor, and set attributes on the game before you wrap it."
            )
        kept = copy.deepcopy(_unnested(options)) or None if options else None
        # After a failure the state of the game's generators is unknown, so the next episode gets a seed.
        if self._episodes and self._episode is not None and not self._starter.reseed:
            self._begin(Episode(self._episode.seed, kept, self._starter.inheritance()))
        else:
            self._begin(Episode(episode_seed(self._first_seed, self._episodes), kept))
        self._episodes += 1
        if self._extra_info.pending:
            self._extra_info.hand_over(self.outputs, self.late_outputs)

    def _begin(self, episode: Episode) -> None:
        self._episode = None
        carryover, opening = self._carryover, self._starter.opening
        if carryover.slots or carryover.resets_to_watch:
            episode.carryover = carryover.first if opening else carryover.read()
        if episode.inherited is None and not (opening and opening[0].seed == episode.seed):
            self._generators.states = episode.seed
        self._isolated = self._generators.used or self._watched_steps > 0
        if self._isolated:
            with self._generators.installed():
                self._restart(episode)
        else:
            self._restart(episode)
        if carryover.resets_to_watch:
            carryover.watch()
        self._episode = episode

    def _restart(self, episode: Episode) -> None:
        self._driver.begin(self._starter.start(episode))
        if self._check_spaces:
            self._check_spaces(self._agents.live)
        if self._write_state:
            self._write_state()

    def _step_row(self) -> None:
        record = (self._episode or self._open_episode()).actions
        if len(record) < RECORD_LIMIT:
            for array in self._actions:
                record += array.tobytes()
        try:
            if self._isolated or not self._is_plain:
                self._advance()
            else:
                self._driver.step()
                if self._write_state:
                    self._write_state()
        except BaseException:
            self._episode = None
            raise
        if self._extra_info.pending:
            self._extra_info.hand_over(self.outputs, self.late_outputs)

    @wraps(me.RowEnv.rollout)
    def rollout(self, *arguments: Any, **keywords: Any) -> TensorDict:
        with self._extra_info.gathered():
            return super().rollout(*arguments, **keywords)

    def _open_episode(self) -> Episode:
        if self._episode is None:
            raise RuntimeError(f"{self._name} was never reset, or has failed since. Call reset() first.")
        return self._episode

    def _advance(self) -> None:
        if self._isolated:
            with self._generators.installed():
                self._play_frames()
            if self._watched_steps == 1 and not all(map(is_bundled, layers(self._simulator))):
                self._generators.search_for_draws()  # The game may have been given a callback since it was built.
            self._watched_steps = max(self._watched_steps - 1, 0)
            self._isolated = self._generators.used or self._watched_steps > 0
        else:
            self._play_frames()

    def _play_frames(self) -> None:
        """Repeat the actions until an agent ends or joins. Its end must be reported, and a new agent has no action."""
        for rewards in self._rewards:
            rewards.fill(0)  # The last sum may be in the row of an agent whom this step does not mention.
        if not self._driver.step() and self._frame_skip > 1:
            totals = [rewards.astype(np.float64) for rewards in self._rewards]
            for _ in range(self._frame_skip - 1):
                self._extra_info.forget()
                changed = self._driver.step()
                for total, rewards in zip(totals, self._rewards, strict=True):
                    total += rewards
                if changed:
                    break
            for total, rewards in zip(totals, self._rewards, strict=True):
                rewards[...] = total
        if self._check_spaces and self._checks_each_step and not self._driver.is_over():
            self._check_spaces(self._agents.live)
        if self._write_state:
            self._write_state()

    def _close(self) -> None:
        close_game(self._simulator, has_window=self._render_mode() == "human")

    def _render_mode(self) -> Any:
        return getattr(self.unwrapped, "render_mode", None)


def _unnested(options: dict[str, Any]) -> dict[str, Any]:
    """Return a reset's keywords with those under `options=` on top, as that is how the games themselves spell it."""
    if "options" in options and isinstance(options["options"], Mapping | None):
        options.update(options.pop("options") or {})
    return options
