"""Our MAPPO from TorchRL's env, collector, GAE and loss, on VMAS navigation. `benchmarks.training` runs it.

The networks, the scaling of their inputs, the batch, the epochs and the optimiser are those of our MAPPO.
Nothing of marl_envs is imported.
"""

import argparse
import json
import math
import time

import torch
from tensordict.nn import TensorDictModule
from torch import Tensor, nn
from torchrl.collectors import Collector
from torchrl.envs import RewardSum, TransformedEnv, VmasEnv
from torchrl.modules import IndependentNormal, PopArtValueNorm, ProbabilisticActor
from torchrl.objectives import MAPPOLoss

AGENTS, FEATURES, ACTIONS, HIDDEN = 3, 18, 2, 64
ENVS, STEPS, EPOCHS, MINIBATCHES, LR = 60, 25, 8, 4, 2e-3
SEEN = ("agents", "observation")


def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Network(nn.Module):
    """The actor, or with `central` the critic. `mean` and `std` scale the agent's own observation."""

    def __init__(self, mean: Tensor, std: Tensor, central: bool) -> None:
        super().__init__()
        self.mean, self.std = mean, std
        self.own, self.role = linear(FEATURES, HIDDEN), nn.Parameter(torch.zeros(AGENTS, HIDDEN))
        self.state = linear(AGENTS * FEATURES, HIDDEN, 0.5) if central else None
        self.log_std = None if central else nn.Parameter(torch.full((ACTIONS,), -0.5))
        last = linear(HIDDEN, 1, 1) if central else linear(HIDDEN, ACTIONS, 0.01)
        self.body = nn.Sequential(nn.ReLU(), linear(HIDDEN, HIDDEN), nn.ReLU(), last)

    def forward(self, observation: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        features = self.own((observation - self.mean) / self.std) + self.role
        if self.state is not None:
            return self.body(features + self.state(observation.flatten(-2)).unsqueeze(-2))
        mean = self.body(features)
        return mean, self.log_std.exp().expand_as(mean)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in (("--frames", int), ("--seed", int), ("--goal", float), ("--device", str)):
        parser.add_argument(name, type=kind, required=True)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    device, frames = args.device, ENVS * STEPS
    options = {"n_agents": AGENTS, "max_steps": 100, "clamp_actions": True, "seed": args.seed, "device": device}
    env = VmasEnv("navigation", num_envs=ENVS, **options)
    env = TransformedEnv(env, RewardSum([env.reward_key], [("agents", "episode_reward")]))

    mean, std = torch.zeros(FEATURES, device=device), torch.ones(FEATURES, device=device)
    parameters = [("agents", "loc"), ("agents", "scale")]
    actor = ProbabilisticActor(
        TensorDictModule(Network(mean, std, central=False), [SEEN], parameters),
        in_keys=parameters,
        out_keys=[env.action_key],
        distribution_class=IndependentNormal,
        return_log_prob=True,
    ).to(device)
    critic = TensorDictModule(Network(mean, std, central=True), [SEEN], [("agents", "state_value")]).to(device)
    loss = MAPPOLoss(
        actor, critic, value_norm=PopArtValueNorm(shape=1), entropy_coeff=0.01, critic_coeff=0.5, loss_critic_type="l2"
    ).to(device)
    names = ("action", "reward", "done", "terminated", "advantage", "value_target")
    loss.set_keys(value=("agents", "state_value"), **{name: ("agents", name) for name in names})
    loss.make_value_estimator(gamma=0.95, lmbda=0.8)
    weights = list(loss.parameters())
    optimizer = torch.optim.Adam(weights, LR, eps=1e-5, fused=True)

    returns: list[float] = []
    sums = torch.zeros(2, FEATURES, device=device)
    for index, batch in enumerate(Collector(env, actor, frames_per_batch=frames, total_frames=args.frames), start=1):
        after = batch["next"]
        # Its VmasEnv has flags at the root alone, and calls a time limit a termination.
        for name in ("done", "terminated"):
            after["agents", name] = after[name].unsqueeze(-1).expand(*after["agents"].shape, 1)
        with torch.no_grad():
            loss.value_estimator(batch)
        rows = batch.select("agents").reshape(-1)
        optimizer.param_groups[0]["lr"] = LR * (1 - (index - 1) * frames / args.frames)
        for _ in range(EPOCHS):
            for chosen in torch.randperm(frames, device=device).chunk(MINIBATCHES):
                terms = loss(rows[chosen])
                optimizer.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
                optimizer.step()
        seen = batch[SEEN].flatten(0, -2)
        sums += torch.stack([seen.mean(0), seen.square().mean(0)])
        mean.copy_(sums[0] / index)
        std.copy_((sums[1] / index - mean.square()).clamp(min=0.05**2).sqrt())

        # As in our curve: the mean over the latest 100 episodes.
        ends = after["done"].squeeze(-1).T
        returns = (returns + after["agents", "episode_reward"].mean((2, 3)).T[ends].tolist())[-100:]
        score = sum(returns) / len(returns) if returns else math.nan
        point = {"frames": index * frames, "score": score, "wall": time.time(), "cpu": time.process_time()}
        print(json.dumps(point), flush=True)
        if score >= args.goal:
            break


if __name__ == "__main__":
    main()
