"""Layers that read any observation and draw any action. In shapes, `...` is the batch and a group's agent axis."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

import marl_envs as me
from marl_envs import learn
from marl_envs.baselines.settings import Settings

Key = tuple[str, ...]
Layer = Callable[..., nn.Module]
"""Builds a layer from the arguments of `linear`."""


def leaves(specs: me.Composite, key: Key) -> dict[Key, Any]:
    """Return the specs at or under `key`: a dict observation or action has several."""
    found = {full_key(name): spec for name, spec in specs.items(include_nested=True, leaves_only=True)}
    return {name: spec for name, spec in found.items() if name[: len(key)] == key}


def full_key(key: str | Key) -> Key:
    return (key,) if isinstance(key, str) else key


def acting_groups(env: me.EnvBase) -> list[Key]:
    """Return each level that has an action. A single-agent env is a group with the key ()."""
    if unknown := [key for key in leaves(env.action_spec, ()) if "action" not in key]:
        raise ValueError(f"The trainers write actions under the key 'action', but the env takes {unknown[0]}.")
    return list(dict.fromkeys(key[: key.index("action")] for key in leaves(env.action_spec, ())))


def paying_levels(env: me.EnvBase, group: Key) -> list[Key]:
    """Return those of `group` and the levels above it that have a reward, from the root down."""
    paid = leaves(env.reward_spec, ())
    return [group[:depth] for depth in range(len(group) + 1) if (*group[:depth], "reward") in paid]


def central_keys(env: me.EnvBase) -> list[Key]:
    """Return what a central critic reads: the state if the env has kept one, or else all observations."""
    if leaves(env.observation_spec, ("state",)):
        return [("state",)]
    return [(*group, "observation") for group in acting_groups(env)]


def initialised(layer: Any, gain: float = 2**0.5) -> Any:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def linear(inputs: int, outputs: int, gain: float = 2**0.5) -> nn.Linear:
    return initialised(nn.Linear(inputs, outputs), gain)


def roles(*shape: int) -> nn.Parameter:
    """Return a learnt bias for each agent, which does what a one-hot index among the inputs would.

    It starts as noise. At 0, a ReLU would pass it no gradient in a game whose observations never vary.
    """
    return nn.Parameter(0.1 * torch.randn(shape))


def for_agents(own: Tensor, agents: int) -> Tensor:
    """Return a row of `own`, `[n, ...]`, for each of any number of agents. Agent `n` starts again at the first row."""
    return own if len(own) == agents else own[torch.arange(agents, device=own.device) % len(own)]


class PerAgent(nn.ModuleList):
    """A layer for each agent, in place of one that they share. The first input is `[..., n, features]`."""

    def forward(self, *inputs: Tensor) -> Tensor:
        axis = inputs[0].ndim - 2
        if inputs[0].shape[axis] != len(self):
            raise ValueError(f"This policy has separate weights for {len(self)} agents, got {inputs[0].shape[axis]}.")
        own_inputs = zip(*(value.unbind(axis) for value in inputs), strict=True)
        return torch.stack([layer(*own) for layer, own in zip(self, own_inputs, strict=True)], axis)


def one_agent(policy: Any, agent: int) -> Any:
    """Return a group's policy as that of a group with `agent` alone, without its critic.

    A module lists its tensors that have a row for each agent in `per_agent`. The agent's rows of those are copied, and
    all other weights are shared. The names of the parts that only training needs start with "critic" or "mixer".
    """
    parts: dict[int, Any] = {id(tensor): tensor for tensor in (*policy.parameters(), *policy.buffers())}
    for module in policy.modules():
        if isinstance(module, PerAgent):
            parts[id(module)] = PerAgent([module[agent]])
        for tensor in (getattr(module, name) for name in getattr(module, "per_agent", ())):
            if tensor is not None:
                row = tensor.detach()[agent : agent + 1].clone()
                parts[id(tensor)] = nn.Parameter(row, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else row
    named = (*policy.named_children(), *policy.named_parameters(recurse=False))
    parts |= {id(part): None for name, part in named if name.startswith(("critic", "mixer"))}
    return copy.deepcopy(policy, parts)


def image_specs(specs: me.Composite, keys: list[Key], settings: Settings) -> dict[Key, tuple[torch.Size, Any]]:
    """Return the shape and the spec of each image under `keys`.

    With the encoder "conv", every observation with two to four axes is an image, and with "mlp" none is. With "auto",
    two of its last three axes must also be at least 8 long, and one with only two axes must hold bytes or bools.
    """
    images = {}
    for key in keys:
        for name, spec in leaves(specs, key).items():
            shape = spec.shape[len(specs[key[:-1]].shape if key[:-1] else specs.shape) :]
            if settings.legacy:
                is_grid = len(shape) == 3 or (len(shape) == 2 and spec.dtype == torch.uint8)
            else:
                is_plane = settings.encoder == "conv" or spec.dtype in (torch.uint8, torch.bool)
                is_grid = len(shape) in (3, 4) or (len(shape) == 2 and is_plane)
                is_grid &= isinstance(spec, me.Bounded | me.Unbounded | me.Binary)
            if is_grid and settings.encoder != "mlp" and (settings.encoder == "conv" or sorted(shape[-3:])[-2] >= 8):
                images[name] = shape, spec
    return images


def _has_channels_last(shape: Sequence[int]) -> bool:
    """Channels come last, unless the first of a frame's three axes is the shortest."""
    return len(shape) > 2 and shape[-3] >= min(shape[-2:])


