"""HAPPO: PPO in which the agents have weights of their own, and are updated one after another.

    marl-envs train happo --env lbforaging:8x8-2p-2f-coop --team-reward

In MAPPO each agent improves as if the others stayed as they were, so their changes may clash. Here the agents of all
groups take turns, in a new random order for each batch. Each one's advantage is weighted by how much likelier those
before it have made the actions that they played. It therefore answers their new policies, from the old ones' data.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from marl_envs.baselines.learner import Learner, Rows
from marl_envs.baselines.mappo import Mappo, MappoSettings
from marl_envs.baselines.networks import one_agent
from marl_envs.baselines.ppo import PPO, PpoSettings


@dataclass(kw_only=True)
class HappoSettings(MappoSettings):
    separate: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.separate:
            raise ValueError(
                "HAPPO updates each agent in turn, so they need separate weights. To share them, use mappo."
            )


class SequentialPPO(PPO):
    """Updates each agent's actor in turn, and then the critics."""

    def __init__(self, policy: Any, settings: PpoSettings) -> None:
        self.agents: list[tuple[Learner, int, Learner]] = [
            (learner, index, one_agent(learner, index))
            for learner in policy
            for index in range(len(learner.actor_in) if learner.group else 1)
        ]
        """Each agent's group, its index there, and its actor, which shares its layers with the group's policy."""
        critics = [weight for name, weight in policy.named_parameters() if ".critic" in name]
        super().__init__(policy, settings, [*critics, *(w for *_, actor in self.agents for w in actor.parameters())])

    def improve(self, work: dict[Learner, Rows], minibatches: list[Tensor]) -> None:
        product: Any = 1.0  # For each frame, over the agents that have been updated: new probability / old.
        for turn in torch.randperm(len(self.agents)).tolist():
            learner, index, actor = self.agents[turn]
            rows = own_rows(work[learner], index) if learner.group else work[learner]
            weight = product.view_as(rows.advantage) if torch.is_tensor(product) else product
            with lent_rows(learner, index, actor):
                self.descend(self.actor_loss, actor, rows._replace(advantage=weight * rows.advantage), minibatches)
            with torch.no_grad():  # An agent that did not move on a frame has no part in what happened there.
                product = weight * actor.replay(rows)[0].exp().where(rows.moves.unsqueeze(-1), 1)
        for learner, rows in work.items():
            self.descend(self.critic_loss, learner, rows, minibatches)


@contextlib.contextmanager
def lent_rows(learner: Learner, index: int, actor: Learner) -> Iterator[None]:
    """Give an agent's actor its row of each weight that has one for every agent, and take the rows back afterwards.

    They are copies, because a compiled update cannot write to a view.
    """
    whole, shared = dict(learner.named_parameters()), set(learner.parameters())
    pairs = [(own.data, whole[name].data[index]) for name, own in actor.named_parameters() if own not in shared]
    for own, row in pairs:
        own.copy_(row)
    yield
    for own, row in pairs:
        row.copy_(own[0])


def own_rows(rows: Rows, index: int) -> Rows:
    """Return the rows of one agent, as those of a group of one."""
    return rows._replace(state=[]).map(lambda value: value.narrow(rows.moves.ndim - 1, index, 1).contiguous())


class Happo(Mappo):
    Settings = HappoSettings
    Update = SequentialPPO
