"""`skipless inspect`: a model's skips, what they hold alive, and how they would go."""

import math
from typing import Any

import torch
from torch import Tensor

from skipless.commands.lesions import lesion_study
from skipless.commands.saving import utilisation_on
from skipless.config import Config, ModelConfig
from skipless.data.images import Images
from skipless.data.sources import DataSource, find_data
from skipless.errors import InputError
from skipless.graph.cost import graph_cost
from skipless.graph.skips import skips_in
from skipless.graph.trace import trace
from skipless.graph.utilisation import utilisation
from skipless.nn.blocks import ResidualBlock
from skipless.nn.nonlinearities import carry_rule
from skipless.optimization.paying import needs, paying_blocks
from skipless.optimization.ranking import Goal
from skipless.progress import log
from skipless.reports.schema import Inspection
from skipless.rewrite.block_graph import BlockGraph, extract_blocks
from skipless.rewrite.exact import exact_block
from skipless.rewrite.linearize import CannotCarry
from skipless.rewrite.scope import Scope
from skipless.targets.cost_model import CostModel
from skipless.targets.target import Target, open_target
from skipless.training.hardware import best_device, device_name, to_device, using_device
from skipless.zoo.matching import match_classifier
from skipless.zoo.models import open_model, open_teacher

FORMAT_VERSION = 1
LESION_IMAGES, SMALL_LESION_IMAGES = 200, 2000


def inspect(config: Config, data: Any) -> Inspection:
    """The structure does not depend on the weights, so none are downloaded unless there are images to score."""
    target = None if config.export.target is None else open_target(config.export.target)
    source = None if data is None else find_data(data)
    classifier = open_model(config.model, source, pretrained=False)
    example = classifier.preprocessing.example()
    graph = trace(classifier.model, example)
    cost = graph_cost(graph)
    skips = [
        {
            "block": skip.block,
            "kind": skip.kind,
            "shape": skip.shape,
            "bytes_float32": skip.bytes,
            "bytes_int8": math.prod(skip.shape),
        }
        for skip in skips_in(graph)
    ]
    facts: Any = {
        "format_version": FORMAT_VERSION,
        "model": config.model.name,
        "input": [*example.shape[1:]],
        "skips": skips,
    }
    facts |= {"macs": cost.macs, "parameters": cost.parameters, "peak_activation_bytes": cost.peak_activations}
    facts["utilisation"] = utilisation(classifier.model, example)
    if target is not None:
        facts["target"] = _on_target(extract_blocks(classifier.model, example, True, Scope(optional=True)), target)
    try:
        plan = removal_plan(extract_blocks(classifier.model, example), example)
    except InputError as error:
        return facts | {"blocks": [], "gates": [], "exact_macs": None, "obstacle": str(error)}
    if source is None or not classifier.classifies:
        return facts | plan
    with using_device(config.devices.device):
        return facts | plan | _lesions(config.model, source, config.labels.only_these_classes)


def _on_target(block_graph: BlockGraph, target: Target) -> dict[str, Any]:
    model = CostModel(block_graph, target)
    (paying, least), whole = paying_blocks(model, Goal()), model.estimate([])
    advice = {True: "removing it would pay", False: "it stays: it is within the peak that other layers set"}
    skips = [
        {"block": block_graph.names[path], "kib": kib, "pays": path in paying, "advice": advice[path in paying]}
        for path, kib in needs(model).items()
    ]
    skips += [
        {"block": name, "kib": None, "pays": False, "advice": f"it stays: {why}"} for name, why in block_graph.kept
    ]
    figures = {"sram_kib": whole.sram_kib, "peak": whole.peak, "least_kib": min(least, whole.sram_kib)}
    return {"name": target.name, **figures, "skips": skips}


def removal_plan(block_graph: BlockGraph, example: Tensor) -> dict[str, Any]:
    blocks, obstacles = list[dict[str, Any]](), []
    facts = {
        "blocks": blocks,
        "gates": block_graph.gates,
        "kept": [{"block": name, "why": why} for name, why in block_graph.kept],
    }
    for path in block_graph.nodes:
        block, named = block_graph.block(path), {"path": path, "name": block_graph.names[path]}
        x = example.new_zeros(1, block.convs[0].in_channels, *block.input_size)
        try:
            blocks.append({**named, "how": _how(block), "exact_macs": graph_cost(trace(exact_block(block), x)).macs})
        except CannotCarry as reason:
            blocks.append({**named, "how": "by a warm start only", "exact_macs": None})
            obstacles.append(f"{path} has no exact plain form: {reason}.")
    if obstacles:
        way_out = f"With `data`, convert and distill fit such blocks ({len(obstacles)} here) to the teacher."
        return facts | {"exact_macs": None, "obstacle": f"{obstacles[0]} {way_out}"}
    macs = graph_cost(block_graph.graph).macs + sum(block["exact_macs"] for block in blocks)
    return facts | {"exact_macs": macs, "obstacle": None}


def _how(block: ResidualBlock) -> str:
    if not block.shortcut.matrix.any():
        return "paths side by side"
    if len(block.convs) == 1:
        return "folded into the kernel"
    through = [carry_rule(nonlinearity) for nonlinearity in block.nonlinearities[:-1]]
    single = all(each.anything or (each.positive and not block.signed_input) for each in through)
    return "carried" if single else "carried as x and −x"


def _lesions(options: ModelConfig, source: DataSource, only_these_classes: bool) -> dict[str, Any]:
    notes, listing = [], source.validation or source.train
    try:
        teacher = open_teacher(options, source)
    except InputError as error:
        return {"notes": [f"There is no lesion study. {error}"]}
    try:
        classes = match_classifier(teacher, source.train if source.train.classes else listing, only_these_classes)
    except InputError:
        classes = None
        notes.append(
            "The folders are not the model's classes. If they are some of them, add `only_these_classes=True`."
        )
    order = torch.randperm(len(listing), generator=torch.Generator().manual_seed(0))
    count = SMALL_LESION_IMAGES if teacher.preprocessing.small else LESION_IMAGES
    images = Images(listing, teacher.preprocessing, classes).part(order[:count])
    images.check_usable(source.name)
    images = images.readable(count)
    log.info("Device: %s.", device_name())
    block_graph = extract_blocks(to_device(teacher.model), teacher.preprocessing.example().to(best_device()))
    to_device(block_graph.model)
    kind = "validation" if source.validation else "training"
    lesions = lesion_study(block_graph, images) | {"scored_on": f"{kind} images"}
    return {"lesions": lesions, "utilisation": utilisation_on(teacher.model, images), "notes": notes}
