"""After channels have gone, making the layers that read them give what they gave before, by least squares."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from skipless import ranks
from skipless.compress.calibration import STORED
from skipless.compress.pixels import Pixels, as_kernel, as_matrix
from skipless.compress.regression import Regression
from skipless.compress.resizer import ChannelResizer
from skipless.nn.modes import evaluating, forward_hooks
from skipless.nn.norms import Norm

ROWS_PER_FEATURE, FEWEST_ROWS = 20, 20_000
MOST_VALUES = 100_000_000  # In the rows of one regression.


@contextmanager
def refitting_readers(resizer: ChannelResizer, x: Tensor, kept: Mapping[str, Tensor]) -> Iterator[None]:
    """Around a change of widths. `kept` has the channels that stay of each convolution that loses some.

    The readers are fitted in one pass, each on what the refitted layers before it give, so errors do not add up.
    """
    paths = {resizer.module(path): path for layer in resizer.layers for path in layer.readers}
    paths = {reader: path for reader, path in paths.items() if reader.get_parameter("weight").requires_grad}
    pixels: dict[nn.Module, Pixels] = {}
    wanted: dict[nn.Module, Tensor] = {}
    missing: list[tuple[Tensor, Tensor]] = []  # The output of a reader that has no bias, and the bias that it needs.

    def note(reader: nn.Module, _: tuple[Tensor], y: Tensor) -> None:
        if isinstance(reader, nn.Conv2d):
            features = reader.weight[0].numel()
            rows = min(max(FEWEST_ROWS, ROWS_PER_FEATURE * features), MOST_VALUES // features)
            pixels[reader] = Pixels([len(y)], y[0, 0].numel(), math.ceil(rows / len(y)))
            y = pixels[reader].of_batch(0, y)
        wanted[reader] = y.flatten(0, -2)[:, kept.get(paths[reader], slice(None))].to(torch.float32, copy=True)

    def refit(reader: nn.Module, inputs: tuple[Tensor], _: Tensor) -> Tensor:
        assert isinstance(reader, nn.Conv2d | nn.Linear)
        bias = _refit(reader, inputs[0], pixels.get(reader), wanted.pop(reader))
        y = reader.forward(inputs[0])
        missing[:] = [(y, bias)] if reader.bias is None else []
        return y

    def shift(norm: nn.Module, inputs: tuple[Tensor]) -> None:
        assert isinstance(norm, Norm)
        for bias in (bias for y, bias in missing if y is inputs[0] and norm.running_mean is not None):
            norm.running_mean[: len(bias)] -= bias  # type: ignore[index]

    with evaluating(resizer.network), forward_hooks(paths, note):
        resizer.network(x.clone())
    yield
    with evaluating(resizer.network), forward_hooks(paths, refit), ExitStack() as hooks:
        for norm in (norm for norm in resizer.network.modules() if isinstance(norm, Norm)):
            hooks.enter_context(norm.register_forward_pre_hook(shift))
        resizer.network(x.clone())


def _refit(reader: nn.Conv2d | nn.Linear, x: Tensor, pixels: Pixels | None, wanted: Tensor) -> Tensor:
    """Fit the filters that it had before, which come first, and return their bias."""
    weight = reader.weight[: wanted.shape[1]]
    if isinstance(reader, nn.Conv2d) and pixels is not None:
        matrix, bias = Regression(pixels.of([x], reader)).fit(wanted, as_matrix(weight))
        weight.copy_(as_kernel(matrix, reader))
    else:
        matrix, bias = Regression(x.flatten(0, -2).to(STORED, copy=True)).fit(wanted, weight.T.float())
        weight.copy_(matrix.T)
    ranks.agree([weight, bias])  # Their last batches may differ in size, and so their ridges.
    if reader.bias is not None:
        reader.bias[: len(bias)] = bias
    return bias
