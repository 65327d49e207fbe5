"""The one adapter that runs any Method inside a Lightning trainer."""

import functools
import importlib.util
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

import pytorch_lightning
import torch
from torch import Tensor, nn

from skipless.errors import InputError, some
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.lightning.sampling import labels_in, network_inputs, validation_metrics
from skipless.methods.base import Method

if TYPE_CHECKING or importlib.util.find_spec("lightning") is None:
    Callback = pytorch_lightning.Callback
else:
    import lightning.pytorch

    class Callback(pytorch_lightning.Callback, lightning.pytorch.Callback):
        """Each of Lightning's two packages accepts only its own callbacks."""


FORMAT_VERSION = 1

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
        self._patches = ExitStack()
        self._original: nn.Module | None = None  # The module's own network.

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
        fitting = stage == "fit"
        if fitting and not pl_module.automatic_optimization:
            raise InputError(
                "skipless adds its loss to what training_step returns, so it needs automatic optimisation."
            )
        if fitting and getattr(trainer.strategy, "_start_method", "popen") != "popen":
            raise InputError("A spawned process cannot hand a changed network back. Use strategy='ddp'.")
        load, set_up = pl_module.on_load_checkpoint, trainer.strategy.setup

        # The module's hook is the only one that sees a checkpoint before its weights are loaded.
        def on_load_checkpoint(checkpoint: dict[str, Any]) -> None:
            if "skipless" in checkpoint and self.student is None:
                self._restore(pl_module, checkpoint["skipless"])
            elif "skipless" not in checkpoint and fitting:
                raise InputError(
                    "That checkpoint is of the residual network. Load its weights, and fit without ckpt_path."
                )
            load(checkpoint)

        # By now the module's own data and network exist; optimisers and DDP do not yet.
        def strategy_setup(trainer: Any) -> None:
            if fitting and self.student is None:
                self._prepare(trainer, pl_module)
            set_up(trainer)

        self._patches.enter_context(_patched(pl_module, "on_load_checkpoint", on_load_checkpoint))
        self._patches.enter_context(_patched(trainer.strategy, "setup", strategy_setup))

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self.student not in pl_module.modules():
            raise InputError("This callback has already changed another module. Make a new one for each module.")
        assert self.student is not None
        self.method.to(pl_module.device)
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        held = {parameter for group in groups for parameter in group["params"]}
        # An optimiser with none of the student in it was given the old network's parameters.
        added = [self.method.extras] if held & set(self.student.parameters()) else [self.method.extras, self.student]
        # A group of their own would not be known to the schedulers.
        groups[0]["params"] += [p for part in added for p in part.parameters() if p.requires_grad and p not in held]
        step = self._with_loss(trainer, pl_module.training_step)
        self._patches.enter_context(_patched(pl_module, "training_step", step))

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._original is not None and not self._before and trainer.enable_validation and not trainer.global_step:
            pl_module.set_submodule(self.target, self._original)
            try:
                self._before = validation_metrics(trainer)
            finally:
                pl_module.set_submodule(self.target, self.student)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self.student is not None:
            checkpoint["skipless"] = self._stored()

    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if self._original is None or self.example is None or not trainer.is_global_zero:
            return
        example = self.example.to(pl_module.device)
        before, after = (graph_cost(trace(each.to(example), example)) for each in (self._original, self.plain_model()))
        lines = [f"MACs {before.macs:,} → {after.macs:,}", f"parameters {before.parameters:,} → {after.parameters:,}"]
        for name, value in self._before.items():
            if name in trainer.callback_metrics:
                lines.append(f"{name} {value:.4g} → {float(trainer.callback_metrics[name]):.4g}")
        log.info("skipless: the network is plain. %s.", "; ".join(lines))

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._patches.close()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._patches.close()

    def _stored(self) -> dict[str, Any]:
        assert self.example is not None
        shape, layout = list(self.example.shape[1:]), self.method.layout()
        return {"format_version": FORMAT_VERSION, "target": self.target, "input_shape": shape, "layout": layout}

    def _prepare(self, trainer: Any, module: Any) -> None:
        network, device = self._network(module), trainer.strategy.root_device
        module.to(device)
        given = self.calibration if self.calibration is not None else network_inputs(trainer, module, network)
        with closing(self._noting([given] if isinstance(given, Tensor) else given, device)) as inputs:
            self._install(module, self.method.prepare(network, inputs))
        # DDP copies the first rank's weights, so the others need its layout.
        if (first := trainer.strategy.broadcast(self._stored())) != self._stored():
            self._restore(module, first)

    def _restore(self, module: Any, stored: dict[str, Any]) -> None:
        if stored["format_version"] > FORMAT_VERSION:
            raise InputError("A newer skipless wrote this checkpoint. Upgrade to load it.")
        self.target = stored["target"]
        network = self._network(module)
        self.example = next(network.parameters()).new_zeros(1, *stored["input_shape"])
        self._install(module, self.method.restore(network, self.example, stored["layout"]))

    def _network(self, module: nn.Module) -> nn.Module:
        if self._original is None:
            self.target = self.target or _only_network(module)
            if self.target not in dict(module.named_modules()):
                children = some(dict(module.named_children()), 10)
                raise InputError(f"The module has no {self.target!r}. Choose target= among {children}.")
            self._original = module.get_submodule(self.target)
        return self._original

    def _install(self, module: Any, student: nn.Module) -> None:
        frozen = {name for name, parameter in self._network(module).named_parameters() if not parameter.requires_grad}
        for name, parameter in student.named_parameters():
            parameter.requires_grad_(name not in frozen)
        module.set_submodule(self.target, student)
        if len(self.method.extras):
            module.skipless_extras = self.method.extras
        self.student = student

    def _noting(self, inputs: Iterable[Tensor], device: torch.device) -> Generator[Tensor, None, None]:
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


@contextmanager
def _patched(owner: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    own = vars(owner).get(name)
    setattr(owner, name, function)
    try:
        yield
    finally:
        delattr(owner, name)
        if own is not None:
            setattr(owner, name, own)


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
