"""Keeping clear of a fault in oneDNN (its issue 6035).

On a CPU, a strided 1×1 convolution of few channels-last inputs gets wrong weight gradients, hangs or crashes.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

FEWEST_SAFE_CHANNELS = 16  # A vector of AVX-512.


def safe_gradients(network: nn.Module) -> AbstractContextManager[Any]:
    """For the network's forward passes: its convolutions of that kind subsample first, and then have no stride."""
    convs = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
    exposed = any(conv.weight.is_cpu and _is_exposed(conv.weight, conv.stride, conv.padding) for conv in convs)
    return _Subsampling() if exposed else nullcontext()


def _is_exposed(weight: Tensor, stride: Any, padding: Any) -> bool:
    narrow = weight.shape[2:] == (1, 1) and weight.shape[1] < FEWEST_SAFE_CHANNELS
    return narrow and isinstance(stride, tuple) and stride != (1, 1) and padding in ((0, 0), "valid")


class _Subsampling(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.conv2d and len(args) > 4 and _is_exposed(args[1], args[3], args[4]):
            x, weight, bias, (rows, columns), *rest = args
            args = (x[..., ::rows, ::columns], weight, bias, 1, *rest)
        return func(*args, **kwargs or {})
