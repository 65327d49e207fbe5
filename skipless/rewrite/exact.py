"""Exact conversion: extra channels carry each block's input through it, and the last convolution adds them back."""

import copy

import torch
from torch import nn

from skipless.errors import InputError
from skipless.nn.blocks import PlainBlock, ResidualBlock
from skipless.nn.convs import bias_of, block_diagonal, conv_with, dense_weight
from skipless.nn.modes import EXACT, noise_like, relative_error
from skipless.nn.nonlinearities import layers_of
from skipless.rewrite.block_graph import BlockGraph
from skipless.rewrite.circuit import Sum, Value, Window, centred_kernel, conv_term
from skipless.rewrite.linearize import CannotCarry, linearize


def exact_network(teacher: BlockGraph) -> nn.Module:
    blocks = {}
    for path in teacher.nodes:
        try:
            blocks[path] = exact_block(teacher.block(path))
        except CannotCarry as reason:
            raise NotExact(f"{path} has no exact plain form: {reason}.") from None
    return teacher.with_blocks(blocks)


@torch.no_grad()
def cheapest_exact_block(block: ResidualBlock) -> PlainBlock:
    """A branch with nothing between its convolutions takes the shortcut into one kernel, and carries nothing."""
    if len(block.convs) != 2 or block.nonlinearities[0] is not None:
        return exact_block(block)
    first, second = block.convs
    if second.groups > 1 or {second.kernel_size, second.stride} != {(1, 1)}:
        return exact_block(block)
    matrix = second.weight.flatten(1)
    kernel = torch.einsum("oi,ijhw->ojhw", matrix, dense_weight(first))
    conv, sizes = conv_with(kernel, bias_of(second) + matrix @ bias_of(first), first), block.sizes[::2]
    return exact_block(
        ResidualBlock([conv], block.nonlinearities[1:], block.shortcut, block.signed_input, block.input_size, sizes)
    )


class NotExact(InputError):
    """A warm start can still come close."""


@torch.no_grad()
def exact_block(block: ResidualBlock) -> PlainBlock:
    device, block = block.shortcut.matrix.device, copy.deepcopy(block).cpu()
    value = x = Value(block.convs[0].in_channels, block.input_size, signed_input=block.signed_input)
    for conv, nonlinearity in zip(block.convs, block.nonlinearities, strict=True):
        value = Sum.alone(conv_term(value, conv), conv.out_channels).as_value(layers_of(nonlinearity))
    assert value.made is not None
    value.made += _shortcut(block, Sum.of(x, block.shortcut.bias))
    convs, nonlinearities, _ = linearize(value)
    plain, probe = (
        PlainBlock.of(convs, nonlinearities).eval(),
        noise_like(convs[0].weight.new_empty(1, x.channels, *x.size)),
    )
    probe = probe if x.signed else probe.relu()
    if relative_error(plain(probe), block(probe)) > EXACT:
        raise CannotCarry("its shortcut treats the border in a way that no convolution does")
    return plain.to(device)


def _shortcut(block: ResidualBlock, x: Sum) -> Sum:
    """Only the channels that it reads are carried, and they are resampled where the branch strides."""
    shortcut, last = block.shortcut, block.convs[-1]
    read = shortcut.matrix.any(0).nonzero()[:, 0]
    if not len(read):
        return Sum([], shortcut.bias, x.size)
    if len(block.convs) == 1:
        read = torch.arange(x.channels)
    elif len(read) < x.channels:
        x = x.picked(read).computed()
    if not shortcut.mixes:
        return x.resampled(shortcut.stride, shortcut.pooled)
    matrix, groups = shortcut.matrix[:, read, None, None], 1
    if len(block.convs) == 1:  # The two become one kernel, which keeps its groups if the shortcut stays within them.
        own = [rows.chunk(last.groups, 1)[group] for group, rows in enumerate(matrix.chunk(last.groups))]
        matrix, groups = (torch.cat(own), last.groups) if torch.equal(block_diagonal(own), matrix) else (matrix, 1)
    if last.stride != shortcut.stride or last.stride == (1, 1) or (shortcut.pooled and not x.tiles(last.stride)):
        return x.resampled(shortcut.stride, shortcut.pooled).convolved(matrix, shortcut.bias, groups, Window())
    kernel = torch.ones(shortcut.stride if shortcut.pooled else (1, 1)).to(matrix)
    weight, _ = centred_kernel(matrix * kernel / kernel.numel(), (1, 1), (0, 0))
    return x.convolved(weight, shortcut.bias, groups, Window(shortcut.stride))
