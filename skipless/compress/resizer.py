"""Changing the widths of a network that is in training."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.optim import Optimizer

from skipless.graph.channels import FreeLayer
from skipless.nn.attention import CrossAttention
from skipless.nn.norms import Norm

NEW_GAMMA = 0.5


class Change(NamedTuple):
    """The channels that stay, which then come first, and the width with the new ones."""

    kept: Tensor
    width: int


class ChannelResizer:
    """Modules are looked up afresh each time, as SyncBatchNorm's conversion replaces some."""

    def __init__(self, network: nn.Module, layers: list[FreeLayer]) -> None:
        self.network, self.layers = network, layers

    def module(self, path: str) -> nn.Module:
        found = self.network.get_submodule(path)
        return found.conv if isinstance(found, CrossAttention) else found

    def weight(self, path: str | None) -> Tensor:
        return self.module(str(path)).get_parameter("weight")

    def widths(self) -> list[int]:
        return [len(self.weight(layer.members[0])) for layer in self.layers]

    def outgoing(self, layer: FreeLayer) -> Tensor:
        """The length of the weights that read each channel."""
        return torch.cat([self.weight(path).transpose(0, 1).flatten(1) for path in layer.readers], 1).norm(dim=1)

    @torch.no_grad()
    def scale(self, layer: FreeLayer, factors: Tensor, undone: bool = True) -> None:
        """Multiply γ and β and, if the change is to be `undone`, divide the weights that read them."""
        for parameter in self.module(str(layer.norm)).parameters(recurse=False):
            parameter.mul_(factors)
        for path in layer.readers if undone else ():
            self.weight(path).transpose(1, -1).div_(factors)

    @torch.no_grad()
    def resize(self, changes: list[Change], optimisers: Sequence[Optimizer] = (), seed: int = 0) -> None:
        """Nothing reads the new channels but each other, so adding them changes no output."""
        pairs = list(zip(self.layers, changes, strict=True))
        rows = {path: change for layer, change in pairs for path in layer.members}
        columns = {path: change for layer, change in pairs for path in layer.readers}
        followers = {path for layer in self.layers for path in layer.members[1:]}
        generator = torch.Generator().manual_seed(seed)  # Every rank draws the same.
        for path in rows | columns:
            module, axes = self.module(path), (rows.get(path), columns.get(path))
            for name, old in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                fill = {"weight": NEW_GAMMA, "running_var": 1.0}.get(name, 0.0) if isinstance(module, Norm) else 0.0
                new = _resized(old, axes, fill)
                if new.ndim == 4 and axes[0] is not None:
                    _draw(new, len(axes[0].kept), 0 if axes[1] is None else len(axes[1].kept), generator)
                if isinstance(old, nn.Parameter):
                    new = nn.Parameter(new, old.requires_grad)
                    _replace(optimisers, old, new, axes)
                setattr(module, name, new)
            _recount(module, *axes, depthwise=path in followers)

    def crossings(self, survivors: list[int]) -> Iterator[tuple[str, int, int]]:
        """Each convolution with new channels on both sides, and its surviving outputs and inputs."""
        grown = [each for each in zip(self.layers, survivors, self.widths(), strict=True) if each[1] < each[2]]
        inputs = {path: count for layer, count, _ in grown for path in layer.readers}
        outputs = {layer.members[0]: count for layer, count, _ in grown}
        return ((path, count, inputs[path]) for path, count in outputs.items() if path in inputs)

    @torch.no_grad()
    def keep_apart(self, survivors: list[int]) -> None:
        for path, outputs, inputs in self.crossings(survivors):
            self.weight(path)[:outputs, inputs:] = 0
            self.weight(path)[outputs:, :inputs] = 0

    def attend(self, survivors: list[int]) -> None:
        """Join survivors and new channels by cross-attention, wherever both are."""
        for layer in self.layers:
            self.network.set_submodule(layer.members[0], self.module(layer.members[0]))
        for path, outputs, inputs in self.crossings(survivors):
            conv = self.module(path)
            assert isinstance(conv, nn.Conv2d)
            self.network.set_submodule(path, CrossAttention(conv, outputs, inputs).train(conv.training))


def _resized(values: Tensor, axes: tuple[Change | None, ...], fill: float) -> Tensor:
    layout = torch.contiguous_format if values.is_contiguous() or values.ndim != 4 else torch.channels_last
    for axis, change in enumerate(axes[: values.ndim]):
        if change is not None:
            margins = [0, 0] * (values.ndim - 1 - axis) + [0, change.width - len(change.kept)]
            values = F.pad(values.index_select(axis, change.kept.to(values.device)), margins, value=fill)
    return values.clone(memory_format=layout)


def _draw(weight: Tensor, outputs: int, inputs: int, generator: torch.Generator) -> None:
    """New filters, as long as the survivors' so that they learn as fast. With no new inputs they read the old ones."""
    new = weight[outputs:, inputs if inputs < weight.shape[1] else 0 :]
    length = weight[:outputs].flatten(1).norm(dim=1).mean()
    new.copy_(length * F.normalize(torch.randn(new.shape, generator=generator), dim=(1, 2, 3)).to(new))


def _replace(optimisers: Sequence[Optimizer], old: Tensor, new: Tensor, axes: tuple[Change | None, ...]) -> None:
    """In the same place of the same group, so that schedulers and checkpoints notice nothing."""
    for optimiser in optimisers:
        for block_plan in optimiser.param_groups:
            block_plan["params"][:] = [new if parameter is old else parameter for parameter in block_plan["params"]]
        state = optimiser.state.pop(old, {})
        moments = {name: value for name, value in state.items() if isinstance(value, Tensor) and value.ndim}
        if state and all(value.shape == old.shape for value in moments.values()):  # Else the optimiser starts anew.
            for name, value in moments.items():
                # Adam would take too large steps if a new weight's second moment began at zero.
                fill = value.mean().item() if "sq" in name or name == "exp_inf" else 0.0
                state[name] = torch.empty_like(new, dtype=value.dtype).copy_(_resized(value, axes, fill))
            optimiser.state[new] = state


def _recount(module: nn.Module, rows: Change | None, columns: Change | None, depthwise: bool) -> None:
    if isinstance(module, nn.Conv2d):
        module.groups = len(module.weight) if depthwise else 1
        module.out_channels, module.in_channels = len(module.weight), module.weight.shape[1] * module.groups
    elif isinstance(module, nn.Linear) and columns:
        module.in_features = columns.width
    elif isinstance(module, Norm) and rows:
        module.num_features = rows.width
