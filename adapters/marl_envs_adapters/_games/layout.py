"""Sorts a game's agents into groups by their spaces, and builds the specs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Literal

import marl_envs as me
from marl_envs_adapters._games.action_masks import describes, is_maskable, mask_shape
from marl_envs_adapters._games.conventions import COMMON, MASK
from marl_envs_adapters._games.info import Level, info_specs
from marl_envs_adapters._games.spaces import Field, Key, Tree, envelope, fields, group_spec, infer, lowest
from marl_envs_adapters._groups import group_agents
from marl_envs_adapters._info import Declared

Infos = Sequence[Mapping[Any, Any]]
"""The infos by agent of a reset, followed by those of some steps."""


@dataclass(frozen=True)
class AgentSpaces:
    """One agent's spaces as the game has them, and where the game puts its action mask."""

    observation: Tree
    action: Tree
    mask_in: Literal["observation", "info"] | None = None
    reward_size: int = 1

    @property
    def parts(self) -> dict[Any, Tree] | None:
        """The parts of a dict observation, without its action mask."""
        if not isinstance(self.observation, dict):
            return None
        return {name: part for name, part in self.observation.items() if (name, self.mask_in) != (MASK, "observation")}

    @property
    def seen(self) -> Tree:
        """The part of the observation that goes under the key "observation"."""
        parts = self.parts
        return self.observation if parts is None else parts["observation"] if list(parts) == ["observation"] else parts

    def fields(self) -> dict[Key, Field]:
        return fields(self.seen, ("observation",)) | fields(self.action, ("action",))


def with_action_masks(
    spaces: dict[Any, AgentSpaces], first_observation: Any, infos: Infos, declared: Declared, name: str, follow: bool
) -> dict[Any, AgentSpaces]:
    """Return `spaces` with the place of each agent's action mask, unless masks are not to be followed."""
    # In PettingZoo's tutorial on masks, and in games copied from it, the space describes only the "observation" entry.
    unannounced = isinstance(first_observation, dict) and first_observation.keys() == {"observation", MASK}
    # In a turn-based game only the mover may have a mask, and a late joiner has no info at all.
    offered = {
        agent: info[MASK]
        for each in reversed(infos)
        for agent, info in each.items()
        if isinstance(info, Mapping) and info.get(MASK) is not None
    }
    masks_in_info = declared[MASK,] is not None if (MASK,) in declared else bool(offered)
    found = {}
    for agent, own in spaces.items():
        if unannounced and isinstance(own.observation, Field) and (legal := infer(first_observation[MASK])):
            own = replace(own, observation={"observation": own.observation, MASK: legal})
            fits = any(describes(first_observation[MASK], other.action) for other in spaces.values())
            own = replace(own, mask_in="observation") if follow else own
        elif follow and isinstance(own.observation, dict) and MASK in own.observation:
            fits = describes(lowest(own.observation[MASK]), own.action)
            own = replace(own, mask_in="observation")
        elif follow and masks_in_info and (agent in offered or is_maskable(own.action)):
            own, fits = replace(own, mask_in="info"), agent not in offered or describes(offered[agent], own.action)
        if own.mask_in and not fits:
            raise ValueError(
                f"In {name}, the action_mask in the {own.mask_in} of {agent!r} does not have one entry for each "
                f"discrete choice of {own.action}, so it cannot be followed. Correct it, or pass "
                f"use_action_mask=False to keep it as a plain part of the {own.mask_in}."
            )
        found[agent] = own
    return found


def sort_into_groups(spaces: dict[Any, AgentSpaces], group_map: Any, pad: bool) -> dict[Any, list[Any]]:
    """Return the group map. Agents that differ only in their bounds share a group only if `group_map` says so."""
    if group_map is None and not pad:
        return group_agents({agent: (own.seen, own.action, own.reward_size) for agent, own in spaces.items()})
    if not pad:
        sizes = {agent: _outline(own, lambda field: f"{field} {field.dtype}") for agent, own in spaces.items()}
        return group_agents(sizes, group_map)
    groups = group_agents(dict.fromkeys(spaces), {"agents": list(spaces)} if group_map is None else group_map)
    kinds = {agent: _outline(own, lambda field: f"{len(field.shape)}-d {field.kind}") for agent, own in spaces.items()}
    for key, (first, *others) in groups.items():
        for agent in others:
            if kinds[agent] != kinds[first]:
                raise ValueError(
                    f"pad=True evens out sizes, but in group {key!r} the spaces differ in kind: {first!r} has "
                    f"{kinds[first]} and {agent!r} has {kinds[agent]}. Pass a group_map that keeps them apart."
                )
    return groups


def _outline(own: AgentSpaces, describe: Any) -> dict[str, str]:
    return {".".join(key): describe(field) for key, field in own.fields().items()} | (
        {"reward": str(own.reward_size)} if own.reward_size > 1 else {}
    )


