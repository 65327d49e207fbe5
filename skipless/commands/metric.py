"""The user's own score of a model."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from skipless.errors import InputError, first_line
from skipless.importers.files import Runtime
from skipless.zoo.models import Classifier
from skipless.zoo.names import named_callable


class Metric:
    def __init__(self, given: str | Callable[..., Any], model: Classifier) -> None:
        self.function = named_callable(given, "`metric` is file.py:function") if isinstance(given, str) else given
        self.name, self.model = given if isinstance(given, str) else getattr(given, "__name__", "the metric"), model

    def __call__(self, run: Runtime) -> float:
        """In points, for the file that `run` runs."""
        interface = self.model.interface
        shape = interface.input_shape if interface else (1, *self.model.preprocessing.shape)

        def predict(x: np.ndarray) -> list[np.ndarray]:
            if (given := torch.tensor(np.asarray(x, np.float32))).shape not in (shape, shape[1:]):
                raise ValueError(f"predict takes an array of shape {shape}, not {tuple(given.shape)}")
            return run((interface.planar(given.view(shape)) if interface else given.view(shape)).contiguous().numpy())

        try:
            score = float(self.function(predict))
        except Exception as error:
            raise InputError(
                f"{self.name} failed with {type(error).__name__}: {first_line(error)}. It must take `predict` and "
                "return one number."
            ) from error
        if not math.isfinite(score):
            raise InputError(f"{self.name} returned {score}. It must return a score in points, higher being better.")
        return score
