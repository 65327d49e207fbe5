"""What stands between two convolutions: an activation, a gate, a normalisation that depends on the data, or nothing."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from skipless.errors import name_list

Nonlinearity = nn.Module | None

NO_CEILING = 1e30


class DynamicOp(nn.Module):
    """Rescales a feature map by what is in it. `name` is its place in the user's model."""

    def __init__(self, name: str, inner: nn.Module) -> None:
        super().__init__()
        self.name, self.inner = name, inner


class Gate(DynamicOp):
    """`x · inner(x)`, as in squeeze-and-excitation. The last `carried` channels pass it untouched."""

    def __init__(self, name: str, inner: nn.Module, channels: int, macs: int) -> None:
        super().__init__(name, inner)
        self.channels, self.macs, self.carried = channels, macs, 0

    def forward(self, x: Tensor) -> Tensor:
        if not self.carried:
            return x * self.inner(x)
        scale = self.inner(x[:, : self.channels]).expand(-1, self.channels, -1, -1)
        return x * F.pad(scale, (0, 0, 0, 0, 0, self.carried), value=1.0)


class Normaliser(DynamicOp):
    """LayerNorm and its kin. They mix all channels, so nothing can be carried past them."""

    def __init__(self, name: str, inner: nn.Module, size: tuple[int, int]) -> None:
        super().__init__(name, inner)
        self.size = size

    def forward(self, x: Tensor) -> Tensor:
        return self.inner(x)


class ChannelClip(nn.Module):
    """ReLU6 with a ceiling for each channel, so that carried ones can have none."""

    ceilings: Tensor

    def __init__(self, clipped: Tensor) -> None:
        super().__init__()
        self.register_buffer("ceilings", torch.where(clipped, 6.0, NO_CEILING).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return torch.minimum(x.relu(), self.ceilings)


def known_activation(function: Callable[[Tensor], Tensor]) -> nn.Module | None:
    """The standard layer that computes this elementwise function, if there is one."""
    x = torch.cat([torch.linspace(-8, 8, 161), torch.tensor([-1.0, 1e4, -1e3])]).double().view(1, 1, 1, -1)
    try:
        y = function(x.clone())
    except RuntimeError, TypeError:  # It has a value for each channel.
        return None
    kinds = nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, nn.Mish, nn.ELU, nn.Sigmoid, nn.Tanh, nn.Hardsigmoid
    layers = [*(kind() for kind in kinds), nn.GELU("tanh"), nn.LeakyReLU(-y.flatten()[-3].item())]
    return next((each for each in layers if torch.allclose(each(x), y.double(), rtol=1e-6, atol=1e-6)), None)


def layers_of(nonlinearity: Nonlinearity) -> list[nn.Module]:
    return [] if nonlinearity is None else list(nonlinearity) if type(nonlinearity) is nn.Sequential else [nonlinearity]


def compose(parts: Iterable[nn.Module]) -> Nonlinearity:
    parts = list(parts)
    return nn.Sequential(*parts) if len(parts) > 1 else next(iter(parts), None)


def activation_in(nonlinearity: Nonlinearity) -> Nonlinearity:
    return next((part for part in layers_of(nonlinearity) if not isinstance(part, DynamicOp)), None)


def contains(nonlinearity: Nonlinearity, kind: type[DynamicOp]) -> bool:
    return any(isinstance(part, kind) for part in layers_of(nonlinearity))


def gates_in(network: nn.Module) -> list[str]:
    return [part.name for part in network.modules() if isinstance(part, Gate)]


def gates_left(names: list[str], most: int = 3) -> str:
    return f"skip-free, {len(names)} gate{'s' * (len(names) > 1)} left ({name_list(names, most)})"


def activate(nonlinearity: Nonlinearity, x: Tensor) -> Tensor:
    return x if nonlinearity is None else nonlinearity(x)


def reindex(nonlinearity: Nonlinearity, origins: Tensor, exact: bool = False) -> Nonlinearity:
    """A copy for a layer whose channel i is the teacher's `origins[i]`, or carries something where that is −1."""
    parts, own = copy.deepcopy(layers_of(nonlinearity)), origins >= 0
    for number, part in enumerate(parts):
        if isinstance(part, Gate):
            part.carried = len(origins) - part.channels
        elif isinstance(part, nn.PReLU):
            slopes = part.weight.detach()[origins.clamp(0, part.num_parameters - 1)]
            part.weight, part.num_parameters = nn.Parameter(slopes.where(own.to(slopes.device), 1)), len(origins)
        elif isinstance(part, nn.ReLU6) and exact and not own.all():
            parts[number] = ChannelClip(own)
        elif isinstance(part, ChannelClip):
            part.ceilings = part.ceilings[origins].where(own.to(part.ceilings.device).view(-1, 1, 1), NO_CEILING)
    return compose(parts)


@dataclass(frozen=True)
class CarryRule:
    """How a nonlinearity lets a carried value through exactly."""

    anything: bool  # It comes out unchanged.
    positive: bool  # It does if it is not negative.
    gain: float | None  # f(x) − f(−x) = gain·x
    rectifies: bool  # What comes out is never negative.


def carry_rule(nonlinearity: Nonlinearity) -> CarryRule:
    activation = activation_in(nonlinearity)
    if contains(nonlinearity, Normaliser):
        return CarryRule(False, False, None, False)
    if activation is None or isinstance(activation, nn.PReLU):
        return CarryRule(True, True, 2.0, False)
    if isinstance(activation, nn.ReLU6 | ChannelClip):
        return CarryRule(False, True, 1.0, True)
    x = torch.logspace(-3, 3, 200, dtype=torch.float64)
    above, below = activation(x.clone()), activation(-x)
    gains = (above - below) / x
    gain = gains[0].item() if torch.allclose(gains, gains[0], rtol=1e-7) else None
    return CarryRule(False, torch.equal(above, x), gain, bool((below >= 0).all()))


@dataclass(frozen=True)
class LinearRegion:
    """Where a nonlinearity is nearly linear: for u of unit variance, f(centre + spread·u) ≈ offset + gain·u."""

    centre: float
    spread: float
    offset: float
    gain: float


def linear_region(nonlinearity: Nonlinearity) -> LinearRegion:
    activation = activation_in(nonlinearity)
    if carry_rule(activation).anything:
        return LinearRegion(0.0, 1.0, 0.0, 1.0)
    if isinstance(activation, ChannelClip):
        activation = nn.ReLU()
    u = torch.special.ndtri(torch.linspace(0.0005, 0.9995, 1000))
    for centre, spread in ((3.0, 1.0), (3.0, 0.8), (6.0, 1.5), (8.0, 2.0), (0.0, 0.2), (0.0, 0.05)):
        y = activate(activation, centre + spread * u)
        gain = (y * u).mean() / u.square().mean()
        if (y - y.mean() - gain * u).std() < (0.008 if spread == 1 else 0.02) * gain:
            break
    return LinearRegion(centre, spread, y.mean().item(), gain.item())
