"""Classify photos with a file that skipless wrote: python classify.py MODEL.onnx PHOTO...

It needs ONNX Runtime, Pillow and NumPy, and takes all else from the file's metadata.
"""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def pixels_of(path, preprocessing):
    image = ImageOps.exif_transpose(Image.open(path)).convert("L" if len(preprocessing["mean"]) == 1 else "RGB")
    height, width = preprocessing["size"]
    tall, wide = (int(side / preprocessing["crop_fraction"]) for side in (height, width))
    cover = max(wide, image.width * tall // image.height), max(tall, image.height * wide // image.width)
    image = image.resize(cover, Image.Resampling[preprocessing["interpolation"].upper()])
    left, top = round((image.width - width) / 2), round((image.height - height) / 2)
    return np.atleast_3d(image.crop((left, top, left + width, top + height)))[None]


def main(model, *photos):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Else INT8 sums saturate on x86 without VNNI.
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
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
