"""What a command that trains sets up first, and puts back afterwards."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from skipless.config import Config
from skipless.training.cluster import Cluster
from skipless.training.hardware import best_device, using_device
from skipless.training.run_folder import check_out


@contextmanager
def session(config: Config) -> Iterator[Cluster]:
    """On the chosen device and seeded. The caller's random numbers go on as if it had not run."""
    with using_device(config.devices.device):
        cluster = Cluster(config.devices, config.output.logger == "tensorboard")
        if cluster.leads:
            check_out(config)
        with torch.random.fork_rng([best_device()] if best_device().type == "cuda" else []), torch.enable_grad():
            torch.manual_seed(config.train.seed)
            yield cluster
