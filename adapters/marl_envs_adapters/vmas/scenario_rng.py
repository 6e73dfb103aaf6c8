"""How a VMAS scenario's random stream is seeded and saved."""

from typing import Any

import torch

from marl_envs.rng import IsolatedRng

_NOT_TORCH = ("numpy", "python")


class ScenarioRng(IsolatedRng):
    """The global generators as a scenario sees them. Seeded with `s`, they hold what VMAS's hold after `seed(s)`.

    Code that is known to run torch operations alone saves time with `installed(stream.torch_names)`.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self.torch_names = ["torch"]
        if device.type == "cuda":
            current = torch.cuda.current_device()  # This starts CUDA, as the simulator is about to.
            self.torch_names.append(f"cuda:{current if device.index is None else device.index}")
        super().__init__(seed, seeding=_seed_of, names=[*self.torch_names, *_NOT_TORCH])

    def state_dict(self) -> dict[str, list[Any]]:
        """Return the stream's position as tensors and plain values. Call this outside `installed()`."""
        tensors = [self.state_of(name).clone() for name in self.torch_names]
        return {"torch": tensors, "host": [self.state_of(name) for name in _NOT_TORCH]}

    def load_state_dict(self, state: dict[str, list[Any]]) -> None:
        tensors = {name: each.cpu().clone() for name, each in zip(self.torch_names, state["torch"], strict=False)}
        self.states = tensors | dict(zip(_NOT_TORCH, state["host"], strict=True))


def _seed_of(seed: int, name: str) -> int | list[int]:
    return list(divmod(seed, 2**32)) if name == "numpy" and seed >= 2**32 else seed
