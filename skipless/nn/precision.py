"""Where bfloat16 is faster than float32."""

import copy
import functools

import torch
from torch import nn


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Where it is only emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def fast_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32


def autocast_bfloat16(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, has_fast_bfloat16(device))


def inference_copy[M: nn.Module](module: M, device: torch.device) -> M:
    """For running without gradients, where autocast would convert the weights again for every batch."""
    return copy.deepcopy(module).eval().to(device, fast_dtype(device), memory_format=torch.channels_last)  # type: ignore[call-overload]
