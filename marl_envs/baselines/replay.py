"""What QMIX and MADDPG share: a replay buffer, the updates that draw from it, and the target networks."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

import marl_envs as me
from marl_envs import learn
from marl_envs.baselines.networks import Key, Reader, Scaling, acting_groups, full_key, leaves
from marl_envs.baselines.settings import Settings, setting
from marl_envs.baselines.trainer import Trainer

Rows = dict[Key, Tensor]
"""Tensors with the same first axis, by full key."""


@dataclass(kw_only=True)
class ReplaySettings(Settings):
    evaluations: int = 10
    eval_actions: str = "greedy"
    updates: int = setting(15, "updates after each batch", least=1)
    update_every: int | None = setting(None, "frames to play for each update, in place of --updates", least=1)
    batch_size: int = setting(128, "rows in an update: episodes in QMIX, and transitions in MADDPG", least=1)
    buffer_size: int = setting(100_000, "rows to keep for replay", least=1)
    buffer_gib: float = setting(2.0, "GiB that they may take; if they need more, fewer are kept", least=0)
    tau: float = setting(0.02, "how far the target networks follow in an update", least=0, most=1)
    anneal_lr: bool = setting(False, "let the learning rate fall to zero over the run")

    @staticmethod
    def default_options(id: str) -> dict[str, Any]:
        return {name: value for name, value in Settings.default_options(id).items() if name != "n_agents"}


class Buffer:
    """Keeps the latest `size` rows, or as many as fit in `gib` GiB."""

    def __init__(self, size: int, gib: float, device: str) -> None:
        self.size, self.gib, self.device = size, gib, device
        self.rows: Rows = {}
        self.length = self.cursor = 0

    def extend(self, rows: Rows) -> None:
        if not self.rows:
            self._allocate(rows, least=1)
        count = min(_count(rows), self.size)
        places = (self.cursor + torch.arange(count, device=self.device)) % self.size
        for key, kept in self.rows.items():
            kept[places] = rows[key][-count:].to(kept)
        self.cursor, self.length = (self.cursor + count) % self.size, min(self.length + count, self.size)

    def draw(self, updates: int, batch_size: int) -> tuple[Tensor, ...]:
        """Return the indices of a minibatch for each update."""
        return torch.randint(self.length, (updates, batch_size)).to(self.device).unbind()

    def state_dict(self) -> dict[str, Any]:
        # A view would be saved with all the storage behind it.
        return {"rows": {key: kept[: self.length].clone() for key, kept in self.rows.items()}, "cursor": self.cursor}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.rows, self.length, self.cursor = {}, 0, 0
        if rows := state["rows"]:
            self._allocate(rows, least=_count(rows))
            self.extend(rows)
            self.cursor = state["cursor"] % self.size

    def _allocate(self, like: Rows, least: int) -> None:
        fit = max(self.gib * 2**30 // sum(each[0].nbytes for each in like.values()), least)
        if fit < self.size:
            self.size = int(fit)
            print(f"The replay buffer keeps {self.size:,} rows, to stay within --buffer-gib {self.gib:g}.")
        self.rows = {key: each.new_empty(self.size, *each.shape[1:], device=self.device) for key, each in like.items()}


def _count(rows: Rows) -> int:
    return len(next(iter(rows.values())))


def the_group(env: me.EnvBase, algorithm: str, kinds: Any, wanted: str) -> tuple[Key, Any]:
    """Return the env's one group and the spec of its action, which must be one of `kinds`. Refuse any other env."""
    groups, actions = acting_groups(env), leaves(env.action_spec, ())
    spec = actions.get((*groups[0], "action"))
    if len(groups) > 1 or not groups[0] or env.action_spec[groups[0]].ndim != 2 or not isinstance(spec, kinds):
        found = ", ".join(f"{key} is {type(each).__name__}{list(each.shape[1:])}" for key, each in actions.items())
        raise ValueError(
            f"{algorithm} needs one group of agents whose action is {wanted}, and not a dict, but {found}. "
            "mappo takes any groups and actions."
        )
    return groups[0], spec


