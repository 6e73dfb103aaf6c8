"""A tiny game in every kind of space, reward and end. Each agent is shown one bit, and must act on it."""

import math

import torch
from tensordict import TensorDict

import marl_envs as me


def _half_lit(bit, *sides, channels=()):
    """A picture whose left or right half is 1."""
    right = torch.arange(sides[1]) >= sides[1] // 2
    lit = (right == bit[..., None, None]).expand(*bit.shape, *sides)
    return lit[..., None].expand(*lit.shape, *channels) if channels else lit


def _beside_a_loud_channel(bit, side):
    lit = _half_lit(bit, side, side).float()
    return torch.stack([lit, torch.full_like(lit, 10_000)], -1)


# The spec for agents of a shape, and how it shows their bits.
OBSERVATIONS = {
    "vector": (lambda s: me.Bounded(0, 1, (*s, 1)), lambda bit: bit[..., None].float()),
    "blank": (lambda s: me.Unbounded((*s, 1)), lambda bit: torch.ones(*bit.shape, 1)),  # Its bit is its index.
    "thousands": (lambda s: me.Unbounded((*s, 1)), lambda bit: 5000 + 1000.0 * bit[..., None]),
    "millionths": (lambda s: me.Unbounded((*s, 1)), lambda bit: 1e-6 * bit[..., None]),
    "bytes": (lambda s: me.Bounded(0, 1, (*s, 1), torch.uint8), lambda bit: bit[..., None].byte()),
    "index": (lambda s: me.Categorical(3, s), lambda bit: 2 * bit),
    "dict": (
        lambda s: me.Composite(bit=me.Binary((*s, 1)), blank=me.Unbounded((*s, 2, 2)), shape=s),
        lambda bit: TensorDict(bit=bit[..., None].bool(), blank=torch.ones(*bit.shape, 2, 2), batch_size=bit.shape),
    ),
    "grid": (lambda s: me.Bounded(0, 1, (*s, 9, 8), torch.uint8), lambda bit: _half_lit(bit, 9, 8).byte()),
    "heat_map": (
        lambda s: me.Unbounded((*s, 2, 8, 8)),
        lambda bit: 1e4 * _beside_a_loud_channel(bit, 8).movedim(-1, -3),
    ),
    "mixed_channels": (
        lambda s: me.Bounded(0, [1, 10_000], (*s, 12, 12, 2)),
        lambda bit: _beside_a_loud_channel(bit, 12),
    ),
    "picture": (
        lambda s: me.Bounded(0, 255, (*s, 20, 16, 3), torch.uint8),
        lambda bit: 255 * _half_lit(bit, 20, 16, channels=[3]).byte(),
    ),
}

