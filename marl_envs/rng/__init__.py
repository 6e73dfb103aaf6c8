"""The only code that touches the global random generators of torch, NumPy and Python. The adapters may use it too.

`IsolatedRng` gives a game or a policy its own random stream, and `forked` gives a trial run a temporary one.
`draws_globally` says whether some code needs a stream. The other functions read, write and seed any generator.
"""

from marl_envs.objects.generators import get_state, is_generator, is_global, set_state
from marl_envs.rng.isolation import IsolatedRng, forked, global_state, set_global_state
from marl_envs.rng.scan import draws_globally
from marl_envs.rng.states import HOST, derived_seed, global_generators, same_state, set_seed

__all__ = [
    "HOST",
    "IsolatedRng",
    "derived_seed",
    "draws_globally",
    "forked",
    "get_state",
    "global_generators",
    "global_state",
    "is_generator",
    "is_global",
    "same_state",
    "set_global_state",
    "set_seed",
    "set_state",
]
