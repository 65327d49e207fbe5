"""The devices, nodes and precision of a run. Lightning finds and starts the processes."""

import importlib.util
import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments import LightningEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.loggers import CSVLogger, TensorBoardLogger
from pytorch_lightning.strategies import DDPStrategy, SingleDeviceStrategy

from skipless import ranks
from skipless.config import DeviceConfig
from skipless.errors import InputError, first_line
from skipless.lightning.driver import spawns
from skipless.nn.precision import has_fast_bfloat16
from skipless.progress import log
from skipless.training.hardware import best_device


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Its tips and warnings are about a Trainer that is not the user's."""
    names = ("pytorch_lightning", "lightning", "lightning_fabric", "lightning.pytorch")
    with ExitStack() as stack, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, names):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


class Cluster:
    def __init__(self, config: DeviceConfig, tensorboard: bool = False) -> None:
        """Check the options, and take this process's own device."""
        self.devices = config.devices or os.environ.get("LOCAL_WORLD_SIZE", "1")
        self.nodes = config.nodes or int(os.environ.get("GROUP_WORLD_SIZE", "1"))
        self.strategy, self.precision, self.tensorboard = config.strategy, config.precision, tensorboard
        if tensorboard and importlib.util.find_spec("tensorboard") is None:
            raise InputError("`logger='tensorboard'` needs TensorBoard. Run pip install 'skipless[tensorboard]'.")
        if not self.leads:
            log.setLevel(logging.ERROR)
        if self._strategy.root_device.type == "cuda":
            torch.cuda.set_device(self._strategy.root_device)

    def trainer(self, logs: Path | None = None, **options: Any) -> pl.Trainer:
        precision: Any = self.precision or ("bf16-mixed" if has_fast_bfloat16(best_device()) else "32-true")
        kinds = (CSVLogger, TensorBoardLogger)[: 1 + self.tensorboard] if logs else ()
        with quiet_lightning():
            return pl.Trainer(
                accelerator=best_device().type,
                devices=self.devices,
                num_nodes=self.nodes,
                strategy=self.strategy,
                precision=precision,
                logger=[kind(str(logs), "", "") for kind in kinds] or False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
                **options,
            )

    @cached_property
    def leads(self) -> bool:
        """Whether this is the first rank, which alone speaks and writes files."""
        return not any(getattr(self._strategy, rank, 0) for rank in ("local_rank", "node_rank"))

    @property
    def processes(self) -> int:
        return getattr(self._strategy, "num_processes", 1) * self.nodes

    @contextmanager
    def launched(self) -> Iterator[None]:
        """All ranks run this block together, and only the first goes on after it."""
        threads = torch.get_num_threads()
        if self._strategy.launcher is not None:
            with quiet_lightning():
                self._strategy.launcher.launch(self._strategy.setup_environment)
        # The first rank meets the same end, and reports it. Lightning would kill it if another failed before.
        with ranks.together(), suppress(*() if self.leads else (InputError, KeyboardInterrupt)):
            yield
        if not self.leads:
            raise SystemExit(0)
        torch.set_num_threads(threads)

    @cached_property
    def _strategy(self) -> Any:
        given = f"`devices={self.devices!r}, nodes={self.nodes}, strategy={self.strategy!r}`"
        try:
            strategy: Any = self.trainer().strategy
            if type(strategy) is DDPStrategy and strategy.cluster_environment is not None:
                strategy.cluster_environment.validate_settings(strategy.num_processes, self.nodes)
        except (ValueError, TypeError, RuntimeError, ImportError, MisconfigurationException) as error:
            raise InputError(f"Lightning refuses {given}: {first_line(error)}. Change those options.") from error
        if type(strategy) not in (SingleDeviceStrategy, DDPStrategy) or spawns(strategy):
            raise InputError(
                f"`strategy={self.strategy!r}` is not supported, as each process needs the whole network and the whole "
                "command. Give ddp or ddp_find_unused_parameters_true."
            )
        unmanaged = isinstance(getattr(strategy, "cluster_environment", None), LightningEnvironment)
        if self.nodes > 1 and unmanaged and not {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
            raise InputError(
                f"`nodes={self.nodes}` needs the nodes to find each other. Start the command with torchrun or srun, "
                "or set MASTER_ADDR, MASTER_PORT and NODE_RANK on each."
            )
        return strategy
