"""A teacher and its images, checked before `convert` or `distill` does anything slow."""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from skipless.commands.teacher_check import check_teacher, sample_of
from skipless.compress.allocation import Constraints
from skipless.compress.calibration import MOST_IMAGES, check_enough
from skipless.compress.dynamic_ops import freeze_dynamic_ops
from skipless.compress.warm_start import dynamic_ops_to_freeze
from skipless.data.classes import ClassMap
from skipless.data.images import FEWEST_IMAGES, Splits, split
from skipless.data.listing import NOTHING
from skipless.data.sources import DataSource, find_data
from skipless.deploy.export import Exported, to_onnx
from skipless.errors import InputError
from skipless.graph.trace import trace
from skipless.methods.base import Method
from skipless.methods.combining import combine, from_specs
from skipless.methods.part import Decision
from skipless.methods.starts import cut_student
from skipless.rewrite.block_graph import BlockGraph, extract_blocks
from skipless.serialization.manifest import describe
from skipless.tasks import enough_to_verify
from skipless.training.console import say
from skipless.training.hardware import best_device, to_device
from skipless.training.identity import data_identity, weights_digest
from skipless.training.options import DistillOptions
from skipless.training.run_folder import check_out
from skipless.zoo.heads import reset_head
from skipless.zoo.matching import check_no_empty_class, match_classifier
from skipless.zoo.models import Classifier, open_teacher


@dataclass
class Job:
    """A distillation whose input has been checked."""

    options: DistillOptions
    method: Method  # Never prepared: each student makes its own.
    teacher: Classifier
    identity: dict[str, Any]
    chip: Constraints
    source: DataSource | None = None
    splits: Splits | None = None
    class_mapping: str = "no labels"

    @property
    def keeps_layers(self) -> bool:
        """Whether the student has the teacher's own layers, whatever the budget above 1."""
        return not self.method.warm or self.method.decider(Decision.SKIPS) is not None

    def take_teacher(self) -> None:
        """Everything that can fail on this teacher, so that it fails before training does."""
        example = self.teacher.preprocessing.example().to(best_device())
        self.block_graph: BlockGraph = extract_blocks(to_device(self.teacher.model), example)
        self.top = self.options.constraints.top(self.block_graph, self.options.budget, self.options.drop_gates)[0]
        describe(trace(cut_student(self.block_graph), example))
        to_device(self.block_graph.model)

    def outline(self) -> BlockGraph:
        """The teacher as a narrowed student is planned on it."""
        return freeze_dynamic_ops(self.block_graph, [], dynamic_ops_to_freeze(self.options.drop_gates))

    def exported(self, network: nn.Module) -> Exported:
        return to_onnx(network, self.teacher.preprocessing.example(), self.options.exporter.opset, self.teacher.about())


