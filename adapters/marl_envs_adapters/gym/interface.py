"""Shows a Gym game through PettingZoo's parallel interface, which the adapters know how to drive."""

from collections.abc import Mapping
from typing import Any

from marl_envs_adapters._games import conventions
from marl_envs_adapters._games.conventions import EVERYONE, ResetCall, Start, Step
from marl_envs_adapters._games.parallel import ParallelDriver
from marl_envs_adapters._games.quirks import beneath_autoreset, hidden_time_limit
from marl_envs_adapters._games.spaces import lowest, parse


class OneAgent:
    """A game that is played as a single agent."""

    shares_info = False
    """Whether there is one info for everyone, which goes to the root, rather than one for each agent."""
    pays_the_team = False
    """Whether there is one reward for everyone, which goes to the root."""

    def __init__(self, env: Any, name: str) -> None:
        self.env, self.name = beneath_autoreset(env), name
        self.unwrapped = getattr(env, "unwrapped", env)
        self.possible_agents = self.agents = ["agent"]
        self._reset_call, self._ran_out = ResetCall(self.env), hidden_time_limit(self.unwrapped)

    def observation_space(self, agent: Any) -> Any:
        return self.env.observation_space

    def action_space(self, agent: Any) -> Any:
        return self.env.action_space

    def reset(self, seed: int | None, options: dict[str, Any] | None = None) -> Start:
        observation, info = self._reset(seed, options)
        return Start({"agent": observation}, {"agent": info})

    def step(self, actions: dict[Any, Any]) -> Step:
        result = conventions.before_autoreset(self.env.step(actions["agent"]))
        return self._with_true_cause(conventions.read_single_step(result, "agent", self.name))

    def _reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, Any]:
        result = self._reset_call(seed, options)
        return conventions.read_gym_start(result, self.env.observation_space, self._reset_call.takes_seed)

    def _with_true_cause(self, step: Step) -> Step:
        if self._ran_out and all(step.terminations.values()) and self._ran_out(self.unwrapped):
            return step._replace(terminations={}, truncations=step.terminations)
        return step


