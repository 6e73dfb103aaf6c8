"""Write docs/api.md from the docstrings of the public names."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import marl_envs
import marl_envs_adapters

PAGE = Path(__file__).with_name("api.md")
HOOKS = {
    "EnvBase": (
        "_reset",
        "_step",
        "_check_inputs",
        "_set_seed",
        "_render",
        "_close",
        "_state_dict",
        "_load_state_dict",
        "_identity",
    ),
    "RowEnv": ("_reset_row", "_step_row", "_bind_rows"),
}
_SPECS = ("observation_spec", "action_spec", "reward_spec", "done_spec")
_COUNTS = ("policy", "frames", "policy_version")
ATTRIBUTES = {
    "EnvBase": (*_SPECS, "input_spec", "batch_size", "device", "batch_locked", "run_type_checks", "rng"),
    "EnvSpecs": (*_SPECS, "extra_input_spec", "group_map", "respawn", "clipped"),
    "RowEnv": ("inputs", "outputs"),
    "TransformedEnv": ("base_env", "transforms"),
    "Transform": ("observation_keys", "reward_keys", "action_keys"),
    "Spec": ("shape", "device"),
    "Leaf": ("dtype",),
    "Bounded": ("low", "high"),
    "Categorical": ("n",),
    "OneHot": ("n",),
    "MultiCategorical": ("nvec",),
    "Collector": ("env", *_COUNTS),
    "MultiSyncCollector": _COUNTS,
    "MultiAsyncCollector": _COUNTS,
    "RayCollector": _COUNTS,
    "ObservationNorm": ("frozen",),
    "RewardNorm": ("frozen",),
    "VmasEnv": ("unwrapped",),
}
UNLISTED = {
    "Leaf": ("blank", "interval", "rand_legal", "valid"),
    "Composite": ("lock_", "nodes"),
    "EnvSpecs": ("differences", "level_of"),
    "MultiAsyncCollector": ("state_dict", "load_state_dict"),
}
NOT_BUILT_BY_USERS = ("Spec", "Leaf", "EnvSpecs")


def call(name: str, function: object) -> str:
    """Spell a call with its defaults. Annotations are left out: they print differently from one Python to the next."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    return name + str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def prose(value: object) -> str:
    """Turn a docstring into Markdown: its arguments a list, and its example a code block."""
    text, prompt, example = inspect.cleandoc(value.__doc__ or "").partition(">>> ")
    text = re.sub(r"^ {4}(\*{0,2}\w+(?:, \w+)*): ", r"- `\1`: ", text.replace("Args:\n", ""), flags=re.MULTILINE)
    text = re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)
    return text.strip() + (f"\n\n```pycon\n{prompt}{example}\n```" if prompt else "")


def members(kind: type, public: list[object]) -> Iterator[str]:
    """Describe the members that `kind` has and its public base classes do not."""
    bases = [base for base in kind.__mro__[1:] if base in public]
    if bases:
        yield f"Also has all of [`{bases[0].__name__}`](#{bases[0].__name__.lower()}).\n"
    if attributes := ATTRIBUTES.get(kind.__name__):
        yield f"Attributes: {', '.join(f'`{name}`' for name in attributes)}.\n"
    ours = {name for base in kind.__mro__ if base.__module__.startswith("marl_envs") for name in vars(base)}
    ours -= set(UNLISTED.get(kind.__name__, ()))
    names = sorted(name for name in ours if name[0] != "_" and not any(hasattr(base, name) for base in bases))
    for name in [*names, *HOOKS.get(kind.__name__, ())]:
        member = getattr(kind, name)
        if callable(member) or isinstance(member, property):
            summary = (inspect.getdoc(member) or "").partition(">>> ")[0].replace("Args:\n", "")
            head = name if isinstance(member, property) else call(name, member)
            yield f"- `{head}`" + (f": {' '.join(summary.split())}" if summary else "")


def page() -> str:
    modules = (marl_envs, marl_envs.learn, marl_envs_adapters)
    public = [getattr(module, name) for module in modules for name in module.__all__]
    parts = ["# API reference", "Made from the docstrings by `make table`. Names that are not here are private."]
    for module in modules:
        parts.append(f"## `{module.__name__}`")
        for name in sorted(module.__all__, key=str.lower):
            value = getattr(module, name)
            if isinstance(value, type) and issubclass(value, Exception):
                parts += [f"### {name}", prose(value)]
            elif not isinstance(value, ModuleType):
                parts += [f"### {name}", "" if name in NOT_BUILT_BY_USERS else f"`{call(name, value)}`", prose(value)]
                parts += ["\n".join(members(value, public))] if isinstance(value, type) else []
    return "\n\n".join(part.strip() for part in parts if part) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
