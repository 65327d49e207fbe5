"""Neural Rejuvenation's cross-attention between a layer's surviving and new channels."""

import torch
from torch import Tensor, nn


class CrossAttention(nn.Module):
    """`y_S = W_SS·x_S + 2·σ(W_SS·x_S) ⊙ (W_RS·x_R)`, and its mirror image. The survivors S come first."""

    def __init__(self, conv: nn.Conv2d, outputs: int, inputs: int) -> None:
        super().__init__()
        self.conv, self.outputs, self.inputs = conv, outputs, inputs

    def forward(self, x: Tensor) -> Tensor:
        old, new = slice(None, self.inputs), slice(self.inputs, None)
        kinds = (slice(None, self.outputs), old, new), (slice(self.outputs, None), new, old)
        return torch.cat([self._kind(x, *kind) for kind in kinds], 1)

    def _kind(self, x: Tensor, rows: slice, alike: slice, other: slice) -> Tensor:
        weight, bias = self.conv.weight, self.conv.bias
        own = self.conv._conv_forward(x[:, alike], weight[rows, alike], None if bias is None else bias[rows])
        return own + 2 * own.sigmoid() * self.conv._conv_forward(x[:, other], weight[rows, other], None)
