"""A user's scenario, and ways of giving it one more piece of behaviour."""

import inspect

import torch
from vmas.simulator.core import Agent, Landmark, Sphere, World
from vmas.simulator.scenario import BaseScenario


class Chase(BaseScenario):
    """Two agents and a goal. `clock` counts each env's steps, and `bonus` is what tests override."""

    scale = 1.0

    def make_world(self, batch_dim, device, **options):
        world = World(batch_dim, device, x_semidim=1, y_semidim=1)
        for i in range(2):
            world.add_agent(Agent(f"agent_{i}", shape=Sphere(0.1), collide=False, **options))
        self.goal = Landmark("goal", collide=False)
        world.add_landmark(self.goal)
        self.clock = torch.zeros(batch_dim, device=device)
        self.prepare()
        return world

    def prepare(self):
        pass

    def reset_world_at(self, env_index=None):
        shape = (self.world.batch_dim, 2) if env_index is None else (2,)
        for entity in self.world.entities:
            entity.set_pos(torch.rand(shape, device=self.world.device) * 2 - 1, batch_index=env_index)
        self.clock[slice(None) if env_index is None else env_index] = 0

    def post_step(self):
        self.clock += 1

    def bonus(self, agent, distance):
        return 0.0

    def reward(self, agent):
        distance = torch.linalg.vector_norm(agent.state.pos - self.goal.state.pos, dim=-1)
        return self.bonus(agent, distance) - self.scale * distance

    def observation(self, agent):
        return torch.cat([agent.state.pos, agent.state.vel, self.goal.state.pos - agent.state.pos], dim=-1)


def chase(bonus, module=__name__, **attributes):
    """Return a `Chase` with this `bonus(self, agent, distance)`. Each instance calls the attributes' factories."""

    def prepare(self):
        for name, make in attributes.items():
            setattr(self, name, make())

    return type("Chase", (Chase,), {"bonus": bonus, "prepare": prepare, "__module__": module})


def marked_line(function):
    """Return `file:line` of the line in `function` that ends in "# here", or else of its first."""
    lines, first = inspect.getsourcelines(function)
    offset = next((i for i, line in enumerate(lines) if line.rstrip().endswith("# here")), 0)
    return f"{function.__code__.co_filename}:{first + offset}"
