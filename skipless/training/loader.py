"""The stream of training inputs."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from skipless import ranks
from skipless.config import TrainConfig
from skipless.data.augment import augment
from skipless.data.images import Batch, Images
from skipless.training.hardware import best_device
from skipless.training.optimizers import default_batch_size


@dataclass(frozen=True)
class TrainLoader:
    images: Images
    batch_size: int  # For each rank.
    mirror: bool

    @classmethod
    def of(cls, images: Images, config: TrainConfig, may_mirror: bool) -> TrainLoader:
        size = config.batch_size or default_batch_size(images.small, config.init == "dirac")
        return cls(images, size, config.flip and may_mirror)

    @property
    def epochs_per_step(self) -> float:
        return 1 / max(1, len(self.images) // ranks.count() // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        """Augmented, normalised batches on the device, without end."""
        generator = torch.Generator().manual_seed(ranks.first(int(torch.randint(2**62, ()))))
        for pixels, labels in self.images.endless(self.batch_size, generator):
            x = self.images.normalise(augment(_sent(pixels), self.mirror))
            yield x, None if labels is None else _sent(labels)

    def calibration(self) -> Iterator[Tensor]:
        """Each image as it is, then mirrored if that is allowed. Other augmentation does not improve a warm start."""
        for mirrored in (False, True)[: 1 + self.mirror]:
            for pixels, _ in self.images.batches():
                yield self.images.normalise(_sent(pixels.flip(3) if mirrored else pixels))


def _sent(values: Tensor) -> Tensor:
    """From pinned memory the copy does not wait for the GPU."""
    device = best_device()
    return values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values.to(device)
