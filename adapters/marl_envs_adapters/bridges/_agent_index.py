"""Finds one PettingZoo agent's data in the arrays of an env's groups."""

from typing import Any

import numpy as np
from gymnasium import spaces

import marl_envs as me
from marl_envs_adapters.bridges._spaces import Arrays, Index, Key, Reader, mask_form, reader, space_of, writer


class AgentIndex:
    """Reads and writes the data of agent `name`, entry `index` of `group`. `outputs` is the spec of all results."""

    def __init__(self, name: str, group: Key, index: Index, specs: me.EnvSpecs, outputs: me.Composite) -> None:
        self.name, self.group, self.index = name, group, index
        self._outputs, self._shapes = outputs, specs.levels
        self._levels = [group[:depth] for depth in range(len(group), -1, -1)]
        self._shown: set[Key] = {("state",), *specs.done_spec.leaves(), *self._shapes}
        self._shown |= {(*level, name) for level in self._levels for name in ("is_init", "mask", "action_mask")}

        action = specs.action_spec[*group, "action"]
        self.action_space = space_of(action, index, action=True)
        self.write_action = writer(action, (*group, "action"), index, f"The action of {name!r}")
        self.observation_space, self.observe = self._observation(specs)
        self._reward = self._reward_place()
        self.reward_space = self._reward_space()
        self._info = self._other_keys()
        if any(key[: len(group) + 1] == (*group, "action_mask") for key in outputs.leaves()):
            self._show_action_mask()

    def flag(self, arrays: Arrays, name: str) -> bool:
        return arrays[*self.group, name][self.index].item()

    def acts(self, arrays: Arrays) -> bool:
        return self.flag(arrays, "mask") if (*self.group, "mask") in arrays else not self.flag(arrays, "done")

    def reward(self, arrays: Arrays) -> float | np.ndarray:
        """Return the reward as a number, or as an array if it has several objectives."""
        if self._reward is None:
            return 0.0
        key, index = self._reward
        value = arrays[key][index]
        return float(value.item()) if value.size == 1 else value.copy()

    def is_paid(self, arrays: Arrays) -> bool:
        """Say whether the agent has a reward of its own, not its team's, that is not zero."""
        return (key := (*self.group, "reward")) in arrays and bool(arrays[key][self.index].any())

    def info(self, arrays: Arrays) -> dict[str, Any]:
        # The result of a reset lacks the reward keys.
        info = {name: read(arrays) for name, (key, read) in self._info.items() if key is None or key in arrays}
        return info if self.acts(arrays) or self.flag(arrays, "done") else info | {"waiting": True}

    def _nearest(self, name: str) -> tuple[Key, Index] | None:
        """Return the key `name` of the nearest level that has it, with this agent's entry in that level."""
        for level in self._levels:
            if (key := (*level, name)) in self._outputs:
                self._shown.add(key)
                return key, self.index[: len(self._shapes[level])]
        return None

    def _observation(self, specs: me.EnvSpecs) -> tuple[spaces.Space, Reader]:
        if found := self._nearest("observation"):
            key, index = found
            return space_of(self._outputs[key], index), reader(self._outputs[key], key, index)
        node = specs.observation_spec.get(self.group, me.Composite())
        parts = {name: spec for name, spec in node.items() if name != "info" and (*self.group, name) not in self._shown}
        if not parts:
            raise ValueError(f"{self.name!r} observes nothing. Declare {(*self.group, 'observation')!r}.")
        self._shown |= {(*self.group, name) for name in parts}
        spec = me.Composite(parts, shape=node.shape)
        return space_of(spec, self.index), reader(spec, self.group, self.index)

    def _reward_place(self) -> tuple[Key, Index] | None:
        if found := self._nearest("reward"):
            key, _ = found
            if isinstance(spec := self._outputs[key], me.Composite):
                raise ValueError(f"PettingZoo pays one number or one vector, but {key!r} is {spec}. Add up its parts.")
        return found

    def _reward_space(self) -> spaces.Space:
        if self._reward is None:
            return spaces.Box(0, 0, (1,), np.float32)
        key, index = self._reward
        return space_of(self._outputs[key], index)

    def _other_keys(self) -> dict[str, tuple[Key | None, Reader]]:
        """Return a reader for each key that goes into the agent's info. A repeated name gets its level as a prefix."""
        found: dict[str, tuple[Key | None, Reader]] = {}
        for level in self._levels:
            node, index = self._outputs[level] if level else self._outputs, self.index[: len(self._shapes[level])]
            specs: dict[Key, Any] = {(*level, name): node[name] for name in node if (*level, name) not in self._shown}
            if isinstance(specs.get((*level, "info")), me.Composite):
                specs |= {(*level, "info", name): spec for name, spec in specs.pop((*level, "info")).items()}
            for key, spec in specs.items():
                name = (
                    key[-1]
                    if key[-1] not in found and key[-1] != "reward"
                    else "/".join((*(level or ["root"]), key[-1]))
                )
                first = (*key, *next(iter(spec.leaves()), ())) if isinstance(spec, me.Composite) else key
                found[name] = first, reader(spec, key, index, scalars=True)
        return found

    def _show_action_mask(self) -> None:
        space, read = mask_form(self.action_space, (*self.group, "action_mask"), self.index, self._outputs)
        if space is not None:
            observe = self.observe
            self.observation_space = spaces.Dict(observation=self.observation_space, action_mask=space)
            self.observe = lambda arrays: {"observation": observe(arrays), "action_mask": read(arrays)}
        elif isinstance(self.action_space, spaces.Dict | spaces.Tuple):
            self._info["action_mask"] = None, read  # This mask contains None, which no observation space allows.
