"""Vectorise and compile your own VMAS scenario.

    python tutorials/own_vmas_scenario.py [--num-envs 256] [--steps 200] [--no-compile]

The scenario below imports nothing of marl_envs. Couriers race to a parcel; an episode ends when one of
them has reached it, and a courier whose battery is empty drops out before that. The comments mark the habits that keep
partial resets fast and let the step compile.
"""

import argparse
import time

import torch
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario
from vmas.simulator.utils import Color, ScenarioUtils

import marl_envs as me
from marl_envs_adapters import VmasEnv


class Couriers(BaseScenario):
    def make_world(self, batch_dim, device, **kwargs):
        n_agents = kwargs.pop("n_agents", 3)
        self.spread = kwargs.pop("spread", 1.0)
        ScenarioUtils.check_kwargs_consumed(kwargs)

        world = World(batch_dim, device)
        for index in range(n_agents):
            # Names that differ only in a trailing number become one group.
            courier = Agent(f"courier_{index}", shape=Sphere(0.05), collide=False)
            courier.battery = torch.zeros(batch_dim, device=device)
            world.add_agent(courier)
        self.parcel = Landmark("parcel", shape=Sphere(0.1), collide=False, color=Color.GREEN)
        world.add_landmark(self.parcel)
        # Keep what belongs to an episode in tensors with a row for each env, not in Python numbers or lists.
        self.nearest = torch.zeros(batch_dim, device=device)
        self.progress = torch.zeros(batch_dim, device=device)
        return world

    def reset_world_at(self, env_index=None):
        # Do the same for one env as for all of them, and draw a row of torch random numbers for each env. Starts can
        # then be made for the whole batch at once, and kept until an env needs one.
        rows = slice(None) if env_index is None else env_index
        count = self.world.batch_dim if env_index is None else 1
        for entity in self.world.entities:
            place = torch.empty(count, 2, device=self.world.device).uniform_(-self.spread, self.spread)
            entity.set_pos(place, batch_index=env_index)
        for courier in self.world.agents:
            courier.battery[rows] = torch.empty(count, device=self.world.device).uniform_(1, 80)
        self.nearest[rows] = self.nearest_distance()[rows]

    def nearest_distance(self):
        gaps = torch.stack([agent.state.pos - self.parcel.state.pos for agent in self.world.agents])
        return gaps.norm(dim=-1).amin(0)

    def post_step(self):
        nearest = self.nearest_distance()
        self.progress, self.nearest = self.nearest - nearest, nearest
        for courier in self.world.agents:
            courier.battery = courier.battery - courier.action.u.norm(dim=-1)

    def reward(self, agent):
        # torch.where in place of `if delivered.any(): ...`: a branch on a tensor's values does not compile.
        return torch.where(self.done(), 1.0, self.progress)

    def observation(self, agent):
        return torch.cat([self.parcel.state.pos - agent.state.pos, agent.state.vel], dim=-1)

    def done(self):
        return self.nearest < self.parcel.shape.radius

    def agent_done(self, agent):
        # VMAS has no such method, but VmasEnv calls it after each step. Where it is True the courier is terminated: its
        # `mask` is False and its action is zero until its env resets. Its body stays in the world.
        return agent.battery <= 0

    def info(self, agent):
        return {"nearest": self.nearest}


def head_for_the_parcel(td):
    towards = td["agents", "observation"][..., :2]
    return td.set(("agents", "action"), (4 * towards).clamp(-1, 1))


def play(env, steps):
    """Collect `steps` steps of every env; return the frames a second and the mean length of an episode."""
    frames = env.batch_size.numel() * steps
    start = time.perf_counter()
    batch = next(me.Collector(env, head_for_the_parcel, frames_per_batch=frames))
    return frames / (time.perf_counter() - start), frames / max(int(batch["next", "done"].sum()), 1)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--num-envs", type=int, default=256)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    args = parser.parse_args(arguments)

    # 1. Wrap and check. Keywords that VmasEnv does not know go to make_world, and a misspelt one is an error.
    env = VmasEnv(Couriers, args.num_envs, max_steps=50, seed=0, n_agents=3)
    me.check_env_specs(env, steps=10)
    print("groups:", env.group_map)

    # 2. Envs end at different times. VmasEnv has tried the scenario's two ways to reset against each other.
    print(f"partial resets: {env.reset_method} ({env.reset_reason})")
    rate, length = play(env, args.steps)
    print(f"plain: {rate:,.0f} frames/s, episodes of {length:.1f} steps")

    # 3. A courier that has dropped out keeps its row. Train on the rows where `mask` is True.
    mask = env.rollout(args.steps, head_for_the_parcel, break_when_any_done=False)["agents", "mask"]
    dropped_out = 1 - float(mask.float().mean())
    print(f"rows of couriers with an empty battery: {dropped_out:.0%}")

    # 4. A curriculum only has to set an attribute. Starts that were made under the old value are thrown away.
    env.scenario.spread = 3.0
    longer = play(env, args.steps)[1]
    print(f"with three times the spread: episodes of {longer:.1f} steps")
    results = {"reset method": env.reset_method, "length": length, "longer": longer, "dropped out": dropped_out}

    # 5. Compile the same scenario, unchanged. Where that would not be right, the env warns and goes on uncompiled.
    if args.compile:
        fast = VmasEnv(Couriers, args.num_envs, max_steps=50, seed=0, n_agents=3, compile=True)
        play(fast, 10)  # The first steps record and compile; later runs find the result in a cache.
        rate, length = play(fast, args.steps)
        path = "compiled" if fast.compiled else f"not compiled, as {fast.compile_reason}"
        print(f"{path}: {rate:,.0f} frames/s, episodes of {length:.1f} steps")
        results |= {"compiled": fast.compiled, "compiled length": length}
    return results


if __name__ == "__main__":
    main()
