"""From a picture to a network's input."""

import functools
from collections.abc import Sequence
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
    """Resize to `size / crop_fraction`, crop the centre, divide by 255, subtract the mean, divide by std."""

    size: tuple[_Side, _Side]  # Height and width.
    mean: Annotated[tuple[FiniteFloat, ...], Field(min_length=1)]  # One value for grey, three for RGB.
    std: tuple[Annotated[FiniteFloat, Field(gt=0)], ...]
    crop_fraction: Annotated[float, Field(ge=0.1, le=10)] = 1.0
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] = "bilinear"
    # Cover that size in proportion, fill it out of proportion, or fit inside it on a ground of the mean colour.
    resize: Literal["crop", "stretch", "letterbox"] = "crop"
    bgr: bool = False  # The mean and the deviation are in that order too.
    known: bool = True  # If not, the inputs came as tensors, and only their shape is meant.

    def __post_init__(self) -> None:
        if len(self.mean) != len(self.std):
            raise ValueError("mean and std differ in length")

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Preprocessing:
        if fields.get("mean", ()) is None:
            return cls.unknown((fields["channels"], *fields["size"]))
        return TypeAdapter(cls).validate_python(fields)

    @classmethod
    def unknown(cls, shape: Sequence[int]) -> Preprocessing:
        return cls((shape[1], shape[2]), (0.5,) * shape[0], (0.25,) * shape[0], known=False)

    def as_dict(self) -> dict[str, Any]:
        """As it is stored, where no `resize` means `crop` and no `bgr` means RGB."""
        if not self.known:
            return {"size": self.size, "channels": len(self.mean), "mean": None, "std": None}
        usual = {"known": True, "resize": "crop", "bgr": False}
        return {name: value for name, value in asdict(self).items() if usual.get(name) != value}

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
        image = _opaque(_in_8_bits(ImageOps.exif_transpose(image))).convert("L" if len(self.mean) == 1 else "RGB")
        if [image.height, image.width] != (resized := self._resized(image.height, image.width)):
            image = T.resize(image, resized, InterpolationMode(self.interpolation))
        if self.resize == "letterbox":
            down, across = (max(0, side - own) for side, own in zip(self.size, resized, strict=True))
            margins = across // 2, down // 2, across - across // 2, down - down // 2
            image = ImageOps.expand(
                image, margins, tuple(round(255 * mean) for mean in self.mean)[:: -1 if self.bgr else 1]
            )
        if (image.height, image.width) != self.size:
            image = T.center_crop(image, list(self.size))
        return np.atleast_3d(np.asarray(image))[:, :, :: -1 if self.bgr else 1]

    def _resized(self, height: int, width: int) -> list[int]:
        tall, wide = (int(side / self.crop_fraction) for side in self.size)
        if self.resize == "stretch":
            return [tall, wide]
        if self.resize == "letterbox":
            return [max(1, round(side / max(height / tall, width / wide))) for side in (height, width)]
        cover = [max(tall, height * wide // width), max(wide, width * tall // height)]
        if max(cover) > MOST_ELONGATED * max(tall, wide):
            raise ValueError("too elongated to resize")
        return cover

    def normalise(self, pixels: Tensor) -> Tensor:
        return (pixels - _in_bytes(self.mean, pixels.device)).div_(_in_bytes(self.std, pixels.device))

    def __str__(self) -> str:
        if not self.known:
            return f"{'×'.join(map(str, self.shape))}, as given"
        how = "" if self.resize == "crop" else f"{self.resize}, "
        how += "BGR, " * self.bgr
        return (
            f"{'×'.join(map(str, self.shape))}, {self.interpolation}, {how}centre crop {self.crop_fraction:g}, "
            f"mean {listed(self.mean)}, std {listed(self.std)}"
        )


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deep grey where it should scale. Files of 16 bits often use only 8 or 12."""
    if image.mode[0] not in "IF":
        return image
    if image.mode == "F" or (values := np.asarray(image)).min() < 0 or values.max() >= 2**16:
        raise ValueError("its range of values is not known")
    depth = next(bits for bits in (8, 12, 16) if values.max() < 2**bits)
    return Image.fromarray((values >> (depth - 8)).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """On white, as viewers show it, or on black if it is a white drawing."""
    if not image.has_transparency_data:
        return image
    image = image.convert("RGBA")
    if image.getbbox() is None:  # Nothing would show, so its alpha is only padding.
        return image
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", image.size, ground), image) for ground in ("white", "black")
    )
    return on_black if np.asarray(on_white).min() == 255 else on_white


@functools.cache
def _in_bytes(values: tuple[float, ...], device: torch.device) -> Tensor:
    """Kept, as making a tensor on a GPU waits for it."""
    return 255 * torch.tensor(values, device=device).view(-1, 1, 1)


def listed(values: tuple[float, ...]) -> str:
    return ",".join(f"{value:.4g}" for value in values)


def for_channels(values: tuple[float, ...], channels: int) -> tuple[float, ...]:
    return values if len(values) == channels else (round(sum(values) / len(values), 6),) * channels
