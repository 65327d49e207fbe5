"""Accuracy against cost with no training, as rows for docs/benchmarks.md.

Usage: curve.py MODEL DATA BUDGET... [--weights FILE] [--only-these-classes]
"""

import argparse
import resource
import time
from pathlib import Path

import skipless
from skipless.compress.calibration import MOST_IMAGES
from skipless.config import ModelConfig
from skipless.data.images import split
from skipless.data.sources import find_data
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.tasks import compare
from skipless.training.hardware import best_device, logits_of, to_device
from skipless.training.loader import TrainLoader
from skipless.zoo.matching import match_classifier
from skipless.zoo.models import open_teacher


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("budgets", type=float, nargs="+")
    parser.add_argument("--weights", type=Path)
    parser.add_argument("--only-these-classes", action="store_true")
    options = parser.parse_args()
    source = find_data(options.data)
    teacher = open_teacher(ModelConfig(options.model, options.weights), source)
    classes = match_classifier(teacher, source.train, options.only_these_classes)
    splits = split(source, teacher.preprocessing, classes, 0, 0, MOST_IMAGES)
    model, example = to_device(teacher.model), teacher.preprocessing.example().to(best_device())
    answers, labels = logits_of(model, splits.test)
    for budget in options.budgets:
        start = time.monotonic()
        plain = skipless.convert(model, example, TrainLoader(splits.train, 1, mirror=True).calibration(), budget)
        seconds, peak = time.monotonic() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        macs = graph_cost(trace(plain, example)).macs / graph_cost(trace(model, example)).macs
        score = compare(answers, logits_of(plain, splits.test)[0], labels)
        low, high = score.interval
        print(
            f"| `{options.model}` | {macs:.2f}× | {score.teacher_accuracy:.2f} | {score.accuracy:.2f} | "
            f"{-score.drop:+.2f} ({-high:+.2f} to {-low:+.2f}) | {seconds:.0f} s | {peak:.1f} GB |",
            flush=True,
        )


if __name__ == "__main__":
    main()
