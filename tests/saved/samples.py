"""The things whose saved state is committed here, in a folder for each format version.

`python -m tests.saved.samples` writes the samples that the current version lacks. Never rewrite one, nor change what
these builders build: the files stand for users' checkpoints.
"""

from pathlib import Path

import torch

import marl_envs as me
from marl_envs.saving import FORMAT_VERSION

FOLDER = Path(__file__).parent


class Walk(me.EnvBase):
    """Two agents take noisy steps along a line, and respawn when they leave it. An episode has five steps."""

    def __init__(self):
        super().__init__(batch_size=[2])

        def grouped(**leaves):
            return me.Composite({"agents": me.Composite(leaves, shape=(2, 2))}, shape=(2,))

        self.observation_spec = grouped(observation=me.Unbounded((2, 2, 1)))
        self.action_spec = grouped(action=me.Categorical(3, (2, 2)))
        self.reward_spec = grouped(reward=me.Unbounded((2, 2, 1)))
        self.done_spec = grouped(terminated=me.Binary((2, 2, 1)))
        self.done_spec["truncated"] = me.Binary((2, 1))
        self.place, self.clock = torch.zeros(2, 2, 1), torch.zeros(2, 1)

    def _reset(self, tensordict):
        self.place = self.place.masked_fill(tensordict["agents", "_reset"], 0)
        self.clock = self.clock.masked_fill(tensordict["_reset"], 0)
        return {("agents", "observation"): self.place}

    def _step(self, tensordict):
        noise = torch.randint(4, (2, 2, 1), generator=self.rng) / 4
        self.place, self.clock = self.place + tensordict["agents", "action"][..., None] - 1 + noise, self.clock + 1
        agents = {"observation": self.place, "reward": self.place, "terminated": self.place.abs() > 2}
        return {"agents": agents, "truncated": self.clock >= 5}

    def _state_dict(self):
        return {"place": self.place, "clock": self.clock}

    def _load_state_dict(self, state):
        self.place, self.clock = state["place"], state["clock"]


class Wanderer(torch.nn.Module):
    """A random policy with a weight and memory."""

    def __init__(self, seed):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(seed + 0.5))

    def forward(self, td):
        seen = td["agents", "observation"]
        td["next", "agents", "memory"] = self.gain * seen + td.get(("agents", "memory"), 0)
        return td.set(("agents", "action"), torch.randint(3, td["agents"].shape))


def seeded(env, seed):
    env.set_seed(seed)
    return env


def transformed(seed):
    transforms = me.StepCounter(4), me.RewardSum(), me.ObservationNorm(), me.RewardNorm(), me.FrameStack(2)
    return seeded(me.TransformedEnv(me.SerialEnv(2, Walk), *transforms), seed)


BUILDERS = {
    "env": lambda seed: seeded(Walk(), seed),
    "runner_with_transforms": transformed,
    # A game of whole numbers replays on any processor.
    "pettingzoo": lambda seed: me.make("pettingzoo:classic/tictactoe", seed=seed),
    "vmas": lambda seed: me.make("vmas:navigation", num_envs=2, n_agents=2, max_steps=5, seed=seed),
    "collector": lambda seed: me.Collector(seeded(Walk(), seed), Wanderer(seed), frames_per_batch=6),
    "multi_sync_collector": lambda seed: me.MultiSyncCollector(
        [Walk] * 2, Wanderer(seed), frames_per_batch=12, seed=seed
    ),
}


def play_on(subject):
    """Play from where `subject` is to beyond the end of its episodes, and return the frames' tensors by key."""
    if isinstance(subject, me.EnvBase):
        frames = subject.rollout(8, auto_reset=False, break_when_any_done=False)
    else:
        frames = torch.cat([next(subject), next(subject)], -1)
    return {key: value.clone() for key, value in frames.items(True, True)}


def write_missing():
    folder = FOLDER / f"version_{FORMAT_VERSION}"
    folder.mkdir(exist_ok=True)
    for name, build in BUILDERS.items():
        if not (folder / f"{name}.pt").exists():
            with build(0) as subject:
                subject.rollout(3) if isinstance(subject, me.EnvBase) else next(subject)
                torch.save({"state": subject.state_dict(), "then": play_on(subject)}, folder / f"{name}.pt")


if __name__ == "__main__":
    from tests.saved import samples  # Under this name, as the test has them.

    samples.write_missing()
