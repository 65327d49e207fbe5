"""The input and outputs of a model file, which the files made from it keep. Inside, every input is NCHW."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import TypeAdapter
from torch import Tensor, nn


@dataclass(frozen=True)
class Interface:
    input_name: str
    input_shape: tuple[int, ...]  # With a batch of one.
    channels_last: bool
    output_names: tuple[str, ...]

    @classmethod
    def in_about(cls, about: Mapping[str, Any]) -> Interface | None:
        return TypeAdapter(cls).validate_python(about["interface"]) if "interface" in about else None

    @classmethod
    def in_metadata(cls, metadata: Mapping[str, str]) -> Interface | None:
        ours = "interface" in metadata and "format_version" in metadata
        return cls.in_about({"interface": json.loads(metadata["interface"])}) if ours else None

    @property
    def planar_shape(self) -> tuple[int, int, int]:
        """Channels, height and width. A sequence is one pixel high, and a vector has one channel too."""
        sides = self.input_shape[1:]
        if len(sides) == 1:
            return 1, 1, sides[0]
        channels, *size = (sides[-1], *sides[:-1]) if self.channels_last else sides
        return channels, size[0] if len(size) > 1 else 1, size[-1]

    def planar(self, x: Tensor) -> Tensor:
        """NCHW, from inputs as the file takes them."""
        x = x.movedim(-1, 1) if self.channels_last else x
        return x if x.ndim == 4 else x.reshape(-1, *self.planar_shape)

    def as_given(self, x: Tensor) -> Tensor:
        return (x.movedim(1, -1) if self.channels_last else x).reshape(-1, *self.input_shape[1:])


class WithInterface(nn.Module):
    def __init__(self, model: nn.Module, interface: Interface) -> None:
        super().__init__()
        self.model, self.interface = model, interface

    def forward(self, x: Tensor) -> Any:
        return self.model(self.interface.planar(x).contiguous())  # Else a pool is exported as a gather.
