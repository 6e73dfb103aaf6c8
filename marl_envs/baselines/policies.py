"""From a run's folder to a policy that plays, and from there to a program that needs torch alone."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from marl_envs.baselines.algorithms import trainer_of
from marl_envs.baselines.envs import make_env
from marl_envs.baselines.networks import Key, full_key, one_agent
from marl_envs.baselines.results import read_checkpoint
from marl_envs.baselines.settings import Settings, merged


def load_settings(folder: str | os.PathLike[str], **changes: Any) -> Settings:
    """Return the settings of the run in `folder`, on the CPU, with any `changes`. `options` are added to the run's."""
    return _opened(Path(folder), changes)[0]


def load(folder: str | os.PathLike[str], device: str = "cpu", *, env: str | None = None) -> nn.Module:
    """Return the policy of the run in `folder`, with the run's `settings` on it.

    It is greedy, and samples after `train()`. It scales its own inputs, so it plays in the env that `me.make` gives,
    at any batch size. If its agents share their weights, it plays with any number of them that observe the same shapes.

    Args:
        env: the id of the run's env, if that is a file of yours that has moved. The env is built once, for its specs.
    """
    settings, saved = _opened(Path(folder), {"device": device} | ({"env": env} if env else {}))
    with torch.random.fork_rng(devices=[]), make_env(settings, 1, settings.seed) as game:
        policy = trainer_of(settings.algorithm).build_policy(game, settings)
    policy.load_state_dict(saved["policy"])
    policy.eval().settings = settings
    return policy


def _opened(folder: Path, changes: dict[str, Any]) -> tuple[Settings, dict[str, Any]]:
    saved = read_checkpoint(folder)
    kind = trainer_of(saved["settings"]["algorithm"])
    values = (saved := kind.open(saved))["settings"] | {"device": "cpu", "out": folder}
    values["options"] = {key: value for key, value in values["options"].items() if key != "device"}
    # A user's file is named from the directory that the run was started in.
    file, _, factory = values["env"].rpartition(":")
    if "directory" in saved and (found := (folder / saved["directory"] / file).resolve()).is_file():
        values["env"] = values["env"] if found == Path(file).resolve() else f"{found}:{factory}"
    return kind.Settings.of(merged(values, changes)), saved


def export(policy: Any, group: str | Key | None = None, agent: int = 0) -> torch.export.ExportedProgram:
    """Export one agent's greedy actor, with its scaling, for `torch.export.save`.

    The program takes that agent's `observation`, with no batch axis, and returns its action. It also takes the keywords
    `action_mask`, if the policy reads one, and `memory`, if it is recurrent; it then returns the action and the next
    memory. A life starts with a memory of zeros. A dict observation, mask or action is a dict of tensors.

    Args:
        policy: what `load` or `train` returned.
        group: the agent's group, if there are several.
        agent: its index in the group.
    """
    actors = {each.group: each for each in (policy if isinstance(policy, nn.Sequential) else [policy])}
    key = next(iter(actors)) if group is None and len(actors) == 1 else full_key(group or ())
    if key not in actors:
        raise ValueError(f"group must be one of {list(actors)}, got {group!r}.")
    # Images come at the game's own size, and the program shrinks them.
    settings = policy.settings.replace(image_size=2**31, device="cpu")
    actor = copy.deepcopy(actors[key]).cpu().eval().requires_grad_(False)
    with make_env(settings, 1, settings.seed) as env, torch.no_grad():
        played = actor(env.reset())
    agents = played[key] if key else played
    if not 0 <= agent < agents.shape.numel():
        raise ValueError(f"agent must be below {agents.shape.numel()}, the size of the group, got {agent}.")
    own = agents.select("observation", "action_mask", strict=False)
    if (memory := played.get(("next", *key, "memory"), None)) is not None:
        own["memory"] = torch.zeros_like(memory)
    example = own.reshape(-1)[agent].clone().to_dict()
    program = _OneAgent(one_agent(actor, agent), key)
    return torch.export.export(program, (example.pop("observation"),), example)


class _OneAgent(nn.Module):
    """Calls a policy for a group of one on plain tensors."""

    def __init__(self, actor: nn.Module, group: Key) -> None:
        super().__init__()
        self.actor, self.group = actor, group

    def forward(self, observation: Any, action_mask: Any = None, memory: Tensor | None = None) -> Any:
        given = {"observation": observation, "action_mask": action_mask, "memory": memory}
        given["is_init"] = torch.zeros(1, dtype=torch.bool)
        group, first = self.group, (0, 0) if self.group else (0,)
        own = TensorDict({name: value for name, value in given.items() if value is not None}, [])[(None,) * len(first)]
        data = self.actor(TensorDict({group: own}, [1]) if group else own)
        action = data[*group, "action"][first]
        action = action if isinstance(action, Tensor) else action.to_dict()
        return action if memory is None else (action, data["next", *group, "memory"][first])
