"""How far a student's values are from its teacher's."""

from typing import Any

import torch
from torch import Tensor

from skipless.nn.modes import tensors_in
from skipless.tasks import TEMPERATURE, as_logits, divergence


def output_distance(output: Any, answer: Any, logits: bool, temperature: float = TEMPERATURE) -> Tensor:
    """KD for logits, else the relative squared error; the mean over several outputs."""
    pairs = zip(tensors_in(output), tensors_in(answer), strict=True)
    return torch.stack([_kd(*pair, temperature) if logits else relative_square_error(*pair) for pair in pairs]).mean()


def _kd(output: Tensor, answer: Tensor, temperature: float) -> Tensor:
    answer, output = as_logits(answer.float(), output.float(), least=1e-20)
    return divergence(output, answer, temperature)


def square_error(values: Tensor, wanted: Tensor) -> Tensor:
    difference = channels_last(values.float() - wanted if values.dtype == torch.float16 else values - wanted)
    return _MeanSquare.apply(difference)


def relative_square_error(values: Tensor, wanted: Tensor) -> Tensor:
    return square_error(values, wanted) / wanted[:4].float().square().mean().clamp_min(1e-12)


def channels_last(maps: Tensor) -> Tensor:
    """Gradients through this view come back in the maps' own layout; converting them would double a step's time."""
    return maps.movedim(1, -1) if maps.ndim == 4 else maps


class _MeanSquare(torch.autograd.Function):
    """One pass over the values each way, where `square().mean()` takes five."""

    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        ctx.save_for_backward(values)
        return torch.linalg.vector_norm(values, dim=-1).float().square().sum() / values.numel()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (values,) = ctx.saved_tensors
        return values * (gradient * (2 / values.numel()))
