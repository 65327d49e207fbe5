"""How much an error inside the teacher moves its output."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from skipless import ranks
from skipless.compress.regression import gram, root_of
from skipless.nn.modes import forward_hooks, tensors_in
from skipless.nn.precision import autocast_bfloat16
from skipless.rewrite.block_graph import BlockGraph

SHRINKAGE = 0.2
COHERENCE = 0.15  # The share of an error that is the same in all of an image's pixels, and so does not average out.
ROWS = 16_384

FisherFactors = dict[str, list[Tensor]]


def fisher_factors(teacher: BlockGraph, batches: Sequence[Tensor]) -> FisherFactors:
    """For each block's hidden convolutions and then its sum, the M for which an error e in a pixel costs ‖e·M‖².

    M·Mᵀ is the second moment of the gradient of a random projection of the output, shrunk towards its diagonal.
    """
    layers = {path: [*teacher.block(path).convs[:-1], teacher.block(path).sum] for path in teacher.nodes}
    moments: dict[nn.Module, Tensor] = {}
    values: dict[nn.Module, Tensor] = {}
    watched = [layer for each in layers.values() for layer in each]
    # A backward pass holds every layer's maps at once.
    batches = [part for batch in batches for part in batch.chunk(4)]
    numbers = range(ranks.own(), len(batches) + -len(batches) % ranks.count(), ranks.count())
    for number in numbers:
        batch, generator = batches[number % len(batches)], torch.Generator().manual_seed(number)
        noting = forward_hooks(watched, lambda layer, _, output: values.update({layer: output}))
        with torch.enable_grad(), noting, autocast_bfloat16(teacher.device):
            outputs = tensors_in(teacher.graph(batch.to(teacher.dtype, copy=True).requires_grad_().clone()))
        outputs = [output for output in outputs if output.requires_grad]
        directions = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
        directions = list(map(torch.div, directions, output_scales(outputs), strict=True))
        gradients = torch.autograd.grad(outputs, list(values.values()), directions, materialize_grads=True)
        for layer, gradient in zip(values, gradients, strict=True):
            pixels = gradient.movedim(1, -1).flatten(0, 2)
            moment = gram(pixels[:: 1 + len(pixels) * len(batches) // ROWS | 1]) * gradient[0, 0].numel()
            together = gradient.sum((2, 3), dtype=torch.float32).square().sum(1).mean()
            moment *= 1 - COHERENCE + COHERENCE * together / (moment.trace() + 1e-30)
            moments[layer] = moments[layer].add_(moment) if layer in moments else moment
        values.clear()
    roots = {layer: _root(ranks.mean(moments.pop(layer) / len(numbers))) for layer in watched}
    return {path: [roots[layer] for layer in each] for path, each in layers.items()}


def output_scales(outputs: list[Tensor]) -> list[Tensor]:
    """What each channel's error is measured against, or a detector's boxes would swamp its scores. Logits are alike."""
    if len(outputs) == 1 and outputs[0].ndim <= 2:
        return [outputs[0].new_ones(())]
    scales = []
    for y in (output.detach().float() for output in outputs):
        others = [0, 2, 3] if y.ndim == 4 else list(range(y.ndim - (y.ndim == 3)))
        scales.append(y.std(others, correction=0, keepdim=True) + 0.1 * y.square().mean().sqrt() + 1e-12)
    return [scale.to(y) for scale, y in zip(scales, outputs, strict=True)]


def _root(moment: Tensor) -> Tensor:
    diagonal = moment.diagonal() + 0.01 * moment.diagonal().mean()
    return root_of((1 - SHRINKAGE) * moment + SHRINKAGE * diagonal.diag())
