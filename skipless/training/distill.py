"""`skipless distill`, and `convert`, which is that with no training: from residual to verified plain."""

import gc
from dataclasses import asdict, replace
from typing import Any

import torch

from skipless import ranks
from skipless.deploy.export import Exported
from skipless.deploy.runtime import Session
from skipless.deploy.structure import read_structure
from skipless.graph.exact import exact_network
from skipless.memory import release_memory
from skipless.narrowing.allocation import feasible
from skipless.narrowing.ladder import TRAINED_RUNGS, UNTRAINED_RUNGS
from skipless.nn.joints import gates_in
from skipless.nn.modes import noise_like, relative_error
from skipless.reports.figures import add_comparison
from skipless.scores import can_tell, compare
from skipless.training.clock import Stopwatch
from skipless.training.console import console
from skipless.training.delivery import (
    TEACHER_FILE,
    add_utilisation,
    data_facts,
    run_report,
    same_size_command,
    same_size_network,
    write_run,
)
from skipless.training.finetune import finetune
from skipless.training.hardware import logits_of, outputs_of
from skipless.training.job import Job, check_on_data, checked_job
from skipless.training.options import DistillOptions
from skipless.training.run_folder import Run, opened_run
from skipless.training.search import Outcome, search
from skipless.training.student import Lesson
from skipless.training.teacher_check import tolerates_mirroring


def distill(options: DistillOptions) -> dict[str, Any]:
    """Run the job and return its report."""
    torch.manual_seed(options.seed)
    options.cluster.take_place()
    watch = Stopwatch()
    with console.status("Checking the teacher and the data"):
        job = checked_job(options)
        teacher_file = job.exported(job.teacher.model)
        options.shipping.rehearse(teacher_file.content)
    watch.lap("checking")
    with opened_run(options, job.identity) as run:
        with run.shared() as run:
            if options.finetune and job.source and job.splits:
                feed = options.feed(job.splits.fit, job.source.mirrors)
                finetune(job.teacher.model, job.teacher.head, job.splits, feed, run)
                check_on_data(job, job.splits)
                job.take_teacher()
                teacher_file = job.exported(job.teacher.model)
                watch.lap("fine-tuning")
            gc.collect()  # The exporter leaves a copy of the network in cycles.
            outcome, why_exact = _best_student(job, run)
        release_memory()
        watch.lap("fitting")
        with console.status("Writing and verifying the files"):
            return _deliver(job, run, teacher_file, outcome, why_exact, watch)


def _best_student(job: Job, run: Run) -> tuple[Outcome, str]:
    """The student to deliver, or else why the exact conversion is."""
    options, splits = job.options, job.splits
    if splits is None or job.source is None:
        return Outcome(None), "There were no images."
    budget = min(1.0, options.budget or 1.0) if job.keeps_layers else options.budget
    if not job.keeps_layers and job.top.fits(budget or 1.0):
        return Outcome(None), "The exact conversion fits the budget, so no training was done."
    blind = budget is None and not can_tell(len(splits.choose), options.max_drop)
    if blind and job.top.obstacle is None:
        few = f"{len(splits.choose)} held-out images are too few to show a loss within {options.max_drop:g}"
        return Outcome(None), f"{few}, so this is the exact conversion and no training was done."
    mirror = options.flip and job.source.mirrors and ranks.first(tolerates_mirroring(job.teacher, splits.fit))
    feed = options.feed(splits.fit, mirror, options.init == "dirac")
    answers = logits_of(job.anatomy.model, splits.choose)[0]
    wishes = (options.seed, job.chip, options.drop_gates)
    lesson = Lesson(job.anatomy, options.specs, options.init, feed, splits.choose, answers, run, *wishes)
    rungs = job.top.rungs(() if blind else TRAINED_RUNGS if run.allowance.amount else UNTRAINED_RUNGS)
    budgets = [budget] if budget else feasible(job.outline(), rungs, job.chip)
    outcome = search(lesson, budgets, options.max_drop, must_choose=bool(budget or job.top.obstacle))
    return (
        outcome,
        f"No cheaper student was shown to be within --max-drop {options.max_drop:g}, so this is the exact conversion.",
    )


def _deliver(
    job: Job, run: Run, teacher_file: Exported, outcome: Outcome, why_exact: str, watch: Stopwatch
) -> dict[str, Any]:
    options, exact = job.options, outcome.network is None
    result = replace(
        job.teacher, model=(exact_network(job.anatomy) if outcome.network is None else outcome.network).cpu()
    )
    files = {"teacher": teacher_file, "result": job.exported(result.model)}
    before, after = (asdict(read_structure(file.content).cost) for file in files.values())
    if (
        any(after[figure] > before[figure] for figure in before)
        and (same_size := same_size_network(job.outline())) is not None
    ):
        files["same_size"] = job.exported(same_size)
    gc.collect()
    release_memory()
    report = run_report(options, options.command, files, result)
    report["teacher"] |= {"name": options.model.name, "class_mapping": job.class_mapping}
    report["result"] |= {"exact": exact, "gates": gates_in(result.model), "plan": outcome.plan}
    report["limits"] = {"budget": options.budget, "max_drop": options.max_drop}
    report["limits"] |= {"max_sram": options.max_sram, "keep_gates": options.keep_gates}
    report["training"] = {
        "methods": job.method.names,
        "init": options.init,
        "keeps_layers": job.keeps_layers,
        **asdict(outcome.spent),
        "start_seconds": outcome.start_seconds,
        "candidates": outcome.candidates,
        "curves": outcome.curves,
    }
    if "same_size" in report:
        report["same_size"]["command"] = same_size_command(options)
    runners = [Session(files[name].content).logits for name in ("teacher", "result")]
    if job.source is None or job.splits is None:
        logits = [run_file(noise_like(result.preprocessing.example().repeat(4, 1, 1, 1))) for run_file in runners]
    else:
        logits, labels = outputs_of(runners, job.splits.quote)
        add_comparison(report, compare(logits[0], logits[1], labels))
        report["data"] = data_facts(job.source, job.splits)
        add_utilisation(report, {"teacher": job.teacher.model, "result": result.model}, job.splits)
    if exact:
        report["result"] |= {"why_exact": why_exact, "error_against_teacher": relative_error(logits[1], logits[0])}
    floats = {name: files[name].content for name in ("teacher", "result")}
    shipped = options.shipping.ship(report, floats, job.splits, logits)
    report["seconds"] = watch.lap("verifying")
    write_run(run.folder, result, shipped | {TEACHER_FILE: teacher_file.content}, report)
    return report
