"""Small simulators with SMAC's interface, in the forms that are in use."""

from types import SimpleNamespace

import gymnasium
import numpy as np


class Skirmish:
    """Follows SMAC's rules: the no-op is for the dead alone, `seed()` takes nothing, and a timeout has no mark.

    `deaths` gives the step on which each unit dies, and `win_at` that on which the battle is won.
    """

    n_agents = 3

    def __init__(self, seed=None, episode_limit=6, deaths=None, win_at=None, continuing_episode=False):
        self.rng, self._seed = np.random.RandomState(seed), seed
        self.episode_limit, self.continuing_episode = episode_limit, continuing_episode
        self.deaths, self.win_at = {1: 2} if deaths is None else deaths, win_at

    def get_env_info(self):
        return {"n_agents": 3, "n_actions": 4, "obs_shape": 2, "state_shape": 4, "episode_limit": self.episode_limit}

    def reset(self):
        self.steps, self.places = 0, self.rng.uniform(1, 2, 3)
        return self.get_obs(), self.get_state()

    def alive(self, unit):
        return self.steps < self.deaths.get(unit, np.inf)

    def get_obs(self):
        return [np.float32([place, self.steps]) * self.alive(unit) for unit, place in enumerate(self.places)]

    def get_state(self):
        return np.float32([*self.places, self.steps])

    def get_avail_actions(self):
        return [[0, 1, 1, (self.steps + unit) % 2] if self.alive(unit) else [1, 0, 0, 0] for unit in range(3)]

    def step(self, actions):
        for legal, action in zip(self.get_avail_actions(), actions, strict=True):
            assert type(action) is int and legal[action]
        self.steps += 1
        self.places = self.places + np.array(actions) * self.rng.uniform(size=3)
        dead = sum(not self.alive(unit) for unit in range(3))
        info = {"battle_won": self.steps == self.win_at, "dead_allies": dead}
        decided, timeout = info["battle_won"] or dead == 3, self.steps >= self.episode_limit
        if timeout and not decided and self.continuing_episode:
            info["episode_limit"] = True
        return float(self.places.sum()), decided or timeout, info

    def seed(self):
        return self._seed

    def render(self, mode="human"):
        assert mode == "rgb_array"
        return np.full((4, 6, 3), self.steps, np.uint8)

    def close(self):
        raise NotImplementedError


class WinsUnannounced(Skirmish):
    """Has the key only on the step that wins."""

    def step(self, actions):
        reward, done, info = super().step(actions)
        return reward, done, {"battle_won": 1} if info["battle_won"] else {}


class FiveValues(Skirmish):
    """As EPyMARL wraps SMAC: a seed at reset, and a `truncated` that is never True."""

    def reset(self, seed=None, options=None):
        self.rng = self.rng if seed is None else np.random.RandomState(seed)
        return super().reset()[0], {}

    def step(self, actions):
        reward, done, info = super().step(actions)
        return self.get_obs(), reward, done, False, info


class PerAgent(Skirmish):
    """Repeats the reward and the info for each unit, under the names that MAPPO's code uses."""

    def seed(self, seed):
        self.rng = np.random.RandomState(seed)

    def step(self, actions):
        reward, done, info = super().step(actions)
        cut = self.steps >= self.episode_limit and not info["battle_won"] and info["dead_allies"] < 3
        flags = [done or not self.alive(unit) for unit in range(3)]
        return [[reward]] * 3, flags, [{"won": info["battle_won"], "bad_transition": cut}] * 3


class GlobalDraws(Skirmish):
    """Draws from NumPy's global generator."""

    rng = property(lambda self: np.random, lambda self, value: None)


class Lite(gymnasium.Env):
    """As SMAClite: a Gymnasium env with the getters, but no `get_env_info`, no limit and no word of a win.

    Its state ends with the latest actions, which its reset does not clear.
    """

    n_agents = 3
    action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(4)] * 3)
    observation_space = gymnasium.spaces.Tuple([gymnasium.spaces.Box(0, np.inf, (2,))] * 3)

    def __init__(self, **script):
        self.battle = FiveValues(episode_limit=np.inf, **script)
        self.get_obs, self.get_avail_actions = self.battle.get_obs, self.battle.get_avail_actions
        self.last_actions = np.zeros(3)

    def get_state(self):
        return np.float32([*self.battle.get_state(), *self.last_actions])

    def reset(self, seed=None, options=None):
        self.enemies = {0: "marine"}
        return self.battle.reset(seed)

    def step(self, actions):
        self.last_actions = np.array(actions, float)
        *values, info = self.battle.step(actions)
        self.enemies = {} if info["battle_won"] else self.enemies
        return *values, {}


class Process:
    running = 0

    def __init__(self, seed):
        self.rng, self.open = np.random.RandomState(seed), True
        Process.running += 1

    def close(self):
        Process.running -= self.open
        self.open = False


class StarCraft2Env(Skirmish):
    """Launches its game as SMAC does: on every reset until an episode has ended, with the seed it was built with."""

    rng = property(lambda self: self._sc2_proc.rng, lambda self, value: None)

    def __init__(self, map_name="3m", crash_at=None, **script):
        super().__init__(**script)
        self.map_name, self.crash_at, self._sc2_proc = map_name, crash_at, None
        self._episode_count = self.timeouts = self.force_restarts = self.battles_won = 0

    def reset(self):
        if self._episode_count == 0:
            self._sc2_proc = Process(self._seed)
        assert self._sc2_proc.open
        return super().reset()

    def step(self, actions):
        if self.steps + 1 == self.crash_at:
            self.force_restarts += 1
            return 0, True, {}
        reward, done, info = super().step(actions)
        self._episode_count += done
        self.battles_won += info["battle_won"]
        self.timeouts += done and not info["battle_won"] and info["dead_allies"] < 3
        return reward, done, info

    def close(self):
        if self._sc2_proc:
            self._sc2_proc.close()


class ScaledRewards(StarCraft2Env):
    """Kills one enemy on each step, and pays 20 times the share of `max_reward` that this earns.

    As in SMAC, each launch adds the enemies' health to `max_reward`, and does so again if units are `late` to appear.
    With `mixed` teams the enemies differ from one battle to the next, as in SMACv2.
    """

    n_enemies, reward_death_value, reward_win = 3, 10, 200

    def __init__(self, late=False, mixed=False, **script):
        super().__init__(win_at=3, **script)
        self.late, self.mixed, self.enemies, self.max_reward = late, mixed, {}, 3 * 10 + 200

    def reset(self):
        start = super().reset()
        shields = self.rng.randint(80, size=3) * self.mixed
        self.enemies = {unit: SimpleNamespace(health_max=45, shield_max=int(shields[unit])) for unit in range(3)}
        if self._episode_count == 0:
            self.max_reward += (3 * 45 + shields.sum()) * (1 + self.late)
        return start

    def step(self, actions):
        killed = self.enemies[self.steps]
        _, done, info = super().step(actions)
        earned = killed.health_max + killed.shield_max + self.reward_death_value + self.reward_win * done
        return 20 * earned / self.max_reward, done, info
