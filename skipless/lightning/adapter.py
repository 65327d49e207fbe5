"""The one adapter that runs any Method inside a Lightning trainer."""

import importlib.util
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pytorch_lightning
import torch
from torch import Tensor, nn

from skipless import ranks
from skipless.errors import InputError, check_options
from skipless.graph.cost import graph_cost
from skipless.graph.skips import find_skips
from skipless.graph.trace import trace
from skipless.lightning.driver import MethodDriver, patched, spawns
from skipless.lightning.progress import RunProgress
from skipless.lightning.ranking import reset_best_scores
from skipless.lightning.recalibration import BatchNormRecalibration
from skipless.lightning.sampling import network_inputs, validation_metrics
from skipless.lightning.swap import HINT_KEY, ModelSwap
from skipless.methods.combining import METHODS, combine
from skipless.methods.runner import MethodRunner
from skipless.nn.folding import folded_copy
from skipless.nn.nonlinearities import gates_in, gates_left
from skipless.progress import log
from skipless.serialization.migrations import callback_state

if TYPE_CHECKING or importlib.util.find_spec("lightning") is None:
    Callback = pytorch_lightning.Callback
else:
    import lightning.pytorch

    class Callback(pytorch_lightning.Callback, lightning.pytorch.Callback):
        """Each of Lightning's two packages accepts only its own callbacks."""


AVERAGING = {"StochasticWeightAveraging", "WeightAveraging"}


