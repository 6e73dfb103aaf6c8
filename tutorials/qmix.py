"""Recurrent QMIX and VDN in one file, trained on whole episodes from a replay buffer.

    python tutorials/qmix.py                                           # Level-Based Foraging
    python tutorials/qmix.py --mixer vdn --env pettingzoo:mpe/simple_spread --pad-to 25

It takes one group of agents with one discrete choice each, who share their weights and the team's reward. It needs the
extra `tutorials`. The evaluations and a checkpoint go to a folder under runs/.
"""

import argparse
import copy
import json
import re
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import LazyTensorStorage, ReplayBuffer

import marl_envs as me
from marl_envs import learn
from marl_envs.cli.targets import Target


class Mixer(nn.Module):
    """QMIX's network from the agents' values to the team's. The state sets its weights, which are never negative."""

    def __init__(self, agents: int, features: int, width: int = 32) -> None:
        super().__init__()
        self.sizes = [agents * width, width, width, 1]
        self.hyper = nn.Sequential(nn.Linear(features, 64), nn.ReLU(), nn.Linear(64, sum(self.sizes)))

    def forward(self, values: Tensor, state: Tensor) -> Tensor:
        first, first_bias, second, second_bias = self.hyper(state).split(self.sizes, -1)
        first = first.abs().unflatten(-1, (values.shape[-1], -1))
        hidden = nn.functional.elu((values.unsqueeze(-1) * first).sum(-2) + first_bias)
        return (hidden * second.abs()).sum(-1, keepdim=True) + second_bias


