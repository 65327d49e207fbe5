"""`skipless optimize`. Each case has two rivals: the original, and the best that keeps every skip."""

import os
from pathlib import Path

from measuring import Bench, Cases, command

U55, ROCKCHIP = ("--target", "ethos-u55-128"), ("--target", "rk3588")
RESNET50_JOBS = {
    "882": ("--max-sram", 882),
    "600": ("--max-sram", 600, "--max-drop", 2),
    "cycles": ("--minimize", "cycles", "--max-drop", 2),
}
IMAGENET = ("--mean", "0.485,0.456,0.406", "--std", "0.229,0.224,0.225")
BYTES = ("--mean", 0, "--std", 0.003922)


def cases(bench: Bench) -> Cases:
    photos = ("--data", bench.imagenet_mini)
    for weights in ("a1", "tv"):
        model = f"resnet50.{weights}_in1k"
        for name, limits in RESNET50_JOBS.items():
            yield f"resnet50-{weights}-{name}", command("optimize", model, *U55, *photos, *limits)
        yield f"resnet50-{weights}-generated", bench.scored(command("optimize", model, *U55, *RESNET50_JOBS["882"]))
    others = {
        "resnet18": ["resnet18.a1_in1k"],
        "resnet34": ["resnet34.a1_in1k"],
        "mobilenetv2-128": ["mobilenetv2_100.ra_in1k", "--input-size", 128],
        "mobilenetv2-224": ["mobilenetv2_100.ra_in1k"],
    }
    for name, model in others.items():
        for chip in ("u55-128", "u65-256", "u85-256"):
            yield f"{name}-{chip[:3]}", command("optimize", *model, "--target", f"ethos-{chip}", *photos)
    yield "mobilenetv2-128-flash", command("optimize", *others["mobilenetv2-128"], *U55, *photos, "--max-flash", 2500)

    os.environ["COCO"], coco = str(bench.coco128), ("--data", bench.coco128)
    metric = f"{Path(__file__).parents[2] / 'examples/detector/ap50.py'}:ap50"
    files = {
        **dict.fromkeys(("blazeface.tflite", "face-landmarks.tflite", "hand-landmarks.tflite"), coco),
        "selfie-segmentation.tflite": coco,
        "resnet8.tflite": ("--data", bench.cifar10, *BYTES, "--max-sram", 22, "--time", "5m"),
        "resnet8-int8.tflite": ("--data", bench.cifar10),
        "yolox-nano.onnx": (*coco, *IMAGENET, "--resize", "letterbox", "--metric", metric, "--max-drop", 2),
        "yunet.onnx": (*coco, *BYTES, "--bgr"),
        "ppocr-angle.onnx": (*coco, "--mean", 0.5, "--std", 0.5, "--input-size", "48x192", "--resize", "stretch"),
    }
    for name, words in files.items():
        yield Path(name).stem, command("optimize", bench.models / name, *U55, *words)

    yield "resnet50-tv-rk3588", command("optimize", "resnet50.tv_in1k", *ROCKCHIP, *photos)
    for name in ("blazeface.tflite", "yolox-nano.onnx"):
        yield f"{Path(name).stem}-rk3588", command("optimize", bench.models / name, *ROCKCHIP, *files[name])
