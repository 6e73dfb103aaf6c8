"""A task that needs memory, with respawns.

    marl-envs train mappo --env tutorials/recall.py:Recall --recurrent

On its first step an agent sees a cue. Some steps later it is asked for it, earns 1 for the right answer, ends and
respawns with a new cue, while its teammates go on. With no memory it can only guess.
"""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

import marl_envs as me


class Recall(me.EnvBase):
    """An observation is the cue, one-hot and on the first step only, followed by a 1 when the answer is due."""

    def __init__(
        self, num_envs: int, agents: int = 2, cues: int = 4, longest_wait: int = 5, max_steps: int = 100, **options: Any
    ) -> None:
        super().__init__(batch_size=[num_envs], **options)
        self.cues, self.longest_wait, self.max_steps = cues, longest_wait, max_steps
        shape = (num_envs, agents)

        def group(**specs: me.Spec) -> me.Composite:
            return me.Composite({"agents": me.Composite(specs, shape=shape)}, shape=(num_envs,))

        self.observation_spec = group(observation=me.Bounded(0, 1, (*shape, cues + 1)))
        self.action_spec = group(action=me.Categorical(cues, shape))
        self.reward_spec = group(reward=me.Unbounded((*shape, 1)))
        self.done_spec = group(terminated=me.Binary((*shape, 1)))
        self.done_spec["truncated"] = me.Binary((num_envs, 1))
        self.cue = self.wait = self.age = torch.zeros((*shape, 1), dtype=torch.int64, device=self.device)
        self.clock = torch.zeros((num_envs, 1), dtype=torch.int64, device=self.device)

    def _reset(self, tensordict: TensorDictBase) -> TensorDict:
        born = tensordict["agents", "_reset"]
        cue = torch.randint(self.cues, born.shape, generator=self.rng, device=self.device)
        wait = torch.randint(1, self.longest_wait + 1, born.shape, generator=self.rng, device=self.device)
        self.cue, self.wait = cue.where(born, self.cue), wait.where(born, self.wait)
        self.age = self.age.masked_fill(born, 0)
        self.clock = self.clock.masked_fill(tensordict["_reset"], 0)
        return self._observe()

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        asked = self.age == self.wait
        right = tensordict["agents", "action"].unsqueeze(-1) == self.cue
        self.age, self.clock = self.age + 1, self.clock + 1
        out = self._observe()
        out["agents", "reward"], out["agents", "terminated"] = (asked & right).float(), asked
        return out.set("truncated", self.clock >= self.max_steps)

    def _observe(self) -> TensorDict:
        shown = (self.cue == torch.arange(self.cues, device=self.device)) & (self.age == 0)
        observation = torch.cat([shown, self.age == self.wait], -1).float()
        return TensorDict(
            agents=TensorDict(observation=observation, batch_size=shown.shape[:2]), batch_size=self.batch_size
        )

    def _state_dict(self) -> dict[str, Tensor]:
        return {"cue": self.cue, "wait": self.wait, "age": self.age, "clock": self.clock}

    def _load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.cue, self.wait, self.age, self.clock = (
            state[name].to(self.device) for name in ("cue", "wait", "age", "clock")
        )
