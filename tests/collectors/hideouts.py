"""Importable policies that keep their networks and settings in awkward places. Each import has other weights."""

import collections
import enum
import functools
import sys
import threading
import types

import torch
from torch import nn


def network():
    return nn.Linear(1, 1)


def play(td, value):
    td["agents", "action"] = torch.zeros(td["agents"].shape, dtype=torch.int64)
    return td.set("value", torch.as_tensor(value).expand(td.shape).clone())


def run(td, net):
    return play(td, net(torch.ones(1))[0])


class InClass:
    net = network()

    def __call__(self, td):
        return run(td, self.net)


class InSlots:
    __slots__ = ("net",)

    def __init__(self):
        self.net = network()

    def __call__(self, td):
        return run(td, self.net)


NET, POOL = network(), collections.deque([network()], maxlen=4)


class Helper:
    @property
    def net(self):
        return self.fetch()

    @staticmethod
    def fetch():
        return NET


HELPER = Helper()


def through_a_helper(td):
    return run(td, HELPER.net)


def newest_opponent(td):
    return run(td, POOL[-1])


def by_name(td):
    return run(td, getattr(sys.modules["tests.collectors.hideouts"], "net".upper()))


@functools.cache
def cached():
    return nn.Sequential(network(), network())


def behind_a_cache(td):
    return run(td, cached())


class BuiltOnFirstCall:
    net = None

    def __call__(self, td):
        self.net = self.net or network()
        return run(td, self.net)


EPSILON = 1.0
CONFIG = types.SimpleNamespace(rates={"noise": 1.0}, lock=threading.Lock())


class Schedule:
    temperature = 1.0


class Noise(enum.Enum):
    UNIFORM = "noise"


def exploring(td):
    from tests.collectors import subjects

    rates = [EPSILON, CONFIG.rates[Noise.UNIFORM.value], Schedule.temperature, exploring.bonus, subjects.RATE]
    return play(td, 0.0).set("rates", torch.tensor(rates).expand(*td.shape, 5))


exploring.bonus = 1.0
