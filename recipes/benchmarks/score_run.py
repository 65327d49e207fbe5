"""Prints how a run's model.tflite compares with its teacher on labelled images. Usage: score_run.py RUN DATA"""

import json
import sys
from dataclasses import asdict
from pathlib import Path

from skipless.data.classes import match_listing
from skipless.data.images import Images
from skipless.data.preprocessing import Preprocessing
from skipless.data.sources import find_data
from skipless.deploy.interpreter import LiteSession
from skipless.deploy.runtime import Session
from skipless.tasks import compare
from skipless.training.hardware import outputs_of

run, source = Path(sys.argv[1]), find_data(sys.argv[2])
report = json.loads((run / "report.json").read_text(encoding="utf-8"))
classes = match_listing(source.train, report["classes"], len(report["classes"]), False)
images = Images(source.validation, Preprocessing.from_dict(report["preprocessing"]), classes)
files = Session((run / "teacher.onnx").read_bytes()), LiteSession((run / "model.tflite").read_bytes())
(wanted, got), labels = outputs_of([file.logits for file in files], images)
print(json.dumps(asdict(compare(wanted, got, labels))))