class Group:
    """The agents under one key, with their specs. The key `()` is a single agent at the root, with no agent axis."""

    def __init__(
        self, key: Key, spaces: dict[Any, AgentSpaces], infos: Infos, declared: Declared, shares_reward: bool = False
    ) -> None:
        self.shares_reward = shares_reward
        self.reward_size = next(iter(spaces.values())).reward_size
        self.key, self.spaces = key, spaces
        self.shape = shape = (len(spaces),) if key else ()
        each = [own.fields() for own in spaces.values()]
        members = {path: [own[path] for own in each] for path in each[0]}
        self.actions = {path: envelope(alike) for path, alike in members.items() if path[0] == "action"}
        padded = any(
            mask_shape(field) != mask_shape(whole) for path, whole in self.actions.items() for field in members[path]
        )
        lifted = any(own.mask_in for own in spaces.values())
        self.has_action_mask = padded or lifted

        self.action_specs = {path: group_spec(members[path], shape, action=True) for path in self.actions}
        self.observation_specs = {
            path: group_spec(alike, shape) for path, alike in members.items() if path not in self.actions
        }
        if key:
            self.observation_specs["mask",] = me.Binary(shape)
        if self.has_action_mask:
            for path, whole in self.actions.items():
                self.observation_specs[(MASK, *path[1:])] = me.Binary((*shape, *mask_shape(whole, lifted)))
        samples = [[each[agent] for agent in spaces if isinstance(each.get(agent), Mapping)] for each in infos]
        unwanted: Declared = {(MASK,): None} if lifted else {}
        own_info, self.ragged_info = info_specs(samples[0], chain(*samples[1:]), declared | unwanted)
        self.level = Level(key, shape, tuple(own_info))
        for path, spec in own_info.items():
            self.observation_specs[("info", *path)] = spec.expand((*shape, *spec.shape))

    def add_to(self, whole: me.Composite, specs: dict[Key, Any]) -> None:
        """Put `specs`, whose keys are relative to this group, into the env's spec `whole`."""
        if self.key:
            whole[self.key] = me.Composite(specs, shape=self.shape)
        else:
            whole.update(specs)


class GameLayout:
    """The groups and specs of a game.

    With `at_root` its one agent is the root, and there are no groups. With `shares_info`, the keys that the user
    declares are the root's rather than each agent's. With `shares_reward`, the one reward is the root's.
    """

    def __init__(
        self,
        spaces: dict[Any, AgentSpaces],
        infos: Infos,
        declared: Declared,
        state: Tree | None,
        group_map: Any,
        pad: bool,
        at_root: bool,
        shares_info: bool,
        shares_reward: bool,
    ) -> None:
        shared = [{entry: info for entry, info in each.items() if entry not in spaces} for each in infos]
        at_top = {
            key: spec
            for key, spec in declared.items()
            if key[0] == COMMON or any(key[0] in each for each in shared) or (shares_info and key != (MASK,))
        }
        at_top = {} if at_root else at_top
        own = {key: spec for key, spec in declared.items() if key not in at_top}
        self._root_info, self.ragged_info = info_specs(shared[:1], shared[1:], at_top)
        self.root = Level((), (), tuple(self._root_info))
        self.group_map = {} if at_root else sort_into_groups(spaces, group_map, pad)
        self.groups = [Group((), spaces, infos, own)] if at_root else []
        for key, agents in self.group_map.items():
            members = {agent: spaces[agent] for agent in agents}
            self.groups.append(Group((key,) if isinstance(key, str) else key, members, infos, own, shares_reward))
        self.ragged_info.update(*(group.ragged_info for group in self.groups))
        self.rewards = {
            ("reward",) if shares_reward else (*group.key, "reward"): (
                *(() if shares_reward else group.shape),
                group.reward_size,
            )
            for group in self.groups
        }
        """The shape of each reward, by key."""
        self._state = {} if state is None else fields(state, ("state",))
        self.essentials = [*self._state, *self.rewards] + [
            (*group.key, *path)
            for group in self.groups
            for path in (*group.observation_specs, ("terminated",), ("truncated",))
            if path[0] != "info"
        ]
        """The keys of everything that the game gives, except its infos."""

    def specs(self) -> tuple[me.Composite, me.Composite, me.Composite, me.Composite]:
        """Return the specs of observations, actions, rewards and flags. The core derives the flags above the groups."""
        observations, actions, rewards, flags = (me.Composite() for _ in range(4))
        for group in self.groups:
            column = (*group.shape, 1)
            group.add_to(observations, group.observation_specs)
            group.add_to(actions, group.action_specs)
            if group.key and not group.shares_reward:
                group.add_to(rewards, {("reward",): me.Unbounded((*group.shape, group.reward_size))})
            group.add_to(flags, {("terminated",): me.Binary(column), ("truncated",): me.Binary(column)})
        if ("reward",) in self.rewards:
            rewards["reward"] = me.Unbounded(self.rewards["reward",])
        observations.update({key: group_spec([field], ()) for key, field in self._state.items()})
        observations.update({("info", *key): spec for key, spec in self._root_info.items()})
        return observations, actions, rewards, flags
