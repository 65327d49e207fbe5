"""Keeping Lightning's choice of the best epoch among those whose network can be delivered."""

import math
from typing import Any

import torch


def reset_best_scores(trainer: Any) -> None:
    """Let any later score beat those so far. A network scores best before its skips or channels have gone."""
    for callback in trainer.callbacks:
        kinds = {kind.__name__ for kind in type(callback).__mro__}  # Each of Lightning's two packages has its own.
        if not kinds & {"ModelCheckpoint", "EarlyStopping"} or callback.monitor is None:
            continue
        worst = torch.tensor(math.inf if callback.mode == "min" else -math.inf)
        if "EarlyStopping" in kinds:
            callback.best_score, callback.wait_count = worst, 0
        elif callback.best_k_models:
            worst = worst.to(callback.best_model_score)
            callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)
            callback.best_model_score = callback.kth_value = worst
