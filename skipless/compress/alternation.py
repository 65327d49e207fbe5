"""Alternating least squares for a block's last hidden layer, which frees its channels from being the teacher's."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input

from skipless import ranks
from skipless.compress.activations import ActivationPair, run_in_batches
from skipless.compress.pixels import Pixels, as_kernel
from skipless.compress.regression import Regression, gram
from skipless.nn.blocks import PlainBlock
from skipless.nn.convs import bias_of, conv_with
from skipless.nn.nonlinearities import activate
from skipless.nn.precision import inference_copy

COHERENCE = 0.3  # How alike the changes at neighbouring pixels are taken to be.
DAMPING = 0.1
SCALING_ROWS = 4096


def refit_hidden_conv(
    block: PlainBlock, regression: Regression, pixels: Pixels, activations: ActivationPair, metric: Tensor
) -> nn.Conv2d:
    """The last hidden convolution, regressed on the values that would best cancel the block's error.

    `regression` holds the patches that it reads at `pixels`.
    """
    *earlier, hidden, last = block.convs
    reader, final = (quick := inference_copy(block, activations.device)).convs[-1], quick.nonlinearities[-1]
    weighted = (metric.T @ last.weight.flatten(1)).view_as(last.weight)
    backwards = (metric @ weighted.flatten(1)).view_as(weighted).to(reader.weight)

    def through(conv: nn.Conv2d) -> Iterator[tuple[Tensor, Tensor]]:
        chain = PlainBlock.of([*earlier, conv], block.nonlinearities[:-1])
        return ((maps, activate(final, reader(maps))) for maps in run_in_batches(chain, activations.student.maps))

    pulls, outputs = regression.rows.new_empty(len(regression.rows), hidden.out_channels), list[Tensor]()
    together = metric.new_zeros(hidden.out_channels, hidden.out_channels)  # How often two channels are both active.
    for number, ((maps, output), wanted) in enumerate(zip(through(hidden), activations.teacher.maps, strict=True)):
        pull = conv2d_input(maps.shape, backwards, wanted.to(output) - output, last.stride, last.padding, last.dilation)
        active, end = pixels.of_batch(number, maps) > 0, pixels.ends[number]
        pulls[end - len(active) : end] = pixels.of_batch(number, pull) * active
        together += gram(active) * (len(active) / len(pulls))
        outputs += [output] if sum(each[:, 0].numel() for each in outputs) * ranks.count() < SCALING_ROWS else []
        if end >= len(pulls):
            break
    taps, summed = weighted.flatten(2), weighted.sum((2, 3))
    curvature = torch.einsum("oit,ojt->ij", taps, taps).lerp(summed.T @ summed, COHERENCE) * ranks.mean(together)
    curvature.diagonal().mul_(1 + DAMPING).add_(1e-3 * curvature.diagonal().mean() + 1e-30)
    inverse = torch.linalg.inv(curvature)
    weights, bias = (part @ inverse for part in regression.fit(pulls))

    def moved(share: float) -> nn.Conv2d:
        return conv_with(hidden.weight + share * as_kernel(weights, hidden), bias_of(hidden) + share * bias, hidden)

    # The solve left out how pixels and ReLUs interact, so the size of the change is one more least-squares fit.
    products = torch.zeros(2, 2, device=activations.device)
    for output, (_, trial), wanted in zip(outputs, through(moved(0.5)), activations.teacher.maps, strict=False):
        changes = (
            torch.stack([trial - output, wanted.to(output) - output]).movedim(2, -1).flatten(1, 3).float() @ metric
        )
        products += changes.flatten(1) @ changes.flatten(1).T
    ranks.mean(products)
    return moved(0.5 * (products[0, 1] / (products[0, 0] + 1e-30)).clamp(0, 2.5).item())
