"""YOLOX's AP50 as a `--metric`. COCO names a folder with val/*.jpg and labels/val/*.txt in YOLO's format."""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torchvision.ops import batched_nms, box_convert, box_iou

SIDE, STRIDES = 224, (8, 16, 32)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
CELLS = torch.tensor([(x, y, step) for step in STRIDES for y in range(SIDE // step) for x in range(SIDE // step)])


def detect(predict: Callable, photo: Image.Image) -> tuple[torch.Tensor, ...]:
    """Boxes as shares of the photo, with their scores and classes, the surest first."""
    fitted = ImageOps.contain(photo.convert("RGB"), (SIDE, SIDE), Image.Resampling.BILINEAR)
    (canvas := Image.new("RGB", (SIDE, SIDE), (114, 114, 114))).paste(fitted)
    x = (np.asarray(canvas, np.float32) / 255 - MEAN) / STD
    rows = torch.tensor(predict(x.transpose(2, 0, 1)[None])[0][0])
    boxes = torch.cat([rows[:, :2] + CELLS[:, :2], rows[:, 2:4].exp()], 1) * CELLS[:, 2:]
    boxes = box_convert(boxes, "cxcywh", "xyxy") / torch.tensor(fitted.size * 2)
    scores, classes = (rows[:, 4:5] * rows[:, 5:]).max(1)
    boxes, scores, classes = (each[scores >= 0.01] for each in (boxes, scores, classes))
    kept = batched_nms(boxes, scores, classes, 0.45)
    return boxes[kept], scores[kept], classes[kept]


def ap50(predict: Callable) -> float:
    root, found, objects = Path(os.environ["COCO"]), defaultdict(list), defaultdict(int)
    for path in sorted((root / "val").glob("*.jpg")):
        labels = root / "labels" / "val" / f"{path.stem}.txt"
        truth = torch.tensor(list(map(float, labels.read_text().split())) if labels.exists() else []).view(-1, 5)
        with Image.open(path) as photo:
            boxes, scores, classes = detect(predict, photo)
        overlaps = box_iou(boxes, box_convert(truth[:, 1:], "cxcywh", "xyxy")) * (classes[:, None] == truth[:, 0])
        for row, score, kind in zip(overlaps, scores.tolist(), classes.tolist(), strict=True):
            if hit := bool((row >= 0.5).any()):
                overlaps[:, row.argmax()] = 0  # Each object is found once.
            found[kind].append((score, hit))
        for kind in truth[:, 0].int().tolist():
            objects[kind] += 1
    averages = []
    for kind, count in objects.items():
        hits = np.array([hit for _, hit in sorted(found[kind], key=lambda each: -each[0])], bool)
        precisions = hits.cumsum() / np.arange(1, len(hits) + 1)
        averages.append(np.maximum.accumulate(precisions[::-1])[::-1][hits].sum() / count)
    return 100 * float(np.mean(averages))
