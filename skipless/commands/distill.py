"""`skipless distill`, and `convert`, which is that with no training: from residual to verified plain."""

import gc
from dataclasses import asdict, replace
from typing import Any

import torch

from skipless import ranks
from skipless.commands.checks import Job, check_on_data, checked_job
from skipless.commands.saving import (
    TEACHER_FILE,
    add_utilisation,
    data_facts,
    run_report,
    same_size_command,
    same_size_network,
    write_run,
)
from skipless.commands.teacher_check import tolerates_mirroring
from skipless.compress.allocation import feasible
from skipless.compress.ratios import TRAINED_EXPONENTS, UNTRAINED_EXPONENTS
from skipless.deploy.export import Exported
from skipless.deploy.runtime import Session
from skipless.deploy.structure import read_structure
from skipless.memory import release_memory
from skipless.nn.modes import noise_like, relative_error
from skipless.nn.nonlinearities import gates_in
from skipless.reports.figures import add_comparison
from skipless.rewrite.exact import exact_network
from skipless.tasks import compare, enough_to_verify
from skipless.training.clock import Stopwatch
from skipless.training.console import console
from skipless.training.finetune import finetune
from skipless.training.hardware import logits_of, outputs_of
from skipless.training.options import DistillOptions
from skipless.training.run_folder import Run, opened_run
from skipless.training.search import Outcome, search
from skipless.training.student import SearchContext


def distill(options: DistillOptions) -> dict[str, Any]:
    """Run the job and return its report."""
    torch.manual_seed(options.seed)
    options.cluster.take_place()
    watch = Stopwatch()
    with console.status("Checking the teacher and the data"):
        job = checked_job(options)
        teacher_file = job.exported(job.teacher.model)
        options.exporter.dry_run(teacher_file.content)
    watch.lap("checking")
    with opened_run(options, job.identity) as run:
        with run.shared() as run:
            if options.finetune and job.source and job.splits:
                loader = options.loader(job.splits.train, job.source.mirrors)
                finetune(job.teacher.model, job.teacher.head, job.splits, loader, run)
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
    blind = budget is None and not enough_to_verify(len(splits.val), options.max_drop)
    if blind and job.top.obstacle is None:
        few = f"{len(splits.val)} held-out images are too few to show a loss within {options.max_drop:g}"
        return Outcome(None), f"{few}, so this is the exact conversion and no training was done."
    mirror = options.flip and job.source.mirrors and ranks.first(tolerates_mirroring(job.teacher, splits.train))
    loader = options.loader(splits.train, mirror, options.init == "dirac")
    answers = logits_of(job.block_graph.model, splits.val)[0]
    wishes = (options.seed, job.constraints, options.drop_gates)
    lesson = SearchContext(job.block_graph, options.specs, options.init, loader, splits.val, answers, run, *wishes)
    candidate_ratios = job.top.candidate_ratios(
        () if blind else TRAINED_EXPONENTS if run.duration.amount else UNTRAINED_EXPONENTS
    )
    budgets = [budget] if budget else feasible(job.outline(), candidate_ratios, job.constraints)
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
        job.teacher, model=(exact_network(job.block_graph) if outcome.network is None else outcome.network).cpu()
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
        logits, labels = outputs_of(runners, job.splits.test)
        add_comparison(report, compare(logits[0], logits[1], labels))
        report["data"] = data_facts(job.source, job.splits)
        add_utilisation(report, {"teacher": job.teacher.model, "result": result.model}, job.splits)
    if exact:
        report["result"] |= {"why_exact": why_exact, "error_against_teacher": relative_error(logits[1], logits[0])}
    floats = {name: files[name].content for name in ("teacher", "result")}
    shipped = options.exporter.export(report, floats, job.splits, logits)
    report["seconds"] = watch.lap("verifying")
    write_run(run.folder, result, shipped | {TEACHER_FILE: teacher_file.content}, report)
    return report
