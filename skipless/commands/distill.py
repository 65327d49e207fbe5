"""`skipless distill`, and the command `convert`, which is that with no steps: from residual to verified plain."""

import gc
from dataclasses import asdict, replace
from typing import Any

from torch import nn

from skipless import pipeline, ranks
from skipless.catalogue import DEFAULT_METHOD
from skipless.commands.exporter import Exporter
from skipless.commands.inputs import generated_source, matched_classes
from skipless.commands.saving import TEACHER_FILE, add_data, run_report, save_run
from skipless.commands.session import session
from skipless.commands.teacher_check import check_on_data, tolerates_mirroring
from skipless.compress.allocation import Constraints, even_plan
from skipless.compress.calibration import MOST_IMAGES
from skipless.compress.plan import as_stored, random_student
from skipless.config import Config
from skipless.data.classes import ClassMap
from skipless.data.images import FEWEST_IMAGES, Splits, split
from skipless.data.sources import DataSource, find_data
from skipless.deploy.export import Exported
from skipless.deploy.runtime import Session
from skipless.deploy.structure import read_structure
from skipless.errors import InputError, option_spelling
from skipless.graph.trace import trace
from skipless.memory import release_memory
from skipless.methods.combining import from_names
from skipless.methods.starts import cut_student
from skipless.nn.modes import noise_like, relative_error
from skipless.nn.nonlinearities import gates_in
from skipless.progress import phase
from skipless.reports.figures import add_comparison, add_distances, has_accuracy
from skipless.reports.result import Result
from skipless.reports.schema import Report, Role
from skipless.serialization.manifest import describe
from skipless.tasks import compare
from skipless.training.clock import Elapsed, Stopwatch
from skipless.training.finetune import finetune
from skipless.training.hardware import best_device, outputs_of, to_device
from skipless.training.identity import data_identity, weights_digest
from skipless.training.loader import TrainLoader
from skipless.training.run_folder import DEFAULT_DURATION, NO_STEPS, opened_run
from skipless.zoo.heads import reset_head
from skipless.zoo.matching import check_no_empty_class
from skipless.zoo.models import Classifier, open_teacher


def distill(config: Config, data: Any, command: str = "distill") -> Result:
    config, watch = _checked(config, data is not None), Stopwatch()
    with session(config) as cluster:
        with phase("Checking the teacher and the data"):
            exporter = Exporter.of(config.export, config.budget.max_sram)
            source = None if data is None else find_data(data)
            teacher = open_teacher(config.model, source)
            identity = {"command": "distill", "teacher": weights_digest(teacher.model), **data_identity(source)}
            identity["preprocessing"] = teacher.preprocessing.as_dict()
            classes = None if source is None else _match_classes(teacher, source, config)
            generates = source is None and config.budget.ratio is not None and teacher.preprocessing.known
            job = _job(teacher, config, exporter, source is not None or generates)
            if generates and job.must_narrow:
                source = generated_source(teacher)
            if source is None and exporter.int8:
                raise InputError("INT8, which an Ethos-U target needs too, is calibrated on images. Add `data`.")
            splits = (
                None if source is None else _splits(job, teacher, source, classes, config, command, cluster.processes)
            )
            if splits is not None and data is not None and not config.labels.finetune:
                check_on_data(teacher, splits, classes, config)
            teacher_file = exporter.to_onnx(teacher)
            exporter.dry_run(teacher_file.content)
        watch.lap("checking")
        usual = NO_STEPS if source and source.generated else DEFAULT_DURATION
        with opened_run(config, identity, _identifying_options(config), cluster.leads, usual) as run:
            with cluster.launched():
                run = ranks.first(run)
                if config.labels.finetune and source and splits:
                    loader = TrainLoader.of(splits.train, replace(config.train, init="teacher"), source.mirrors)
                    finetune(teacher.model, teacher.head, splits, loader, run, cluster)
                    check_on_data(teacher, splits, classes, config)
                    job, teacher_file = _job(teacher, config, exporter, True), exporter.to_onnx(teacher)
                    watch.lap("fine-tuning")
                gc.collect()  # The exporter leaves a copy of the network in cycles.
                mirrors = bool(source and source.mirrors and config.train.flip and not job.exact_suffices)
                mirrors = mirrors and splits is not None and ranks.first(tolerates_mirroring(teacher, splits.train))
                found = pipeline.run(job, splits, mirrors, run, cluster)
            release_memory()
            watch.lap("fitting")
            with phase("Writing and verifying the files"):
                result = replace(teacher, model=found.network.cpu())
                files: dict[Role, Exported] = {"teacher": teacher_file, "result": exporter.to_onnx(result)}
                report = _report(job, found, files, result, exporter, config, command, source)
                report["teacher"].update(
                    {"name": config.model.name, "class_mapping": classes.how if classes else "no labels"}
                )
                runners = [Session(file.content).logits for file in files.values()]
                if source is None or splits is None:
                    logits = [each(noise_like(result.preprocessing.example().repeat(4, 1, 1, 1))) for each in runners]
                else:
                    logits, labels = outputs_of(runners, splits.test)
                    add_data(report, source, splits, {"teacher": teacher.model, "result": result.model})
                    add_distances(report, logits[0], {"float": logits[1]})
                    if has_accuracy(report):
                        add_comparison(report, compare(logits[0], logits[1], labels))
                if found.why_exact:
                    report["result"]["why_exact"] = option_spelling.get()(found.why_exact)
                    report["result"]["error_against_teacher"] = relative_error(logits[1], logits[0])
                made = exporter.export(report, {name: file.content for name, file in files.items()}, splits, logits)
                report["seconds"] = watch.lap("verifying")
                save_run(run.folder, result, made | {TEACHER_FILE: teacher_file.content}, report)
    return Result(result.model.cpu(), found.plan, report, made)


