"""The lesion study (Veit et al., 2016): what a trained network scores without each block, and without each skip."""

from typing import Any

import torch
from torch import Tensor

from skipless.data.images import Images
from skipless.graph.trace import computed, output_of, section, sources
from skipless.nn.modes import forward_hooks
from skipless.nn.nonlinearities import activate
from skipless.nn.precision import autocast_bfloat16
from skipless.progress import progress_bar
from skipless.rewrite.block_graph import BlockGraph
from skipless.tasks import accuracy
from skipless.training.hardware import outputs_of


@torch.no_grad()
def lesion_study(block_graph: BlockGraph, images: Images) -> dict[str, Any]:
    """Accuracy or, without labels, agreement with the whole network. A deleted block leaves its shortcut."""
    graph, start = block_graph.graph, next(computed(block_graph.graph))
    paths = [path for path in block_graph.nodes if block_graph.block(path).shortcut.matrix.any()]
    whole = section(graph, [start], ([sources(block_graph.nodes[path])[0] for path in paths], output_of(graph)))
    tails = [section(graph, [block_graph.nodes[path]], output_of(graph)) for path in paths]

    def answers(x: Tensor) -> Tensor:
        with autocast_bfloat16(block_graph.device):
            inputs, output = whole(x.to(block_graph.device))
            outputs = [output]
            for block, maps, tail in zip(map(block_graph.block, paths), inputs, tails, strict=True):
                branch: list[Tensor] = []
                with forward_hooks(block.convs[-1:], lambda _, __, y, seen=branch: seen.append(y)):  # type: ignore[misc]
                    block(maps)
                outputs += [
                    tail(activate(block.nonlinearities[-1], y.clone())) for y in (block.shortcut(maps), branch[0])
                ]
        done.append(len(x))
        show(sum(done) / len(images))
        return torch.stack(outputs, 1).float().cpu()

    done: list[int] = []
    with progress_bar("Lesion study") as show:
        (logits,), labels = outputs_of([answers], images)
    wanted = logits[:, 0].argmax(1) if labels is None else labels
    intact, *scores = (accuracy(each, wanted) for each in logits.unbind(1))
    return {
        "measure": "agreement" if labels is None else "accuracy",
        "images": len(logits),
        "classes": logits.shape[2],
        "whole": intact,
        "blocks": {path: {"deleted": scores[2 * n], "cut": scores[2 * n + 1]} for n, path in enumerate(paths)},
    }
