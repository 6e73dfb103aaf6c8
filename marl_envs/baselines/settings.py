"""What a run is told. Each setting is a flag of `marl-envs train`, a keyword of `train` and a key of a preset."""

import dataclasses
import difflib
import math
import os
import tomllib
import typing
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch

import marl_envs as me

PRESETS = Path(__file__).with_name("presets")


class Rule(NamedTuple):
    """What a setting means, and the values that it takes. One with no `help` is the trainer's to set."""

    help: str
    least: float = -math.inf
    most: float = math.inf
    choices: tuple[str, ...] = ()
    free: bool = False
    """Whether a resumed run may change it."""
    types: tuple[type, ...] = ()


def setting(default: Any, help: str, **limits: Any) -> Any:
    """Declare a field of `Settings`. A callable `default` is called for each run; `limits` are those of a `Rule`."""
    how = {"default_factory" if callable(default) else "default": default}
    return dataclasses.field(**how, metadata={"rule": Rule(help, **limits)})


@dataclass(kw_only=True)
class Settings:
    """The settings that every algorithm has. A subclass adds its own, and may give these other defaults."""

    algorithm: str = setting("", "")
    env: str = setting("vmas:navigation", "an id from `marl-envs list`, or file.py:factory for an env of your own")
    options: dict = setting(dict, "")
    """The env's options, as `make` takes them."""
    preset: str | None = setting(None, "settings to start from: a bundled preset, or a TOML file", free=True)
    seed: int = setting(0, "seeds the envs, the networks and the actions", least=0)
    frames: int = setting(90_000, "env steps to train for", least=1, free=True)
    num_envs: int = setting(60, "envs stepped together", least=1, free=True)
    num_workers: int = setting(0, "processes that step the copies of a Python game", least=0, free=True)
    device: str = setting(
        lambda: "cuda" if torch.cuda.is_available() else "cpu",
        "for the networks, and for VMAS or a torch game",
        free=True,
    )
    compile: bool | None = setting(
        None, "compile the update and a torch env's steps (default: where it pays)", free=True
    )
    bfloat16: bool = setting(False, "multiply in bfloat16 in the compiled update, if that is faster here")

    team_reward: bool = setting(False, "train every agent on the sum of all agents' rewards")
    action_mask: bool = setting(True, "keep to the actions that the game says are legal")
    agent_id: bool = setting(True, "let agents that share weights know their index")
    critic_input: str = setting(
        "auto",
        "what a central critic reads; auto is the game's state, unless that is far too large",
        choices=("auto", "state", "observations"),
    )
    encoder: str = setting("auto", "convolve grids of at least 8 by 8, none, or all", choices=("auto", "mlp", "conv"))
    image_size: int = setting(96, "the longest side of an image; a larger one is shrunk", least=8)
    hidden: int = setting(64, "width of the networks", least=1)
    lr: float = setting(2e-3, "learning rate", least=0)
    gamma: float = setting(0.95, "discount for each move", least=0, most=1)

    evaluations: int = setting(4, "evenly spaced evaluations after the first; 0 for none at all", least=0, free=True)
    eval_episodes: int = setting(20, "episodes in each", least=1, free=True)
    eval_steps: int = setting(10_000, "steps after which it cuts an episode, and says so", least=1, free=True)
    eval_actions: str = setting("both", "the actions that it plays", choices=("both", "greedy", "sampled"), free=True)
    tensorboard: bool = setting(False, "also write the curves as TensorBoard logs", free=True)
    video: bool = setting(False, "record the trained agents", free=True)
    out: Path | None = setting(None, "folder for the results (default: runs/<env>-<algorithm>-<seed>)", free=True)
    save_every: float = setting(30.0, "seconds between checkpoints", least=0, free=True)
    resume: bool = setting(False, "go on from the checkpoint in that folder", free=True)

    legacy: bool = setting(False, "")
    """Whether a script of version 0.1.0 began the run. Its weights expect the inputs that they were trained on."""

    def __post_init__(self) -> None:
        for name, rule in self.rules().items():
            setattr(self, name, _checked(name, getattr(self, name), rule))
        for name, value in self.options.items():
            if not _is_plain(value):
                raise ValueError(
                    f"The option {name}={value!r} cannot be saved with the run. Use numbers, text, lists and dicts, or "
                    "build the env in a function and pass that as the env."
                )
        try:
            torch.zeros(1, device=self.device)
        except (RuntimeError, AssertionError) as error:
            raise ValueError(f"torch cannot use {self.device!r}: {str(error).splitlines()[0]}") from None

    @property
    def label(self) -> str:
        """The algorithm's name in the name of a folder."""
        return self.algorithm

    @property
    def central(self) -> bool:
        """Whether a critic or a mixer reads the whole env."""
        return True

    @staticmethod
    def default_options(id: str) -> dict[str, Any]:
        """Return the options that the env `id` gets unless it is given others."""
        options = {"max_steps": 100} if id.startswith("vmas:") else {}  # Most scenarios never end by themselves.
        return options | ({"n_agents": 3} if id == "vmas:navigation" else {})

    def wrap(self, env: me.EnvBase) -> me.EnvBase:
        """Add the transforms that the algorithm needs, in training and in evaluation."""
        return me.TransformedEnv(env, me.TeamReward(existing="add")) if self.team_reward else env

    @classmethod
    def rules(cls) -> dict[str, Rule]:
        """Return the rule of each setting. One that a subclass gives a plain default keeps the rule that it had."""
        declared = (each for base in cls.__mro__[-2::-1] for each in dataclasses.fields(base))
        rules, hints = (
            {each.name: each.metadata["rule"] for each in declared if each.metadata},
            typing.get_type_hints(cls),
        )
        return {
            name: rule._replace(types=typing.get_args(hints[name]) or (hints[name],)) for name, rule in rules.items()
        }

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Build the settings from `values`, and refuse a name that is not among them."""
        rules = cls.rules()
        for name in values.keys() - rules.keys():
            near = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(name, rules, n=1))
            raise ValueError(f"{values['algorithm']} has no setting {name!r}.{near} A game's options go in `options`.")
        return cls(**values)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with these changes. `options` are added to the present ones."""
        return self.of(merged(vars(self), changes))

    def as_dict(self) -> dict[str, Any]:
        return vars(self) | {"out": self.out and str(self.out)}

    def fixed(self) -> dict[str, Any]:
        """Return the settings that a resumed run must keep."""
        kept = {name: getattr(self, name) for name, rule in self.rules().items() if not rule.free}
        return kept | {"options": {k: v for k, v in self.options.items() if k not in ("device", "compile")}}


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Lay settings over one another, the last on top. The env's options merge one by one."""
    values: dict[str, Any] = {"options": {}}
    for layer in layers:
        if not isinstance(options := layer.get("options", {}), Mapping):
            raise ValueError(f"options must map names to values, got {options!r}.")
        values = {**values, **layer, "options": {**values["options"], **options}}
    return values


