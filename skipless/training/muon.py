"""An optimiser for plain networks without BatchNorm, whose step size means the same in every layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from skipless.nn.precision import fast_dtype
from skipless.nn.statistics import channel_statistics, patch_moments

MOMENTUM = 0.9
BIAS_STEP = 0.2  # Relative to a kernel's.
MOST_WHITENED, ROWS_PER_FEATURE, DAMPING = 2048, 12, 0.03  # For the inputs of one filter.
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan et al. (2024), Muon.


class StandardisedMuon(torch.optim.Optimizer):
    """Muon's orthogonal steps, taken as if each layer's inputs were standardised and its outputs had unit variance.

    A step moves a layer's outputs by about `lr` of their deviation. The statistics stand in for BatchNorm, whose batch
    noise costs a warm start more than it gains. Parameters outside convolutions and linear layers stay as they are.
    If `whitened`, a dense convolution's patches count as decorrelated too.
    """

    def __init__(self, network: nn.Module, batches: Sequence[Tensor], lr: float, whitened: bool = False) -> None:
        layers = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
        statistics = channel_statistics(network, layers, batches)
        super().__init__([{"params": list(layer.parameters())} for layer in statistics], {"lr": lr})
        self.dtype = fast_dtype(layers[0].weight.device)
        for layer, noted in statistics.items():
            self.state[layer.weight] = {  # type: ignore[index]
                "input_mean": _as_read(layer, noted.input_mean),
                "input_scale": _as_read(layer, 1 / _deviation(noted.input_variance)),
                "output_scale": _deviation(noted.output_variance),
            }
        centres = {layer: noted.input_mean for layer, noted in statistics.items() if whitened and _can_whiten(layer)}
        for layer, moment in patch_moments(network, centres, batches, ROWS_PER_FEATURE).items() if centres else ():
            state = self.state[layer.weight]  # type: ignore[index]
            scale = state["input_scale"].repeat(len(moment) // len(state["input_scale"]))
            state["whitening"] = _inverse_root(moment * scale * scale[:, None])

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
        whitening, rows = state.get("whitening"), ahead.flatten(1)
        rows = _orthogonal((rows if whitening is None else rows @ whitening).to(self.dtype)).to(rows)
        step = (rows if whitening is None else rows @ whitening).reshape(gradient.shape) * scale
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
