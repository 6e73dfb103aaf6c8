"""Games with Gymnasium's interface, or old Gym's."""

from marl_envs_adapters.gym.env import GymEnv

__all__ = ["GymEnv"]
