"""A user's helper module, with the ways in which such a module draws. Each function returns a number."""

import functools
import importlib
import importlib.util
import random
import random as dice
import runpy
import sys
import types
from collections import deque
from random import random as bare_random

import numpy as np
import torch
from numpy import random as npr
from numpy.random import rand


def through_numpy():
    return np.random.rand()


def through_python():
    return random.uniform(0, 1)


def through_torch():
    return torch.rand(()).item()


def through_a_tensor():
    return torch.empty(()).uniform_().item()


def through_a_distribution():
    return torch.distributions.Normal(0.0, 1.0).sample().item()


def through_scipy():
    import scipy.stats

    return scipy.stats.norm.rvs()


def through_an_imported_name():
    return rand()


def through_an_imported_python_name():
    return bare_random()


def through_aliases():
    return npr.rand() + dice.random()


def through_a_local_import():
    from numpy.random import uniform

    return uniform()


def through_a_local_module():
    import numpy

    return numpy.random.rand()


def through_a_relative_import():
    from . import helper

    return helper.through_numpy()


def through_importlib():
    return importlib.import_module("random").random()


def through_getattr(law="uniform"):
    return getattr(np.random, law)()


def through_a_default(generator=None):
    return (generator or np.random).random()


def through_a_comprehension():
    return sum(np.random.rand() for _ in range(2))


class Spawner:
    __slots__ = ()

    def spawn(self):
        return self._place

    @property
    def _place(self):
        return np.random.rand()


class Coin:
    def __init__(self):
        self.side = random.random()


_SPAWNERS = {"foes": deque([Spawner()])}
_LAWS = [functools.partial(np.random.uniform, 0, 1)]


def through_an_object():
    return _SPAWNERS["foes"][0].spawn()


def through_a_constructor():
    return Coin().side


def through_a_partial():
    return _LAWS[0]()


def _passed_on(function):
    return lambda: function()


@_passed_on
def through_a_decorator():
    return np.random.rand()


WAYS = {name.removeprefix("through_"): way for name, way in dict(globals()).items() if name.startswith("through_")}
LAZY_WAYS = ["loader", "proxy", *["keyword", "keyword_from"] * (sys.version_info >= (3, 15))]


def lazily_imported(way, folder):
    """Return a function that draws through a module that is loaded on first use, and then makes the file `loaded`."""
    name, scope = f"dice_{folder.name}", {"__name__": "game"}
    file = folder / f"{name}.py"
    file.write_text(f"from random import random\nopen({str(folder / 'loaded')!r}, 'w').close()\n")
    source = "def draw(): return dice.random()"
    if way == "loader":
        spec = importlib.util.spec_from_file_location(name, file)
        scope["dice"] = importlib.util.module_from_spec(spec)
        importlib.util.LazyLoader(spec.loader).exec_module(scope["dice"])
    elif way == "proxy":
        # This proxy imports through a library, so nothing in its own code gives it away.
        load = functools.partial(runpy.run_path, str(file))
        members = {"__getattr__": lambda self, member: getattr(types.SimpleNamespace(**load()), member)}
        scope["dice"] = type("Proxy", (), members)()
    else:
        sys.path.append(str(folder))
        source = f"lazy import {name} as dice\n{source}"
        if way == "keyword_from":
            source = f"lazy from {name} import random\ndef draw(): return random()"
    exec(source, scope)
    return scope["draw"]
