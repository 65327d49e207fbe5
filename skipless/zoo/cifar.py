"""The CIFAR ResNets of He et al. (2016), whose layer names fit Yerlan Idelbayev's published weights."""

from skipless.zoo.design import Design
from skipless.zoo.residual import ResNet


class CifarResNet(ResNet):
    def __init__(self, depth: int, num_classes: int = 10) -> None:
        super().__init__(Design(depth=depth), num_classes)
