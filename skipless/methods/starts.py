"""Students that keep a network's own layers."""

import copy

from torch import nn

from skipless.graph.trace import computed, layer, readers
from skipless.nn.blocks import PlainBlock, ResidualBlock, Unit
from skipless.nn.convs import bias_of, conv_with, dense_weight, is_centred, only_scales
from skipless.nn.nonlinearities import Nonlinearity
from skipless.nn.norms import norm_with
from skipless.rewrite.block_graph import BlockGraph


def cut_student(teacher: BlockGraph, padded: bool = False) -> nn.Module:
    """The network without its shortcuts."""
    blocks = {path: teacher.block(path) for path in teacher.nodes}
    return teacher.with_blocks(
        {path: branch_of(block, block.nonlinearities[-1], padded) for path, block in blocks.items()}
    )


def branch_of(block: ResidualBlock, last: Nonlinearity, padded: bool = False) -> PlainBlock:
    """A copy of the branch. The 1×1 kernels that only stand for a BatchNorm become one again, unless `padded`."""
    copies = copy.deepcopy(block.convs)
    convs, norms = zip(*((_ungrouped(conv), None) if padded else _cheapest(conv) for conv in copies), strict=True)
    return PlainBlock.of(convs, [*block.nonlinearities[:-1], last], norms)


def chain_student(teacher: BlockGraph) -> nn.Module:
    """A network that has no skips, with each convolution and its BatchNorm as a plain block."""
    student = teacher.with_blocks({})
    for node in computed(teacher.graph):
        conv, path, after = layer(node), str(node.target), readers(node)
        if not (isinstance(conv, nn.Conv2d) and is_centred(conv)):
            continue
        if isinstance(student.get_submodule(path.rpartition(".")[0]), PlainBlock):
            continue
        norm = layer(after[0]) if len(after) == 1 else None
        if isinstance(norm, nn.BatchNorm2d):
            student.set_submodule(str(after[0].target), nn.Identity())
        student.set_submodule(
            path, PlainBlock.of([conv], [], [norm if isinstance(norm, nn.BatchNorm2d) else None]).folded()
        )
    return student


def _cheapest(conv: nn.Conv2d) -> Unit:
    scale = conv.weight.flatten()
    if not only_scales(conv):
        return conv, None
    return None, norm_with(scale, bias_of(conv)) if bias_of(conv).any() or (scale != 1).any() else None


def _ungrouped(conv: nn.Conv2d) -> nn.Conv2d:
    return conv_with(dense_weight(conv), bias_of(conv), conv) if only_scales(conv) else conv
