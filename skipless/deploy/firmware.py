"""The hand-over as firmware takes it: a C header, and a test whose answer TFLite Micro gives to the bit."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from skipless.deploy.interpreter import LiteSession


def firmware_files(
    tflite: bytes, x: np.ndarray, preprocessing: Mapping[str, Any], sizes: Mapping[str, int]
) -> dict[str, bytes]:
    """`x` is the file's own input. TFLite Micro rounds as LiteRT's reference kernels do, unlike its default."""
    lite = LiteSession(tflite, "reference")
    names = ["input", *(f"output{number or ''}" for number in range(len(lite.outputs)))]
    ends = list(zip(names, (lite.input, *lite.outputs), (x, *lite.run_all(x)), strict=True))

    def lines() -> Iterator[str]:
        yield "/* Written by skipless. A tensor's value is SCALE * (integer - ZERO_POINT). */"
        yield "#pragma once"
        yield from (f"#define MODEL_{name.upper()} {size}" for name, size in sizes.items())
        for name, details, values in ends:
            (scale, zero_point), prefix = details["quantization"], f"#define MODEL_{name.upper()}"
            yield f"\n/* {values.dtype.name}; {name}.bin holds the test's. */"
            yield f"{prefix}_SHAPE {{{', '.join(map(str, values.shape))}}}"
            yield f"{prefix}_BYTES {values.nbytes}"
            yield f"{prefix}_SCALE {scale:.9e}f"
            yield f"{prefix}_ZERO_POINT ({zero_point})"
        if preprocessing["mean"] is not None and x.dtype != np.uint8:
            yield "\n/* An input's value is (pixel / 255 - MEAN) / STD, for each channel. */"
            for name in ("mean", "std"):
                yield f"#define MODEL_{name.upper()} {{{', '.join(f'{each:.9e}f' for each in preprocessing[name])}}}"

    header = "".join(f"{line}\n" for line in lines())
    return {"model.h": header.encode()} | {f"{name}.bin": values.tobytes() for name, _, values in ends}
