"""Small residual networks, written the ways that people write them."""

import torch
from torch import nn
from torch.nn import functional as F


def conv_bn(inputs, outputs, kernel=3, stride=1, groups=1, dilation=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


def randomised(model, seed=0):
    """With fresh BatchNorm a block may output nothing, and an equivalence test on it would prove nothing."""
    torch.manual_seed(seed)
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.weight.data.uniform_(0.4, 1.0)
            norm.bias.data.normal_(0, 0.2)
            norm.running_mean.normal_(0, 0.2)
            norm.running_var.uniform_(0.7, 1.5)
    return model.eval()


class Padded(nn.Module):
    def __init__(self, extra, stride):
        super().__init__()
        self.extra, self.stride = extra, stride

    def forward(self, x):
        return F.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, self.extra // 2, (self.extra + 1) // 2))


class Block(nn.Module):
    def __init__(self, branch, shortcut=None, final_relu=True):
        super().__init__()
        self.branch, self.shortcut, self.final_relu = branch, shortcut or nn.Identity(), final_relu

    def forward(self, x):
        out = self.branch(x)
        out += self.shortcut(x)
        return F.relu(out) if self.final_relu else out


def basic(inputs, outputs, stride=1):
    branch = nn.Sequential(conv_bn(inputs, outputs, 3, stride), nn.ReLU(inplace=True), conv_bn(outputs, outputs))
    return Block(branch, conv_bn(inputs, outputs, 1, stride) if (inputs, stride) != (outputs, 1) else None)


def bottleneck(inputs, outputs, stride=1):
    width = outputs // 4
    layers = (
        conv_bn(inputs, width, 1),
        nn.ReLU(),
        conv_bn(width, width, 3, stride),
        nn.ReLU(),
        conv_bn(width, outputs, 1),
    )
    return Block(
        nn.Sequential(*layers), conv_bn(inputs, outputs, 1, stride) if (inputs, stride) != (outputs, 1) else None
    )


class Excited(nn.Module):
    """Squeeze-and-excitation, as its authors wrote it."""

    def __init__(self, channels):
        super().__init__()
        self.fc = nn.Sequential(nn.Linear(channels, 2), nn.ReLU(), nn.Linear(2, channels), nn.Sigmoid())

    def forward(self, x):
        images, channels, _, _ = x.size()
        return x * self.fc(x.mean((2, 3))).view(images, channels, 1, 1).expand_as(x)


def gated(inputs, outputs, stride=1):
    block = basic(inputs, outputs, stride)
    block.branch.append(Excited(outputs))
    return block


def inverted(inputs, outputs, stride=1, activation=nn.ReLU6, gate=False, expansion=4):
    wide = expansion * inputs
    layers = [conv_bn(inputs, wide, 1), activation(), conv_bn(wide, wide, 3, stride, wide), activation()]
    branch = nn.Sequential(*layers, *[Excited(wide)] * gate, conv_bn(wide, outputs, 1))
    return Block(branch, final_relu=False) if (inputs, stride) == (outputs, 1) else branch


def group_normalised(inputs, outputs, stride=1):
    block = basic(inputs, outputs, stride)
    block.branch[0][1] = nn.GroupNorm(2, outputs)
    return block


class Paths(nn.Module):
    def __init__(self, join, *paths):
        super().__init__()
        self.join, self.paths = join, nn.ModuleList(paths)

    def forward(self, x):
        outputs = [path(x) for path in self.paths]
        return torch.cat(outputs, 1) if self.join == "cat" else sum(outputs[1:], outputs[0])


class Small(nn.Module):
    def __init__(self, num_classes=10, block=basic, width=8, channels=3, depth=1):
        super().__init__()
        self.stem = nn.Sequential(conv_bn(channels, width), nn.ReLU())
        later = [block(2 * width, 2 * width) for _ in range(depth)]
        self.blocks = nn.Sequential(block(width, width), block(width, 2 * width, 2), *later)
        self.fc = nn.Linear(2 * width, num_classes)

    def forward(self, x):
        x = self.blocks(self.stem(x))
        return self.fc(F.avg_pool2d(x, x.size()[2:]).view(x.size(0), -1))


class Inline(nn.Module):
    """The ResNet-9 style: adds in the top-level forward, after the activation, with pooling between."""

    def __init__(self):
        super().__init__()
        self.stem, self.middle = (nn.Sequential(conv_bn(inputs, 8), nn.ReLU()) for inputs in (3, 8))
        self.res1, self.res2 = (nn.Sequential(conv_bn(8, 8), nn.ReLU(), conv_bn(8, 8), nn.ReLU()) for _ in range(2))
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(8, 10))

    def forward(self, x, features=False):
        x = self.stem(x)
        x = F.max_pool2d(self.middle(self.res1(x) + x), 2)
        x = torch.add(x, self.res2(x))
        return x if features else self.head(x)


class Statements(nn.Module):
    """Branches on shapes, adds in place without assigning, and pools inside the block's own module."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.one, self.two, self.match = (
            conv_bn(inputs, outputs),
            conv_bn(outputs, outputs),
            conv_bn(inputs, outputs, 1),
        )

    def forward(self, x):
        out = self.two(self.one(x).relu())
        if out.shape != x.shape:
            x = self.match(x)
        out.add_(x)
        F.relu(out, inplace=True)
        return F.max_pool2d(out, 2)


def statements():
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(12, 10))
    return nn.Sequential(conv_bn(3, 8), nn.ReLU(), Statements(8, 8), Statements(8, 12), *head)


def preactivated():
    def block():
        layers = [
            layer for _ in range(2) for layer in (nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding="same"))
        ]
        return Block(nn.Sequential(*layers), final_relu=False)

    return nn.Sequential(
        nn.Conv2d(3, 8, 3), block(), block(), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10)
    )


def bottlenecks():
    return Small(block=bottleneck, width=16)


def skip_free():
    return nn.Sequential(conv_bn(3, 8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 10))


class Moody(Small):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def without_norm():
    model = Small()
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.BatchNorm2d):
            model.set_submodule(name, nn.Identity())
    return model


class Homely(nn.Module):
    """One grey channel, an in-place ReLU outside each block, and a `view` of a whole feature map."""

    def __init__(self, num_classes):
        super().__init__()

        def block():
            return Block(basic(8, 8).branch, final_relu=False), nn.ReLU(inplace=True)

        self.body = nn.Sequential(conv_bn(1, 8), nn.ReLU(), *block(), nn.MaxPool2d(2), *block())
        self.fc = nn.Linear(8 * 4 * 4, num_classes)

    def forward(self, x):
        return self.fc(self.body(x).view(x.shape[0], -1))


def gates(num_classes=10):
    return Small(num_classes, gated)
