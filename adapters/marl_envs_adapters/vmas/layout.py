"""Maps a simulator's per-agent actions and results to our groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from marl_envs.leaves import Form, Key, as_key
from marl_envs_adapters._groups import GroupKey, group_agents
from marl_envs_adapters._info import is_under
from marl_envs_adapters.vmas.private import Sim


class Actions(NamedTuple):
    """An agent's action space: `low` and `high` if continuous, else the number of choices in each of its entries."""

    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    choices: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return len(self.low or self.choices)

    def __repr__(self) -> str:
        return f"choices {list(self.choices)}" if self.choices else f"from {list(self.low)} to {list(self.high)}"


@dataclass
class Group:
    """`members` are indices into `sim.agents`. `observation` and `info` have one agent's forms in one env."""

    key: Key
    members: list[int]
    actions: list[Actions]
    observation: dict[Key, Form]
    info: dict[Key, Form] = field(default_factory=dict)


def action_range(agent: Any, continuous: bool) -> list[float]:
    """Return the bound, or the number of choices, that VMAS applies now to each entry of an agent's action."""
    return list(agent.action.u_range_tensor.tolist() if continuous else agent.discrete_action_nvec)


def eliminates(sim: Sim) -> bool:
    """Return whether the scenario can end one agent before its env, which it says by defining `agent_done(agent)`."""
    return callable(getattr(sim.scenario, "agent_done", None))


def flatten(value: Any, prefix: Key) -> dict[Key, Any]:
    """Return the leaves of nested dicts by their full keys."""
    if not isinstance(value, Mapping):
        return {prefix: value}
    return {key: leaf for name, item in value.items() for key, leaf in flatten(item, (*prefix, str(name))).items()}


def observation_leaves(observation: Any) -> dict[Key, Tensor]:
    """Return a copy of one agent's observation by our keys, with any `action_mask` lifted out."""
    if isinstance(observation, Tensor):
        return {("observation",): observation.clone()}
    rest = dict(observation)
    mask = {("action_mask",): rest.pop("action_mask") != 0} if "action_mask" in rest else {}
    leaves = flatten(rest["observation"] if list(rest) == ["observation"] else rest, ("observation",))
    return {key: value.clone() for key, value in leaves.items()} | mask


def info_leaves(info: Any) -> dict[Key, Any]:
    """Return a copy of one agent's info by our keys. A `[B]` tensor becomes `[B, 1]`, like a reward."""
    return {
        key: (value.unsqueeze(-1) if value.ndim == 1 else value).clone() if isinstance(value, Tensor) else value
        for key, value in flatten(info or {}, ("info",)).items()
    }


class ScenarioLayout:
    """The groups of a simulator, worked out from one sample of each agent's observation and info leaves.

    A group's `info` has the declared keys and those that have one form in the sample. A step may give more.
    `left_out` says, for each info key that a step could not keep, why it could not.
    """

    def __init__(
        self,
        sim: Sim,
        observations: Sequence[Mapping[Key, Tensor]],
        infos: Sequence[Mapping[Key, Any]],
        group_map: Mapping[GroupKey, Sequence[str]] | None = None,
        pad: bool = False,
        declared: Mapping[Key, Form | None] | None = None,
    ) -> None:
        self.num_envs: int = sim.num_envs
        self.pad = pad
        self.eliminates = eliminates(sim)
        self.kind = "continuous" if sim.continuous_actions else "multi" if sim.multidiscrete_actions else "discrete"
        self.left_out: dict[Key, str] = {}
        self.declared = set(declared or ())
        self._unwanted = {key for key, leaf in (declared or {}).items() if leaf is None}
        names = [agent.name for agent in sim.agents]
        if len(set(names)) < len(names) or not names:
            raise ValueError(f"The scenario's policy agents are named {names}. Each needs a name of its own.")
        actions = [self._actions(sim.get_agent_action_space(agent)) for agent in sim.agents]
        self.ranges = [action_range(agent, sim.continuous_actions) for agent in sim.agents]
        seen = [self._observed(name, leaves) for name, leaves in zip(names, observations, strict=True)]
        signatures = {
            name: None if pad else {"action": action, **{".".join(key): leaf for key, leaf in leaves.items()}}
            for name, action, leaves in zip(names, actions, seen, strict=True)
        }
        if pad and group_map is None:
            group_map = {"agents": names}
        self.group_map = group_agents(signatures, group_map)
        self.groups: list[Group] = []
        for key, agents in self.group_map.items():
            members = [names.index(name) for name in agents]
            group = Group(as_key(key), members, [actions[i] for i in members], {})
            for leaf_key in dict.fromkeys(leaf_key for i in members for leaf_key in seen[i]):
                group.observation[leaf_key] = self._padded(group, leaf_key, [seen[i] for i in members])
            self._add_info(group, [infos[i] for i in members], declared or {})
            self.groups.append(group)

    def wants(self, key: Key) -> bool:
        """Return False for an info key that the user has asked to leave out."""
        return not is_under(key, self._unwanted)

    def _actions(self, space: Any) -> Actions:
        if self.kind == "continuous":
            return Actions(low=tuple(space.low.tolist()), high=tuple(space.high.tolist()))
        return Actions(choices=tuple(space.nvec.tolist()) if self.kind == "multi" else (int(space.n),))

    def _observed(self, name: str, leaves: Mapping[Key, Tensor]) -> dict[Key, Form]:
        for key, value in leaves.items():
            if value.shape[:1] != (self.num_envs,):
                raise ValueError(
                    f"The scenario's {'.'.join(key)} for {name!r} has shape {list(value.shape)}. "
                    f"Its first axis must be the {self.num_envs} envs."
                )
        return {key: Form(value.shape[1:], value.dtype) for key, value in leaves.items()}

    def _padded(self, group: Group, key: Key, seen: list[dict[Key, Form]]) -> Form:
        leaves = [agent[key] for agent in seen if key in agent]
        nested = any(other[: len(key)] == key != other for agent in seen for other in agent)
        if nested or (leaf := _cover(leaves)) is None:
            raise ValueError(
                f"Cannot pad {'.'.join(key)} in group {group.key}: its agents differ in nesting, dtype or number of "
                f"axes ({leaves}). Put them in separate groups with group_map."
            )
        return leaf

    def _add_info(self, group: Group, infos: list[Mapping[Key, Any]], declared: Mapping[Key, Any]) -> None:
        group.info.update({key: leaf for key, leaf in declared.items() if leaf is not None})
        for key in dict.fromkeys(key for info in infos for key in info if key not in declared and self.wants(key)):
            values = [info[key] for info in infos if key in info]
            if not all(isinstance(value, Tensor) and value.shape[:1] == (self.num_envs,) for value in values):
                continue
            leaves = [Form(value.shape[1:], value.dtype) for value in values]
            leaf = _cover(leaves)
            if leaf is not None and (self.pad or len(set(leaves)) == 1):
                group.info[key] = leaf


def _cover(leaves: list[Form]) -> Form | None:
    """Return the smallest leaf that each of `leaves` can be padded to, if there is one."""
    if len({(len(leaf.shape), leaf.dtype) for leaf in leaves}) > 1:
        return None
    return Form(torch.Size(map(max, zip(*(leaf.shape for leaf in leaves), strict=True))), leaves[0].dtype)
