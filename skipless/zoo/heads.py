"""Changing the classes that a network answers with."""

from torch import Tensor, nn

from skipless.errors import InputError
from skipless.graph.trace import check_runs, computed, layer, trace

Head = nn.Linear | nn.Conv2d


def count_outputs(model: nn.Module, example: Tensor) -> int:
    output = check_runs(model, _beside(model, example))
    if not isinstance(output, Tensor) or output.ndim != 2 or output.shape[1] < 2:
        raise InputError(
            f"{type(model).__name__} does not return one row of logits an image, over two or more classes, and "
            "only such a model can be fitted to labels. Use optimize, convert or distill without them."
        )
    return output.shape[1]


def find_head(model: nn.Module, example: Tensor) -> Head:
    heads = [
        module for module in map(layer, computed(trace(model, _beside(model, example)))) if isinstance(module, Head)
    ]
    if not heads or len(heads[-1].weight) != count_outputs(model, example):
        raise InputError(f"{type(model).__name__} does not end in a linear layer, so its classes cannot be changed.")
    return heads[-1]


def set_head(head: Head, weight: Tensor, bias: Tensor | None) -> None:
    head.weight = nn.Parameter(weight.detach().clone().view(len(weight), *head.weight.shape[1:]))
    head.bias = None if bias is None else nn.Parameter(bias.detach().clone())
    setattr(head, "out_features" if isinstance(head, nn.Linear) else "out_channels", len(weight))


def keep_outputs(head: Head, kept: list[int]) -> None:
    set_head(head, head.weight[kept], None if head.bias is None else head.bias[kept])


def reset_head(head: Head, classes: int) -> None:
    set_head(
        head,
        head.weight.new_empty(classes, head.weight[0].numel()),
        None if head.bias is None else head.bias.new_empty(classes),
    )
    head.reset_parameters()


def _beside(model: nn.Module, example: Tensor) -> Tensor:
    return example.to(next(model.parameters(), example).device)
