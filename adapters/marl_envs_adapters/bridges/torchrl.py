"""The bridge to TorchRL."""

from typing import TYPE_CHECKING

import marl_envs as me
from marl_envs_adapters._install import require
from marl_envs_adapters.bridges._limits import require_env

if TYPE_CHECKING:
    import torchrl.envs


def to_torchrl(env: me.EnvBase) -> "torchrl.envs.EnvBase":
    """Return `env` as a TorchRL env with the same batch size, keys and values. Closing it closes `env`.

    The result also has `group_map`, `agent_names`, `n_agents`, `render()` and, as `marl_env`, the env itself. An
    episode ends with the root's `done` alone, not at the first death. An env whose agents respawn is refused, since
    TorchRL resets only whole envs. An unbatched single-agent env has no `is_init`, like TorchRL's `GymEnv`.

    >>> env = to_torchrl(me.make("pettingzoo:mpe/simple_spread", num_envs=2))
    >>> env.action_key, env.n_agents
    (('agents', 'action'), 3)
    >>> env.rollout(5)["next", "agents", "reward"].shape
    torch.Size([2, 5, 3, 1])
    """
    require_env(env, "to_torchrl")
    require("torchrl", "torchrl")
    from marl_envs_adapters.bridges._torchrl_env import MaskedTorchRLBridge, TorchRLBridge

    specs = env.specs
    masked = any("action_mask" in key for key in specs.observation_spec.leaves())
    return (MaskedTorchRLBridge if masked or specs.extra_input_spec.leaves() else TorchRLBridge)(env)
