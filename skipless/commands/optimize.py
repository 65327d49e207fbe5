"""`skipless optimize`: the best network that can be found for one chip, and the files that show it."""

import math
from dataclasses import asdict, dataclass, replace
from typing import Any

from skipless.catalogue import DEFAULT_METHOD
from skipless.commands.exporter import TFLITE_CHECKS, Exporter, calibration_inputs
from skipless.commands.inputs import HEADROOM, generated_source, matched_classes
from skipless.commands.metric import Metric
from skipless.commands.saving import TEACHER_FILE, data_facts, run_report, save_run
from skipless.commands.session import session
from skipless.commands.teacher_check import check_on_data, tolerates_mirroring
from skipless.compress.calibration import MOST_IMAGES
from skipless.compress.plan import as_stored
from skipless.config import Config
from skipless.data.images import FEWEST_IMAGES, Splits, split
from skipless.data.sources import DataSource, find_data
from skipless.deploy import bundle
from skipless.deploy.runtime import Session
from skipless.errors import InputError
from skipless.graph.trace import trace
from skipless.memory import release_memory
from skipless.nn.modes import tensors_in
from skipless.optimization.account import account
from skipless.optimization.bench import Bench, Measured
from skipless.optimization.forecast import Candidate
from skipless.optimization.ranking import Goal
from skipless.optimization.search import Search
from skipless.progress import phase
from skipless.reports.figures import add_distances, comparison_facts
from skipless.reports.result import Result
from skipless.reports.schema import Report
from skipless.rewrite.block_graph import extract_blocks
from skipless.rewrite.scope import Scope
from skipless.serialization.manifest import describe
from skipless.student import GivenStart, SearchContext, Student
from skipless.targets import rockchip
from skipless.targets.limits import TargetLimits
from skipless.targets.target import Target, fit_of
from skipless.tasks import Allowance, compare, task_for
from skipless.training.clock import Elapsed, Stopwatch
from skipless.training.cluster import Cluster
from skipless.training.hardware import best_device, outputs_of, to_device
from skipless.training.identity import data_identity, weights_digest
from skipless.training.loader import TrainLoader
from skipless.training.run_folder import NO_STEPS, opened_run
from skipless.zoo.models import Classifier, open_teacher

HELD_OUT_SHARE, HELD_OUT_VALUES, HELD_OUT_IMAGES = 0.25, 30_000_000, range(100, 3000)


def optimize(config: Config, data: Any) -> Result:
    watch, budget = Stopwatch(), config.budget
    if config.export.target is None:
        raise InputError("optimize fits a model to one chip. Name it, as in `target='ethos-u55-128'`.")
    if data is None and config.train.duration:
        raise InputError("Training needs real images. Add `data`, or drop `time`.")
    with session(config) as cluster:
        with phase("Checking the model and the data"):
            exporter = Exporter.of(replace(config.export, int8=True), budget.max_sram)
            target = exporter.target
            assert target is not None
            source = None if data is None else find_data(data)
            teacher = open_teacher(config.model, source)
            identity = {"command": "optimize", "teacher": weights_digest(teacher.model), **data_identity(source)}
            identity["preprocessing"] = teacher.preprocessing.as_dict()
            splits = _splits(teacher, source := source or generated_source(teacher), config)
            example = teacher.preprocessing.example().to(best_device())
            blocks = extract_blocks(to_device(teacher.model), example, True, Scope(optional=True))
            describe(trace(to_device(blocks.model), example))  # Better to learn now that it cannot be saved.
            teacher_file = exporter.to_onnx(teacher)
            exporter.dry_run(teacher_file.content, compiling=False)
            metric = None if budget.metric is None else Metric(budget.metric, teacher)
            wanted = None if metric is None else metric(Session(teacher_file.content).run)
        watch.lap("checking")
        options = {"target": target.name, "opset": exporter.opset, **asdict(config.labels)}
        with opened_run(config, identity, options, default=NO_STEPS) as run:
            goal, headroom = _goal(config, target), HEADROOM if source.generated else 1.0

            def to_onnx(network: Any) -> Any:
                return exporter.to_onnx(replace(teacher, model=network))

            bench = Bench(
                teacher.model, to_onnx, target, goal.fastest, calibration_inputs(splits.train), splits.val, headroom
            )
            allowance = Allowance(task_for(tensors_in(blocks.model(example))), budget.max_drop, not source.generated)
            search = Search(blocks, bench, goal, allowance, TargetLimits(target).constraints, run)
            search.start(teacher_file)
            watch.lap("the original")
            search.plan(splits.train)
            watch.lap("planning")
            search.search()
            training = _train(search, teacher, source, splits, config, cluster) if run.duration.amount else None
            best, scores = search.best(), None
            if metric is not None and wanted is not None:
                best, scores = _by_metric(search, metric, wanted, budget.max_drop)
            watch.lap("fitting")
            with phase("Writing and verifying the files"):
                result = replace(teacher, model=best.network.cpu())
                delivery = _Delivery(search, best, target)
                report = delivery.report(config, result, account(search, best))
                report.update({"data": data_facts(source, splits)} | (training or {}) | (scores or {}))
                files = delivery.verified_files(report, splits)
                del search, delivery, bench
                release_memory()
                report["seconds"] = watch.lap("verifying")
                save_run(run.folder, result, files | {TEACHER_FILE: teacher_file.content}, report)
    return Result(result.model, best.plan, report, files)