def preset_file(preset: str | os.PathLike[str]) -> Path:
    """Return the file of a bundled preset, or a user's own if `preset` ends in .toml."""
    bundled = {file.stem: file for file in sorted(PRESETS.glob("*.toml"))}
    file = bundled.get(str(preset), Path(preset))
    if file.suffix != ".toml" or not file.is_file():
        raise ValueError(f"There is no preset {str(preset)!r}. Pass a .toml file, or one of {list(bundled)}.")
    return file


def read_preset(preset: str | os.PathLike[str]) -> tuple[dict[str, Any], dict[str, dict[str, Any]]]:
    """Return a preset's settings for every algorithm, and its table for each one."""
    try:
        values = tomllib.loads(preset_file(preset).read_text(encoding="utf-8"))
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"The preset {preset} is not valid TOML: {error}.") from None
    tables = {name: value for name, value in values.items() if isinstance(value, dict) and name != "options"}
    return {name: value for name, value in values.items() if name not in tables}, tables


def _checked(name: str, value: Any, rule: Rule) -> Any:
    """Return `value` in the setting's own type, or refuse it."""
    kind = rule.types[0]
    if kind in (Path, str) and isinstance(value, str | os.PathLike):
        value = kind(value)
    elif kind in (int, float) and not isinstance(value, bool | str) and hasattr(value, "__float__"):
        value = kind(value) if kind is float or float(value).is_integer() else value  # 2e6 frames are whole.
    if not isinstance(value, rule.types) or (isinstance(value, bool) and kind is not bool):
        raise ValueError(f"{name} must be of type {kind.__name__}, got {value!r}.")
    if rule.choices and value not in rule.choices:
        raise ValueError(f"{name} must be one of {', '.join(rule.choices)}, got {value!r}.")
    if isinstance(value, int | float) and not rule.least <= value <= rule.most:
        limits = [f"at {side} {limit}" for side in ("least", "most") if math.isfinite(limit := getattr(rule, side))]
        raise ValueError(f"{name} must be {' and '.join(limits) or 'a number'}, got {value!r}.")
    return value


def _is_plain(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return type(value) in (bool, int, float, str, type(None))
