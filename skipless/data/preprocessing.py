"""From a picture to a network's input."""

import functools
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Literal

import numpy as np
import torch
from PIL import Image, ImageOps
from pydantic import Field, FiniteFloat, TypeAdapter
from torch import Tensor
from torchvision.transforms import InterpolationMode
from torchvision.transforms import functional as T

IMAGENET = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
MOST_ELONGATED = 200
SMALL = 64  # Pictures up to this size get CIFAR's recipes, larger ones ImageNet's.

_Side = Annotated[int, Field(ge=1, le=4096)]


@dataclass(frozen=True)
class Preprocessing:
    """Resize to cover `size / crop_fraction`, crop the centre, divide by 255, subtract the mean, divide by std."""

    size: tuple[_Side, _Side]  # Height and width.
    mean: Annotated[tuple[FiniteFloat, ...], Field(min_length=1, max_length=3)]  # One value for grey, three for RGB.
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...]
    crop_fraction: Annotated[float, Field(ge=0.1, le=10)] = 1.0
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] = "bilinear"

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.std):
            raise ValueError("mean and std differ in length")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Preprocessing:
        return TypeAdapter(cls).validate_python(fields)

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.mean), *self.size

    @property
    def small(self) -> bool:
        return max(self.size) <= SMALL

    def example(self) -> Tensor:
        return torch.zeros(1, *self.shape)

    def pixels(self, image: Image.Image) -> np.ndarray:
        """The cropped picture as height × width × channel bytes."""
        image = ImageOps.exif_transpose(image)
        if image.mode[0] in "IF":  # Pillow's own conversion clips these where it should scale.
            if image.mode == "F" or (values := np.asarray(image)).min() < 0 or values.max() >> 16:
                raise ValueError("its range of values is not known")
            image = Image.fromarray((values >> 8).astype(np.uint8))
        image = image.convert("L" if len(self.mean) == 1 else "RGB")
        height, width = (int(side / self.crop_fraction) for side in self.size)
        if (image.height, image.width) != (height, width):
            cover = [max(height, image.height * width // image.width), max(width, image.width * height // image.height)]
            if max(cover) > MOST_ELONGATED * max(height, width):
                raise ValueError("too elongated to resize")
            image = T.resize(image, cover, InterpolationMode(self.interpolation))
        if (image.height, image.width) != self.size:
            image = T.center_crop(image, list(self.size))
        return np.atleast_3d(np.asarray(image))

    def normalise(self, pixels: Tensor) -> Tensor:
        return (pixels - _in_bytes(self.mean, pixels.device)).div_(_in_bytes(self.std, pixels.device))

    def __str__(self) -> str:
        return (
            f"{'×'.join(map(str, self.shape))}, {self.interpolation}, centre crop {self.crop_fraction:g}, "
            f"mean {listed(self.mean)}, std {listed(self.std)}"
        )


@functools.cache
def _in_bytes(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept, as making a tensor on a GPU waits for it."""
    return 255 * torch.tensor(values, device=device).view(-1, 1, 1)


def listed(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.4g}" for value in values)


def for_channels(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    return values if len(values) == channels else (round(sum(values) / len(values), 6),) * channels
