"""Putting a student's blocks into the form in which they train."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from skipless.nn.blocks import PlainBlock, Unit
from skipless.nn.convs import new_conv
from skipless.nn.fading import FadingBlock
from skipless.nn.norms import Norm, affine_of, new_norm, with_norm
from skipless.nn.statistics import channel_statistics


def normalised(conv: nn.Conv2d, warm: bool) -> Unit:
    """The convolution with a BatchNorm, which ordinary optimisers at ordinary step sizes need."""
    return with_norm(conv) if warm else (new_conv(conv), new_norm(conv))


def reparameterize(student: nn.Module, reparameterize_conv: Callable[[nn.Conv2d, bool], Unit], warm: bool) -> None:
    """Replace each block convolution by its `unit`: with the same function if `warm`, else with new weights."""
    for path, block in list(student.named_modules()):
        if isinstance(block, PlainBlock):
            units = [
                reparameterize_conv(conv, warm) if isinstance(conv, nn.Conv2d) else (conv, norm)
                for conv, norm in block.units()
            ]
            convs, norms = zip(*units, strict=True)
            student.set_submodule(path, PlainBlock.of(convs, block.nonlinearities, norms))
        elif isinstance(block, FadingBlock) and block.skip.projects:
            block.skip.mix, block.skip_norm = normalised(block.skip.mix, warm)  # type: ignore[assignment]


def add_biases(student: nn.Module) -> None:
    """Where BatchNorm's statistics stand still, it takes a bias to keep a layer's mean in place as its kernel moves."""
    for block in (block for block in student.modules() if isinstance(block, PlainBlock)):
        for conv in (conv for conv in block.modules() if isinstance(conv, nn.Conv2d) and conv.bias is None):
            conv.bias = nn.Parameter(conv.weight.new_zeros(conv.out_channels))


def reinitialise(student: nn.Module) -> None:
    """Draw new weights for every layer that learns."""
    for module in student.modules():
        if hasattr(module, "reset_parameters") and list(module.parameters(recurse=False)):
            module.reset_parameters()  # type: ignore[operator]


@torch.no_grad()
def calibrate_batch_norm(student: nn.Module, batches: Sequence[Tensor]) -> None:
    """Give the blocks' BatchNorm layers their inputs' statistics, so that train mode computes what eval mode does."""
    blocks = [block for block in student.modules() if isinstance(block, PlainBlock | FadingBlock)]
    norms = {norm: None for block in blocks for norm in block.modules() if isinstance(norm, Norm)}
    for norm, (mean, variance, *_) in channel_statistics(student, list(norms), batches).items():
        assert isinstance(norm, Norm)
        scale, shift = affine_of(norm)
        state = {"weight": scale * (variance + norm.eps).sqrt(), "bias": scale * mean + shift}
        norm.load_state_dict(norm.state_dict() | state | {"running_mean": mean, "running_var": variance})