def _checked(config: Config, has_data: bool) -> Config:
    """The options with the default method, if they go together."""
    train = config.train
    needs = [f"`{name}`" for name, given in asdict(config.labels).items() if given]
    needs += [f"`init={train.init!r}`"] * (train.init != "teacher")
    needs += ["That `method`"] * bool(set(train.methods) - {DEFAULT_METHOD})
    if needs and not has_data:
        raise InputError(f"{needs[0]} needs images. Add `data`.")
    return replace(config, train=pipeline.with_default_method(train))


def _job(teacher: Classifier, config: Config, exporter: Exporter, has_data: bool) -> pipeline.Job:
    example = teacher.preprocessing.example().to(best_device())
    job = pipeline.Job(to_device(teacher.model), example, config.budget, config.train, exporter.target, has_data)
    describe(trace(cut_student(job.teacher), example))  # Better to learn now that it cannot be saved.
    to_device(job.teacher.model)
    return job


def _identifying_options(config: Config) -> dict[str, Any]:
    budget, train = config.budget, config.train
    limits = {"budget": budget.ratio, "max_sram": budget.max_sram, "drop_gates": budget.drop_gates or None}
    limits["only"] = list(budget.only) or None  # type: ignore[assignment]
    return limits | {"init": train.init, "method": sorted(train.methods), **asdict(config.labels)}


def _match_classes(teacher: Classifier, source: DataSource, config: Config) -> ClassMap | None:
    """Make the teacher's outputs and the data's classes agree."""
    labels, train = config.labels, config.train
    folders = [] if labels.ignore_labels or not (teacher.classifies or labels.finetune) else source.train.classes
    if len(folders) < 2 and (labels.finetune or labels.only_these_classes):
        raise InputError(
            f"That option needs two or more class folders, and {source.name} has {len(folders)}. Make one a class."
        )
    if not folders and train.init != "teacher":
        raise InputError(
            f"`init={train.init!r}` trains on labels, and there are none. Use one folder a class, or drop it."
        )
    if not folders and not from_names(train.methods, init=train.init).distills:
        raise InputError(
            f"`method={train.methods[0]!r}` trains on labels, and there are none. Use one folder a class, or add the "
            f"method {DEFAULT_METHOD}."
        )
    if labels.finetune:
        check_no_empty_class(source.train)
        classes: ClassMap | None = ClassMap(names := source.train.class_names(), "fine-tuned to the folders")
        reset_head(teacher.head, len(names))
        teacher.classes = names
        return classes
    return matched_classes(teacher, source, config)


