"""Where bfloat16 is faster than float32."""

import functools

import torch


@functools.cache
def has_fast_bfloat16(device: torch.device) -> bool:
    """Where it is only emulated, it is many times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())
