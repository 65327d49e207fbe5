"""What a run returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from skipless.reports.headline import summary_lines
from skipless.reports.schema import Report

if TYPE_CHECKING:
    from torch import nn

    from skipless.compress.plan import Plan


@dataclass(frozen=True, repr=False)
class Result:
    """What `distill` and `train` return. It prints as the command's summary.

    `model` is the network, on the CPU and in eval mode. `plan` has an entry for each narrowed block. `report` is what
    report.json holds, and `files` has the bytes of model.onnx and of any INT8 and TFLite files, by name.
    """

    model: nn.Module
    plan: Plan
    report: Report
    files: dict[str, bytes] = field(default_factory=dict)

    def __repr__(self) -> str:
        return "\n".join(summary_lines(self.report))
