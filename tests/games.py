"""Scripted PettingZoo games whose every number can be worked out beforehand."""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv


class ScriptedGame(ParallelEnv):
    """A parallel game whose observation is its clock, in one array that it overwrites.

    Args:
        length: steps in an episode.
        agents: a number (for `agent_0`, `agent_1`...) or a list of names.
        end: the cause given to everyone left at `length`: "truncated" or "terminated".
        start: the clock's value after a reset. The other arguments count steps from 0 whatever it is.
        deaths: {agent: the step on which it terminates}.
        joins: {agent: the step on which it first appears}.
        returns: {agent: the step on which it comes back from the dead}.
        masks: "observation" or "info", for an action mask whose one legal action is `steps % 3`.
            An illegal action then raises.
        noise: adds a seeded draw from [0, 1) as the observation's second entry.
        state: whether there is a `state()`: the clock and the number of agents left.
        info: a function from (agent, steps) to its info.
        reward: what everyone who acted is paid on each step.

    `received` lists the action dicts of this episode.
    """

    metadata = {"name": "scripted", "render_modes": ["rgb_array"]}

    def __init__(
        self,
        length=4,
        agents=2,
        *,
        end="truncated",
        start=0,
        deaths=None,
        joins=None,
        returns=None,
        masks=None,
        noise=False,
        state=False,
        info=None,
        reward=1.0,
        render_mode=None,
    ):
        self.possible_agents = [f"agent_{i}" for i in range(agents)] if isinstance(agents, int) else list(agents)
        self.length, self.end, self.start, self.reward = length, end, start, reward
        self.deaths, self.joins, self.returns = deaths or {}, joins or {}, returns or {}
        self.masks, self.noise, self.info, self.render_mode = masks, noise, info, render_mode
        self.buffer = np.zeros(2 if noise else 1, np.float32)
        self.rng = np.random.default_rng()
        self.closed = False
        if state:
            self.state_space = spaces.Box(0, np.inf, (2,), np.float32)

    def observation_space(self, agent):
        clock = spaces.Box(0, np.inf, self.buffer.shape, np.float32)
        if self.masks == "observation":
            return spaces.Dict(observation=clock, action_mask=spaces.Box(0, 1, (3,), np.int8))
        return clock

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.steps, self.received, self.options = 0, [], options
        self.agents = [agent for agent in self.possible_agents if agent not in self.joins]
        return self._look(self.agents)

    def step(self, actions):
        if set(actions) != set(self.agents):
            raise KeyError(f"actions came for {list(actions)}, but the agents are {self.agents}")
        if self.masks and any(action != self.steps % 3 for action in actions.values()):
            raise ValueError(f"illegal action in {actions} at step {self.steps}")
        self.received.append(dict(actions))
        self.steps += 1
        arrivals = [agent for agent, step in (*self.joins.items(), *self.returns.items()) if step == self.steps]
        present = self.agents + arrivals
        dying = {agent for agent in present if self.deaths.get(agent) == self.steps}
        over = self.steps >= self.length
        terminations = {agent: agent in dying or (over and self.end == "terminated") for agent in present}
        truncations = {agent: agent not in dying and over and self.end == "truncated" for agent in present}
        rewards = {agent: self.reward if agent in actions else 0.0 for agent in present}
        self.agents = [agent for agent in present if not (terminations[agent] or truncations[agent])]
        observations, infos = self._look(present)
        return observations, rewards, terminations, truncations, infos

    def _look(self, agents):
        self.buffer[0] = self.start + self.steps
        if self.noise:
            self.buffer[1] = self.rng.random()
        legal = np.eye(3, dtype=np.int8)[self.steps % 3]
        seen = {"observation": self.buffer, "action_mask": legal} if self.masks == "observation" else self.buffer
        infos = {agent: dict(self.info(agent, self.steps)) if self.info else {} for agent in agents}
        if self.masks == "info":
            infos = {agent: {**info, "action_mask": legal} for agent, info in infos.items()}
        return dict.fromkeys(agents, seen), infos

    def state(self):
        if not hasattr(self, "state_space"):
            raise NotImplementedError
        return np.array([self.start + self.steps, len(self.agents)], np.float32)

    def render(self):
        """An 8 by 12 picture filled with the clock."""
        return np.full((8, 12, 3), self.start + self.steps, np.uint8) if self.render_mode == "rgb_array" else None

    def close(self):
        self.closed = True


class ScriptedTurns(AECEnv):
    """A turn-based game of `length` moves, taken in rotation. The observation is the number of moves made.

    Each move pays the mover 1 and every other live agent 10. `deaths`, `joins` and `returns` map an agent to a move,
    as in `ScriptedGame`. With `masks`, the mover's info holds a mask whose one legal action is `moves % 3`. A finished
    agent takes its empty turn at once, or with `dead_first=False` when the rotation reaches it.
    """

    metadata = {"name": "scripted_turns"}

    def __init__(self, length=6, agents=2, *, deaths=None, joins=None, returns=None, masks=False, dead_first=True):
        self.possible_agents = [f"player_{i}" for i in range(agents)]
        self.length, self.masks, self.dead_first = length, masks, dead_first
        self.deaths, self.joins, self.returns = deaths or {}, joins or {}, returns or {}

    def observation_space(self, agent):
        return spaces.Box(0, np.inf, (1,), np.float32)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.array([self.moves], np.float32)

    def reset(self, seed=None, options=None):
        self.moves, self.received, self.agents = 0, [], []
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations, self.infos = {}, {}, {}, {}, {}
        for agent in self.possible_agents:
            if agent not in self.joins:
                self._add(agent)
        self.turn = self.possible_agents[-1]
        self._select()

    def step(self, action):
        mover = self.agent_selection
        self.received.append((mover, action))
        if self._finished(mover):
            self._was_dead_step(action)
            return self._select()
        if self.masks and action != self.moves % 3:
            raise ValueError(f"illegal action {action} at move {self.moves}")
        self.moves += 1
        self.turn = mover
        self._cumulative_rewards[mover] = 0
        for agent in self.agents:
            self.rewards[agent] = 0 if self._finished(agent) else 1 if agent == mover else 10
        self._accumulate_rewards()
        for agent, move in (*self.joins.items(), *self.returns.items()):
            if move == self.moves:
                self._add(agent)
        for agent in self.agents:
            self.terminations[agent] |= self.deaths.get(agent) == self.moves
            self.truncations[agent] = self.moves >= self.length and not self.terminations[agent]
        self._select()

    def _finished(self, agent):
        return self.terminations[agent] or self.truncations[agent]

    def _add(self, agent):
        self.agents.append(agent)
        self.rewards[agent] = self._cumulative_rewards[agent] = 0
        self.terminations[agent] = self.truncations[agent] = False

    def _select(self):
        after = self.possible_agents.index(self.turn) + 1
        order = [agent for agent in self.possible_agents[after:] + self.possible_agents[:after] if agent in self.agents]
        if self.dead_first:
            order.sort(key=lambda agent: not self._finished(agent))
        self.infos = {agent: {} for agent in self.agents}
        if order:
            self.agent_selection = order[0]
            if self.masks:
                self.infos[order[0]]["action_mask"] = np.eye(3, dtype=np.int8)[self.moves % 3]
