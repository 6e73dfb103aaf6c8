"""Info that a game shows only after it was built: a new key, or a value that needs a wider dtype.

Info is the only part of an env's specs that can grow during a run. A key is 0 on the steps that lack it.
"""

from collections.abc import Mapping

import numpy as np
import torch

from marl_envs.envs.flat_specs import FlatSpecs
from marl_envs.leaves import Form, Key, Leaves, forms_of, numpy_dtype, public_key
from marl_envs.specs import EnvSpecs, Unbounded


def wider_dtype(first: torch.dtype, second: torch.dtype) -> torch.dtype:
    """Return a dtype that holds the values of both. Unlike torch, NumPy takes float64 for an int64 and a float32."""
    if first == second:
        return first
    return torch.from_numpy(np.empty(0, np.result_type(numpy_dtype(first), numpy_dtype(second)))).dtype


def info_forms(specs: EnvSpecs, leaves: Mapping[Key, object]) -> dict[Key, Form]:
    """Return the shapes and dtypes of the info keys among `leaves`, which are tensors or specs."""
    return forms_of({key: leaf for key, leaf in leaves.items() if "info" in key and specs.is_info(key)})


def with_info(specs: EnvSpecs, forms: Mapping[Key, Form]) -> EnvSpecs | None:
    """Return a copy of `specs` that holds info of these `forms` too, or None if `specs` does already."""
    grown = {}
    for key, (shape, dtype) in forms.items():
        if (known := specs.observation_spec.get(key)) is None:
            grown[key] = Unbounded(shape, dtype)
        elif known.shape != shape:
            raise ValueError(
                f"The info {public_key(key)!r} must keep one shape, {list(known.shape)}, but got {list(shape)}. "
                "Pad it, or leave it out with the adapter's info_spec={key: None}."
            )
        elif (wider := wider_dtype(known.dtype, dtype)) != known.dtype:
            grown[key] = Unbounded(shape, wider)
    if not grown:
        return None
    specs = specs.clone()
    specs.observation_spec.update(grown)
    return specs


def with_all_info(specs: FlatSpecs, leaves: Leaves) -> Leaves:
    """Return `leaves` with every info key of `specs`, each in its spec's dtype."""
    filled = dict(leaves)
    for key, spec in specs.info.items():
        if key not in leaves:
            filled[key] = spec.zero()
        elif leaves[key].dtype != spec.dtype:
            filled[key] = leaves[key].to(spec.dtype)
    return filled
