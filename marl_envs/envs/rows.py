"""The base class of envs that run on the host and write NumPy arrays."""

from abc import abstractmethod
from typing import Any

from marl_envs.envs.base import EnvBase
from marl_envs.envs.declared import declarations_of
from marl_envs.envs.reserved import no_hook
from marl_envs.envs.row_stepper import Arrays, RowStepper
from marl_envs.episodes.arrays import Masks
from marl_envs.episodes.levels import Respawn
from marl_envs.specs.base import Device


class RowEnv(EnvBase):
    """An unbatched env that reads and writes NumPy arrays in place, at a fraction of the cost of TensorDict hooks.

    `inputs` holds the actions and other declared inputs. `outputs` holds the observations, rewards and declared flags,
    and each level's `is_init`, which a step may set for an entry that the game brought back. Both are dicts by full
    tuple key, with arrays in the specs' shapes. In a runner they are rows of the batch's arrays.

    Outputs keep their values between calls, except that `is_init` is cleared before each step, flags are cleared under
    a reset mask, and everything is zeroed before a root reset. Writing to an array broadcasts and casts silently, so
    check what the simulator gives. Info that the specs lack, or whose dtype they cannot hold, goes into `late_outputs`
    on each call that has it, as the level's whole array; the specs then grow.

    >>> import marl_envs as me
    >>> class Clock(me.RowEnv):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.observation_spec = me.Unbounded((1,))
    ...     def _reset_row(self, masks):
    ...         self.outputs["observation",][0] = 1
    ...     def _step_row(self):
    ...         self.outputs["observation",][0] += 1
    >>> me.SerialEnv(2, Clock).rollout(3)["observation"][0, :, 0]
    tensor([1., 2., 3.])
    """

    inputs: Arrays
    outputs: Arrays
    _reset = _step = no_hook

    def __init__(self, device: Device = None, *, respawn: Respawn = True, run_type_checks: bool = True) -> None:
        super().__init__((), device, respawn=respawn, run_type_checks=run_type_checks)
        self.late_outputs: Arrays = {}
        declarations_of(self).stepper_type = RowStepper

    @abstractmethod
    def _reset_row(self, masks: Masks) -> None:
        """Restart what is under `masks` (each level's effective mask, by level) and write the observations.

        The caller's options come as keywords.
        """

    @abstractmethod
    def _step_row(self) -> None:
        """Apply `inputs` and write `outputs`."""

    def _bind_rows(self) -> None:
        """Called whenever `inputs` and `outputs` become new arrays, so that views of them can be kept."""

    def __getstate__(self) -> dict[str, Any]:
        if "outputs" in vars(self):
            # A copy's arrays would no longer be views of one another.
            raise TypeError(
                f"This {type(self).__name__} is in use and cannot be copied. Use state_dict(), or a factory."
            )
        return vars(self)
