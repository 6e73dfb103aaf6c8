"""Finds the user's files that decide a run's result, so that a sweep can tell when one has changed."""

import ast
import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

_SUFFIXES = (".py", ".toml", ".yaml", ".yml")


def digests(arguments: Sequence[str]) -> dict[str, str]:
    """Return a hash of each script, factory and file of settings that `arguments` name, by its relative path.

    The modules that these import from beside them are included, to any depth.
    """
    waiting = [pair for argument in arguments for pair in _named(argument)]
    found: dict[str, str] = {}
    while waiting:
        file, root = waiting.pop()
        if (name := Path(os.path.relpath(file)).as_posix()) not in found:
            found[name] = hashlib.sha256(source := file.read_bytes()).hexdigest()
            if file.suffix == ".py":
                waiting += [(each, root) for each in _imported(source, file, root)]
    return dict(sorted(found.items()))


def _named(argument: str) -> Iterator[tuple[Path, Path]]:
    """Yield the files that an argument names, each with the folder from which its imports are found."""
    for text in {argument, argument.partition("=")[2]}:
        where = text.rpartition(":")[0]
        for path in map(Path, (text, where)):
            if path.suffix in _SUFFIXES and os.path.isfile(path):
                yield path, path.parent
        if re.fullmatch(r"\w+(\.\w+)*", where):
            yield from ((file, Path()) for file in _module_files(Path(), where))


def _imported(source: bytes, file: Path, root: Path) -> Iterator[Path]:
    try:
        tree = ast.parse(source)
    except SyntaxError:  # The run itself reports this.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, package = getattr(node, "level", 0), getattr(node, "module", None) or ""
            folder = file.parent.joinpath(*[".."] * (level - 1)) if level else root
            for alias in node.names:
                yield from _module_files(folder, f"{package}.{alias.name}".lstrip("."))


def _module_files(folder: Path, module: str) -> Iterator[Path]:
    """Yield the files under `folder` that an import of `module` runs. A checkout of this library is not the user's."""
    for part in module.split(".") if not module.startswith("marl_envs") else ():
        folder /= part
        yield from filter(os.path.isfile, (folder.with_name(f"{part}.py"), folder / "__init__.py"))
