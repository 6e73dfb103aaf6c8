"""The public names of `marl_envs`. Each subpackage lists its own in `__all__`."""

from marl_envs import learn as learn
from marl_envs.collectors import *  # noqa: F403
from marl_envs.envs import *  # noqa: F403
from marl_envs.episodes.masks import reset_masks as reset_masks
from marl_envs.memory import require_memory as require_memory
from marl_envs.registry import has_torch_backend as has_torch_backend
from marl_envs.registry import is_natively_batched as is_natively_batched
from marl_envs.registry import make as make
from marl_envs.registry import parse_options as parse_options
from marl_envs.runners import *  # noqa: F403
from marl_envs.specs import *  # noqa: F403
from marl_envs.transforms import *  # noqa: F403
from marl_envs.video import record as record
