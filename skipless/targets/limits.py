"""What a target and a limit on SRAM ask of a student. Where the target has a compiler, only its figure counts."""

import functools
import math
from dataclasses import replace

from torch import nn

from skipless.compress.allocation import Constraints, even_plan
from skipless.compress.plan import BlockPlan, block_cost, random_student
from skipless.compress.ratios import ExactCost, try_exact
from skipless.deploy.export import to_onnx
from skipless.deploy.quantise import quantised_for_timing
from skipless.errors import InputError
from skipless.rewrite.block_graph import BlockGraph
from skipless.targets.target import Target

BISECTIONS = 4
# Vela runs each group of a convolution apart and joins the results, with no stripes. So only blocks that hold little
# are split: beside the teacher's peak, and beside a limit.
SPLIT_PEAK_SHARE, SPLIT_SRAM_SHARE = 0.25, 0.6


class TargetLimits:
    def __init__(self, target: Target | None, max_sram: float | None = None) -> None:
        self.target = target and target.within(max_sram)
        vela = None if target is None else target.vela
        self.has_compiler = target is not None and target.has_compiler
        # The KiB that the compiler's figure must stay within. A cache always does.
        self.compiled_kib = (
            self.target.sram_kib if self.target and max_sram and vela and not vela.sram_is_cache else None
        )
        self.constraints = Constraints(sram_kib=max_sram if vela is None else None)
        if target is not None:
            ceilings = vela is None and "Min" in (target.operators or ["Min"])
            steps = {"channel_step": target.channel_step, "width_step": target.width_step or 1}
            self.constraints = replace(self.constraints, ceilings=ceilings, **steps)
        if vela is not None:
            most = SPLIT_SRAM_SHARE * 1024 * (self.compiled_kib or math.inf)
            self.constraints = replace(self.constraints, split_share=SPLIT_PEAK_SHARE, split_peak=most)

    def try_exact(
        self, teacher: BlockGraph, budget: float | None, drop_gates: bool
    ) -> tuple[ExactCost, nn.Module | None]:
        """As `top_of`. The compiler is asked only about an exact conversion that the budget allows."""
        exact_cost, exact = try_exact(teacher, teacher.example(), self.constraints, drop_gates)
        if exact is not None and exact_cost.fits(budget or math.inf) and (excess := self.excess(exact, teacher)):
            return replace(exact_cost, obstacle=f"For the exact conversion {excess}."), None
        return exact_cost, exact

    def excess(self, network: nn.Module, teacher: BlockGraph) -> str | None:
        """In words, if the compiler needs too much SRAM for this form of the teacher."""
        if self.compiled_kib is None or (kib := self._compiled(network, teacher)) <= self.compiled_kib:
            return None
        return f"Vela needs {kib:,.1f} KiB of SRAM, more than `max_sram={self.compiled_kib:g}`"

    def constraints_for(self, outline: BlockGraph, budget: float) -> Constraints:
        """Raise if no student can meet the budget and the limit. Else cap the blocks' tensors so that one does.

        The planner counts whole tensors and the compiler works in stripes, so the cap is found by compiling students
        with random weights.
        """
        widest = tuple(even_plan(outline, budget, self.constraints))
        if (limit := self.compiled_kib) is None or not widest:
            return self.constraints

        @functools.cache
        def kib_of(plan: tuple[BlockPlan, ...]) -> float:
            return self._compiled(random_student(outline, list(plan)), outline)

        def capped(values: float) -> tuple[BlockPlan, ...]:
            return tuple(even_plan(outline, budget, replace(self.constraints, peak_activations=values)))

        low, high = (
            max(float(block_cost(outline, group).peak_activations) for group in plan) for plan in (capped(0), widest)
        )
        if kib_of(widest) <= limit:
            return replace(self.constraints, peak_activations=high * limit / kib_of(widest))
        if (least := kib_of(capped(0))) > limit:
            raise InputError(
                f"Vela needs {least:,.1f} KiB of SRAM however narrow the blocks are, and `max_sram` is {limit:g}. "
                "Raise it, or give a smaller `input_size`."
            )
        low, fitting = low / 2, 0.0  # Later blocks hold less than the first does at its narrowest.
        for _ in range(BISECTIONS):
            middle = math.sqrt(low * high)
            low, high, fitting = (middle, high, middle) if kib_of(capped(middle)) <= limit else (low, middle, fitting)
        return replace(self.constraints, peak_activations=fitting)

    def _compiled(self, network: nn.Module, teacher: BlockGraph) -> float:
        from skipless.targets.sweep import least_sram  # Needs the extra `npu`.

        assert self.target is not None
        return least_sram(quantised_for_timing(to_onnx(network, teacher.example()).content), self.target)