def _goal(config: Config, target: Target) -> Goal:
    """With a limit on SRAM the fastest network is wanted by default, and where SRAM is only a cache, always."""
    budget, cached = config.budget, bool(target.vela and target.vela.sram_is_cache)
    fastest = cached or (budget.minimize == "cycles" if budget.minimize else budget.max_sram is not None)
    sram = math.inf if cached else min(budget.max_sram or math.inf, target.sram_kib or math.inf)
    return Goal(sram, budget.max_flash or math.inf, fastest)


def _splits(teacher: Classifier, source: DataSource, config: Config) -> Splits:
    classes, preprocessing = matched_classes(teacher, source, config), teacher.preprocessing
    most = min(HELD_OUT_IMAGES.stop, max(HELD_OUT_IMAGES.start, HELD_OUT_VALUES // math.prod(preprocessing.shape)))
    fitted_on = None if config.train.duration or config.output.resume else MOST_IMAGES
    splits = split(source, preprocessing, classes, HELD_OUT_SHARE, most, fitted_on, tested=not source.generated)
    if len(splits.train) < FEWEST_IMAGES:
        raise InputError(f"{source.name} leaves {len(splits.train)} images to fit on. Give a few hundred, or none.")
    if not source.generated:
        check_on_data(teacher, splits, classes, config)
    return splits


def _train(
    search: Search, teacher: Classifier, source: DataSource, splits: Splits, config: Config, cluster: Cluster
) -> Report | None:
    if (start := search.worth_training()) is None:
        return None
    mirrors = source.mirrors and config.train.flip and tolerates_mirroring(teacher, splits.train)
    train, blocks = replace(config.train, methods=(DEFAULT_METHOD,)), search.teacher.limited_to(start.proposal.changed)
    loader, task = TrainLoader.of(splits.train, train, mirrors), search.allowance.task
    context = SearchContext(blocks, task, train, search.constraints, False, loader, splits.val, search.run, cluster)
    student = Student(context, 1.0, GivenStart(start.title, start.key(), start.plan, start.network))
    with cluster.launched():
        student.fit(1.0, Elapsed())
    search.add_trained(start, network := student.best(), weights_digest(network))
    facts: Any = asdict(student.checkpoint.elapsed) | {"methods": [DEFAULT_METHOD]}
    return {"training": facts | {"curves": {start.title: curve} if (curve := student.checkpoint.curve) else {}}}


def _by_metric(search: Search, metric: Metric, wanted: float, max_drop: float) -> tuple[Candidate, Report]:
    """The best network on the chip that keeps the score, which is usually the one that held-out inputs chose."""
    first, left, scores = search.best(), [each for each in search.candidates if each.measured], dict[Candidate, float]()
    left = [each for each in left if search.goal.excess(search.point(each)) <= 1] or left
    with phase(f"Scoring with {metric.name}"):
        while left:
            best = search.best(left, whatever_the_loss=True)
            assert best.measured is not None
            scores[best] = metric(search.bench.runner(best.measured.int8).predict)
            if wanted - scores[best] <= max_drop:
                break
            left.remove(best)
        else:
            best = max(scores, key=scores.__getitem__)
    facts = {
        "name": metric.name,
        "teacher": wanted,
        "result": scores[best],
        "chose": len(scores) > 1 or best is not first,
    }
    return best, {"metric": facts}


@dataclass
class _Delivery:
    search: Search
    best: Candidate
    target: Target

    @property
    def measured(self) -> tuple[Measured, Measured]:
        assert self.search.original.measured is not None and self.best.measured is not None
        return self.search.original.measured, self.best.measured

    def report(self, config: Config, result: Classifier, optimization: dict[str, Any]) -> Report:
        (before, after), budget = self.measured, config.budget
        report = run_report(config, "optimize", {"teacher": before.onnx, "result": after.onnx}, result)
        report["teacher"]["name"], report["result"]["plan"] = config.model.name, as_stored(self.best.plan)
        report["limits"] = {"max_drop": budget.max_drop, "max_sram": budget.max_sram, "max_flash": budget.max_flash}
        fit = fit_of(after.onnx.content, after.onnx.content, self.target)
        # What a compiler takes is for it to say.
        report["target"] = (
            self.target.model_dump() | fit | {"checked": "result"} | ({"misfits": []} if after.sweep else {})
        )
        report["optimization"] = optimization
        return report

    def verified_files(self, report: Report, splits: Splits) -> dict[str, bytes]:
        """The file for the chip, run by its own runtime, is compared with the teacher on the test inputs."""
        (before, after), bench = self.measured, self.search.bench
        files, facts = {bundle.ONNX_FILE: after.onnx.content, bundle.INT8_FILE: after.int8}, dict[str, Any]()
        kind, delivered = "INT8", None
        inputs = bench.calibration[: TFLITE_CHECKS // 2]
        if self.target.rknn is not None:
            int8 = {"teacher": before.int8, "result": after.int8}
            report["npu"], files[bundle.RKNN_FILE] = rockchip.compile_all(int8, self.target.rknn, inputs)
        elif before.sweep is not None and after.sweep is not None:
            from skipless.deploy.interpreter import LiteSession  # Needs the extra `npu`.
            from skipless.deploy.tflite import to_tflite
            from skipless.deploy.tflite_check import tflite_facts
            from skipless.targets.sweep import npu_facts

            facts = tflite_facts(tflite := to_tflite(after.int8, after.sweep.split_pools), after.int8, inputs)
            kind, delivered = "TFLite", LiteSession(tflite.content, output_orders=tflite.output_orders).logits
            forms = {"teacher": before.sweep.as_only_form(), "result": after.sweep.as_only_form()}
            report["npu"] = npu_facts(self.target) | forms | {"tflite": facts}
            files |= {bundle.TFLITE_FILE: tflite.content, bundle.VELA_FILE: after.sweep.chosen.content}
            files[bundle.TEACHER_TFLITE_FILE] = to_tflite(before.int8, before.sweep.split_pools).content
        if not len(splits.test):
            return files
        runners = [Session(before.onnx.content).logits, delivered or Session(after.int8).logits]
        runners += [bench.runner(before.int8).logits] if "fidelity" in report else []
        (wanted, got, *usual), labels = outputs_of(runners, splits.test)
        if usual:
            add_distances(report, wanted, {kind: got, "original": usual[0]})
        elif facts:
            facts["comparison"] = comparison_facts(compare(wanted, got, labels))
        else:
            report["int8"] = {"comparison": comparison_facts(compare(wanted, got, labels))}
        return files
