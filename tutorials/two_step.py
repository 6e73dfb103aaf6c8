"""The two-step matrix game, which QMIX solves and VDN cannot.

    marl-envs train qmix --env tutorials/two_step.py:TwoStep --frames 4000 --pad-to 2 --epsilon 1 --lmbda 0

First agent 0 chooses one of two matrix games, and then both play it. The safe one pays 7 whatever they do. The other
pays 8 if both take action 1, and next to nothing otherwise. Under random play no sum of the agents' values fits that
matrix: the best fit puts its 8 at 6.5, so VDN settles for 7.
"""

import torch
from tensordict import TensorDictBase
from torch import Tensor

import marl_envs as me

#                         start             safe              risky
PAYOFFS = torch.tensor([[[0.0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]])  # By stage and the two actions.


class TwoStep(me.EnvBase):
    """Both agents see the stage, one-hot, and each is paid half of the payoff."""

    def __init__(self, num_envs: int) -> None:
        super().__init__(batch_size=[num_envs])
        shape = (num_envs, 2)

        def group(**specs: me.Spec) -> me.Composite:
            return me.Composite({"agents": me.Composite(specs, shape=shape)}, shape=(num_envs,))

        self.observation_spec = group(observation=me.Bounded(0, 1, (*shape, 3)))
        self.action_spec = group(action=me.Categorical(2, shape))
        self.reward_spec = group(reward=me.Unbounded((*shape, 1)))
        self.done_spec = me.Composite({"terminated": me.Binary((num_envs, 1))}, shape=(num_envs,))
        self.stage = torch.zeros(num_envs, dtype=torch.int64)

    def _reset(self, tensordict: TensorDictBase) -> dict:
        self.stage = self.stage.masked_fill(tensordict["_reset"][:, 0], 0)
        return self._observe()

    def _step(self, tensordict: TensorDictBase) -> dict:
        first, second = tensordict["agents", "action"].unbind(-1)
        reward, over = PAYOFFS[self.stage, first, second] / 2, self.stage > 0
        self.stage = self.stage.where(over, 1 + first)
        paid = {("agents", "reward"): reward.view(-1, 1, 1).expand(-1, 2, 1), ("terminated",): over.unsqueeze(-1)}
        return self._observe() | paid

    def _observe(self) -> dict:
        return {("agents", "observation"): torch.eye(3)[self.stage].unsqueeze(1).expand(-1, 2, 3)}

    def _state_dict(self) -> dict[str, Tensor]:
        return {"stage": self.stage}

    def _load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.stage = state["stage"]
