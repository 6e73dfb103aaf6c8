"""The env classes, and the loop that plays them."""

from marl_envs.envs.base import EnvBase
from marl_envs.envs.conformance import check_env_specs
from marl_envs.envs.mdp import step_mdp
from marl_envs.envs.rows import RowEnv

__all__ = ["EnvBase", "RowEnv", "check_env_specs", "step_mdp"]
