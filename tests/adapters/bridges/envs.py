"""Envs for the bridges: one with every kind of spec, and a way to declare others in a line."""

import torch

import marl_envs as me


class Echo(me.EnvBase):
    """Draws whatever its specs declare, keeps its last input as `got`, and is truncated after `limit` steps.

    `nodes` gives the shape of each group after the batch, and each spec is given as for one env.
    """

    def __init__(self, observation, action, reward=None, *, nodes=None, extra=None, batch_size=(), limit=5, **options):
        super().__init__(batch_size, **options)

        def composite(leaves):
            spec = me.Composite()
            for node, shape in (nodes or {}).items():
                if any(key[: len(node)] == node for key in leaves):
                    spec[node] = me.Composite(shape=shape)
            return spec.update(leaves).expand(self.batch_size)

        self.observation_spec, self.action_spec = composite(observation), composite(action)
        self.reward_spec, self.input_spec = composite(reward or {}), composite(extra or {})
        self.done_spec = me.Composite(truncated=me.Binary((1,))).expand(self.batch_size)
        self.limit, self.clock = limit, torch.zeros(*batch_size, 1)

    def draw(self, spec):
        drawn = {key: leaf.rand(generator=self.rng) for key, leaf in spec.leaves().items()}
        for key, value in drawn.items():
            if "action_mask" in key:
                value.view(-1, value.shape[-1])[:, ::2] = True  # Some choice of each part is legal.
        return drawn

    def _reset(self, tensordict):
        self.clock = self.clock.masked_fill(tensordict["_reset"], 0)
        self.shown = self.draw(self.observation_spec)
        return self.shown

    def _step(self, tensordict):
        self.got, self.clock = tensordict, self.clock + 1
        self.shown = self.draw(self.observation_spec) | self.draw(self.reward_spec)
        return self.shown | {("truncated",): self.clock >= self.limit}


def zoo(batch_size=()):
    """A team of two groups and a lone group, with every kind of spec, nested actions, masks, info and a state."""
    scouts, tanks, blue = ("red", "scouts"), ("red", "tanks"), ("blue",)
    observation = {
        (*scouts, "observation", "image"): me.Bounded(0, 255, (2, 3, 3), torch.uint8),
        (*scouts, "observation", "cell"): me.Categorical(7, (2,)),
        (*scouts, "observation", "pair", "0"): me.Binary((2, 4), torch.int8),
        (*scouts, "observation", "pair", "1"): me.Unbounded((2,), torch.float64),
        (*scouts, "observation", "kind"): me.OneHot(3, (2, 3)),
        (*scouts, "observation", "seen"): me.Binary((2, 2)),
        (*scouts, "action_mask"): me.Binary((2, 5)),
        (*scouts, "info", "kills"): me.Unbounded((2,), torch.int64),
        (*tanks, "observation"): me.Unbounded((1, 3)),
        (*tanks, "action_mask"): me.Binary((1, 4)),
        (*blue, "observation"): me.MultiCategorical([2, 9], (3, 2)),
        (*blue, "action_mask", "move"): me.Binary((3, 3)),
        ("state",): me.Bounded(-1, 1, (6,)),
        ("info", "kills"): me.Bounded(0, 9, (), torch.int32),
    }
    action = {
        (*scouts, "action"): me.MultiCategorical([2, 3], (2, 2)),
        (*tanks, "action"): me.OneHot(4, (1, 4)),
        (*blue, "action", "move"): me.Categorical(3, (3,)),
        (*blue, "action", "aim"): me.Bounded(torch.tensor([[1.0], [2.0], [3.0]]), 4, (3, 2)),
        (*blue, "action", "fire"): me.Binary((3, 2)),
    }
    reward = {
        ("red", "reward"): me.Unbounded((1,)),
        (*tanks, "reward"): me.Unbounded((1, 1)),
        (*blue, "reward"): me.Unbounded((3, 1)),
    }
    return Echo(observation, action, reward, nodes={scouts: (2,), tanks: (1,), blue: (3,)}, batch_size=batch_size)


class Walk(me.EnvBase):
    """A single agent whose position, the sum of its actions, lives in the TensorDict alone. It ends at 3."""

    def __init__(self, batch_size=()):
        super().__init__(batch_size, batch_locked=False)
        self.observation_spec = me.Unbounded((*batch_size, 1))
        self.action_spec = me.Categorical(2, batch_size)
        self.reward_spec = me.Unbounded((*batch_size, 1))
        self.done_spec = me.Binary((*batch_size, 1))

    def _reset(self, tensordict):
        return {"observation": torch.zeros(*tensordict.shape, 1)}

    def _step(self, tensordict):
        position = tensordict["observation"] + tensordict["action"][..., None]
        return {"observation": position, "reward": -position, "done": position >= 3}


class EndFirstAgent(me.Transform):
    """Sets one flag of the first agent on every step, though the env declares none for it."""

    def __init__(self, group, flag):
        self.key = (*group, flag)

    def on_step(self, td):
        td[self.key] = td[self.key].index_fill(-2, torch.tensor(0), True)
