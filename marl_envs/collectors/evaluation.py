"""Measures a policy on whole episodes, without favouring the short ones."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict

from marl_envs.collectors.evaluation_env import evaluating
from marl_envs.collectors.policies import placed
from marl_envs.collectors.schedule import MAX_STEPS, EpisodeSchedule
from marl_envs.counts import checked_count
from marl_envs.envs import EnvBase
from marl_envs.envs.loop import RolloutLoop, reset_each
from marl_envs.envs.policy import Policy, require_callable
from marl_envs.envs.run_state import Options, checked_options
from marl_envs.envs.stepper import Stepper
from marl_envs.episodes.arrays import as_tensor
from marl_envs.episodes.masks import read_masks
from marl_envs.learn.scoring import final_info, share_of, shared_rewards
from marl_envs.leaves import CPU, Leaves, nest, public_key, resolve_device, return_key, to_device, to_host, where
from marl_envs.memory import require_memory
from marl_envs.moments import Statistics
from marl_envs.registry import make
from marl_envs.seeds import checked_seed
from marl_envs.specs.base import Device
from marl_envs.transfer import moved
from marl_envs.workers import WorkerError


def evaluate(
    env: EnvBase | Callable[[], EnvBase] | str,
    policy: Policy | None = None,
    episodes: int | None = None,
    *,
    reset_options: Mapping[str, Any] | Sequence[Mapping[str, Any]] | None = None,
    seed: int | None = None,
    max_steps: int = MAX_STEPS,
    progress: bool = False,
    policy_device: Device = None,
    statistics: Statistics | Literal[False] | None = None,
) -> TensorDict:
    """Play whole episodes, and return a TensorDict `[episodes]` on the CPU.

    It has `"length"`, `[episodes]`, and a `"return"` beside each reward, such as `("agents", "return")`,
    `[episodes, n, 1]`: all that the entry was paid in the episode. `"final"` holds what the env gave on each episode's
    last step; for an agent that ended earlier, `info` is that of its own last step, wherever the episode's last step
    has zeros. Each env of the batch plays a fixed number of the episodes, so short episodes are not favoured. The
    global generators, and the policy's own generators and buffers, are left as they were.

    A reward that a `RewardNorm` scales is reported as it was before that, so the training env gives the game's return.

    Args:
        env: an env, which is restored afterwards, even in mid-episode; or an id or a function to build one from.
        policy: any callable from TensorDict to TensorDict, or a dict with one for each group; None plays at random.
        episodes: by default 10, or one for each of `reset_options`.
        reset_options: a list with the reset options of each episode, or one dict for all, in place of the env's own.
        seed: fixes the episodes, and the policy's draws from the global generators.
        max_steps: an episode that lasts longer is an error.
        progress: whether to show a progress bar.
        policy_device: where the policy runs; by default, on the env's device.
        statistics: a collector's `statistics()`, by which the env's `ObservationNorm` and `RewardNorm` then scale.
            False asks for unscaled observations.

    >>> import marl_envs as me
    >>> scores = evaluate(me.make("pettingzoo:mpe/simple_spread", num_envs=2), None, episodes=3, seed=0)
    >>> scores["length"], scores["agents", "return"].shape
    (tensor([25, 25, 25]), torch.Size([3, 3, 1]))
    """
    from tqdm.auto import tqdm  # In a notebook this imports widgets, which `import marl_envs` should not.

    episodes, tests = _checked_tests(episodes, reset_options)
    max_steps = checked_count("max_steps", max_steps, 1)
    seed = None if seed is None else checked_seed(seed)
    device = None if policy_device is None else resolve_device(policy_device)
    require_callable(policy)
    with contextlib.ExitStack() as stack:
        source = partial(make, env) if isinstance(env, str) else env
        stepper = stack.enter_context(evaluating(source, policy, seed, statistics))
        stepper.use_batch()
        tally = _Tally(stepper, episodes)
        schedule = EpisodeSchedule(stepper, episodes)

        def options() -> list[Options] | None:
            # An env that has finished its episodes keeps stepping with the batch, so its resets still need options.
            return tests and [tests[number] for number in np.minimum(schedule.playing, episodes - 1)]

        if tests is not None:
            stack.callback(_put_options, _take_options(stepper), stepper)
        reset_each(stepper, read_masks(stepper.specs.levels, stepper.state.flags, {}), {}, options())
        loop = RolloutLoop(stepper, placed(policy, device), policy_device=device)
        bar = stack.enter_context(tqdm(total=episodes, unit=" episodes", desc="Evaluating", disable=not progress))
        while not schedule.complete:
            schedule.refuse_overlong("max_steps", max_steps)
            if stepper.state.any_flags:
                loop.restart(options())
            now, results, *_ = loop.step(reset=False)
            envs, numbers = schedule.advance(results)
            tally.add(now, results, envs, numbers)
            bar.update(len(envs))
        stepper.raise_pending()
        return tally.scores(schedule.lengths)


def _checked_tests(episodes: int | None, options: Any) -> tuple[int, list[Options] | None]:
    """Return the number of episodes, and a copy of the reset options of each if there are any."""
    listed = isinstance(options, Sequence) and not isinstance(options, str)
    if listed and (not options or episodes not in (None, len(options))):
        raise ValueError(
            f"reset_options has {len(options)} entries for {episodes or 'at least 1'} episodes. Give one for each."
        )
    count = checked_count("episodes", (len(options) if listed else 10) if episodes is None else episodes, 1)
    if options is None:
        return count, None
    try:
        checked = checked_options(options, count)
    except TypeError as error:
        raise TypeError(f"reset_options must be a dict, or a list with one for each episode. {error}") from None
    return count, checked if isinstance(checked, list) else [checked] * count


def _take_options(stepper: Stepper) -> tuple[Any, list[Any]]:
    """Clear the reset options of the env and of the envs inside it, and return the options that they had."""
    own, stepper.run.reset_options = stepper.run.reset_options, {}
    return own, stepper.map_inner(_take_options)


def _put_options(taken: tuple[Any, list[Any]], stepper: Stepper) -> None:
    stepper.run.reset_options, inner = taken
    with contextlib.suppress(WorkerError):  # An env whose worker has died raises again on its next use.
        stepper.map_inner({index: partial(_put_options, each) for index, each in enumerate(inner)})


class _Tally:
    """Adds up each episode's rewards, and keeps its last step."""

    def __init__(self, stepper: Stepper, episodes: int) -> None:
        self.stepper, self.episodes, specs = stepper, episodes, stepper.specs
        self.envs, self.ndim = specs.batch_size.numel(), len(specs.batch_size)
        self.own = {return_key(key): key for key in specs.rewards}
        self.shared = shared_rewards(specs.masks, specs.rewards)
        shapes = {key: specs.rewards[reward].shape[self.ndim :] for key, reward in self.own.items()}
        for key, reward in self.shared.items():
            shapes[key] = specs.nodes[key[:-1]][self.ndim :] + specs.rewards[reward].shape[-1:]
        sums = 8 * (2 + sum(shape.numel() for shape in shapes.values()))
        require_memory(episodes * (sums + specs.transition_nbytes // self.envs), f"{episodes:,} episodes")
        self.running = {key: np.zeros((self.envs, *shape)) for key, shape in shapes.items()}
        self.returns = {key: np.zeros((episodes, *shape)) for key, shape in shapes.items()}
        self.left_with: Leaves = {}
        """The info of the step on which each agent last ended."""
        self.last_steps: list[Leaves] = []
        self.order: list[np.ndarray] = []
        """The numbers of the episodes in each of `last_steps`."""

    def add(self, now: Leaves, after: Leaves, envs: np.ndarray, numbers: np.ndarray) -> None:
        """Count one step, on which these `envs` finished the episodes of these `numbers`."""
        specs, state = self.stepper.specs, self.stepper.state
        if self.stepper.traits.normalizes_rewards:
            after = after | self.stepper.unnormalized_rewards()
        paid = {key: after[reward] for key, reward in self.own.items()}
        paid |= {key: share_of(after[reward], now[(*key[:-1], "done")]) for key, reward in self.shared.items()}
        for key, value in moved(paid, CPU).items():
            self.running[key] += to_host(value.double()).reshape(self.running[key].shape)
        if state.any_flags:
            for key, sums in self.running.items():
                self.returns[key][numbers] = sums[envs]
                sums[state.flags["done",].reshape(-1)] = 0
            after = after | self._info_of_the_ended(after)
        if len(envs):
            index = to_device(envs, specs.device)
            flat = {key: after[key].reshape(self.envs, *after[key].shape[self.ndim :]) for key in specs.results}
            self.last_steps.append(moved({key: value.index_select(0, index) for key, value in flat.items()}, CPU))
            self.order.append(numbers)

    def scores(self, lengths: np.ndarray) -> TensorDict:
        specs = self.stepper.specs
        scores: Leaves = {("length",): torch.from_numpy(lengths)}
        for key, paid in (self.own | self.shared).items():
            if self.stepper.traits.normalizes_rewards and np.isnan(self.returns[key]).any():
                raise ValueError(
                    f"evaluate cannot tell what {public_key(paid)!r} would be without RewardNorm. Put RewardNorm after "
                    "each transform that adds or reshapes a reward, in every copy of the env, or evaluate in an env "
                    "that has no RewardNorm."
                )
            scores[key] = torch.from_numpy(self.returns[key]).to(specs.rewards[paid].dtype)
        order = torch.from_numpy(np.concatenate(self.order).argsort())
        for key, spec in specs.results.items():
            # Info may have appeared, or taken a wider dtype, after an episode had ended.
            blank = torch.zeros(1, *spec.shape[self.ndim :], dtype=spec.dtype, device=CPU)
            parts = [step.get(key, blank).expand(len(step["done",]), *blank.shape[1:]) for step in self.last_steps]
            scores["final", *key] = torch.cat([part.to(spec.dtype) for part in parts]).index_select(0, order)
        nodes = {key: torch.Size((self.episodes, *size[self.ndim :])) for key, size in specs.nodes.items()}
        return nest(scores, nodes | {("final", *key): size for key, size in nodes.items()}, CPU)

    def _info_of_the_ended(self, after: Leaves) -> Leaves:
        """Return the step's info, with the zeros of each agent that has ended replaced by its own last info."""
        specs, state, info = self.stepper.specs, self.stepper.state, Leaves()
        for key in specs.info:
            done, value = specs.levels[specs.level_of[key]].done, after[key]
            gone = as_tensor(state.flags_before[done], specs.device)
            self.left_with[key] = where(gone, self.left_with.get(key, value.new_zeros(())), value)
            info[key] = final_info(value, self.left_with[key])
        return info
