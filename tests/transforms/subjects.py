"""Envs with every shape of data that a transform may meet, and shorthands for reading rollouts."""

import torch

import marl_envs as me
from marl_envs_adapters import PettingZooEnv
from tests.games import ScriptedGame, ScriptedTurns

OBSERVATION, REWARD = ("agents", "observation"), ("agents", "reward")
SCOUTS, TANKS, BLUE = ("red", "scouts"), ("red", "tanks"), ("blue",)


class Teams(me.EnvBase):
    """Two red scouts with dict observations, a red tank with an image, and three blue agents with a vector.

    Everything is a function of the ages, so that copies agree whatever their seeds. Scouts and the tank respawn, and
    blue agents stay dead. Each agent sees its group's total age too, so a respawn changes what its teammates see.
    """

    def __init__(self, batch_size=(), limit=7, device=None):
        super().__init__(batch_size, device, respawn=["red", SCOUTS, TANKS])
        self.limit = torch.as_tensor(limit, device=self.device).expand(self.batch_size)[..., None]
        lives = {SCOUTS: [2, 5], TANKS: [3], BLUE: [1, 4, 99]}
        self.lives = {group: torch.tensor(each, device=self.device)[:, None] for group, each in lives.items()}
        self.ages = {}
        for group, each in lives.items():
            shape = (*self.batch_size, len(each))
            self.ages[group] = torch.zeros(*shape, 1, device=self.device)
            for spec in (self.observation_spec, self.action_spec, self.reward_spec, self.done_spec):
                spec[group] = me.Composite(shape=shape)
            self.action_spec[*group, "action"] = me.Bounded(-1, 1, (*shape, 2))
            self.reward_spec[*group, "reward"] = me.Unbounded((*shape, 1))
            self.done_spec[*group, "terminated"] = me.Binary((*shape, 1))
        batch = self.batch_size
        self.clock = torch.zeros(*batch, 1, device=self.device)
        self.observation_spec[*SCOUTS, "observation", "position"] = me.Bounded([1, 0], [99, 200], (*batch, 2, 2))
        self.observation_spec[*SCOUTS, "observation", "mode"] = me.Categorical(3, (*batch, 2))
        self.observation_spec[*TANKS, "observation"] = me.Bounded(0, 255, (*batch, 1, 2, 4, 3), torch.uint8)
        self.observation_spec[*BLUE, "observation"] = me.Bounded(1, 999, (*batch, 3, 2), torch.float64)
        self.done_spec["truncated"] = me.Binary((*batch, 1))
        self.done_spec["red", "terminated"] = me.Binary((*batch, 1))

    def _look(self):
        vectors = {
            group: torch.cat([age + 1, age.sum(-2, keepdim=True).expand_as(age) + self.limit[..., None]], -1)
            for group, age in self.ages.items()
        }
        pixels = torch.arange(24, device=self.device).reshape(2, 4, 3)
        return {
            (*SCOUTS, "observation", "position"): vectors[SCOUTS],
            (*SCOUTS, "observation", "mode"): self.ages[SCOUTS][..., 0].long() % 3,
            (*TANKS, "observation"): (160 + pixels * self.ages[TANKS][..., None, None]).to(torch.uint8),
            (*BLUE, "observation"): vectors[BLUE].double(),
        }

    def _reset(self, tensordict):
        self.ages = {group: age.masked_fill(tensordict[*group, "_reset"], 0) for group, age in self.ages.items()}
        self.clock = self.clock.masked_fill(tensordict["_reset"], 0)
        return self._look()

    def _step(self, tensordict):
        self.clock = self.clock + 1
        results = {("truncated",): self.clock >= self.limit, ("red", "terminated"): self.clock == 6}
        for group, lives in self.lives.items():
            age = self.ages[group] = self.ages[group] + 1
            results |= {(*group, "reward"): age * (age <= lives), (*group, "terminated"): age >= lives}
        return results | self._look()

    def _state_dict(self):
        return {"ages": self.ages, "clock": self.clock}

    def _load_state_dict(self, state):
        self.ages = {group: age.to(self.device) for group, age in state["ages"].items()}
        self.clock = state["clock"].to(self.device)


class Solo(me.EnvBase):
    """A single agent that sees `sights[t]` at time `t`, is paid 1, and has one continuous action, which it keeps."""

    def __init__(self, sights, spec=None):
        super().__init__()
        self.sights, self.time, self.received = torch.as_tensor(sights), 0, []
        self.observation_spec = spec or me.Unbounded(self.sights.shape[1:], self.sights.dtype)
        self.action_spec = me.Bounded([-1.0, 0.0], [1.0, 5.0])
        self.reward_spec, self.done_spec = me.Unbounded(1), me.Binary(1)

    def _reset(self, tensordict):
        self.time = 0
        return {"observation": self.sights[0]}

    def _step(self, tensordict):
        self.time += 1
        self.received.append(tensordict["action"].tolist())
        done = torch.tensor([self.time == len(self.sights) - 1])
        return {"observation": self.sights[self.time], "reward": torch.ones(1), "done": done}


def game(*args, **options):
    return PettingZooEnv(ScriptedGame(*args, **options))


def turns(*args, **options):
    return PettingZooEnv(ScriptedTurns(*args, **options))


def play(env, steps, *transforms):
    """Roll out through resets, with actions of zero."""
    env = me.TransformedEnv(env, *transforms) if transforms else env
    env.set_seed(0)
    return env.rollout(steps, still, break_when_any_done=False)


def still(td):
    """Leave every action at zero."""
    for key in [key for key in td.keys(True, True) if key[-1] == "mask"]:
        shape = td[key].shape
        td[*key[:-1], "action"] = torch.zeros(shape).long() if key[0] == "agents" else torch.zeros(*shape, 2)
    if "observation" in td.keys():  # noqa: SIM118 (a TensorDict iterates over its batch)
        td["action"] = torch.zeros(*td.batch_size, 2)
    return td


def of_agent(values, agent):
    """Return an unbatched rollout's values `[T, n, ...]` for one agent, as a list with no axes of size 1."""
    return values[:, agent].squeeze().tolist()