def planes(images: Tensor, shape: Sequence[int]) -> Tensor:
    """Turn images `[..., *shape]` into `[images, channels, height, width]`. A stack's frames become channels."""
    images = images.movedim(-1, -3) if _has_channels_last(shape) else images
    return images.reshape(-1, math.prod(shape) // math.prod(images.shape[-2:]), *images.shape[-2:])


def channel_shape(shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of a value for each channel, which broadcasts over an image of `shape`."""
    return (*shape[:-3], 1, 1, shape[-1]) if _has_channels_last(shape) else (*shape[:-2], 1, 1)


def channel_bounds(spec: me.Bounded, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return the least and the greatest value that each channel of an image is declared to have, `[channels]`."""
    return planes(spec.low[0], shape).amin((0, 2, 3)), planes(spec.high[0], shape).amax((0, 2, 3))


def shrunk_shape(shape: Sequence[int], size: int) -> tuple[int, ...]:
    """Return the shape of an image whose longer side has been brought down to `size`."""
    first = len(shape) - 2 - _has_channels_last(shape)
    sides = shape[first : first + 2]
    # It must still count as an image, with sides that are longer than its channels are many.
    least = 8 if len(shape) == 2 else max(8, min(shape[-3:]) + 1)
    smaller = (min(side, max(least, round(side * size / max(sides)))) for side in sides)
    return (*shape[:first], *smaller, *shape[first + 2 :])


def shrink(images: Tensor, shape: Sequence[int], size: int) -> Tensor:
    """Shrink images `[..., *shape]` to `shrunk_shape`. Every pixel counts towards the result."""
    smaller, last = shrunk_shape(shape, size), _has_channels_last(shape)
    given, sides = planes(images, shape), smaller[-3:-1] if last else smaller[-2:]
    is_quick = given.dtype == torch.uint8 and given.is_cpu and not torch.compiler.is_exporting()
    result = nn.functional.interpolate(given if is_quick else given.float(), sides, mode="bilinear", antialias=True)
    if not is_quick and not images.is_floating_point():
        result = result.ceil() if given.dtype == torch.bool else result.round()
    result = result.to(images.dtype).reshape(*images.shape[: -len(shape)], *shape[:-3], -1, *sides)
    return (result.movedim(-3, -1) if last else result).reshape(*images.shape[: -len(shape)], *smaller)


class Image(NamedTuple):
    """What a network needs to know of an image."""

    shape: torch.Size
    copies: int
    """How many of it there are: a critic may see one for each agent."""
    range: Tensor | None
    """The values that it is declared to lie between, if any: `[2, channels]`, or `[2, 1]` for all channels."""


class Reader:
    """Sorts the observations under `keys` into one row of floats and the images. `ndim` axes of a spec stay apart."""

    def __init__(self, specs: me.Composite, keys: list[Key], ndim: int, settings: Settings) -> None:
        self.axes, self.legacy, self.image_size = ndim - 1, settings.legacy, settings.image_size
        self.images = {
            key: Image(shape, spec.shape[ndim : -len(shape)].numel(), self._range(spec, shape))
            for key, (shape, spec) in image_specs(specs, keys, settings).items()
        }
        read = {name: spec for key in keys for name, spec in leaves(specs, key).items()}
        self.shapes = {key: spec.shape[ndim:] for key, spec in read.items()}
        self.vectors = {k: s.n if isinstance(s, me.Categorical) else 0 for k, s in read.items() if k not in self.images}
        """The number of values of each that is an index, and 0 for the others."""
        self.width = sum(self.shapes[key].numel() * (values or 1) for key, values in self.vectors.items())

    def _range(self, spec: Any, shape: torch.Size) -> Tensor | None:
        if isinstance(spec, me.Bounded) and not self.legacy:
            bounds = torch.stack(channel_bounds(spec, shape)).float()
            return bounds if bounds.diff(dim=0).max() < 2**15 - 1 else None  # A dtype's own limits say nothing.
        if spec.dtype == torch.uint8 or self.legacy or isinstance(spec, me.Binary):
            return torch.tensor([[0.0], [255.0 if spec.dtype == torch.uint8 else 1.0]])
        return None

    def __call__(self, data: TensorDictBase) -> list[Tensor]:
        """Return the row, `[..., width]`, followed by the images."""
        ndim = data.ndim + self.axes
        images, rows = [self._read(data, key, ndim) for key in self.images], []
        for key, values in self.vectors.items():
            value = self._read(data, key, ndim)
            value = nn.functional.one_hot(value.long(), values) if values else value
            value = value.reshape(*value.shape[:ndim], -1)
            rows.append(value / 255 if self.legacy and value.dtype == torch.uint8 else value.float())
        if not rows:
            return [images[0].new_zeros((*images[0].shape[:ndim], 0), dtype=torch.float32), *images]
        return [torch.cat(rows, -1) if len(rows) > 1 else rows[0], *images]

    def _read(self, data: TensorDictBase, key: Key, ndim: int) -> Tensor:
        value, expected = data[key], self.shapes[key]
        if (shape := value.shape[ndim:]) == expected:
            return value
        if key in self.images and len(shape) == len(expected) and shrunk_shape(shape, self.image_size) == expected:
            return shrink(value, shape, self.image_size)  # The policy plays outside the env that it was trained in.
        raise ValueError(f"This policy was trained on a {key} of shape {list(expected)}, got {list(shape)}.")


class Scaling(learn.ValueNorm):
    """Brings what a `Reader` gives to order 1, so that a network learns the same in any unit.

    Each feature of the row gets mean 0 and variance 1. One that seldom varies is magnified to a range of no more than
    `1 / min_std`, and one that has not varied yet is 0. In an image with no declared range, each channel is divided by
    its largest value.
    """

    low: Tensor
    high: Tensor
    shift: Tensor
    gain: Tensor
    peaks: Tensor

    def __init__(self, reader: Reader, min_std: float = 0.05) -> None:
        super().__init__(min_std=min_std, shape=[reader.width])
        self.legacy = reader.legacy
        self.unbounded = {i: image.shape for i, image in enumerate(reader.images.values()) if image.range is None}
        self.channels = [math.prod(channel_shape(shape)) for shape in self.unbounded.values()]
        if not self.legacy:
            for name, start in {"low": math.inf, "high": -math.inf, "shift": 0.0, "gain": 0.0}.items():
                self.register_buffer(name, torch.full([reader.width], start))
            self.register_buffer("peaks", torch.zeros(sum(self.channels)))

    def forward(self, inputs: list[Tensor]) -> list[Tensor]:
        row, *images = inputs
        if self.legacy:
            return [self.normalize(row), *images]
        for i, shape, peaks in self._peaks():
            gain = peaks.reciprocal().where(peaks > 0, 0).view(channel_shape(shape))
            images[i] = (images[i] * gain).clamp(-10, 10)
        return [((row - self.shift) * self.gain).clamp(-10, 10), *images]

    def _peaks(self) -> Iterator[tuple[int, torch.Size, Tensor]]:
        for n, (i, shape) in enumerate(self.unbounded.items()):
            yield i, shape, self.peaks.narrow(0, sum(self.channels[:n]), self.channels[n])

    @torch.no_grad()
    def update(self, inputs: list[Tensor], mask: Tensor | None = None) -> None:  # type: ignore[override]
        """Take in what the reader gave, where `mask` is True."""
        row, *images = inputs
        for i, shape, peaks in self._peaks():
            peaks.copy_(peaks.maximum(planes(images[i], shape).abs().amax((0, 2, 3))))
        row = row.flatten(0, -2) if mask is None or mask.all() else row.flatten(0, -2)[mask.flatten()]
        if not row.numel():
            return
        super().update(row)
        if not self.legacy:
            self.low.copy_(self.low.minimum(row.amin(0)))
            self.high.copy_(self.high.maximum(row.amax(0)))
            spread = self.high - self.low
            varies = spread > 1e-6 * self.high.abs()  # Less is rounding.
            self.shift.copy_(self.mean)
            self.gain.copy_(self.var.sqrt().maximum(self.min_std * spread).reciprocal().where(varies, 0))


class Convolution(nn.Module):
    """Scales each channel of an image by its declared range, and reduces it to at most 64 cells of 32 channels."""

    low: Tensor | None
    span: Tensor

    def __init__(self, image: Image, legacy: bool) -> None:
        super().__init__()
        self.shape = image.shape
        low, high = (torch.tensor([0.0, 1.0]) if image.range is None else image.range).view(2, -1, 1, 1)
        self.register_buffer("low", low.clone() if low.any() else None, persistent=False)
        self.register_buffer("span", (high - low).where(high > low, 1), persistent=False)
        channels, *sides = planes(torch.empty(image.shape, device="meta"), image.shape).shape[1:]
        is_large = min(sides) >= 32 or (not legacy and min(sides) >= 8 and math.prod(sides) >= 32**2)
        kernel, stride = (8, 4) if is_large else (3, 1)
        layers = [nn.Conv2d(channels, 32, kernel, stride, padding=1)]
        sides = [(side + 2 - kernel) // stride + 1 for side in sides]
        while math.prod(sides) > 64:
            layers.append(nn.Conv2d(32, 32, 3, stride=2, padding=1))
            sides = [(side + 1) // 2 for side in sides]
        self.layers = nn.Sequential(*(part for layer in layers for part in (initialised(layer), nn.ReLU())))
        self.features = 32 * math.prod(sides)

    def forward(self, images: Tensor) -> Tensor:
        """Return `[images, features]`, however many axes hold the images."""
        images = planes(images, self.shape).float()
        return self.layers((images if self.low is None else images - self.low) / self.span).flatten(1)


class Encoder(nn.Linear):
    """The first layer over what a `Reader` gives, with a convolution before it for each image."""

    def __init__(self, reader: Reader, outputs: int, gain: float = 2**0.5, extra_inputs: int = 0) -> None:
        images = reader.images.values()
        convolutions = [Convolution(image, reader.legacy) for image in images]
        seen = sum(each.features * image.copies for each, image in zip(convolutions, images, strict=True))
        super().__init__(reader.width + extra_inputs + seen, outputs)
        self.convolutions = nn.ModuleList(convolutions)
        initialised(self, gain)

    def forward(self, row: Tensor, *images: Tensor) -> Tensor:
        seen = [each(image).reshape(*row.shape[:-1], -1) for each, image in zip(self.convolutions, images, strict=True)]
        return super().forward(torch.cat([row, *seen], -1) if seen else row)


class Memory(nn.GRUCell):
    """One step of a GRU on `[..., hidden]`. It starts empty with each episode and each respawn."""

    def forward(self, features: Tensor, memory: Tensor, is_init: Tensor) -> Tensor:  # type: ignore[override]
        return super().forward(features.flatten(0, -2), memory.masked_fill(is_init, 0).flatten(0, -2)).view_as(memory)


class Draw(NamedTuple):
    """A sample of one part of an action, with its log-probability and its distribution's entropy, both `[..., 1]`."""

    sample: Tensor
    log_prob: Tensor
    entropy: Tensor


class Choices(nn.Module):
    """A discrete action, as one or more independent choices. A sample is `[..., choices]`."""

    possible: Tensor | None

    def __init__(self, spec: Any, ndim: int, hidden: int, layer: Layer) -> None:
        super().__init__()
        self.dtype, self.shape = spec.dtype, spec.shape[ndim:]
        self.one_hot = spec.n if isinstance(spec, me.OneHot) else 0
        if isinstance(spec, me.MultiCategorical):
            self.sizes = spec.nvec.reshape(-1, self.shape.numel()).amax(0).tolist()
        elif isinstance(spec, me.OneHot):
            self.sizes = [spec.n] * self.shape[:-1].numel()
        else:
            self.sizes = [2 if isinstance(spec, me.Binary) else spec.n] * self.shape.numel()
        self.logits = layer(hidden, sum(self.sizes), gain=0.01)
        # Where agents or indices differ in their number of choices, the logits that pad the shorter ones are ruled out.
        self.per_agent = ("possible",) if ndim > 1 else ()
        self.register_buffer("possible", None, persistent=False)
        if isinstance(spec, me.MultiCategorical):
            nvec = spec.nvec.expand(spec.shape)[0].reshape(*spec.shape[1:ndim], -1)
            steps = [torch.arange(size, device=nvec.device) < nvec[..., i, None] for i, size in enumerate(self.sizes)]
            self.possible = None if (possible := torch.cat(steps, -1)).all() else possible

    def forward(self, features: Tensor, legal: Tensor | None, sample: Tensor | None = None) -> Draw:
        """Draw a sample, unless one is given. After `eval()` it is the likeliest."""
        logits = self.logits(features)
        if self.possible is not None:
            possible = for_agents(self.possible, logits.shape[-2]) if self.per_agent else self.possible
            logits = logits.masked_fill(~possible, -1e9)
        if legal is not None:
            logits = logits.masked_fill(~legal.reshape(logits.shape), -1e9)
        if sample is None:
            # The largest logit after Gumbel noise is a draw from the softmax.
            noisy = logits - self.exponential(logits).log() if self.training else logits
            sample = torch.stack([part.argmax(-1) for part in noisy.split(self.sizes, -1)], -1)
        log_probs = [part.log_softmax(-1) for part in logits.split(self.sizes, -1)]
        chosen: Any = sum(part.gather(-1, sample[..., i : i + 1]) for i, part in enumerate(log_probs))
        entropy: Any = -sum((part.exp() * part).sum(-1, keepdim=True) for part in log_probs)
        return Draw(sample, chosen, entropy)

    def exponential(self, like: Tensor) -> Tensor:
        """Draw from the exponential distribution, faster than torch. A uniform 0 would rule out a legal choice."""
        return -torch.rand_like(like).clamp(min=1e-10).log()

    def action(self, sample: Tensor) -> Tensor:
        value = nn.functional.one_hot(sample, self.one_hot) if self.one_hot else sample
        return value.reshape((*sample.shape[:-1], *self.shape)).to(self.dtype)


class LegacyChoices(Choices):
    """Draws the numbers that version 0.1.0 drew, so that its checkpoints resume exactly."""

    def exponential(self, like: Tensor) -> Tensor:
        return torch.empty_like(like).exponential_()


class Gaussian(nn.Module):
    """A continuous action. A sample is `[..., dimensions]`, with -1 and 1 at the bounds where there are any."""

    low: Tensor
    high: Tensor
    middle: Tensor
    reach: Tensor

    def __init__(self, spec: Any, ndim: int, hidden: int, layer: Layer) -> None:
        super().__init__()
        self.dtype, self.shape = spec.dtype, spec.shape[ndim:]
        # One env's bounds fit a batch of any size.
        bounds = (spec.low[0], spec.high[0]) if isinstance(spec, me.Bounded) else torch.tensor([-math.inf, math.inf])
        dtype = torch.promote_types(spec.dtype, torch.float32)
        low, high = (bound.expand(spec.shape[1:]).to(dtype, copy=True) for bound in bounds)
        bounded = (high - low).isfinite()
        # Without both bounds, the samples start around the legal value that is nearest to 0.
        middle = ((high + low) / 2).where(bounded, torch.zeros_like(low).clamp(low, high))
        reach = ((high - low) / 2).where(bounded, 1)
        for name, value in {"low": low, "high": high, "middle": middle, "reach": reach}.items():
            self.register_buffer(name, value, persistent=False)
        self.mean = layer(hidden, self.shape.numel(), gain=0.01)
        agents = [len(self.mean)] if isinstance(self.mean, PerAgent) else []
        self.log_std = nn.Parameter(torch.full((*agents, self.shape.numel()), -0.5))
        self.per_agent = ("low", "high", "middle", "reach") * (ndim > 1) + ("log_std",) * len(agents)

    def forward(self, features: Tensor, legal: Tensor | None, sample: Tensor | None = None) -> Draw:
        """Draw a sample, unless one is given. After `eval()` it is the mean."""
        mean, std = self.mean(features), self.log_std.exp()
        if sample is None:
            sample = mean + std * torch.randn_like(mean) if self.training else mean
        log_width = self.log_std + 0.5 * math.log(2 * math.pi)
        terms = [-0.5 * ((sample - mean) / std).square() - log_width, (log_width + 0.5).expand_as(mean)]
        if legal is not None:  # False on the dimensions that pad an action.
            terms = [term * legal.reshape(sample.shape) for term in terms]
        return Draw(sample, *(term.sum(-1, keepdim=True) for term in terms))

    def action(self, sample: Tensor) -> Tensor:
        # The env gets the clipped action, and PPO the sample, whose probability is known.
        bounds = (self.low, self.high, self.middle, self.reach)
        low, high, middle, reach = (for_agents(each, sample.shape[-2]) if self.per_agent else each for each in bounds)
        value = (middle + reach * sample.reshape((*sample.shape[:-1], *self.shape))).clamp(low, high)
        return (value if self.dtype.is_floating_point else value.round()).to(self.dtype)
