"""An optimiser for plain networks without BatchNorm, whose step size means the same in every layer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from skipless.nn.precision import quick_type
from skipless.nn.statistics import channel_statistics

MOMENTUM = 0.9
BIAS_STEP = 0.2  # Relative to a kernel's.
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan et al. (2024), Muon.


class StandardisedMuon(torch.optim.Optimizer):
    """Muon's orthogonal steps, taken as if each layer's inputs were standardised and its outputs had unit variance.

    A step moves a layer's outputs by about `lr` of their deviation. The statistics stand in for BatchNorm, whose batch
    noise costs a warm start more than it gains. Parameters outside convolutions and linear layers stay as they are.
    """

    def __init__(self, network: nn.Module, batches: Iterable[Tensor], lr: float) -> None:
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
        statistics = channel_statistics(network, layers, batches)
        super().__init__([{"params": list(layer.parameters())} for layer in statistics], {"lr": lr})
        self.dtype = quick_type(layers[0].weight.device)
        for layer, noted in statistics.items():
            self.state[layer.weight] = {  # type: ignore[index]
                "input_mean": _as_read(layer, noted.input_mean),
                "input_scale": _as_read(layer, 1 / _deviation(noted.input_variance)),
                "output_scale": _deviation(noted.output_variance),
            }

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            weight, *bias = group["params"]
            if weight.grad is not None:
                self._step(weight, next(iter(bias), None), group["lr"])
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
        step = _orthogonal(ahead.flatten(1).to(self.dtype)).reshape(gradient.shape) * scale
        size = lr * max(1.0, len(weight) / weight[0].numel()) ** 0.5
        weight.sub_(step.reshape(last.shape).movedim(-1, 1), alpha=size)
        if bias is not None and bias.grad is not None:
            moving = state.setdefault("bias_momentum", bias.grad.clone()).lerp_(bias.grad, 1 - MOMENTUM)
            square = state.setdefault("bias_square", bias.grad.square()).lerp_(bias.grad.square(), 0.01)
            bias.add_((step * mean).sum((1, 2)), alpha=size)  # Keeps the outputs' mean where it was.
            bias.addcdiv_(moving * outputs, square.sqrt() + 1e-20, value=-BIAS_STEP * lr)


def _as_read(layer: nn.Module, values: Tensor) -> Tensor:
    """A value for each input channel, as each output's group reads them."""
    if not isinstance(layer, nn.Conv2d) or layer.groups == 1:
        return values
    return values.view(layer.groups, 1, -1).repeat_interleave(layer.out_channels // layer.groups, 0)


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
