"""MAPPO in one file, to read from top to bottom and to copy.

    python tutorials/simple_mappo.py                                   # VMAS navigation
    python tutorials/simple_mappo.py --env pettingzoo:mpe/simple_spread N=4 --frames 300000
    python tutorials/simple_mappo.py --env tutorials/two_teams.py:Raid # an env of your own

Each group of agents shares one actor and one critic. An observation is one tensor, and an action is one choice or a
vector of bounded numbers. `marl-envs train mappo` takes any other kind, and adds memory, logs and checkpoints.
"""

import argparse
from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.distributions import Categorical, Distribution, Independent, Normal

import marl_envs as me
from marl_envs import learn
from marl_envs.cli.targets import Target


def mlp(inputs: int, outputs: int, last_gain: float, hidden: int = 64) -> nn.Sequential:
    layers = [nn.Linear(inputs, hidden), nn.Linear(hidden, hidden), nn.Linear(hidden, outputs)]
    for layer, gain in zip(layers, (2**0.5, 2**0.5, last_gain), strict=True):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2])


class Agents(nn.Module):
    """One group's actor and critic. Each method takes the group's own TensorDict, `[..., n]` for `n` agents."""

    def __init__(self, env: me.EnvBase, group: str | tuple[str, ...], everyone: int) -> None:
        super().__init__()
        self.group, self.action = group, env.action_spec[group]["action"][0]  # One env's spec fits any batch.
        self.discrete = isinstance(self.action, me.Categorical)
        bounded = isinstance(self.action, me.Bounded) and (self.action.high - self.action.low).isfinite().all()
        if not (self.action.ndim == 1 if self.discrete else bounded and self.action.ndim == 2):
            raise SystemExit(f"The action of {group!r} is {self.action}. Use `marl-envs train`, which takes any kind.")
        inputs = env.observation_spec[group]["observation"].shape[2:].numel()
        outputs = self.action.n if self.discrete else self.action.shape[-1]
        self.actor = mlp(inputs, outputs, last_gain=0.01)
        self.log_std = nn.Parameter(torch.full((outputs,), -0.5))
        self.critic = mlp(inputs + everyone + 1, 1, last_gain=1)  # It also sees what all see, and who has left.
        self.value_norm = learn.ValueNorm(decay=0.95)

    def distribution(self, agents: TensorDictBase) -> Distribution:
        out = self.actor(flat(agents))
        if self.discrete:
            legal = agents.get("action_mask", None)
            return Categorical(logits=out if legal is None else out.masked_fill(~legal, -1e9), validate_args=False)
        return Independent(Normal(out, self.log_std.exp(), validate_args=False), 1, validate_args=False)

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        """Act on one step: a policy reads a TensorDict and writes the actions into it."""
        agents = td[self.group]
        distribution = self.distribution(agents)
        sample = distribution.sample() if self.training else distribution.mode
        action = sample  # PPO learns from the sample, whose probability is known.
        if not self.discrete:  # The env gets it clipped, with -1 and 1 at the action's bounds.
            low, high = self.action.low, self.action.high
            action = self.action.project(low + (high - low) * (sample + 1) / 2)
        agents.update({"action": action, "sample": sample, "log_prob": distribution.log_prob(sample)})
        return td

    def value(self, agents: TensorDictBase, state: Tensor) -> Tensor:
        """Each agent's normalised value, `[..., n, 1]`."""
        state = state.unsqueeze(-2).expand(*agents.shape, -1)
        return self.critic(torch.cat([flat(agents), state, agents["terminated"].float()], -1))


