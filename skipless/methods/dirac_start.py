"""The published start of Residual Distillation: the teacher's layers without shortcuts, with new Dirac weights."""

from torch import nn

from skipless.graph.anatomy import Anatomy
from skipless.nn.blocks import DiracConv2d, PlainBlock


def dirac_student(anatomy: Anatomy) -> nn.Module:
    student = anatomy.with_blocks({})
    for module in student.modules():
        if hasattr(module, "reset_parameters"):
            module.reset_parameters()  # type: ignore[operator]
    for path in anatomy.nodes:
        block = anatomy.block(path)
        norms = [nn.BatchNorm2d(conv.out_channels).to(conv.weight) for conv in block.convs]
        student.set_submodule(path, PlainBlock.of(map(DiracConv2d, block.convs), block.final_relu, norms))
    return student.eval()
