"""How much an error inside the teacher moves its output."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from skipless.graph.anatomy import Anatomy
from skipless.methods.regression import gram
from skipless.nn.modes import tensors_in, watching

SHRINKAGE = 0.4


def error_metrics(anatomy: Anatomy, batches: Sequence[Tensor]) -> dict[nn.Module, Tensor]:
    """For each hidden convolution and each block's sum, the M for which an error e in a pixel costs ‖e·M‖².

    M·Mᵀ is the second moment of the gradient of a random projection of the output, shrunk towards its diagonal.
    """
    blocks = [anatomy.block(path) for path in anatomy.nodes]
    layers = [layer for block in blocks for layer in (*block.convs[:-1], block.sum)]
    moments: dict[nn.Module, Tensor] = {}
    values: dict[nn.Module, Tensor] = {}
    generator = torch.Generator().manual_seed(0)
    for batch in batches:
        with torch.enable_grad(), watching(layers, lambda layer, _, output: values.update({layer: output})):
            outputs = tensors_in(anatomy.graph(batch.clone().requires_grad_().clone()))
            outputs = [output for output in outputs if output.requires_grad]
            directions = [torch.randn(output.shape, generator=generator).to(output) for output in outputs]
            gradients = torch.autograd.grad(outputs, list(values.values()), directions)
        for layer, gradient in zip(values, gradients, strict=True):
            pixels = gradient.movedim(1, -1).flatten(0, 2)
            moment = gram(pixels[:: 1 + len(pixels) // 4096 | 1])
            moments[layer] = moments[layer] + moment if layer in moments else moment
    return {layer: _root(moment.double() / len(batches)).to(moment) for layer, moment in moments.items()}


def _root(moment: Tensor) -> Tensor:
    diagonal = moment.diagonal() + 0.01 * moment.diagonal().mean() + 1e-30
    return torch.linalg.cholesky((1 - SHRINKAGE) * moment + SHRINKAGE * diagonal.diag())