def read(batch: TensorDictBase, *keys: Key) -> Rows:
    """Return the tensors at or under those of `keys` that `batch` has."""
    chosen = batch.select(*keys, strict=False)
    return {full_key(key): value for key, value in chosen.items(include_nested=True, leaves_only=True)}


class OffPolicy(Trainer):
    """Stores each batch, and then makes updates on rows that are drawn from all that it has stored."""

    def __init__(self, env: me.EnvBase, settings: ReplaySettings, compiles: bool = True) -> None:
        super().__init__(env, settings)
        scalings = {id(each): each for each in self.policy.modules() if isinstance(each, Scaling)}
        self.target = copy.deepcopy(self.policy, scalings).requires_grad_(False)  # Both scale their inputs alike.
        self.optimizer = torch.optim.Adam(self.policy.parameters(), settings.lr, fused=True)
        self.buffer = Buffer(settings.buffer_size, settings.buffer_gib, settings.device)
        self.parts = {"target": self.target, "optimizer": self.optimizer, "buffer": self.buffer}
        if compiles and self.settings.compile:
            self.updates = [learn.CompiledUpdate(self.update, bfloat16=settings.bfloat16)]

    def store(self, batch: TensorDictBase) -> int:
        """Add `batch` to the buffer and to the scaling of the inputs, and return its number of frames."""
        raise NotImplementedError

    def backward(self, rows: TensorDictBase) -> dict[str, Tensor]:
        """Give the policy's weights their gradients on a minibatch, and return the losses."""
        raise NotImplementedError

    def update(self, chosen: Tensor) -> dict[str, Tensor]:
        rows = {key: kept.index_select(0, chosen) for key, kept in self.buffer.rows.items()}
        losses = self.backward(TensorDict(rows, chosen.shape))
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            for old, new in zip(self.target.parameters(), self.policy.parameters(), strict=True):
                old.lerp_(new, self.settings.tau)
        return {name: loss.detach() for name, loss in losses.items()}

    def learn(self, batch: TensorDictBase, progress: float) -> dict[str, float]:
        settings, frames = self.settings, self.store(batch)
        count, played = settings.updates, self.collector.frames
        if settings.update_every:
            count = played // settings.update_every - (played - frames) // settings.update_every
        self.optimizer.param_groups[0]["lr"] = settings.lr * (1 - progress * settings.anneal_lr)
        minibatches = self.buffer.draw(count, settings.batch_size)
        losses = self.updates[0](minibatches) if self.updates else [self.update(chosen) for chosen in minibatches]
        return {name: loss.item() for name, loss in losses[-1].items()} if losses and settings.tensorboard else {}


class Flat(Reader):
    """Reads as the scripts of version 0.1.0 did, for the runs that they began: every number as it is, in one row."""

    def __init__(self, specs: me.Composite, keys: list[Key], ndim: int, settings: Settings) -> None:
        super().__init__(specs, keys, ndim, settings)
        self.width = sum(shape.numel() for shape in self.shapes.values())

    def __call__(self, data: TensorDictBase) -> list[Tensor]:
        (key,), ndim = self.shapes, data.ndim + self.axes
        return [self._read(data, key, ndim).flatten(ndim).float()]


def upgraded(saved: dict[str, Any]) -> tuple[dict[str, Any], Rows]:
    """Give a checkpoint of version 0.1.0 a "policy" and today's options. Return it, and the rows of its buffer."""
    settings, storage = saved["settings"], saved["buffer"]["_storage"]
    texts = dict(option.split("=", 1) for option in settings["options"])
    options = me.parse_options(settings["env"], texts) if texts else {}
    settings["options"] = ReplaySettings.default_options(settings["env"]) | options
    weights = saved["collector"]["state"]["policy"]["weights"]
    saved["policy"] = {name.removeprefix("policy."): value for name, value in weights.items()}
    stored = storage["_storage"].items() if storage["_len"] else ()
    rows = {tuple(key.split(".")): each[: storage["_len"]] for key, each in stored if isinstance(each, Tensor)}
    saved["buffer"] = {"rows": {}, "cursor": saved["buffer"]["_writer"]["_cursor"]}
    return saved, rows
