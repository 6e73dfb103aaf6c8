"""Games as people write them, each with one convention or fault."""

import itertools
import threading
import time
from collections import deque

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv

from tests.games import ScriptedGame, ScriptedTurns

CLOCK = spaces.Box(0, np.inf, (1,), np.float32)


class Team(gymnasium.Env):
    """A Gym game of two agents and three steps, whose `ending(clock)` gives all that follows the observations."""

    def __init__(self, ending, keyed=False, n_agents=None):
        self.ending, self.keyed, self.n_agents = ending, keyed, n_agents
        self.observation_space, self.action_space = (
            spaces.Dict(a=space, b=space) if keyed else spaces.Tuple([space] * 2)
            for space in (CLOCK, spaces.Discrete(2))
        )

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return self.look(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.clock += 1
        return self.look(), *self.ending(self.clock)

    def look(self):
        seen = np.float32([self.clock])
        return {"a": seen, "b": seen} if self.keyed else (seen, seen)


class InTurns(Team):
    """As RLlib's turn-based games, it observes only the next mover, and pays whoever moved."""

    def __init__(self):
        super().__init__(None, keyed=True)

    def step(self, action):
        self.clock += 1
        return self.look(), dict.fromkeys(action, 1), {"__all__": self.clock == 3}, {"__all__": False}, {}

    def look(self):
        return {"ab"[self.clock % 2]: np.float32([self.clock])}


class Solo(gymnasium.Env):
    """The same for one agent."""

    observation_space, action_space = CLOCK, spaces.Discrete(2)

    def __init__(self, ending, reward_space=None):
        self.ending, self.reward_space = ending, reward_space

    def reset(self, *, seed=None, options=None):
        self.clock = 0
        return np.float32([0]), {}

    def step(self, action):
        self.clock += 1
        return np.float32([self.clock]), *self.ending(self.clock)


class Bare(ParallelEnv):
    """A parallel game that declares no observation space, never empties `agents`, and names its agents 0 and 1."""

    metadata = {"name": "bare"}
    possible_agents = [0, 1]

    def __init__(self, ending):
        self.ending = ending

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.clock, self.agents = 0, [0, 1]
        return self.look(), {0: {}, 1: {}}

    def step(self, actions):
        self.clock += 1
        return self.look(), {0: 1.0, 1: 2.0}, *self.ending(self.clock)

    def look(self):
        return {agent: np.float32([self.clock]) for agent in self.agents}


class Old(Bare):
    """PettingZoo before 1.20: `seed()`, bare observations from `reset`."""

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        return super().reset()[0]


class Stately(ScriptedGame):
    def state(self):
        return {"clock": self.steps / 2 if self.steps else 0, "map": {"cells": np.uint8([self.steps, 7])}, "name": "x"}


class Objectives(ScriptedGame):
    def reward_space(self, agent):
        return spaces.Box(-np.inf, np.inf, (3,))

    def step(self, actions):
        observations, rewards, *rest = super().step(actions)
        return observations, {agent: np.float32([1, 2, self.steps]) for agent in rewards}, *rest


class Stillborn(ScriptedGame):
    """A share of its starts has nobody in it."""

    def __init__(self, share):
        super().__init__(1, noise=True)
        self.share = share

    def reset(self, seed=None, options=None):
        start = super().reset(seed, options)
        if self.buffer[1] < self.share:
            self.agents = []
            return {}, {}
        return start


class Dealt(ScriptedTurns):
    """Half of its deals are won before the first move."""

    def reset(self, seed=None, options=None):
        super().reset()
        self.rng = self.rng if seed is None else np.random.default_rng(seed)
        self.terminations = dict.fromkeys(self.agents, self.rng.random() < 0.5)


class Owing(ScriptedTurns):
    """Pays 1 to the first player and 2 to the second for each of their three moves, in one of several ways."""

    def __init__(self, way):
        super().__init__(6)
        self.way = way

    def step(self, action):
        mover = self.agent_selection
        if self._finished(mover):
            return super().step(action)
        owed = dict(self._cumulative_rewards)
        super().step(action)
        amount, self.rewards = 1 + int(mover[-1]), dict.fromkeys(self.agents, 0)
        self.rewards[mover] = {"last": 0, "both": amount / 2, "nan": 0}.get(self.way, amount)
        owed[mover] = {"rewards": 0, "growing": owed[mover] + amount, "nan": np.nan}.get(self.way, amount)
        self._cumulative_rewards = owed


class Switches(ScriptedGame):
    """Takes three bits, of which the first must be 0 and the second 1."""

    def __init__(self, nested):
        bits = np.int8([0, 1, 2])
        super().__init__(3, info=lambda agent, steps: {"action_mask": {"bits": bits} if nested else bits})
        self.nested = nested

    def action_space(self, agent):
        bits = spaces.MultiBinary(3)
        return spaces.Dict(bits=bits, aim=spaces.Box(0, 1, (1,))) if self.nested else bits


class Tiring(ScriptedGame):
    """Its action's upper bound becomes `later` on the third step."""

    def __init__(self, later):
        super().__init__(5)
        self.later = later

    def action_space(self, agent):
        return spaces.Box(0, self.limit, (1,))

    def reset(self, seed=None, options=None):
        self.limit = 1.0
        return super().reset(seed, options)

    def step(self, actions):
        assert all(action <= self.limit for action in actions.values())
        self.limit = self.later if self.steps >= 2 else 1.0
        return super().step(actions)


def anneal(game):
    game.action_space = spaces.Box(0, 0.1, (1,))


class Annealed(Solo):
    """A function outside it narrows its actions, in an episode without an end."""

    def __init__(self):
        super().__init__(lambda clock: (0, False, False, {}))
        self.action_space = spaces.Box(0, 1, (1,))

    def step(self, action):
        anneal(self)
        return super().step(action)


class Levelled(ScriptedGame):
    def reset(self, seed=None, options=None):
        self.start = options["level"]
        return super().reset(seed, options)


class Slow(ScriptedGame):
    """Its code sleeps, so no trial episode is played in it."""

    def step(self, actions):
        time.sleep(0)
        return super().step(actions)


class Dataset(ScriptedGame):
    """Takes an entry at each reset, and shows it only in the last of three rewards."""

    def __init__(self):
        super().__init__(3, render_mode="rgb_array")

    def reset(self, seed=None, options=None):
        self.entry = self.take()
        return super().reset(seed, options)

    def step(self, actions):
        self.reward = float(self.entry) if self.steps == 2 else 0.0
        return super().step(actions)


class Counted(Dataset):
    taken = 0

    def take(self):
        self.taken += 1
        return self.taken - 1


class Slotted(Dataset):
    __slots__ = ("taken",)


class InAnInheritedSlot(Slotted):
    __slots__ = ()
    take = Counted.take

    def __init__(self):
        super().__init__()
        self.taken = 0


class InATensor(Dataset):
    def __init__(self):
        super().__init__()
        self.taken = torch.tensor(0)

    def take(self):
        self.taken += 1
        return self.taken.item() - 1


class Native(Counted):
    """Holds objects that cannot be copied."""

    def __init__(self):
        super().__init__()
        self.lock, self.handle = threading.Lock(), memoryview(b"")


class Iterated(Dataset):
    def __init__(self, entries):
        super().__init__()
        self.entries = entries

    def take(self):
        return next(self.entries)


class Lazy(Dataset):
    entries = None

    def take(self):
        if self.entries is None:
            self.entries = itertools.count()
        return next(self.entries)


class Queued(Iterated):
    def take(self):
        return (self.entries.popleft() if isinstance(self.entries, deque) else self.entries.pop())["entry"]


class Sliced(Iterated):
    def take(self):
        entry, self.entries = self.entries[0], self.entries[1:]
        return entry


class Tallied(Iterated):
    """Takes the first entry that is not yet among `entries`."""

    def take(self):
        entry = next(entry for entry in range(99) if entry not in self.entries)
        (self.entries.add if isinstance(self.entries, set) else self.entries.append)(entry)
        return entry


class OnItsLastStep(Native):
    """Moves on when an episode is finished, rather than at a reset."""

    def __init__(self):
        super().__init__()
        self.taken = 0

    def take(self):
        return self.taken

    def step(self, actions):
        self.taken += self.steps == 2
        return super().step(actions)


class Alternating(Dataset):
    def __init__(self):
        super().__init__()
        self.swapped = True

    def take(self):
        self.swapped = not self.swapped
        return self.swapped


class InItsClass(Dataset):
    taken = 0

    def take(self):
        InItsClass.taken += 1
        return InItsClass.taken - 1


taken = 0


def take_next():
    global taken
    taken += 1
    return taken - 1


class InItsModule(Dataset):
    def take(self):
        return take_next()


class Shuffled(Dataset):
    """Goes through four entries, in a new order each epoch."""

    def __init__(self):
        super().__init__()
        self.order, self.cursor, self.dice = [0, 1, 2, 3], 0, np.random.default_rng(0)

    def take(self):
        if self.cursor % 4 == 0:
            self.dice.shuffle(self.order)
        self.cursor += 1
        return self.order[(self.cursor - 1) % 4]


class CountingTeam(Team):
    """Pays each agent the number of its earlier resets."""

    def __init__(self):
        super().__init__(lambda clock: ([self.resets - 1] * 2, clock == 3, False, {}))
        self.resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=seed)


class Fragile(ScriptedGame):
    def state(self):
        return np.float32([self.agents.index("agent_1")])
