"""The collector inside a worker, be that a process or a Ray actor."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensordict.nn import InteractionType, set_interaction_type

from marl_envs.collectors.base import steps_per_batch
from marl_envs.collectors.collector import Collector, built
from marl_envs.collectors.policies import PolicyParts
from marl_envs.collectors.policy_copy import PolicyCopy
from marl_envs.collectors.streams import PrivateStream, seed_generator
from marl_envs.envs import EnvBase
from marl_envs.envs.player import Player
from marl_envs.envs.wrapper import layers
from marl_envs.leaves import Leaves, Nodes
from marl_envs.runners import SerialEnv
from marl_envs.saving import State, unseal
from marl_envs.specs import EnvSpecs
from marl_envs.workers import SharedTensors, heartbeat, progress


@dataclass(frozen=True)
class Parcel:
    """One worker's batch, `[*B, T]`. Shared memory is the worker's to overwrite once it is asked for the next."""

    number: int
    content: Leaves | SharedTensors
    nodes: Nodes
    episodes: int

    @property
    def leaves(self) -> Leaves:
        return self.content.tensors if isinstance(self.content, SharedTensors) else self.content


class Station(Collector):
    """Plays one batch for each request.

    Args:
        sharers: the number of workers whose frames make up `frames_per_batch`.
        seed: of the policy's streams; with `seeds_env`, of the env too.
        episodes: how many trajectory ids have been used by the workers that this one replaces.
        shares_memory: whether the parent is on this machine.
    """

    def __init__(
        self,
        factory: Callable[[], EnvBase],
        policy: PolicyCopy,
        *,
        frames_per_batch: int,
        sharers: int,
        seed: int,
        seeds_env: bool,
        episodes: int,
        shares_memory: bool,
        **options: Any,
    ) -> None:
        def fitting_env() -> EnvBase:
            env = built(factory)
            try:
                steps_per_batch(frames_per_batch, sharers * env.batch_size.numel(), what)
            except ValueError:
                env.close()
                raise
            return env

        what = "the number of envs in all workers" if sharers > 1 else "the number of envs in a worker"
        super().__init__(
            fitting_env,
            frames_per_batch=max(frames_per_batch // sharers, 1),
            seed=seed if seeds_env else None,
            **options,
        )
        self._stream, self._episodes = PrivateStream(seed), episodes
        self._shares_memory, self._slot = shares_memory, progress()
        self._parcel: Parcel | None = None
        self._receive(policy)
        self._keys_known = self.policy is None
        self._new_player()  # Refuses a bad policy.spec now.
        _let_faults_name_the_env(self.env)

    def describe(self) -> tuple[EnvSpecs, int | None, str | None]:
        return self.env.specs.to("cpu"), self.env._last_seed, self.env._runner_caveat()

    def collect(
        self, policy: PolicyCopy | None, number: int, random_steps: int, interaction: InteractionType | None
    ) -> Parcel:
        """Return batch `number`: the last one again, if an error or Ctrl-C kept the parent from taking it."""
        self._receive(policy)
        last = self._parcel
        if last is not None and last.number == number:
            return last
        with set_interaction_type(interaction):
            leaves, nodes = self._collect(random_steps)
        self._parcel = Parcel(number, self._packed(leaves, last), nodes, self._episodes)
        return self._parcel

    def reset(self) -> None:
        super().reset()
        self._parcel = None

    def save(self, policy: PolicyCopy | None) -> State:
        self._receive(policy)
        return self.state_dict()

    def check(self, state: State) -> None:
        """Refuse the state of another env, before any worker has loaded its own."""
        unseal(self.env._describe_source(), state["state"]["env"])

    def load(self, policy: PolicyCopy, state: State) -> None:
        self._receive(policy)
        self.load_state_dict(state)

    def _receive(self, copy: PolicyCopy | None) -> None:
        if copy is None or self._stream is None:
            return
        policy, known = copy.open(self._policy_device), PolicyParts(self.policy).generators
        # Every worker's copy comes with the same state in the generators that the policy holds.
        for name, generator in PolicyParts(policy).generators.items():
            if name not in known:
                seed_generator(generator, self._stream.seed, name)
        self._use(policy, copy.version)

    def _packed(self, leaves: Leaves, last: Parcel | None) -> Leaves | SharedTensors:
        if not self._shares_memory:
            return {key: value.cpu() for key, value in leaves.items()}
        layout = {key: (tuple(value.shape), value.dtype) for key, value in leaves.items()}
        shared = last and last.content
        if not (isinstance(shared, SharedTensors) and shared.layout == layout):
            shared = SharedTensors(layout)
        for key, value in leaves.items():
            shared.tensors[key].copy_(value)
        return shared

    def _play_step(self, player: Player, random: bool) -> None:
        heartbeat()
        self._slot[0] = -1  # The policy acts first, and its faults are no env's.
        super()._play_step(player, random)


def _let_faults_name_the_env(env: EnvBase) -> None:
    if isinstance(env := layers(env)[-1], SerialEnv):
        env._progress = progress()
        env._use_rows()
