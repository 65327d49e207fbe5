"""A file's own layers without its skips: useless as a model, but it costs what a plain one of those layers would."""

import onnx_ir as ir
from onnx_ir.passes.common import IdentityEliminationPass

from skipless.deploy.editing import editable, replace_node, serialised
from skipless.deploy.structure import read_structure


def without_skips(content: bytes) -> bytes | None:
    """None if it has none that can be deleted."""
    model, branches = editable(content), read_structure(content).branches
    for node in list(model.graph):
        if (name := node.outputs[0].name) in branches:
            replace_node(node, ir.node("Identity", [node.inputs[branches[name]]]))
    return serialised(IdentityEliminationPass()(model).model) if branches else None
