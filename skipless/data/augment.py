"""Augmentation of whole batches, on the device that holds them."""

import torch
from torch import Tensor
from torch.nn import functional as F

from skipless.data.preprocessing import SMALL

SMALLEST_CROP = 0.6  # As a share of the area.


def augment(pixels: Tensor, mirror: bool) -> Tensor:
    """Shift small pictures by up to an eighth and take random crops of large ones; mirror half if allowed."""
    mirrored = torch.rand(len(pixels), 1, device=pixels.device) < (0.5 if mirror else 0)
    return _shifted(pixels, mirrored) if max(pixels.shape[2:]) <= SMALL else _cropped(pixels, mirrored)


def _shifted(pixels: Tensor, mirrored: Tensor) -> Tensor:
    count, _, height, width = pixels.shape
    margin, device = min(height, width) // 8, pixels.device
    padded = F.pad(pixels.movedim(1, -1), (0, 0, margin, margin, margin, margin))
    rows, columns = (
        torch.randint(2 * margin + 1, (count, 1), device=device) + torch.arange(side, device=device)
        for side in (height, width)
    )
    columns = torch.where(mirrored, columns.flip(1), columns)
    return padded[torch.arange(count, device=device)[:, None, None], rows[:, :, None], columns[:, None]].movedim(-1, 1)


def _cropped(pixels: Tensor, mirrored: Tensor) -> Tensor:
    side = torch.empty(len(pixels), 1, device=pixels.device).uniform_(SMALLEST_CROP, 1).sqrt()
    scales = torch.cat([torch.where(mirrored, -side, side), side], 1)
    offsets = (2 * torch.rand_like(scales) - 1) * (1 - side)
    grid = F.affine_grid(torch.cat([scales.diag_embed(), offsets[:, :, None]], 2), list(pixels.shape), False)
    cropped = F.grid_sample(pixels.float(), grid, padding_mode="border", align_corners=False)
    return cropped.contiguous(memory_format=torch.channels_last)
