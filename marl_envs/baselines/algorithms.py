"""The algorithms by name, and the calls that set one up and run it."""

import pkgutil
import warnings
from typing import Any

from torch import nn

from marl_envs.baselines.envs import reference
from marl_envs.baselines.settings import Settings, merged, read_preset
from marl_envs.baselines.trainer import Stop, Trainer, run

ALGORITHMS = {
    "mappo": "mappo:Mappo",
    "ippo": "mappo:Ippo",
    "happo": "happo:Happo",
    "qmix": "qmix:Qmix",
    "vdn": "qmix:Vdn",
    "maddpg": "maddpg:Maddpg",
    "self-play": "self_play:SelfPlay",
}
"""Each algorithm's file in this package, and its class."""


def trainer_of(algorithm: str) -> type[Trainer]:
    if algorithm not in ALGORITHMS:
        raise ValueError(f"There is no algorithm {algorithm!r}. The algorithms are {', '.join(ALGORITHMS)}.")
    return pkgutil.resolve_name(f"{__package__}.{ALGORITHMS[algorithm]}")


def configure(algorithm: str, /, **settings: Any) -> Settings:
    """Return the checked settings of a run: the algorithm's defaults, then those of any `preset`, then those given.

    >>> configure("mappo", env="rware:tiny-2ag", lr=3e-4).epochs
    8
    """
    kind = trainer_of(algorithm).Settings
    if (preset := settings.get("preset")) is not None:
        common, tables = read_preset(preset)
        if unknown := sorted(tables.keys() - ALGORITHMS.keys()):
            raise ValueError(
                f"The preset {preset} has a table {unknown[0]!r}. Name it options, or one of {[*ALGORITHMS]}."
            )
        if tables and algorithm not in tables:
            warnings.warn(
                f"The preset {preset} is tuned for {', '.join(tables)}, and not for {algorithm}.", stacklevel=2
            )
        settings = merged(common, tables.get(algorithm, {}), settings)
    env = settings.get("env", kind.env)
    env = reference(env) if callable(env) else env
    return kind.of(merged({"options": kind.default_options(str(env))}, settings, {"env": env, "algorithm": algorithm}))


def train(algorithm: str | Settings, /, *, stop: Stop | None = None, **settings: Any) -> nn.Module:
    """Train as `marl-envs train` does, and return the policy. Its `settings.out` is the folder with the results.

    On SIGTERM it saves, and raises `SystemExit(143)`.

    Args:
        algorithm: one of `ALGORITHMS`, or what `configure` returned.
        stop: is called with the policy and each new point of the curve, and ends the run by returning True.
        settings: the command's flags, with underscores. `options` is a dict of the env's options, and `env` may also
            be a function or a class that builds an env.
    """
    given = algorithm.replace(**settings) if isinstance(algorithm, Settings) else configure(algorithm, **settings)
    return run(trainer_of(given.algorithm), given, stop)
