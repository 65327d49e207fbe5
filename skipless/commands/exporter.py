"""From a float ONNX file to what a chip's tool chain takes: INT8, TFLite and Vela's output, each one checked."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from skipless.commands.inputs import HEADROOM
from skipless.config import ExportConfig
from skipless.data.images import Images, Splits
from skipless.deploy import bundle, quantise
from skipless.deploy.camera import CAMERA, with_camera_input
from skipless.deploy.export import DEFAULT_OPSET, OPSETS, Exported, check_opset, to_onnx
from skipless.deploy.runtime import Session
from skipless.errors import InputError
from skipless.reports.figures import add_distances, comparison_facts, has_accuracy, latency_facts
from skipless.reports.schema import Int8Facts, Report, Role
from skipless.targets import rockchip
from skipless.targets.target import Target, fit_of, open_target
from skipless.targets.vela import compile_with_vela
from skipless.tasks import compare
from skipless.training.hardware import outputs_of
from skipless.zoo.models import Classifier

TFLITE_CHECKS = 8


@dataclass(frozen=True)
class Exporter:
    int8: bool = False
    target: Target | None = None
    opset: int = DEFAULT_OPSET
    camera: bool = False

    @classmethod
    def of(cls, config: ExportConfig, max_sram: float | None = None) -> Exporter:
        int8, opset, camera = config.int8, config.opset, config.input == CAMERA
        chip = None if config.target is None else open_target(config.target).within(max_sram)
        int8, ceiling = int8 or bool(chip and chip.has_compiler), OPSETS[-1] if chip is None else chip.opset
        opset = min(DEFAULT_OPSET, ceiling) if opset is None else opset
        check_opset(opset)
        if camera and chip and chip.rknn:
            raise InputError(f"rknn-toolkit2 chooses the type and layout of {chip.name}'s input itself. Drop `input`.")
        if chip is not None and opset > ceiling:
            raise InputError(f"{chip.name} takes opsets up to {ceiling}, not {opset}. Give a lower `opset`.")
        if int8 and opset < quantise.OLDEST_OPSET:
            raise InputError(
                f"INT8 with a scale for each channel needs opset {quantise.OLDEST_OPSET} or later, not {opset}. "
                "Raise it, or export float."
            )
        return cls(int8, chip, opset, camera)

    @property
    def symmetric(self) -> bool:
        return self.target is not None and self.target.symmetric_int8

    def to_onnx(self, classifier: Classifier) -> Exported:
        if self.camera and classifier.interface:
            raise InputError("The files made from a model file keep its input. Drop `input`.")
        if self.camera and not classifier.preprocessing.known:
            raise InputError(
                "The model's normalisation is not known, so it cannot go into the file. Give `mean` and `std`."
            )
        return to_onnx(classifier.model, classifier.preprocessing.example(), self.opset, classifier.about())

    def dry_run(self, content: bytes, compiling: bool = True) -> None:
        """Raise now what would stop this kind of network at the end of a run."""
        if not self.int8:
            return
        int8 = quantise.quantised_for_timing(content, self.symmetric)
        if self.target is not None and self.target.vela is not None:
            from skipless.deploy.tflite import to_tflite  # Needs the extra `npu`.
            from skipless.deploy.tflite_check import check_tflite

            check_tflite(tflite := to_tflite(int8), int8, Session(content).noise_to_run())
            if compiling:
                compile_with_vela(tflite.content, self.target.vela, None)
        if self.target is not None and self.target.rknn is not None and compiling:
            rockchip.build(int8, self.target.rknn)

    def export(
        self, report: Report, floats: dict[Role, bytes], splits: Splits | None, known: Sequence[Tensor] = ()
    ) -> dict[str, bytes]:
        """The files for the result among `floats`, by name. Their figures go into `report`.

        `known` are the logits of the `floats` on the validation images, if the caller has them.
        """
        files, compiled = {bundle.ONNX_FILE: floats["result"]}, {}
        if self.int8:
            assert splits is not None
            inputs = calibration_inputs(splits.train)
            headroom = HEADROOM if report.get("data", {}).get("generated") else 1.0
            quantised = {
                name: quantise.best_quantised(content, inputs, self.symmetric, headroom=headroom)
                for name, content in floats.items()
            }
            int8 = {name: each.content for name, each in quantised.items()}
            unscored = [*floats.values(), *int8.values()][len(known) :]
            logits, labels = outputs_of([Session(each).logits for each in unscored], splits.test)
            logits = [*known, *logits]
            report["int8"] = _int8_facts(report, quantised, logits, labels)
            report["int8"]["calibrated_on"] = len(inputs)
            files[bundle.INT8_FILE] = int8["result"]
            if self.target is not None and self.target.vela is not None:
                compiled = self._compile(report, int8, inputs[:TFLITE_CHECKS], splits.test, logits[0])
            if self.target is not None and self.target.rknn is not None:
                report["npu"], built = rockchip.compile_all(int8, self.target.rknn, inputs[:TFLITE_CHECKS])
                compiled = {bundle.RKNN_FILE: built}
        if self.camera:
            files = {name: _checked_camera(content, report["preprocessing"]) for name, content in files.items()}
        if self.target is not None:
            fit = fit_of(files[bundle.ONNX_FILE], floats["result"], self.target)
            report["target"] = self.target.model_dump() | fit | {"checked": "result"}
        return files | compiled

    def _compile(
        self, report: Report, int8: dict[Role, bytes], inputs: list[np.ndarray], images: Images, reference: Tensor
    ) -> dict[str, bytes]:
        """The TFLite files, before and after Vela. `reference` are the logits that `max_drop` is measured from."""
        from skipless.deploy.interpreter import LiteSession  # Needs the extra `npu`.
        from skipless.deploy.tflite import to_tflite
        from skipless.deploy.tflite_check import tflite_facts
        from skipless.targets.sweep import compile_all

        assert self.target is not None and self.target.vela is not None
        report["npu"], best = compile_all(int8, self.target)
        tflite, compiled = to_tflite(int8["result"], best.split_pools), best.chosen
        (logits,), labels = outputs_of([LiteSession(tflite.content, output_orders=tflite.output_orders).logits], images)
        if self.camera:
            normalisation = report["preprocessing"]["mean"], report["preprocessing"]["std"]
            tflite = to_tflite(int8["result"], best.split_pools, normalisation)
            compiled = compile_with_vela(tflite.content, self.target.vela, compiled.budget_kib)
            report["npu"]["result"]["best"] |= {"chosen": compiled.facts()}
        report["npu"]["tflite"] = tflite_facts(tflite, int8["result"], inputs)
        if has_accuracy(report):
            report["npu"]["tflite"]["comparison"] = comparison_facts(compare(reference, logits, labels))
        add_distances(report, reference, {"TFLite": logits})
        return {bundle.TFLITE_FILE: tflite.content, bundle.VELA_FILE: compiled.content}


def calibration_inputs(images: Images) -> list[np.ndarray]:
    batches = (x.contiguous().numpy()[:, None] for x in images.inputs())
    return list(itertools.islice(itertools.chain.from_iterable(batches), 512 if images.small else 80))


def _int8_facts(
    report: Report, quantised: dict[Role, quantise.Quantised], logits: list[Tensor], labels: Tensor | None
) -> Int8Facts:
    """`logits` are those of each float file, then those of each INT8 file."""
    before, after = (dict(zip(quantised, half, strict=False)) for half in (logits, logits[len(quantised) :]))
    latencies = latency_facts({name: each.content for name, each in quantised.items()})
    facts: Any = {
        name: {"mends": each.mends, "errors": each.errors, **latencies[name]} for name, each in quantised.items()
    }
    add_distances(
        report, logits[0], {"INT8": after["result"]} | ({"original": after["teacher"]} if "teacher" in after else {})
    )
    if not has_accuracy(report):
        return facts
    own = {name: compare(before[name], after[name], labels) for name in quantised}
    for name in quantised:
        facts[name]["accuracy"] = own[name].accuracy
    against_first = compare(logits[0], after["result"], labels)
    return facts | {"against_float": comparison_facts(own["result"]), "comparison": comparison_facts(against_first)}


def _checked_camera(content: bytes, preprocessing: dict[str, Any]) -> bytes:
    fed = with_camera_input(content, preprocessing["mean"], preprocessing["std"])
    pixels = bundle.golden_pixels(preprocessing)
    got, wanted = Session(fed).run(pixels)[0], Session(content).run(bundle.normalised(pixels, preprocessing))[0]
    # A pixel that rounds the other way moves an INT8 output by a few steps.
    if np.abs(got - wanted).max() > (0.1 if b"QuantizeLinear" in content else 1e-3) * np.abs(wanted).max():
        raise InputError("With the preprocessing inside, the file gives other outputs. Export it without `input`.")
    return fed
