"""Putting BatchNorm back into plain blocks without changing what they compute."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from skipless.nn.blocks import PlainBlock
from skipless.nn.convs import bias_of
from skipless.nn.statistics import channel_statistics


@torch.no_grad()
def restore_batch_norm(student: nn.Module, batches: Sequence[Tensor]) -> None:
    """Ordinary optimisers at ordinary step sizes need it; `folded_copy` takes it out again."""
    blocks = {path: block for path, block in student.named_modules() if isinstance(block, PlainBlock)}
    statistics = channel_statistics(student, [conv for block in blocks.values() for conv in block.convs], batches)
    for path, block in blocks.items():
        norms = []
        for conv in block.convs:
            mean, variance = statistics[conv].output_mean, statistics[conv].output_variance
            norm = nn.BatchNorm2d(conv.out_channels).to(conv.weight)
            state = {"weight": (variance + norm.eps).sqrt(), "bias": mean, "running_var": variance}
            norm.load_state_dict(norm.state_dict() | state | {"running_mean": mean - bias_of(conv)})
            conv.bias = None
            norms.append(norm)
        student.set_submodule(path, PlainBlock.of(block.convs, block.final_relu, norms).train(block.training))
