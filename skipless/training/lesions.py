"""The lesion study (Veit et al., 2016): what a trained network scores without each block, and without each skip."""

from typing import Any

import torch
from torch import Tensor

from skipless.data.images import Images
from skipless.graph.anatomy import Anatomy
from skipless.graph.trace import computed, output_of, section, sources
from skipless.nn.joints import applied
from skipless.nn.modes import watching
from skipless.nn.precision import quickly
from skipless.scores import accuracy
from skipless.training.console import progress_bar
from skipless.training.hardware import outputs_of


@torch.no_grad()
def lesion_study(anatomy: Anatomy, images: Images) -> dict[str, Any]:
    """Accuracy or, without labels, agreement with the whole network. A deleted block leaves its shortcut."""
    graph, start = anatomy.graph, next(computed(anatomy.graph))
    paths = [path for path in anatomy.nodes if anatomy.block(path).shortcut.matrix.any()]
    whole = section(graph, [start], ([sources(anatomy.nodes[path])[0] for path in paths], output_of(graph)))
    tails = [section(graph, [anatomy.nodes[path]], output_of(graph)) for path in paths]

    def answers(x: Tensor) -> Tensor:
        with quickly(anatomy.device):
            inputs, output = whole(x.to(anatomy.device))
            outputs = [output]
            for block, maps, tail in zip(map(anatomy.block, paths), inputs, tails, strict=True):
                branch: list[Tensor] = []
                with watching(block.convs[-1:], lambda _, __, y, seen=branch: seen.append(y)):  # type: ignore[misc]
                    block(maps)
                outputs += [tail(applied(block.joints[-1], y.clone())) for y in (block.shortcut(maps), branch[0])]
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
