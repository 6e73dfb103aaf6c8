"""Repeats an action for several steps of a batch whose envs may end at different ones."""

from collections.abc import Callable

import torch
from torch import Tensor

from marl_envs.leaves import Key
from marl_envs_adapters.vmas.resets.rows import KeptEnvs, along
from marl_envs_adapters.vmas.scenario_info import ScenarioInfo


def repeat(
    step: Callable[[dict[Key, Tensor]], dict[Key, Tensor]], inputs: dict[Key, Tensor], times: int, info: ScenarioInfo
) -> dict[Key, Tensor]:
    """Step up to `times` times and sum the rewards. An env that ends keeps the results and the state of that step."""
    results = step(inputs)
    ended: list[KeptEnvs] = []
    done = torch.zeros_like(results["terminated",][:, 0])
    for _ in range(times - 1):
        newly = (results["terminated",] | results["truncated",])[:, 0] & ~done
        done = done | newly
        if done.all():
            break
        if newly.any():
            ended.append(KeptEnvs(info, newly, after_reset=False, shared=False))
        # The next step may reuse the buffers of this one.
        earlier = {key: value.clone() for key, value in results.items()}
        results = dict(step({key: earlier.get(key, value) for key, value in inputs.items()}))  # Flags carry over.
        for key, value in results.items():
            if key[-1] == "reward" and "info" not in key and "observation" not in key:
                results[key] = earlier[key] + value
        for key in results | earlier if ended else ():  # An info key may be absent from some of the steps.
            zeros = torch.zeros_like(results[key] if key in results else earlier[key])
            results[key] = torch.where(along(done, 0, zeros), earlier.get(key, zeros), results.get(key, zeros))
    for envs in ended:
        envs.put_back()
    return results
