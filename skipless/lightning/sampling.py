"""Learning about a user's module by running its own steps, leaving no trace."""

import inspect
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from lightning_fabric.utilities.data import sized_len
from pytorch_lightning.utilities import CombinedLoader
from torch import Tensor, nn

from skipless.errors import InputError
from skipless.progress import log


class _Captured(BaseException):
    """Leaves the training step at the network's door, before it changes or logs anything."""


def network_inputs(trainer: Any, module: Any, network: nn.Module) -> Iterator[Tensor]:
    """The network's input for each training batch in turn."""

    def capture(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        raise _Captured(*args, *kwargs.values())

    takes_index = len(inspect.signature(module.training_step).parameters) > 1
    with _training_batches(trainer, module) as combined:
        for index, (batch, *_) in enumerate(combined):
            batch = trainer.precision_plugin.convert_input(batch)
            batch = module._on_before_batch_transfer(batch, dataloader_idx=0)
            batch = module._apply_batch_transfer_handler(batch, trainer.strategy.root_device, 0)
            try:
                with network.register_forward_pre_hook(capture, with_kwargs=True), torch.no_grad():
                    module.training_step(*(batch, index) if takes_index else (batch,))
            except _Captured as captured:
                yield captured.args[0].detach()
            else:
                raise InputError("training_step never calls the network. Name the one that it calls with target=.")


def count_unsized_batches(trainer: Any, module: Any) -> int | None:
    """The batches in an epoch, if the loaders cannot tell; 0 if counting would use them up."""
    if isinstance(trainer.fit_loop._data_source.dataloader(), Iterator):
        return 0
    with _training_batches(trainer, module) as combined:
        if all(sized_len(loader) is not None for loader in combined.flattened):
            return None
        log.info("skipless: counting an epoch's batches. Trainer(max_steps=...) spares that.")
        return sum(1 for _ in combined)


def validation_metrics(trainer: Any) -> dict[str, float]:
    """What the module logs over a whole validation. It runs as a sanity check, which checkpoints and loggers ignore."""
    loop, connector, stage = trainer.fit_loop.epoch_loop.val_loop, trainer._logger_connector, trainer.state.stage
    steps, callbacks = trainer.num_sanity_val_steps, trainer.callbacks
    trainer.num_sanity_val_steps, trainer.callbacks, trainer.sanity_checking = float("inf"), [], True
    try:
        with torch.random.fork_rng([]):
            loop.run()
        return {name: float(value) for name, value in trainer.callback_metrics.items() if value.numel() == 1}
    finally:
        connector.reset_results()
        connector.reset_metrics()
        loop.batch_progress.reset()
        trainer.num_sanity_val_steps, trainer.callbacks, trainer.state.stage = steps, callbacks, stage


@contextmanager
def _training_batches(trainer: Any, module: Any) -> Iterator[Any]:
    loaders = trainer.fit_loop._data_source.dataloader()
    if isinstance(loaders, Iterator):
        raise InputError("The training data can be read only once. Use a DataLoader, or pass calibration=batches.")
    combined = loaders if hasattr(loaders, "flattened") else CombinedLoader(loaders, "max_size_cycle")
    generators = [getattr(loader, "generator", None) for loader in combined.flattened]
    with _undisturbed(module, [generator for generator in generators if generator is not None]):
        yield combined


@contextmanager
def _undisturbed(module: Any, generators: list[torch.Generator]) -> Iterator[None]:
    """Restore random state and BatchNorm statistics afterwards, and log nothing meanwhile."""
    python, numpy, states = random.getstate(), np.random.get_state(), [each.get_state() for each in generators]
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers()]
    module.log = lambda *_, **__: None
    try:
        with torch.random.fork_rng([module.device] if module.device.type == "cuda" else []):
            yield
    finally:
        del module.log
        random.setstate(python)
        np.random.set_state(numpy)
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        for buffer, value in buffers:
            buffer.copy_(value)