def flat(agents: TensorDictBase) -> Tensor:
    """Each agent's observation as a row of floats, `[..., n, features]`."""
    return agents["observation"].reshape(*agents.shape, -1).float()


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    """Train, and return an agent's mean return in each group."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("options", nargs="*", metavar="key=value", help="options for the simulator")
    parser.add_argument("--env", default="vmas:navigation", help="an id from `marl-envs list`, or file.py:factory")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="for the networks")
    parser.add_argument("--seed", type=int, default=0, help="seeds the envs, the networks and the actions")
    parser.add_argument("--frames", type=int, default=90_000, help="env steps to train for")
    parser.add_argument("--num-envs", type=int, default=60, help="envs stepped together")
    parser.add_argument("--steps", type=int, default=25, help="steps of each env in a batch")
    parser.add_argument("--epochs", type=int, default=8, help="passes over each batch")
    parser.add_argument("--minibatches", type=int, default=4, help="updates in each pass")
    parser.add_argument("--lr", type=float, default=2e-3, help="learning rate at the start; it falls to zero")
    parser.add_argument("--gamma", type=float, default=0.95, help="discount for each move")
    parser.add_argument("--lmbda", type=float, default=0.8, help="GAE's lambda")
    parser.add_argument("--clip", type=float, default=0.2, help="PPO's limit on the change in a probability")
    parser.add_argument("--entropy", type=float, default=0.01, help="weight of the entropy bonus")
    parser.add_argument("--compile", action="store_true", help="compile the update, and the steps of a torch env")
    args = parser.parse_intermixed_args(argv)
    if any("=" not in option for option in args.options):
        parser.error(f"simulator options are written key=value, got {args.options}")
    torch.manual_seed(args.seed)

    # 1. The env, as the command line builds it. For an id, that is me.make(id, num_envs, seed=seed, **options).
    options = {"max_steps": "100"} if args.env.startswith("vmas:") else {}  # Most scenarios never end by themselves.
    options |= dict(option.split("=", 1) for option in args.options)
    env = Target(args.env, options).build(args.num_envs, num_workers=0, seed=args.seed).to(args.device)
    if not env.group_map:
        raise SystemExit(f"{args.env} has a single agent and no group. Use `marl-envs train`, which takes that.")
    if any(isinstance(env.observation_spec[group]["observation"], me.Composite) for group in env.group_map):
        raise SystemExit(f"An observation of {args.env} is a dict. Use `marl-envs train`, which takes that.")
    env = me.TransformedEnv(env, me.ObservationNorm())  # So that the unit of an observation does not matter.

    # 2. The networks. The policy is each group's actor in turn.
    def state(td: TensorDictBase) -> Tensor:
        return torch.cat([flat(td[group]).flatten(-2) for group in env.group_map], -1)

    everyone = state(env.observation_spec.zero()).shape[-1]
    policy = nn.Sequential(*(Agents(env, group, everyone) for group in env.group_map)).to(args.device)
    optimizer = torch.optim.Adam(policy.parameters(), args.lr, eps=1e-5, fused=True)

    # 3. The update. The actor learns where an agent moved, and the critic everywhere.
    def step(chosen: Tensor) -> None:
        agents = rows[chosen]
        distribution, advantage = model.distribution(agents), agents["advantage"].squeeze(-1)
        ratio = (distribution.log_prob(agents["sample"]) - agents["log_prob"]).exp()
        gain = torch.minimum(ratio * advantage, ratio.clamp(1 - args.clip, 1 + args.clip) * advantage)
        error = model.value(agents, states[chosen]) - model.value_norm.normalize(agents["value_target"])
        loss = -learn.masked_mean(gain + args.entropy * distribution.entropy(), agents["mask"])
        loss += 0.5 * error.square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    update = learn.CompiledUpdate(step) if args.compile else lambda minibatches: list(map(step, minibatches))

    # 4. Collect. A batch is [envs, steps], with each step's results under "next". Episodes run on across batches.
    frames, stats = args.num_envs * args.steps, learn.EpisodeStats()
    collector = me.Collector(env, policy, frames_per_batch=frames, total_frames=args.frames, compile=args.compile)
    with env, collector:
        for index, batch in enumerate(collector):
            optimizer.param_groups[0]["lr"] = args.lr * (1 - index * frames / args.frames)
            for model in policy:
                # 5. Estimate advantages. gae knows time limits and turns, and credits what is paid after a death.
                with torch.no_grad():
                    for td in (batch, batch["next"]):
                        value = model.value(td[model.group], state(td))
                        td[model.group]["state_value"] = model.value_norm.denormalize(value)
                learn.gae(batch, model.group, gamma=args.gamma, lmbda=args.lmbda, late_rewards=True)
                rows = batch[model.group].flatten(0, 1)
                rows["advantage"] = learn.masked_normalize(rows["advantage"], rows["mask"])
                model.value_norm.update(rows["value_target"])
                states = state(batch).flatten(0, 1)

                # 6. Learn from the rows, in minibatches.
                orders = [torch.randperm(frames, device=args.device) for _ in range(args.epochs)]
                update([chosen for order in orders for chosen in order.chunk(args.minibatches)])

            if len(stats.update(batch)):
                print(f"{collector.frames:>9,} frames, mean return:", mean_returns(stats.recent, env))

        # 7. Evaluate on fresh episodes, with each agent's likeliest action.
        returns = mean_returns(me.evaluate(env, policy.eval(), episodes=args.num_envs, seed=args.seed + 1), env)
    print("Greedy, on fresh episodes:", returns)
    return returns


def mean_returns(episodes: TensorDictBase, env: me.EnvBase) -> dict[str, float]:
    return {group: round(episodes[group]["return"].mean().item(), 3) for group in env.group_map}


if __name__ == "__main__":
    main()