class Team(nn.Module):
    """The agents' recurrent Q-network, and the mixer. Without one, the team's value is the sum, as in VDN."""

    def __init__(self, env: me.EnvBase, hidden: int, mixer: bool) -> None:
        super().__init__()
        self.group, self.epsilon = next(iter(env.group_map), None), 1.0
        spec = env.action_spec[self.group, "action"] if len(env.group_map) == 1 else None
        if not (isinstance(spec, me.Categorical) and spec.ndim == 2):
            raise SystemExit(f"QMIX needs one group with one discrete choice for each agent, got {env.action_spec[0]}")
        own, state = env.observation_spec[self.group, "observation"].shape[2:], env.observation_spec["state"].shape[1:]
        self.input_norm, self.state_norm = (learn.ValueNorm(min_std=0.1, shape=shape) for shape in (own, state))
        self.encoder = nn.Linear(own.numel(), hidden)
        self.role = nn.Parameter(torch.zeros(spec.shape[1], hidden))  # Lets agents who share weights act apart.
        self.gru, self.head = nn.GRUCell(hidden, hidden), nn.Linear(hidden, spec.n)
        self.mixer = Mixer(spec.shape[1], state.numel()) if mixer else None

    def unroll(self, observation: Tensor, is_init: Tensor, memory: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the Q-values of steps `[B, T, n]` and the last memory. It starts empty with each agent's life."""
        features = (self.encoder(self.input_norm.normalize(observation).flatten(3)) + self.role).relu()
        memories = [torch.zeros_like(features[:, 0]) if memory is None else memory]
        for step, born in zip(features.unbind(1), is_init.unbind(1), strict=True):
            memory = memories[-1].masked_fill(born, 0)
            memories.append(self.gru(step.flatten(0, 1), memory.flatten(0, 1)).view_as(memory))
        return self.head(torch.stack(memories[1:], 1)), memories[-1]

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        """Act on one step: at random with probability `epsilon`, unless in `eval()` mode, and always legally."""
        agents = td[self.group]
        steps = agents["observation"].unsqueeze(1), agents["is_init"].unsqueeze(1)
        # What a policy writes under "next" is its input on the following step.
        q, td["next", self.group, "memory"] = self.unroll(*steps, agents.get("memory", None))
        q = q.squeeze(1)
        if self.training:
            q = torch.rand_like(q).where(torch.rand_like(q[..., :1]) < self.epsilon, q)
        return td.set((self.group, "action"), best(q, agents.get("action_mask", None)))

    def value(self, q: Tensor, action: Tensor, alive: Tensor, state: Tensor) -> Tensor:
        """The team's value `[B, T, 1]` of these actions. A dead agent adds nothing."""
        values = q.gather(-1, action.unsqueeze(-1)).masked_fill(~alive, 0).squeeze(-1)
        if self.mixer is None:
            return values.sum(-1, keepdim=True)
        return self.mixer(values, self.state_norm.normalize(state).flatten(2))


def best(q: Tensor, legal: Tensor | None) -> Tensor:
    return (q if legal is None else q.masked_fill(~legal, -torch.inf)).argmax(-1)


def loss(team: Team, target: Team, episodes: TensorDictBase, gamma: float, lmbda: float) -> Tensor:
    """The squared error of the team's value on episodes `[B, T]`. It leaves the targets in their `value_target`."""
    real, now, after = episodes["collector", "mask"], episodes[team.group], episodes["next", team.group]

    def history(frames: Tensor, results: Tensor) -> Tensor:
        """Join an episode's frames and the result of its last one, `[B, T + 1, ...]`."""
        frames, results = torch.cat([frames, results[:, -1:]], 1), torch.cat([frames[:, :1], results], 1)
        return frames.where(nn.functional.pad(real, (0, 1)).view(*frames.shape[:2], *[1] * (frames.ndim - 2)), results)

    # Those whom a time limit cut short would have played on, so they count as alive in the last value.
    alive = history(~now["done"], ~now["done"] & ~after["terminated"])
    state = history(episodes["state"], episodes["next", "state"])
    steps = [history(now[key], after[key]) for key in ("observation", "is_init")]
    legal = history(now["action_mask"], after["action_mask"]) if "action_mask" in now else None
    q = team.unroll(*steps)[0]
    with torch.no_grad():
        greedy = best(q, legal)  # Double Q-learning: this network chooses, and the target network judges.
        values = target.value(target.unroll(*steps)[0], greedy, alive, state)
    # Over the values of greedy play, gae's targets are those of Q(lambda). It knows the padding and the time limits.
    episodes.update({"state_value": values[:, :-1], ("next", "state_value"): values[:, 1:]})
    learn.gae(episodes, gamma=gamma, lmbda=lmbda)
    action = now["action"].where(now["mask"], greedy[:, :-1])  # The action of an agent that waits is never played.
    error = team.value(q[:, :-1], action, alive[:, :-1], state[:, :-1]) - episodes["value_target"]
    return learn.masked_mean(error.square(), real)


def main(argv: Sequence[str] | None = None) -> list[dict]:
    """Train, and return the evaluations. An episode's return is the team's: the sum over its agents."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("options", nargs="*", metavar="key=value", help="options for the simulator")
    parser.add_argument(
        "--env", default="lbforaging:2s-10x10-3p-3f", help="an id from `marl-envs list`, or file.py:factory"
    )
    parser.add_argument("--mixer", default="qmix", choices=["qmix", "vdn"])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seed", type=int, default=0, help="seeds the envs, the networks and the actions")
    parser.add_argument("--frames", type=int, default=160_000, help="env steps to train for")
    parser.add_argument("--num-envs", type=int, default=32, help="envs, each of which plays one episode in a batch")
    parser.add_argument("--pad-to", type=int, default=50, help="steps in the game's longest episode")
    parser.add_argument("--updates", type=int, default=12, help="updates after each batch")
    parser.add_argument("--batch-size", type=int, default=16, help="episodes in an update")
    parser.add_argument("--buffer-size", type=int, default=1000, help="episodes to keep")
    parser.add_argument("--hidden", type=int, default=64, help="width of the agents' network")
    parser.add_argument("--lr", type=float, default=2e-3, help="learning rate")
    parser.add_argument("--gamma", type=float, default=0.95, help="discount for each step")
    parser.add_argument("--lmbda", type=float, default=0.6, help="lambda of the targets; 0 is one-step Q-learning")
    parser.add_argument("--tau", type=float, default=0.05, help="how far the target network follows in an update")
    parser.add_argument("--epsilon", type=float, default=0.05, help="exploration, which falls to this from 1")
    parser.add_argument("--anneal", type=float, default=0.3, help="share of the run over which it falls")
    parser.add_argument("--evaluations", type=int, default=10, help="evaluations and checkpoints after the first")
    parser.add_argument("--eval-episodes", type=int, default=64, help="episodes in each")
    parser.add_argument("--out", type=Path, help="folder for the results (default: runs/<env>-<mixer>-<seed>)")
    parser.add_argument("--resume", action="store_true", help="go on from the checkpoint in that folder, if any")
    args = parser.parse_intermixed_args(argv)
    if any("=" not in option for option in args.options):
        parser.error(f"simulator options are written key=value, got {args.options}")
    if min(args.frames, args.evaluations, args.anneal) <= 0:
        parser.error("--frames, --evaluations and --anneal must be above 0")
    out = args.out or Path("runs", re.sub(r"\W+", "-", f"{args.env}-{args.mixer}-{args.seed}"))
    settings = {name: value for name, value in vars(args).items() if name not in ("device", "out", "resume")}
    torch.manual_seed(args.seed)

    # 1. The env, with the team's reward and a `state` for the mixer: the game's own, or else all observations.
    game = Target(args.env, dict(option.split("=", 1) for option in args.options))
    env, test_env = (
        me.TransformedEnv(game.build(args.num_envs, 0, args.seed), me.TeamReward(), me.GlobalState()).to(args.device)
        for _ in range(2)
    )

    # 2. The networks, the buffer and the collector, whose batches are whole episodes, `[num_envs, pad_to]`.
    team = Team(env, args.hidden, args.mixer == "qmix").to(args.device)
    target = copy.deepcopy(team)
    target.input_norm, target.state_norm = team.input_norm, team.state_norm
    optimizer = torch.optim.Adam(team.parameters(), args.lr, fused=True)
    buffer = ReplayBuffer(storage=LazyTensorStorage(args.buffer_size), batch_size=args.batch_size)  # On the CPU.
    collector = me.Collector(env, team, episodes_per_batch=args.num_envs, pad_to=args.pad_to)
    parts = {"target": target, "optimizer": optimizer, "buffer": buffer}
    evaluations, checkpoint, started = [], out / "checkpoint.pt", time.process_time()

    def learn_from(batch: TensorDictBase) -> None:
        unused = ["info", (team.group, "info"), (team.group, "memory")]
        buffer.extend(batch.exclude(*unused, *(("next", key) for key in unused)).cpu())
        team.input_norm.update(batch[team.group, "observation"], batch[team.group, "mask"])
        team.state_norm.update(batch["state"], batch["collector", "mask"])
        for _ in range(args.updates):
            episodes = buffer.sample()
            longest = int(episodes["collector", "mask"].sum(1).max())
            optimizer.zero_grad()
            loss(team, target, episodes[:, :longest].to(args.device), args.gamma, args.lmbda).backward()
            nn.utils.clip_grad_norm_(team.parameters(), 10)
            optimizer.step()
            with torch.no_grad():
                for old, new in zip(target.parameters(), team.parameters(), strict=True):
                    old.lerp_(new, args.tau)

    with env, test_env, collector:
        # 3. Resume. The collector's state holds the weights, the envs and torch's generator.
        if checkpoint.exists():
            saved = torch.load(checkpoint, map_location="cpu")
            if not args.resume or saved["settings"] != settings:
                raise SystemExit(f"{out} holds a run. Pass another --out, or --resume with {saved['settings']}.")
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            try:
                collector.load_state_dict(saved["collector"])
            except (ValueError, RuntimeError) as refusal:
                collector.load_state_dict(saved["collector"], exact=False)
                print(f"Going on with new episodes. {refusal}")
            evaluations, started = saved["evaluations"], started - saved["evaluations"][-1]["seconds"]

        # 4. Train up to each evaluation in turn. Every one plays the same episodes, greedily.
        out.mkdir(parents=True, exist_ok=True)
        for index in range(len(evaluations), args.evaluations + 1):
            while collector.frames < args.frames * index / args.evaluations:
                team.epsilon = max(args.epsilon, 1 - collector.frames / (args.anneal * args.frames))
                learn_from(next(collector))
            scores = me.evaluate(test_env, team.eval(), args.eval_episodes, seed=args.seed + 1, max_steps=args.pad_to)
            team.train()
            returns, seconds = scores["return"].flatten(), time.process_time() - started
            evaluations.append({"frames": collector.frames, "seconds": seconds, "return": returns.tolist()})
            print(f"{collector.frames:>9,} frames, {seconds:.0f} s: return {returns.mean():.3f}", flush=True)
            (out / "evaluations.json").write_text(json.dumps(evaluations))
            state = {name: part.state_dict() for name, part in parts.items()}
            try:
                state["collector"] = collector.state_dict()
            except RuntimeError:  # Some envs cannot be saved; the weights and counters still can.
                state["collector"] = collector.state_dict(exact=False)
            torch.save({**state, "settings": settings, "evaluations": evaluations}, out / "checkpoint.partial")
            (out / "checkpoint.partial").replace(checkpoint)  # A kill at any moment leaves a whole one.
    return evaluations


if __name__ == "__main__":
    main()
