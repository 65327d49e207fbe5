"""The one adapter that runs any Method inside a Lightning trainer."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

import pytorch_lightning
import torch
from torch import Tensor, nn

from skipless.errors import InputError, some
from skipless.graph.cost import Cost, graph_cost
from skipless.graph.trace import trace
from skipless.lightning.sampling import labels_in, network_inputs, validation_metrics
from skipless.methods.base import Method

if TYPE_CHECKING or importlib.util.find_spec("lightning") is None:
    Callback = pytorch_lightning.Callback
else:
    import lightning.pytorch

    class Callback(pytorch_lightning.Callback, lightning.pytorch.Callback):
        """Each of Lightning's two packages accepts only its own callbacks."""


log = logging.getLogger("skipless")
if log.level == logging.NOTSET and not log.hasHandlers():  # As Lightning does for its own messages.
    log.setLevel(logging.INFO)
    log.addHandler(logging.StreamHandler())
    log.propagate = False


class MethodCallback(Callback):
    """Replaces the module's network by the method's student, and adds the method's loss to `training_step`.

    `target` names the network among several. `calibration` holds batches of the network's input, and `example` one;
    by default both are captured from the training step.
    """

    def __init__(
        self,
        method: Method,
        target: str | None = None,
        example: Tensor | None = None,
        calibration: Iterable[Tensor] | None = None,
    ) -> None:
        self.method, self.target, self.example, self.calibration = method, target, example, calibration
        self.student: nn.Module | None = None
        self._before: dict[str, float] = {}
        self._patched: dict[str, Any] = {}
        self._original: nn.Module | None = None  # Kept until it has been validated.
        self._teacher_cost: Cost | None = None

    def plain_model(self) -> nn.Module:
        """A plain copy of the network as it is now, in eval mode."""
        if self.student is None:
            raise InputError("There is no plain model yet. Call trainer.fit with this callback first.")
        return self.method.convert(self.student)

    def progress(self, trainer: Any) -> float:
        steps = trainer.estimated_stepping_batches
        by_steps = trainer.global_step / steps if steps > 0 else 0.0
        timers = [
            each for each in trainer.callbacks if type(each).__name__ == "Timer" and each.time_remaining() is not None
        ]
        by_time = [each.time_elapsed() / (each.time_elapsed() + each.time_remaining()) for each in timers]
        return min(1.0, max([by_steps, *by_time]))

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage != "fit":
            return
        if not pl_module.automatic_optimization:
            raise InputError(
                "skipless adds its loss to what training_step returns, so it needs automatic optimisation."
            )
        if getattr(trainer.strategy, "_start_method", "popen") != "popen":
            raise InputError("A spawned process cannot hand a changed network back. Use strategy='ddp'.")
        configure = pl_module.configure_model

        # Later than `setup`, so that the module's own data and network exist; before optimisers, DDP and restoring.
        def configure_model() -> None:
            self._unpatch(pl_module)
            configure()
            if self.student is None:
                self._operate(trainer, pl_module)

        self._patch(pl_module, "configure_model", configure_model)

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        assert self.student is not None
        self.method.to(pl_module.device)
        held = {
            parameter
            for optimizer in trainer.optimizers
            for group in optimizer.param_groups
            for parameter in group["params"]
        }
        trained = [*self.student.parameters(), *self.method.extras.parameters()]
        # A group of their own would not be known to the schedulers.
        trainer.optimizers[0].param_groups[0]["params"] += [p for p in trained if p.requires_grad and p not in held]
        self._patch(pl_module, "training_step", self._with_loss(trainer, pl_module.training_step))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        original, self._original = self._original, None
        if original is not None and trainer.enable_validation and trainer.global_step == 0:
            pl_module.set_submodule(self.target, original)
            try:
                self._before = validation_metrics(trainer)
            finally:
                pl_module.set_submodule(self.target, self.student)

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._teacher_cost is None or self.example is None:
            return
        before, after = self._teacher_cost, graph_cost(trace(self.plain_model(), self.example.to(pl_module.device)))
        lines = [f"MACs {before.macs:,} → {after.macs:,}", f"parameters {before.parameters:,} → {after.parameters:,}"]
        for name, value in self._before.items():
            if name in trainer.callback_metrics:
                lines.append(f"{name} {value:.4g} → {float(trainer.callback_metrics[name]):.4g}")
        if trainer.is_global_zero:
            log.info("skipless: the network is plain. %s.", "; ".join(lines))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._unpatch(pl_module)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._unpatch(pl_module)

    def _operate(self, trainer: Any, module: Any) -> None:
        path = self.target or _only_network(module)
        try:
            network = module.get_submodule(path)
        except AttributeError:
            raise InputError(
                f"The module has no {path!r}. Choose target= among {some(dict(module.named_children()), 10)}."
            ) from None
        device = trainer.strategy.root_device
        module.to(device)
        given = self.calibration if self.calibration is not None else network_inputs(trainer, module, network)
        if isinstance(given, Tensor):
            given = [given]
        with closing(self._noting(given, device)) as inputs:
            student = self.method.prepare(network, inputs)
        frozen = {name for name, parameter in network.named_parameters() if not parameter.requires_grad}
        for name, parameter in student.named_parameters():
            parameter.requires_grad_(name not in frozen)
        self._teacher_cost = graph_cost(trace(network, self.example))
        module.set_submodule(path, student)
        if len(self.method.extras):
            module.skipless_extras = self.method.extras
        self.student, self._original, self.target = student, network, path

    def _noting(self, inputs: Iterable[Tensor], device: torch.device) -> Any:
        for batch in inputs:
            self.example = (batch[:1] if self.example is None else self.example).to(device)
            yield batch.to(device)

    def _with_loss(self, trainer: Any, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def training_step(batch: Any, *args: Any, **kwargs: Any) -> Any:
            assert self.student is not None
            self.method.step(self.progress(trainer))
            with self.method.watching(self.student):
                result = step(batch, *args, **kwargs)
            if result is None:
                return None
            extra = self.method.loss(labels_in(batch))
            return {**result, "loss": result["loss"] + extra} if isinstance(result, Mapping) else result + extra

        return training_step

    def _patch(self, module: Any, name: str, function: Callable[..., Any]) -> None:
        self._patched[name] = vars(module).get(name)
        setattr(module, name, function)

    def _unpatch(self, module: Any) -> None:
        for name, earlier in self._patched.items():
            delattr(module, name)
            if earlier is not None:
                setattr(module, name, earlier)
        self._patched.clear()


def _only_network(module: nn.Module) -> str:
    """The one child with convolutions in it."""
    names = [
        name
        for name, child in module.named_children()
        if sum(isinstance(part, nn.Conv2d) for part in child.modules()) > 1
    ]
    if len(names) != 1:
        raise InputError(
            f"The module holds {len(names)} convolutional networks ({some(names) or 'none'}). Keep the network in one "
            "attribute, and name it with target= if there are several."
        )
    return names[0]