def _splits(
    job: pipeline.Job,
    teacher: Classifier,
    source: DataSource,
    classes: ClassMap | None,
    config: Config,
    command: str,
    processes: int,
) -> Splits:
    # Telling whether a student is within a point takes more images than ranking two sets of weights.
    share, most = (0.2, 5000) if job.searches else (0.1, 2000)
    splits = split(source, teacher.preprocessing, classes, share, most, MOST_IMAGES if command == "convert" else None)
    fits = (
        job.must_narrow or job.keeps_layers or config.labels.finetune or config.export.int8 or job.limits.has_compiler
    )
    if fits and len(splits.train) < max(FEWEST_IMAGES, 2 * processes):
        raise InputError(f"{source.name} leaves {len(splits.train)} images to fit on. Give a few hundred or more.")
    job.check_data(splits)
    return splits


def _report(
    job: pipeline.Job,
    found: pipeline.Selection,
    files: dict[Role, Exported],
    result: Classifier,
    exporter: Exporter,
    config: Config,
    command: str,
    source: DataSource | None,
) -> Report:
    before, after = (asdict(read_structure(file.content).cost) for file in files.values())
    if any(after[figure] > before[figure] for figure in before) and (same_size := _same_size(job)) is not None:
        files = files | {"same_size": exporter.to_onnx(replace(result, model=same_size))}
    gc.collect()
    release_memory()
    report, budget, tried = run_report(config, command, files, result), job.budget, found.tried.values()
    report["result"].update(
        {"exact": bool(found.why_exact), "gates": gates_in(result.model), "plan": as_stored(found.plan)}
    )
    if job.teacher.kept:
        report["result"]["kept"] = [{"block": name, "why": why} for name, why in job.teacher.kept]
    report["limits"] = {
        "budget": budget.ratio,
        "max_drop": budget.max_drop,
        "max_sram": budget.max_sram,
        "keep_gates": budget.keep_gates,
        **({"only": list(budget.only)} if budget.only else {}),
    }
    report["training"] = {
        "methods": job.method.names,
        "init": job.config.init,
        "keeps_layers": job.keeps_layers,
        **asdict(sum((each.elapsed for each in tried), Elapsed())),  # type: ignore[typeddict-item]
        "start_seconds": sum(each.notes.get("start_seconds", 0.0) for each in tried),
        "candidates": [score for each in tried for score in each.scores],
        "curves": {title: each.curve for title, each in found.tried.items() if each.curve},
    }
    if "same_size" in report:
        report["same_size"]["command"] = option_spelling.get()(_same_size_call(config, source))
    return report


def _same_size(job: pipeline.Job) -> nn.Module | None:
    """The architecture that a budget of 1 would train, with random weights: good for cost and latency only."""
    try:
        return random_student(outline := job.outline(), even_plan(outline, 1.0, Constraints()))
    except InputError:
        return None


def _same_size_call(config: Config, source: DataSource | None) -> str:
    model, budget = config.model, config.budget
    given: dict[str, Any] = {
        "weights": model.weights and str(model.weights),
        "num_classes": model.num_classes,
        "input_size": model.input_size,
    }
    given |= {"mean": model.mean, "std": model.std, "data": source.name if source else "DIR", **asdict(config.labels)}
    given |= {"drop_gates": budget.drop_gates, "keep_gates": budget.keep_gates, "budget": 1, "time": "10m"}
    given |= {"resize": model.resize, "bgr": model.bgr, "outputs": model.outputs, "only": budget.only}
    keywords = ", ".join(f"{name}={value!r}" for name, value in given.items() if value)
    return f"`skipless.distill({repr(model.source) if isinstance(model.source, str) else 'model'}, {keywords})`"
