"""Classify photos with a file that skipless wrote: python classify.py MODEL.onnx PHOTO...

It needs ONNX Runtime, Pillow and NumPy, and takes all else from the file's metadata.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def pixels_of(path, preprocessing):
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGBA")
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image.convert("L" if len(preprocessing["mean"]) == 1 else "RGB")
    height, width = preprocessing["size"]
    tall, wide = (int(side / preprocessing["crop_fraction"]) for side in (height, width))
    resampling, resize = Image.Resampling[preprocessing["interpolation"].upper()], preprocessing.get("resize", "crop")
    if resize == "letterbox":
        image = ImageOps.pad(
            image, (wide, tall), resampling, tuple(round(255 * each) for each in preprocessing["mean"])
        )
    cover = max(wide, image.width * tall // image.height), max(tall, image.height * wide // image.width)
    image = image.resize(cover if resize == "crop" else (wide, tall), resampling)
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return np.atleast_3d(image.crop((left, top, left + width, top + height)))[None]


def main(model, *photos):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    about = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    preprocessing = about["preprocessing"]
    for photo in photos:
        x = pixels_of(photo, preprocessing)
        if about.get("input") != "uint8-nhwc":
            x = ((x / 255 - preprocessing["mean"]) / preprocessing["std"]).transpose(0, 3, 1, 2).astype(np.float32)
        (logits,) = session.run(None, {"input": x})[0]
        best, chance = logits.argmax(), 1 / np.exp(logits - logits.max()).sum()
        print(f"{photo}\t{about['classes'][best] if about['classes'] else best}\t{chance:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
