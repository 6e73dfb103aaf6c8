"""MAPPO and IPPO, on any env.

    marl-envs train mappo                                              # VMAS navigation
    marl-envs train ippo --env pettingzoo:mpe/simple_tag num_obstacles=1 --frames 500000

Each group has one actor and one critic, which its agents share. The actor sees the agent's own observation. MAPPO's
critic also sees the whole env, and IPPO's does not. The networks and their loss are in learner.py, and the passes over
a batch in ppo.py.
"""

from dataclasses import dataclass

from tensordict import TensorDictBase

import marl_envs as me
from marl_envs.baselines.learner import build_policy
from marl_envs.baselines.ppo import PPO, PpoSettings
from marl_envs.baselines.trainer import Trainer


@dataclass(kw_only=True)
class MappoSettings(PpoSettings):
    def __post_init__(self) -> None:
        super().__post_init__()
        if self.algorithm in ("mappo", "ippo"):
            self.algorithm = "ippo" if self.ippo else "mappo"

    def wrap(self, env: me.EnvBase) -> me.EnvBase:
        # The open episodes in a checkpoint of version 0.1.0 load only into the transforms that it had.
        return super().wrap(me.TransformedEnv(env, me.RewardSum()) if self.legacy else env)


@dataclass(kw_only=True)
class IppoSettings(MappoSettings):
    ippo: bool = True


class Mappo(Trainer):
    Settings = MappoSettings
    Update: type[PPO] = PPO
    build_policy = staticmethod(build_policy)

    def __init__(self, env: me.EnvBase, settings: PpoSettings) -> None:
        super().__init__(env, settings)
        self.ppo = self.Update(self.policy, self.settings)
        self.collector = me.Collector(env, self.policy, frames_per_batch=settings.batch_frames, compile=self.fuse)
        self.parts, self.updates = {"optimizer": self.ppo.optimizer}, self.ppo.updates

    def learn(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        return self.ppo.update(batch, progress)


class Ippo(Mappo):
    Settings = IppoSettings
