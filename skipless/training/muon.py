"""An optimiser for plain networks without BatchNorm, whose step size means the same in every layer."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skipless.nn.blocks import PlainBlock
from skipless.nn.branches import Branches
from skipless.nn.dirac import DiracConv2d
from skipless.nn.fading import Fade
from skipless.nn.norms import Norm
from skipless.nn.precision import fast_dtype
from skipless.nn.statistics import Statistics, channel_statistics, patch_moments

MOMENTUM = 0.9
BIAS_STEP = 0.2  # Relative to a kernel's.
SMALLEST_GAIN = 0.01  # One that is smaller, such as α at first, moves as if it were that.
MOST_WHITENED, ROWS_PER_FEATURE, DAMPING = 2048, 12, 0.03  # For the inputs of one filter.
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan et al. (2024), Muon.


class StandardisedMuon(torch.optim.Optimizer):
    """Muon's orthogonal steps, taken as if each layer's inputs were standardised and its outputs had unit variance.

    A step moves a layer's outputs by about `lr` of their deviation. The statistics stand in for BatchNorm, whose batch
    noise costs a warm start more than it gains. The per-channel gains of a method's parametrisation take Adam's steps,
    relative to their size. Other parameters outside convolutions and linear layers stay as they are.
    If `whitened`, a dense convolution's patches count as decorrelated too.
    """

    def __init__(self, network: nn.Module, batches: Sequence[Tensor], lr: float, whitened: bool = False) -> None:
        self.network, self.batches, self.whitened = network, batches, whitened
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear) and _own(layer)]
        statistics = channel_statistics(network, layers, batches)
        self.layers, self.dtype = list(statistics), fast_dtype(layers[0].weight.device)
        super().__init__([{"params": each} for each in (*map(_own, self.layers), *_gains(network))], {"lr": lr})
        self._note(statistics)

    def _note(self, statistics: dict[nn.Module, Statistics]) -> None:
        for layer, noted in statistics.items():
            self.state[layer.weight] = {  # type: ignore[index]
                "input_mean": _as_read(layer, noted.input_mean),
                "input_scale": _as_read(layer, 1 / _deviation(noted.input_variance)),
                "output_scale": _deviation(noted.output_variance),
            }
        dense = {layer: noted.input_mean for layer, noted in statistics.items() if self.whitened and _can_whiten(layer)}
        moments = patch_moments(self.network, dense, self.batches, ROWS_PER_FEATURE) if dense else {}
        for layer, moment in moments.items():
            state = self.state[layer.weight]  # type: ignore[index]
            scale = state["input_scale"].repeat(len(moment) // len(state["input_scale"]))
            state["whitening"] = _inverse_root(moment * scale * scale[:, None])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        if resized := [layer for layer in self.layers if not self.state[layer.weight]]:  # type: ignore[index]
            with torch.autocast(resized[0].weight.device.type, enabled=False):  # type: ignore[arg-type]
                self._note(channel_statistics(self.network, resized, self.batches))
        for group in self.param_groups[: len(self.layers)]:
            weight, *bias = group["params"]
            if weight.grad is not None:
                self._step(weight, next(iter(bias), None), group["lr"])
        for group in self.param_groups[len(self.layers) :]:
            size = _deviation(torch.stack(group["params"]).square().sum(0)).clamp_min(SMALLEST_GAIN)
            for gain in (gain for gain in group["params"] if gain.grad is not None):
                gain.sub_(_adam_step(self.state[gain], gain.grad) * size, alpha=BIAS_STEP * group["lr"])
        return loss

    def _step(self, weight: Tensor, bias: Tensor | None, lr: float) -> None:
        assert weight.grad is not None
        state = self.state[weight]
        mean, outputs = state["input_mean"], state["output_scale"]
        last = weight.grad.movedim(1, -1)
        gradient = last.reshape(len(weight), -1, weight.shape[1])
        if bias is not None and bias.grad is not None:
            gradient = torch.addcmul(gradient, bias.grad[:, None, None], mean, value=-1)
        if "momentum" not in state:
            state["momentum"] = torch.zeros_like(gradient)
        scale = outputs[:, None, None] * state["input_scale"]
        ahead = gradient.lerp(state["momentum"].lerp_(gradient, 1 - MOMENTUM), MOMENTUM).mul_(scale)
        whitening, rows = state.get("whitening"), ahead.flatten(1)
        rows = _orthogonal((rows if whitening is None else rows @ whitening).to(self.dtype)).to(rows)
        step = (rows if whitening is None else rows @ whitening).reshape(gradient.shape) * scale
        size = lr * max(1.0, len(weight) / weight[0].numel()) ** 0.5
        weight.sub_(step.reshape(last.shape).movedim(-1, 1), alpha=size)
        if bias is not None and bias.grad is not None:
            bias.add_((step * mean).sum((1, 2)), alpha=size)  # Keeps the outputs' mean where it was.
            bias.sub_(_adam_step(state, bias.grad) * outputs, alpha=BIAS_STEP * lr)


def _adam_step(state: dict[str, Tensor], gradient: Tensor) -> Tensor:
    moving = state.setdefault("bias_momentum", gradient.clone()).lerp_(gradient, 1 - MOMENTUM)
    square = state.setdefault("bias_square", gradient.square()).lerp_(gradient.square(), 0.01)
    return moving / (square.sqrt() + 1e-20)


def _own(layer: nn.Module) -> list[nn.Parameter]:
    return [each for each in (layer.weight, layer.bias) if isinstance(each, nn.Parameter)]


def _gains(network: nn.Module) -> Iterator[list[nn.Parameter]]:
    """Those that add up to the same channels come together."""
    yield from ([fade.learned] for fade in network.modules() if isinstance(fade, Fade) and fade.learned is not None)
    for unit in (unit for block in network.modules() if isinstance(block, PlainBlock) for unit in block):
        if isinstance(unit, DiracConv2d):
            yield [unit.a, unit.b]
        elif isinstance(unit, Branches | Norm):
            yield [norm.weight for norm in unit.modules() if isinstance(norm, Norm)]


def _as_read(layer: nn.Module, values: Tensor) -> Tensor:
    """A value for each input channel, as each output's group reads them."""
    if not isinstance(layer, nn.Conv2d) or layer.groups == 1:
        return values
    return values.view(layer.groups, 1, -1).repeat_interleave(layer.out_channels // layer.groups, 0)


def _can_whiten(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Conv2d) and layer.groups == 1 and layer.weight[0].numel() <= MOST_WHITENED


def _inverse_root(correlation: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(correlation + DAMPING * torch.eye(len(correlation), device=correlation.device))
    return vectors * (values.clamp_min(DAMPING) / (1 + DAMPING)).rsqrt() @ vectors.T


def _deviation(variance: Tensor) -> Tensor:
    return (variance + 0.05 * variance.mean() + 1e-12).sqrt()


def _orthogonal(matrix: Tensor) -> Tensor:
    """The matrix with its singular values pushed towards 1."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonal(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-20)
    for _ in range(5):
        square = x @ x.T
        x = torch.addmm(x, torch.addmm(square, square, square, beta=b, alpha=c), x, beta=a)
    return x
