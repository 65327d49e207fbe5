"""Narrowing a block that keeps its skip: choosing its hidden channels, and refitting its layers by least squares."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from skipless.compress.activations import run_in_batches
from skipless.compress.calibration import STORED
from skipless.compress.candidates import Candidates, reading_weights
from skipless.compress.pixels import as_kernel, as_matrix
from skipless.compress.plan import BlockPlan, starts_depthwise, tied_group_size, unit_of
from skipless.compress.regression import Regression
from skipless.compress.selection import prune_in_rounds, select_units, units_of
from skipless.nn.blocks import PlainBlock, ResidualBlock, SkipBlock
from skipless.nn.convs import bias_of, conv_with, dense_weight
from skipless.nn.nonlinearities import Nonlinearity, activate, reindex

type Problem = tuple[Tensor, Tensor, Tensor]  # For `select_units`: the covariance, the weights and the members.


def free_levels(block: ResidualBlock) -> list[int] | None:
    """The hidden layers with a width of their own, which a dense convolution reads. None if it cannot be refitted."""
    first, *later = range(int(starts_depthwise(block)), len(block.convs))
    tied = [level for level in later if block.convs[level].groups > 1]
    if block.convs[first].groups > 1 or not later or not all(tied_group_size(block, level) for level in tied):
        return None
    return [level - 1 for level in later if level not in tied]


def narrowed_plan(path: str, block: ResidualBlock, widths: dict[int, int]) -> BlockPlan:
    """With these widths for its free levels."""
    hidden = [conv.out_channels for conv in block.convs[:-1]]
    for level in reversed(range(len(hidden))):
        hidden[level] = hidden[level + 1] if tied_group_size(block, level + 1) else widths.get(level, hidden[level])
    sizes = [tied_group_size(block, level) for level in range(len(block.convs))]
    groups = [hidden[level] // size if size else block.convs[level].groups for level, size in enumerate(sizes)]
    return BlockPlan((path,), tuple(hidden), tuple(groups), keeps_skip=True)


def hidden_curve(candidates: Candidates, level: int) -> tuple[list[int], list[float]]:
    """Rising widths of this layer, and the error that each adds."""
    covariance, weights, members = _choice(candidates, level)
    steps = list(prune_in_rounds(covariance, weights, members, max(1, len(members) // 4)))[::-1]
    return [len(units) * members.shape[1] for units, _ in steps], [error for _, error in steps]


def activated(nonlinearity: Nonlinearity, rows: Tensor) -> Tensor:
    return activate(nonlinearity, rows.to(torch.float32, copy=True)[:, :, None, None]).flatten(1)


def _choice(candidates: Candidates, level: int) -> Problem:
    block = candidates.first_block
    rows = activated(block.nonlinearities[level], candidates.targets[level]).to(STORED)
    metric = candidates.metric if level + 2 == candidates.depth else candidates.hidden_metric(level + 1)
    unit = unit_of(block) if tied_group_size(block, level) else 1
    weights = reading_weights(dense_weight(block.convs[level + 1]), metric)
    return Regression(rows).gram, weights, units_of(rows.shape[1], 1, unit, rows.device)


def _kept_channels(candidates: Candidates, block_plan: BlockPlan) -> list[Tensor]:
    block, device = candidates.first_block, candidates.activations.device
    kept = [torch.arange(conv.out_channels, device=device) for conv in block.convs]
    for level, width in reversed(list(enumerate(block_plan.widths))):
        if tied_group_size(block, level + 1):
            kept[level] = kept[level + 1]
        elif width < len(kept[level]):
            covariance, weights, members = _choice(candidates, level)
            kept[level] = members[select_units(covariance, weights, members, width // members.shape[1])].flatten()
    return kept


def narrowed_block(candidates: Candidates, block_plan: BlockPlan) -> SkipBlock:
    """It reads and gives out all of the teacher's channels, with zeros in those that the plan leaves out."""
    block, kept = candidates.first_block, _kept_channels(candidates, block_plan)
    inputs, (*_, wanted, skipped) = candidates.activations.student.maps, candidates.targets
    channels, depth = block.convs[0].in_channels, candidates.depth
    live = torch.ones_like(kept[-1], dtype=torch.bool)
    if block_plan.outputs:
        live = torch.isin(kept[-1], live.new_tensor(block_plan.outputs, dtype=torch.long))
    projection, added = None, candidates.pixels[-1].of(map(block.shortcut.resample, inputs))
    if block.shortcut.mixes:
        regression = Regression(added)
        matrix, bias = (part * live for part in regression.fit(skipped, block.shortcut.matrix.T.float()))
        projection, added = conv_with(matrix.T[:, :, None, None], bias), regression.outputs(matrix, bias)
    convs: list[nn.Conv2d] = []
    nonlinearities = [reindex(each, own) for each, own in zip(block.nonlinearities, kept, strict=True)]

    def maps() -> Iterator[Tensor]:
        return run_in_batches(PlainBlock.of(convs, nonlinearities[: len(convs)]), inputs) if convs else iter(inputs)

    for level, (conv, own) in enumerate(zip(block.convs, kept, strict=True)):
        if conv.groups > 1:
            convs.append(conv_with(conv.weight[own], bias_of(conv)[own], conv, block_plan.groups[level]))
            continue
        prior = as_matrix(conv.weight[own][:, kept[level - 1] if level else slice(None)])
        regression = candidates.regression(level, maps(), len(kept[level - 1]) if level else channels)
        rounds = candidates.fit_settings.rounds(block.nonlinearities[level])
        if level + 1 < depth:
            matrix, bias = regression.fit(candidates.targets[level][:, own], prior, rounds)
        else:
            matrix, bias = (part * live for part in regression.fit(wanted - added, prior, rounds, added))
        convs.append(conv_with(as_kernel(matrix, conv), bias, conv))
    return SkipBlock(PlainBlock.of(convs, nonlinearities[:-1]), projection, block.shortcut, nonlinearities[-1])


def with_channels(block: nn.Module, inputs: Tensor | None, outputs: Tensor | None) -> nn.Module:
    """The block with only these of its inputs and outputs; None is all."""
    read, written = (slice(None) if channels is None else channels for channels in (inputs, outputs))

    def cut(conv: nn.Conv2d, rows: Tensor | slice, columns: Tensor | slice) -> nn.Conv2d:
        return conv_with(conv.weight[rows][:, columns], bias_of(conv)[rows], conv, conv.groups)

    def cut_last(nonlinearity: Nonlinearity) -> Nonlinearity:
        return nonlinearity if outputs is None else reindex(nonlinearity, outputs)

    if isinstance(block, SkipBlock):
        block.branch, block.last = with_channels(block.branch, inputs, outputs), cut_last(block.last)  # type: ignore[assignment]
        layers = [cut(part, written, read) if isinstance(part, nn.Conv2d) else part for part in block.shortcut]
        block.shortcut = nn.Sequential(*layers)
        return block
    assert isinstance(block, PlainBlock)
    convs, (*nonlinearities, last) = block.convs, block.nonlinearities
    convs[0] = cut(convs[0], slice(None), read)
    convs[-1] = cut(convs[-1], written, slice(None))
    return PlainBlock.of(convs, [*nonlinearities, cut_last(last)])