def checked_job(options: DistillOptions) -> Job:
    method = from_specs(options.specs, init=options.init, budget=options.budget or 1.0)
    if method.keeps_skips:  # It says how to reclaim capacity, and not how to become plain.
        return checked_job(replace(options, methods=(*options.methods, "residual-distillation")))
    check_out(options)
    source = None if options.data is None else find_data(options.data)
    teacher = open_teacher(options.model, source)
    job = Job(options, method, teacher, _identity(options, teacher, source), options.constraints.constraints, source)
    classes = None if source is None else _fit_classes(job, source)
    job.take_teacher()
    if not job.block_graph.nodes and (job.keeps_layers or (options.budget or 1) < min(1, job.top.ratio)):
        raise InputError(
            f"{options.model.name} folds into a plain network exactly, so there is nothing to train. Drop --budget, "
            "--init and --method."
        )
    if not job.block_graph.nodes and method.names == [
        "residual-distillation"
    ]:  # Only gates change; there are no stages.
        job.options = replace(options, methods=("kd",))
    narrows = not job.top.fits(options.budget or math.inf)
    if source is None:
        if options.exporter.int8:
            raise InputError("INT8, which an Ethos-U target needs too, is calibrated on images. Add --data DIR.")
        if narrows:
            cause = job.top.obstacle or f"The exact conversion costs {job.top.ratio:.2f} times the teacher."
            raise InputError(f"{cause} A narrowed network needs images. Add --data DIR; they need no labels.")
        return job
    if narrows and ((options.budget or 1) < 1 or not job.keeps_layers):
        job.constraints = options.constraints.constraints_for(job.outline(), options.budget or job.top.last_resort)
    if narrows and method.resized:
        combine(method).build(job.block_graph, job.block_graph, None)
    # Telling whether a student is within a point takes more images than ranking two sets of weights.
    share, most = (0.2, 5000) if options.budget is None and not job.keeps_layers else (0.1, 2000)
    job.splits = split(
        source, teacher.preprocessing, classes, share, most, MOST_IMAGES if options.command == "convert" else None
    )
    if len(job.splits.train) < max(FEWEST_IMAGES, 2 * options.cluster.processes) and (
        narrows or options.finetune or job.keeps_layers or options.exporter.int8
    ):
        raise InputError(f"{source.name} leaves {len(job.splits.train)} images to fit on. Give a few hundred or more.")
    searches = options.budget is None and enough_to_verify(len(job.splits.val), options.max_drop)
    if (narrows or searches) and not job.keeps_layers:
        check_enough([pixels for pixels, _ in job.splits.train.part(slice(256)).batches()])
    if not options.finetune:
        check_on_data(job, job.splits)
    return job


def _identity(options: DistillOptions, teacher: Classifier, source: DataSource | None) -> dict[str, Any]:
    return {
        "command": "distill",
        "teacher": weights_digest(teacher.model),
        **data_identity(source),
        "preprocessing": teacher.preprocessing.as_dict(),
        "--budget": options.budget,
        "--init": options.init,
        "--method": sorted(options.methods),
        "--finetune": options.finetune,
        "--only-these-classes": options.only_these_classes,
        "--ignore-labels": options.ignore_labels,
        "--max-sram": options.max_sram,
        "--drop-gates": options.drop_gates or None,
    }


def _fit_classes(job: Job, source: DataSource) -> ClassMap | None:
    """Make the teacher's outputs and the data's classes agree."""
    options, teacher = job.options, job.teacher
    folders = [] if options.ignore_labels else source.train.classes
    if len(folders) < 2 and (options.finetune or options.only_these_classes):
        raise InputError(
            f"That option needs two or more class folders, and {source.name} has {len(folders)}. Make one a class."
        )
    if not folders and options.init != "teacher":
        raise InputError(
            f"--init {options.init} trains on labels, and there are none. Use one folder a class, or --init teacher."
        )
    if not folders and not job.method.distills:
        raise InputError(
            f"--method {options.methods[0]} trains on labels, and there are none. Use one folder a class, or add "
            "--method residual-distillation."
        )
    if options.finetune:
        check_no_empty_class(source.train)
        classes = ClassMap(folders, "fine-tuned to the folders")
        reset_head(teacher.head, len(folders))
    else:
        labelled = NOTHING if options.ignore_labels else source.train if folders else source.validation
        if (matched := match_classifier(teacher, labelled, options.only_these_classes)) is None:
            return None
        classes = matched
    teacher.classes, job.class_mapping = classes.names, classes.how
    return classes


def check_on_data(job: Job, splits: Splits) -> None:
    only_validation_has_labels = splits.train.labels is None and splits.test.labels is not None
    sample, kind = (
        (sample_of(splits.test), "validation") if only_validation_has_labels else (sample_of(splits.train), "training")
    )
    score = check_teacher(job.teacher, sample) if len(sample) >= FEWEST_IMAGES else None
    scored = "not scored" if score is None else f"{score:.1f}% on {len(sample)} {kind} images"
    why = "as --ignore-labels asks" if job.options.ignore_labels else "as the images are not in one folder a class"
    mapping = f"no labels, {why}" if splits.test.labels is None and splits.train.labels is None else job.class_mapping
    say(f"Teacher {job.options.model.name}: {scored}; {job.teacher.outputs} classes, {mapping}.")
    say(f"Input: {job.teacher.preprocessing}.")