@dataclass(eq=False)
class MethodCallback(Callback):
    """Replaces the module's network by the method's student, and adds the method's loss to `training_step`.

    `target` names the network among several. `calibration` holds batches of the network's input, and `example` one;
    by default both are captured from the training step. `weights` is a checkpoint of the residual module, to load
    first. `only` names the blocks whose skips go.
    Of several in one trainer, the first runs them all as one.
    """

    name: ClassVar[str]
    target: str | None = None
    example: Tensor | None = field(default=None, repr=False)
    calibration: Iterable[Tensor] | None = field(default=None, repr=False)
    weights: str | Path | None = None
    only: str | Sequence[str] | None = field(default=None, kw_only=True)

    def __new__(cls, *_: Any, **options: Any) -> Self:
        check_options(cls.name, options, [each.name for each in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        kind = METHODS[self.name]
        self.method = combine(kind(**{each.name: getattr(self, each.name) for each in fields(kind)}))
        self._swap: ModelSwap | None = None
        self._driver: MethodDriver | None = None  # Only in the first callback, during a fit.
        self._group: list[MethodCallback] = []  # Only in the first callback.
        self._unfinished = False  # As of the last step.
        self._before: dict[str, float] = {}
        self._patches = ExitStack()

    def plain_model(self) -> nn.Module:
        """A plain copy of the network as it is now, in eval mode."""
        if self._swap is None:
            raise InputError("There is no plain model yet. Call trainer.fit with this callback first.")
        if reason := self._swap.method.why_forked():
            raise InputError(f"The network is not plain, as {reason}. The module holds it as it is.")
        return self._swap.method.convert(self._swap.student)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        group, fitting = [each for each in trainer.callbacks if isinstance(each, MethodCallback)], stage == "fit"
        self._group = group if self is group[0] else []
        if not self._group:
            return
        method = combine(*(each.method for each in group))
        method.only = (only,) if isinstance(only := self._given("only"), str) else tuple(only or ())
        if len({each.target for each in group} - {None}) > 1:
            raise InputError("The skipless callbacks of one trainer work on one network. Give them the same target.")
        if fitting and not pl_module.automatic_optimization:
            raise InputError(
                "skipless adds its loss to what training_step returns, so it needs automatic optimisation. Remove "
                "automatic_optimization = False, or use the Method in a loop of your own."
            )
        if fitting and spawns(trainer.strategy):
            raise InputError("A spawned process cannot hand a changed network back. Use strategy='ddp'.")
        load, set_up, connector = pl_module.on_load_checkpoint, trainer.strategy.setup, trainer._checkpoint_connector

        # The module's hook is the only one that sees a checkpoint before its weights are loaded.
        def on_load_checkpoint(checkpoint: dict[str, Any]) -> None:
            if (stored := callback_state(checkpoint)) is not None:
                self._restore(trainer, pl_module, method, stored)
            elif fitting:
                raise InputError(
                    "That checkpoint is of the residual network. Give it to the callback as weights=, and fit without "
                    "ckpt_path."
                )
            load(checkpoint)

        # By now the module's own data and network exist; optimisers and DDP do not yet.
        def strategy_setup(trainer: Any) -> None:
            if (swap := ModelSwap.done_on(pl_module)) is not None:
                self._adopt(swap, method, "This module was changed by")
            elif fitting:
                self._prepare(trainer, pl_module, method)
            if fitting:
                self._driver = self._new_driver(trainer, pl_module)
            set_up(trainer)

        # Callbacks are not asked about a checkpoint of weights only.
        def dump_checkpoint(*args: Any, **kwargs: Any) -> dict[str, Any]:
            checkpoint = type(connector).dump_checkpoint(connector, *args, **kwargs)
            if (swap := ModelSwap.done_on(trainer.lightning_module)) is not None:
                checkpoint["skipless"] = swap.stored() | swap.plain_copy()
                checkpoint["state_dict"][HINT_KEY] = torch.empty(0)
            return checkpoint

        connector.dump_checkpoint = dump_checkpoint
        self._patches.enter_context(patched(pl_module, "on_load_checkpoint", on_load_checkpoint))
        self._patches.enter_context(patched(trainer.strategy, "setup", strategy_setup))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._driver is None or (swap := self._swap) is None:
            return
        self._unfinished = self._driver.unfinished
        if not self._before and trainer.enable_validation and not trainer.global_step:
            pl_module.set_submodule(swap.target, swap.original.to(next(swap.student.parameters())))
            try:
                self._before = validation_metrics(trainer)
            finally:
                pl_module.set_submodule(swap.target, swap.student)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self._driver is not None:
            self._driver.recalibration = BatchNormRecalibration(self._driver.student)
            self._patches.enter_context(self._driver.driving(trainer, pl_module))

    def on_before_optimizer_step(self, trainer: Any, pl_module: Any, optimizer: Any) -> None:
        if self._driver is not None:
            self._driver.before_step(optimizer)

    def on_train_batch_end(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        if self._driver is not None:
            if self._driver.after_batch(trainer):
                _copy_again(trainer, pl_module)
            self._driver.end_if_due()
            if self._unfinished:
                reset_best_scores(trainer)
                self._unfinished = self._driver.unfinished

    def on_train_epoch_end(self, *_: Any) -> None:
        self.on_validation_start()
        if self._driver is not None:
            self._driver.method.end_epoch()

    def on_validation_start(self, *_: Any) -> None:
        if self._driver is not None and self._driver.recalibration is not None:
            self._driver.recalibration.recalibrate()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._driver is None or (swap := self._swap) is None:
            return
        self._driver.end_if_due()  # Weight averaging may have put an earlier α back.
        if not trainer.is_global_zero:
            return
        if reason := swap.method.why_unfinished(swap.student):
            log.warning("skipless: the run ended early. %s", reason)
            return
        example = swap.example.to(next(swap.student.parameters()))
        networks = (swap.original.to(example), swap.student)
        before, after = (graph_cost(trace(folded_copy(each), example)) for each in networks)
        lines = [f"MACs {before.macs:,} → {after.macs:,}", f"parameters {before.parameters:,} → {after.parameters:,}"]
        for name, value in self._before.items():
            if name in trainer.callback_metrics:
                lines.append(f"{name} {value:.4g} → {float(trainer.callback_metrics[name]):.4g}")
        state = gates_left(gates) if (gates := gates_in(swap.student)) else "plain"
        if skips := find_skips(folded_copy(swap.student), example):
            state = f"not plain, with {len(skips)} skips left"
        state = f"not plain, as {reason}" if (reason := swap.method.why_forked()) else state
        log.info("skipless: the network is %s. %s.", state, "; ".join(lines))

    def teardown(self, *_: Any, **__: Any) -> None:
        self._patches.close()
        self._driver = None

    on_exception = teardown

    def _new_driver(self, trainer: Any, module: Any) -> MethodDriver:
        assert self._swap is not None
        method, student = self._swap.method, self._swap.student
        if not method.scheduled:
            return MethodDriver(method, student)
        run_progress = RunProgress(trainer, module, method)
        method.epochs = run_progress.epochs
        return MethodDriver(method, student, run_progress.progress)

    def _given(self, option: str) -> Any:
        return next((value for each in self._group if (value := getattr(each, option)) is not None), None)

    def _adopt(self, swap: ModelSwap, method: MethodRunner, origin: str, names: list[str] | None = None) -> None:
        if (names := names or swap.method.names) != method.names:
            raise InputError(
                f"{origin} {' and '.join(names)}, and this trainer has {' and '.join(method.names)}. Give it the same "
                "callbacks, or start from the residual network."
            )
        self._before = self._before if swap is self._swap else {}
        for each in self._group:
            each._swap = swap

    def _prepare(self, trainer: Any, module: Any, method: MethodRunner) -> None:
        swap = ModelSwap(method, module, self._given("target"), self._given("weights"))
        module.to(trainer.strategy.root_device)
        if (given := self._given("calibration")) is None:
            given = network_inputs(trainer, module, swap.original)
        with ranks.together():
            ranks.agree([*swap.original.parameters(), *swap.original.buffers()])  # As DDP will, too late.
            swap.prepare(module, [given] if isinstance(given, Tensor) else given, self._given("example"))
        self._adopt(swap, method, "")
        _copy_again(trainer, module)

    def _restore(self, trainer: Any, module: Any, method: MethodRunner, stored: dict[str, Any]) -> None:
        swap = ModelSwap.done_on(module) or ModelSwap(method, module, stored["target"], self._given("weights"))
        self._adopt(swap, method, "That checkpoint was made by", [name for name, _ in stored["methods"]])
        swap.restore(module, stored)
        _copy_again(trainer, module)


def _copy_again(trainer: Any, module: Any) -> None:
    """Weight-averaging callbacks copied the module before its network was changed."""
    for callback in trainer.callbacks:
        if AVERAGING & {kind.__name__ for kind in type(callback).__mro__}:
            callback.setup(trainer, module, trainer.state.fn)
