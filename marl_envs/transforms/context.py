"""What a transform's hooks can ask of the env that they serve."""

from dataclasses import dataclass, field

import torch

from marl_envs.envs.checks import PendingChecks
from marl_envs.episodes.arrays import Flags
from marl_envs.transforms.presence import AgentPresence


@dataclass(eq=False)
class Context:
    """The state that all transforms of one `TransformedEnv` share."""

    presence: AgentPresence
    rng: torch.Generator
    pending: PendingChecks
    held: bool = False
    """Whether statistics are frozen because `check_env_specs`, `evaluate` or `record` is playing the env."""
    raised: Flags = field(default_factory=dict)
    """The flags that a built-in transform sets in this step. They stay on the host, so reading them needs no sync."""
