"""Cross-play: the policies of several runs play with and against one another."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from marl_envs.baselines import evaluation
from marl_envs.baselines.envs import is_batched, make_test_env
from marl_envs.baselines.networks import Key, acting_groups, full_key, leaves, paying_levels
from marl_envs.baselines.policies import load
from marl_envs.baselines.settings import Settings

Seats = dict[Key, Tensor]
"""For each group, whether each of its agents is chosen."""


def crossplay(
    folders: Sequence[str | os.PathLike[str]],
    agents: Sequence[str] = (),
    *,
    episodes: int = 100,
    seed: int = 0,
    actions: str | None = None,
    env: str | None = None,
    options: Mapping[str, Any] | None = None,
    **settings: Any,
) -> dict[str, Tensor]:
    """Return a matrix of returns, `[runs, runs, episodes]`, for each choice of `agents`.

    The row's run plays the chosen agents, and the column's run plays all the others. A return is the mean of the chosen
    agents', or the team's if every run was trained with `team_reward`. Every pair plays the same episodes.

    Args:
        agents: each names a team, a group or an agent, or several with commas between them. By default there is a
            matrix for each team or group, if there are several, and one for the first half of each group.
        actions: "greedy" or "sampled". By default a policy samples only if its run was scored that way alone.
        env: the id of the runs' game, if its file has moved or the runs differ in it.
        options: the game's options, where they should differ from those of the runs.
        settings: `eval_steps`, `num_envs`, `num_workers` or `device`.
    """
    if isinstance(folders, str | os.PathLike) or len(folders) < 2:
        raise ValueError(f"Cross-play needs the folders of at least two runs, got {folders!r}.")
    if actions not in (None, "greedy", "sampled"):
        raise ValueError(f"actions must be 'greedy' or 'sampled', got {actions!r}.")
    policies: list[Any] = [load(folder, settings.get("device", "cpu"), env=env) for folder in folders]
    for policy in policies:
        policy.train((actions or policy.settings.eval_actions) == "sampled")
    game = _shared_game(folders, [policy.settings for policy in policies], options or {})
    game = game.replace(eval_episodes=episodes, seed=seed, **settings)
    envs = min(episodes, max(game.num_envs, 256) if is_batched(game) else game.num_envs)

    with make_test_env(game, envs) as probe:
        groups = acting_groups(probe)
        names = {full_key(group): members for group, members in probe.group_map.items() if full_key(group) in groups}
        if sum(map(len, names.values())) < 2:
            raise ValueError(f"Cross-play needs a game with at least two agents, and {game.env} has one.")
        paid = {group: [()] if game.team_reward else paying_levels(probe, group) for group in names}
        action_keys = {group: list(leaves(probe.action_spec, (*group, "action"))) for group in names}
    choices = {text: _seats(text, names) for text in ([agents] if isinstance(agents, str) else agents)}
    played: dict[tuple[int, ...], TensorDictBase] = {}

    def returns(seats: Seats, row: int, column: int) -> Tensor:
        owners = {group: torch.where(chosen, row, column) for group, chosen in seats.items()}
        if (lineup := tuple(torch.cat(list(owners.values())).tolist())) not in played:
            mixed = Lineup(policies, owners, action_keys)
            played[lineup] = evaluation.play(lambda: make_test_env(game, envs), mixed, game)
            evaluation.cuts(played[lineup], game)
        each = []
        for group, chosen in seats.items():
            total = sum(played[lineup][*level, "return"].reshape(episodes, -1) for level in paid[group])
            each.append((total + torch.zeros(len(chosen)))[:, chosen])
        return torch.cat(each, 1).mean(1)

    runs = range(len(policies))
    return {
        text: torch.stack([torch.stack([returns(seats, row, column) for column in runs]) for row in runs])
        for text, seats in (choices or _default_seats(names)).items()
    }


class Lineup(nn.Module):
    """A policy in which each agent is played by one of several. `owners` has that one's index, for each group's agents.

    Each policy sees the whole env, and has a memory of its own.
    """

    def __init__(self, policies: Sequence[nn.Module], owners: dict[Key, Tensor], actions: dict[Key, list[Key]]) -> None:
        super().__init__()
        playing = torch.cat(list(owners.values())).unique().tolist()
        self.policies = nn.ModuleDict({str(number): policies[number] for number in playing})
        self.owners, self.actions = owners, actions

    def forward(self, td: TensorDictBase) -> TensorDictBase:
        given = td.copy()
        for number, policy in self.policies.items():
            own, suffix = given.copy(), f" of run {number}"
            for key in map(full_key, given.keys(include_nested=True, leaves_only=True)):
                if key[-1].endswith(suffix):
                    own.rename_key_(key, (*key[:-1], key[-1].removesuffix(suffix)))
            own = policy(own)
            for key in map(full_key, own.keys(include_nested=True, leaves_only=True)):
                if key[0] == "next":
                    td[*key[:-1], key[-1] + suffix] = own[key]
            for group, owners in self.owners.items():
                for key in self.actions[group]:
                    plays = (owners == int(number)).to(own[key].device).view(-1, *[1] * (own[key].ndim - 2))
                    td[key] = own[key].where(plays, td.get(key, own[key]))
        return td


def _shared_game(folders: Sequence[Any], runs: Sequence[Settings], options: Mapping[str, Any]) -> Settings:
    """Return the settings of a game that gives each policy all that it may read. Refuse runs of different games."""
    first, free = runs[0], {"backend", "compile", "device", *options}
    for folder, run in zip(folders, runs, strict=True):
        if run.env != first.env:
            raise ValueError(f"{folders[0]} played {first.env}, and {folder} {run.env}. Name the env to play in.")
        for key in sorted({*first.options, *run.options} - free):
            if (ours := first.options.get(key, "its default")) != (theirs := run.options.get(key, "its default")):
                raise ValueError(
                    f"The option {key} was {ours} in {folders[0]}, and {theirs} in {folder}. Choose it, as {key}=..."
                )
    return Settings(
        **{name: getattr(first, name) for name in ("env", "num_envs", "num_workers", "device", "eval_steps")},
        options=first.options | dict(options),
        team_reward=all(run.team_reward for run in runs),
        critic_input="observations",
        image_size=2**31,  # Each policy shrinks the images to its own size.
    )


def _default_seats(names: dict[Key, list[str]]) -> dict[str, Seats]:
    levels = dict.fromkeys(group[:depth] for group in names for depth in range(1, len(group) + 1))
    choices = {"/".join(level): _chosen(names, level) for level in levels}
    for group, members in names.items():
        half = torch.arange(len(members)) < len(members) // 2
        choices[",".join(members[: len(members) // 2])] = _chosen(names, None) | {group: half}
    return {text: seats for text, seats in choices.items() if _is_split(seats)}


def _seats(text: str, names: dict[Key, list[str]]) -> Seats:
    seats = _chosen(names, None)
    for part in text.split(","):
        whole = _chosen(names, tuple(part.split("/")))
        own = {group: whole[group] | torch.tensor([name == part for name in names[group]]) for group in names}
        if not any(map(torch.any, own.values())):
            known = {"/".join(group): members for group, members in names.items()}
            raise ValueError(f"There is no team, group or agent {part!r}. The groups and their agents are {known}.")
        seats = {group: seats[group] | own[group] for group in names}
    if not _is_split(seats):
        raise ValueError(f"{text!r} is all of the agents. Leave some for the other run to play.")
    return seats


def _chosen(names: dict[Key, list[str]], level: Key | None) -> Seats:
    """Choose all the agents under `level`, or none."""
    under = {group: level is not None and group[: len(level)] == level for group in names}
    return {group: torch.full([len(members)], under[group]) for group, members in names.items()}


def _is_split(seats: Seats) -> bool:
    return len(torch.cat(list(seats.values())).unique()) == 2