class ManyAgents(OneAgent):
    """A game whose spaces are Tuples with an entry for each agent, or Dicts by agent."""

    shares_info = True
    speaks_to_each: bool | None = None
    """Whether the first step had a reward or a flag for each agent; None until the game has taken one."""
    is_presumed = False
    """Whether the game was taken for several agents by its spaces alone, as a trial step would have used an entry."""
    waiting: frozenset[Any] = frozenset()
    """The live agents that the last step did not observe, which is how RLlib's games take turns."""

    def __init__(self, env: Any, name: str) -> None:
        super().__init__(env, name)
        self._places = agent_places(env)
        if not self._places:
            raise ValueError(
                f"{name} is not multi-agent: its observation and action spaces would be Tuples of the same length, or "
                f"Dicts with the same keys, got {env.observation_space} and {env.action_space}."
            )
        self.possible_agents = self.agents = list(self._places)
        self._keyed = isinstance(_parts(env.action_space), Mapping)
        self._reward_size = conventions.declared_reward_size(env, self.agents[0])
        self.takes_live_agents = False

    def learn_from(self, tried: "ManyAgents") -> None:
        """Take over what a step has shown in a copy of this game."""
        self.speaks_to_each, self.takes_live_agents = tried.speaks_to_each, tried.takes_live_agents
        self.pays_the_team, self.shares_info = tried.pays_the_team, tried.shares_info

    def observation_space(self, agent: Any) -> Any:
        return _parts(self.env.observation_space)[self._places[agent]]

    def action_space(self, agent: Any) -> Any:
        return _parts(self.env.action_space)[self._places[agent]]

    def reset(self, seed: int | None, options: dict[str, Any] | None = None) -> Start:
        observations, info = self._reset(seed, options)
        observations = conventions.by_agent(observations, self.possible_agents, "observations", self.name)
        self.agents = [agent for agent in self.possible_agents if agent in observations]
        self.waiting = frozenset()
        self._note_info(info)
        return Start(observations, conventions.infos_by_agent(info, self.possible_agents, self.name))

    def step(self, actions: dict[Any, Any]) -> Step:
        everyone = self.possible_agents
        moves = {agent: actions[agent] for agent in actions if agent not in self.waiting} if self.waiting else actions
        result = conventions.before_autoreset(self.env.step(self._joint(moves)))
        if self.speaks_to_each is None:
            self.speaks_to_each = conventions.speaks_to_each(result, everyone)
            if self.is_presumed and not self.speaks_to_each:
                raise ValueError(
                    f"{self.name} has spaces for several agents, but gives one reward and one flag. "
                    "Pass multi_agent=False if it is one agent, or multi_agent=True."
                )
            self.pays_the_team = conventions.is_team_reward(result[1], len(everyone), self._reward_size)
            self.takes_live_agents = isinstance(result[2], Mapping) and EVERYONE in result[2]
            self._note_info(result[-1])
        elif self.pays_the_team and not conventions.is_team_reward(result[1], len(everyone), self._reward_size):
            raise ValueError(f"{self.name} paid one reward to the team at first, and now {result[1]!r:.80}.")
        step = conventions.read_step(result, everyone, self.name, team_size=self._reward_size)
        if self._keyed:
            joined = {*self.agents, *step.observations}
            self.agents = [agent for agent in everyone if agent in joined]
            step = step._replace(rewards=dict.fromkeys(actions, 0) | dict(step.rewards))
            if self.takes_live_agents:
                step = self._with_waiting_agents(step, actions.keys() - step.observations.keys())
        return self._with_true_cause(step)

    def _with_waiting_agents(self, step: Step, unobserved: set[Any]) -> Step:
        self.waiting = frozenset(a for a in unobserved if not (step.terminations.get(a) or step.truncations.get(a)))
        blanks = {agent: lowest(parse(self.observation_space(agent), "")) for agent in self.waiting}
        return step._replace(observations={**step.observations, **blanks})

    def _joint(self, actions: dict[Any, Any]) -> Any:
        """Return an action for every agent, ended or not. An RLlib game ("__all__") gets only those of live agents."""
        if len(actions) < len(self.possible_agents):
            sent = _Idle(self)
            sent.update(actions)
            if self.takes_live_agents:
                return sent
            actions = sent
        joint = {agent: actions[agent] for agent in self.possible_agents}
        return joint if self._keyed else tuple(joint.values())

    def _note_info(self, info: Any) -> None:
        if info:
            self.shares_info = isinstance(info, Mapping) and info.keys().isdisjoint(self.possible_agents)


class ManyAgentsDriver(ParallelDriver):
    """Drives `ManyAgents`, and marks as acting only those who are not waiting."""

    def _play_round(self) -> bool:
        waited = self.game.waiting
        changed = super()._play_round()
        if (waited or self.game.waiting) and not self.is_over():
            for row in self._live:
                row.acts[0] = row.agent not in self.game.waiting
        return changed or waited != self.game.waiting

    def _mark_actors(self) -> bool:
        """While some agents wait the game is turn-based, and those whose turn it is must have a move."""
        return not self.game.waiting and super()._mark_actors()


class _Idle(dict[Any, Any]):
    """Actions by agent, with the one nearest to zero for an agent that has none."""

    def __init__(self, game: ManyAgents) -> None:
        self._game = game

    def __missing__(self, agent: Any) -> Any:
        return lowest(parse(self._game.action_space(agent), ""))


def agent_places(env: Any) -> dict[Any, Any]:
    """Return each agent's place in the spaces of `env`, if they could hold one entry for each agent."""
    observations, actions = _parts(env.observation_space), _parts(env.action_space)
    if isinstance(observations, Mapping) and isinstance(actions, Mapping):
        return {agent: agent for agent in actions} if observations.keys() == actions.keys() else {}
    if (
        isinstance(observations, list | tuple)
        and isinstance(actions, list | tuple)
        and len(observations) == len(actions)
    ):
        return {f"agent_{index}": index for index in range(len(actions))}
    return {}


def counts_its_agents(env: Any) -> bool:
    """Say whether `env` states a number of agents that matches its spaces."""
    unwrapped = getattr(env, "unwrapped", env)
    return getattr(unwrapped, "n_agents", None) == len(agent_places(env))


def _parts(space: Any) -> Any:
    return getattr(space, "spaces", space)