# The spec, the bit that an action stands for, and its mask.
ACTIONS = {
    "choice": (lambda s: me.Categorical(2, s), lambda a: a, None),
    "masked_choice": (lambda s: me.Categorical(4, s), lambda a: a // 2, [False, True, False, True]),
    "one_hot": (lambda s: me.OneHot(2, (*s, 2)), lambda a: a[..., 1].long(), None),
    "dials": (lambda s: me.MultiCategorical([3, 2], (*s, 2)), lambda a: a[..., 1], [False, True, False, True, True]),
    "bits": (
        lambda s: me.Binary((*s, 3)),
        lambda a: a[..., 0].long(),
        [[True, True], [True, False], [False, True]],
    ),
    "box": (lambda s: me.Bounded(-1, 1, (*s, 1)), lambda a: (a[..., 0] + 1) / 2, None),
    "10_to_30": (lambda s: me.Bounded(10, 30, (*s, 1)), lambda a: (a[..., 0] - 10) / 20, None),
    "one_fixed": (lambda s: me.Bounded([0, 2], [1, 2], (*s, 2)), lambda a: a[..., 0], None),
    "above_10": (lambda s: me.Bounded(10, math.inf, (*s, 1)), lambda a: (a[..., 0] - 10).clamp(max=1), None),
    "whole": (lambda s: me.Bounded(4, 5, (*s, 1), torch.int64), lambda a: a[..., 0] - 4, None),
    "dict": (
        lambda s: me.Composite(pick=me.Categorical(2, s), push=me.Bounded(0, 1, (*s, 1)), shape=s),
        lambda a: a["pick"],
        None,
    ),
}


class Puzzle(me.EnvBase):
    """An agent earns up to 1 for playing its bit, and chance earns 0.5. Its info `right` is that score.

    Args:
        reward: "own"; the "team"'s mean, at the root; "both", where the own reward is 0; or a "vector".
        end: "terminated" or "truncated" after one step; "turns", a step for each agent; "respawn", with a life for each
            of two steps; or "leaving", where agent 0 leaves by a right move, and four steps on is paid 5 in place of 1.
        groups: the number of groups. With 0 it is a single-agent env.
        state: a factor on a `state` that holds the bits, or 0 for none.
    """

    def __init__(
        self,
        num_envs,
        observation="vector",
        action="choice",
        reward="own",
        end="terminated",
        groups=1,
        agents=2,
        state=0,
    ):
        super().__init__(batch_size=[num_envs], respawn=end == "respawn")
        self.seen, self.played, self.reward, self.end, self.unit = observation, action, reward, end, state
        self.groups = [("red",), ("blue",)] if groups == 2 else [("agents",)] if groups else [()]
        self.shape = shape = (num_envs, agents) if groups else (num_envs,)
        for group in self.groups:
            for specs in (self.observation_spec, self.action_spec, self.done_spec) if group else ():
                specs[group] = me.Composite(shape=shape)
            self.observation_spec[*group, "observation"] = OBSERVATIONS[observation][0](shape)
            self.observation_spec[*group, "info"] = me.Composite(right=me.Unbounded((*shape, 1)), shape=shape)
            self.action_spec[*group, "action"] = ACTIONS[action][0](shape)
            self.done_spec[*group, "terminated"] = me.Binary((*shape, 1))
            if (legal := ACTIONS[action][2]) is not None:
                self.observation_spec[*group, "action_mask"] = me.Binary((*shape, *torch.tensor(legal).shape))
            if end == "turns":
                self.observation_spec[*group, "mask"] = me.Binary(shape)
            if reward != "team":
                if group:
                    self.reward_spec[group] = me.Composite(shape=shape)
                self.reward_spec[*group, "reward"] = me.Unbounded((*shape, 1 + (reward == "vector")))
        if reward in ("team", "both"):
            self.reward_spec["reward"] = me.Unbounded((num_envs, 1))
        if state:
            self.observation_spec["state"] = me.Unbounded((num_envs, len(self.groups) * math.prod(shape[1:])))
        self.done_spec["terminated"], self.done_spec["truncated"] = me.Binary((num_envs, 1)), me.Binary((num_envs, 1))
        self.bits = torch.zeros((len(self.groups), *shape), dtype=torch.int64)
        self.right, self.clock = self.bits.float(), torch.zeros((num_envs, 1), dtype=torch.int64)

    def _reset(self, tensordict):
        born = torch.stack([tensordict[*group, "_reset"].view(self.shape) for group in self.groups])
        self.bits = torch.randint(2, born.shape, generator=self.rng).where(born, self.bits)
        if self.seen == "blank":
            self.bits = (torch.arange(born.shape[-1]) % 2).expand_as(born)
        self.right, self.clock = self.right.masked_fill(born, 0), self.clock.masked_fill(tensordict["_reset"], 0)
        return self._observe()

    def _step(self, tensordict):
        answers = []
        for group in self.groups:
            action, (_, meaning, legal) = tensordict[*group, "action"], ACTIONS[self.played]
            assert legal is None or _is_legal(self.played, action, torch.tensor(legal)), "An illegal action was played."
            answers.append(meaning(action).float())
        counts = self._turn() if self.end == "turns" else (self.clock == 0) if self.end == "leaving" else True
        counts = torch.as_tensor(counts)
        self.right = (1 - (torch.stack(answers) - self.bits).abs()).where(counts, self.right)
        self.clock = self.clock + 1
        over = self.clock >= {"turns": self.shape[-1], "respawn": 2, "leaving": 4}.get(self.end, 1)
        paid, ended = self.right * counts, torch.full_like(self.right, self.end == "respawn", dtype=torch.bool)
        if self.end == "leaving":
            ended = (self.right > 0.5) & (torch.arange(self.shape[-1]) == 0)
            paid = (1.0 + 4 * ended) * over
            self.right = self.right[..., :1].expand_as(self.right)  # The others have no say.

        out = self._observe().set("truncated" if self.end in ("truncated", "respawn") else "terminated", over)
        for group, own, left in zip(self.groups, paid.unsqueeze(-1), ended, strict=True):
            if group:
                out[*group, "terminated"] = left.unsqueeze(-1)
            if self.reward != "team":
                out[*group, "reward"] = own * (self.reward != "both") * torch.ones(1 + (self.reward == "vector"))
        if self.reward in ("team", "both"):
            out["reward"] = paid.movedim(0, 1).flatten(1).mean(1, keepdim=True)
        return out

    def _turn(self):
        return self.clock % self.shape[-1] == torch.arange(self.shape[-1])

    def _observe(self):
        out = self.observation_spec.zero().update(self.done_spec.zero().select("terminated", "truncated"))
        for group, bit, right in zip(self.groups, self.bits, self.right, strict=True):
            out[*group, "observation"] = OBSERVATIONS[self.seen][1](bit)
            out[*group, "info", "right"] = right.unsqueeze(-1)
            if (legal := ACTIONS[self.played][2]) is not None:
                out[*group, "action_mask"][:] = torch.tensor(legal)
            if self.end == "turns":
                out[*group, "mask"] = self._turn()
        if self.unit:
            out["state"] = self.unit * self.bits.movedim(0, 1).flatten(1).float()
        return out

    def _state_dict(self):
        return {"bits": self.bits, "right": self.right, "clock": self.clock}

    def _load_state_dict(self, state):
        self.bits, self.right, self.clock = state["bits"], state["right"], state["clock"]


def _is_legal(kind, action, legal):
    if kind == "bits":
        return legal[torch.arange(3), action.long()].all()
    return legal[action + torch.tensor([0, 3]) if kind == "dials" else action].all()


def puzzle(num_envs, stack=0, **options):
    env = Puzzle(num_envs, **options)
    return me.TransformedEnv(env, me.FrameStack(stack)) if stack else env


PUZZLE = f"{__file__}:puzzle"
