"""Writing an env from scratch: two teams, two groups in each, and agents that respawn.

    python tutorials/two_teams.py

Each team defends one end of a field. Its raiders score by reaching the far end, and its guards catch the other team's
raiders. A raider that scores or is caught ends and respawns at home, while the match goes on. The first team with
`points` wins. The data is a tree of levels, and each has its own `done`, `terminated` and `truncated`:

    root               [B]       terminated when a team wins, truncated at the time limit
      red, blue        [B]       teams: a reward for scoring
        raiders        [B, 3]    groups: an observation and an action for each agent
        guards         [B, 1]

To train it: marl-envs train mappo --env tutorials/two_teams.py:Raid
"""

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

import marl_envs as me

RIVALS = {"red": "blue", "blue": "red"}
SIZES = {"raiders": 3, "guards": 1}
GROUPS = [(team, role) for team in RIVALS for role in SIZES]
STAY, FORWARD, BACK, LEFT, RIGHT = range(5)
MOVES = 0.125 * torch.tensor([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
REACH = 0.2


class Raid(me.EnvBase):
    """A team sees the field from its own side: home is at x = -1 and the goal at x = 1, so a rival is at `-position`.

    An observation is `[B, n, 4]`: the agent's position, and the way to its nearest opponent.
    """

    # 1. Say what goes in and what comes out. Shapes include the batch. A group is a Composite that adds an agent axis,
    # and the nested key ("red", "raiders") makes the team above it.

    def __init__(self, num_envs: int, points: int = 5, max_steps: int = 100, **options: Any) -> None:
        super().__init__(batch_size=[num_envs], **options)
        self.points, self.max_steps = points, max_steps
        for team, role in GROUPS:
            shape = (num_envs, SIZES[role])
            self.observation_spec[team, role] = me.Composite(observation=me.Bounded(-2, 2, (*shape, 4)), shape=shape)
            self.action_spec[team, role] = me.Composite(action=me.Categorical(len(MOVES), shape), shape=shape)
            self.reward_spec[team, role] = me.Composite(reward=me.Unbounded((*shape, 1)), shape=shape)
        # Declare only the flags that the game sets. The rest follow: when the match ends, so does everyone in it.
        for team in RIVALS:
            self.reward_spec[team, "reward"] = me.Unbounded((num_envs, 1))
            self.done_spec[team, "raiders", "terminated"] = me.Binary((num_envs, SIZES["raiders"], 1))
        self.done_spec["terminated"] = me.Binary((num_envs, 1))
        self.done_spec["truncated"] = me.Binary((num_envs, 1))

        self.moves = MOVES.to(self.device)
        self.position = {group: torch.zeros(num_envs, SIZES[group[1]], 2, device=self.device) for group in GROUPS}
        self.score = {team: torch.zeros(num_envs, 1, device=self.device) for team in RIVALS}
        self.clock = torch.zeros(num_envs, 1, device=self.device)

    # 2. Reset. Each level gets a `_reset` mask that already includes those of the levels above. Restart each piece of
    # state under the mask of the level that owns it, and the same lines start a match and respawn one raider.

    def _reset(self, tensordict: TensorDictBase) -> TensorDict:
        for team, role in GROUPS:
            born = tensordict[team, role, "_reset"]  # [B, n, 1]
            # Drawing from self.rng makes a seed repeat, and leaves torch's global generator alone.
            lane = 2 * torch.rand(born.shape, generator=self.rng, device=self.device) - 1
            home = torch.cat([torch.full_like(lane, -1.0 if role == "raiders" else -0.5), lane], -1)
            self.position[team, role] = torch.where(born, home, self.position[team, role])
        for team in RIVALS:
            self.score[team] = self.score[team].masked_fill(tensordict[team, "_reset"], 0)
        self.clock = self.clock.masked_fill(tensordict["_reset"], 0)
        return self.observe()

    # 3. Step. It only reports who ended, and never resets them: the transition keeps their true last observation.

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        for group in GROUPS:
            self.position[group] = (self.position[group] + self.moves[tensordict[*group, "action"]]).clamp(-1, 1)
        self.clock = self.clock + 1

        out = self.observe()
        for team, rival in RIVALS.items():
            running = ~tensordict[team, "raiders", "done"]  # Always True, unless the env is built with respawn=False.
            catches = running & (self.ways((team, "raiders"), (rival, "guards")).norm(dim=-1) < REACH)  # [B, 3, 1]
            caught = catches.any(-1, keepdim=True)
            scored = running & ~caught & (self.position[team, "raiders"][..., :1] >= 1)
            out[team, "raiders", "terminated"] = caught | scored
            out[team, "raiders", "reward"] = scored.float() - 0.1 * caught
            out[rival, "guards", "reward"] = catches.float().sum(1).unsqueeze(-1)
            out[team, "reward"] = scored.float().sum(1)
            self.score[team] = self.score[team] + out[team, "reward"]
        out["terminated"] = torch.maximum(*self.score.values()) >= self.points
        out["truncated"] = self.clock >= self.max_steps
        return out

    def ways(self, group: tuple[str, str], others: tuple[str, str]) -> Tensor:
        """From each agent of `group` to each of `others` in the rival team, `[B, n, m, 2]`."""
        return -self.position[others][:, None] - self.position[group][:, :, None]

    def observe(self) -> TensorDict:
        out = TensorDict(batch_size=self.batch_size)
        for team, role in GROUPS:
            ways = self.ways((team, role), (RIVALS[team], "guards" if role == "raiders" else "raiders"))
            nearest = ways.take_along_dim(ways.norm(dim=-1, keepdim=True).argmin(2, keepdim=True), 2).squeeze(2)
            out[team, role, "observation"] = torch.cat([self.position[team, role], nearest], -1)
        return out

    # 4. Optional hooks: these two let a run resume bit for bit, and the last lets `me.record` film it.

    def _state_dict(self) -> dict[str, Any]:
        return {"position": self.position, "score": self.score, "clock": self.clock}

    def _load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = {group: value.to(self.device) for group, value in state["position"].items()}
        self.score = {team: value.to(self.device) for team, value in state["score"].items()}
        self.clock = state["clock"].to(self.device)

    def _render(self, index: int) -> np.ndarray:
        frame = np.full((128, 128, 3), 255, np.uint8)
        for team, role in GROUPS:
            side, colour = (1, (210, 50, 50)) if team == "red" else (-1, (50, 80, 210))
            size = 2 if role == "raiders" else 5
            for x, y in (64 + 56 * side * self.position[team, role][index]).long().tolist():
                frame[y - size : y + size, x - size : x + size] = colour
        return frame


def policy(td: TensorDictBase) -> TensorDictBase:
    """Raiders run straight ahead. Red's guard moves into the lane of the nearest raider, and blue's stands still."""
    for team in RIVALS:
        td[team, "raiders", "action"] = torch.full(td[team, "raiders"].shape, FORWARD, device=td.device)
    td["red", "guards", "action"] = torch.where(td["red", "guards", "observation"][..., 3] > 0, LEFT, RIGHT)
    td["blue", "guards", "action"] = torch.full(td["blue", "guards"].shape, STAY, device=td.device)
    return td


def main(argv: Sequence[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--num-envs", type=int, default=64, help="matches played together")
    parser.add_argument("--steps", type=int, default=200, help="steps of each")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu", help="where to simulate")
    args = parser.parse_args(argv)

    # 5. Check it. This plays at random and reports data that misses its spec, a seed that does not repeat, a reset that
    # disturbs other envs, and a nested mask that is ignored. To see one, use the root's mask for `born` above.
    env = Raid(args.num_envs, device=args.device)
    me.check_env_specs(env)
    print("Raid passes check_env_specs. Its agents:", *env.group_map.items(), sep="\n  ")

    # 6. Play it. The collector respawns raiders and restarts matches, and RewardSum restarts each sum with its level.
    env.set_seed(0)
    summed = me.TransformedEnv(env, me.RewardSum())
    with me.Collector(summed, policy, frames_per_batch=args.num_envs * args.steps) as collector:
        batch = next(collector)  # [B, steps]

    results = {"matches": batch["next", "done"].sum().item()}
    for team in RIVALS:
        raiders = batch[team, "raiders"]
        results[f"{team} respawns"] = (raiders["is_init"] & ~batch["is_init"].unsqueeze(-1)).sum().item()
        last_rows = batch["next", team, "done"] & ~batch[team, "done"]
        results[f"{team} points a match"] = batch["next", team, "episode_reward"][last_rows].mean().item()
    for name, value in results.items():
        print(f"{name}: {value:.4g}")
    return results


if __name__ == "__main__":
    main()
