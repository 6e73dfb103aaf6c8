"""Specs: the keys, shapes, dtypes and ranges of what an env takes and gives."""

from marl_envs.specs.base import Leaf, Spec
from marl_envs.specs.composite import Composite
from marl_envs.specs.continuous import Bounded, Unbounded
from marl_envs.specs.discrete import Binary, Categorical, MultiCategorical, OneHot
from marl_envs.specs.env_specs import EnvSpecs

__all__ = [
    "Binary",
    "Bounded",
    "Categorical",
    "Composite",
    "EnvSpecs",
    "Leaf",
    "MultiCategorical",
    "OneHot",
    "Spec",
    "Unbounded",
]
