"""Writes the table in docs/support.md: `python recipes/support.py > table.md`. Name models to try only those."""

import sys

import torch
from torch import nn

import skipless
from skipless.config import ModelConfig
from skipless.deploy.export import to_onnx
from skipless.deploy.runtime import Session
from skipless.deploy.structure import read_structure
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.nn.modes import relative_error
from skipless.rewrite.block_graph import extract_blocks
from skipless.rewrite.exact import NotExact, exact_network
from skipless.zoo.models import open_model

FAMILIES = {
    "ResNet": "resnet18 resnet50 torchvision:resnet34 resnet10t resnet14t resnet18d resnet26d",
    "Anti-aliased ResNet": "resnetblur18 resnetaa34d",
    "Pre-activation ResNet": "resnetv2_18 resnetv2_18d resnetv2_50d_gn",
    "ResNeXt": "torchvision:resnext50_32x4d resnext26ts",
    "Res2Net": "res2net50_26w_4s",
    "SE and ECA ResNet": "seresnet18 legacy_seresnet18 seresnext26d_32x4d ecaresnet26t",
    "TResNet": "tresnet_m",
    "Normaliser-free": "nf_resnet26 nf_regnet_b0",
    "RegNet": "regnetx_002 regnety_002 torchvision:regnet_x_400mf torchvision:regnet_y_400mf",
    "MobileNetV2": "mobilenetv2_050 mobilenetv2_100 torchvision:mobilenet_v2",
    "MobileNetV3": "mobilenetv3_small_100 tf_mobilenetv3_small_minimal_100 torchvision:mobilenet_v3_large",
    "MobileNetV4": "mobilenetv4_conv_small",
    "MnasNet, FBNet": "mnasnet_100 torchvision:mnasnet0_5 fbnetc_100 spnasnet_100",
    "EfficientNet": "efficientnet_b0 efficientnet_lite0 efficientnet_es tf_efficientnet_lite0 tf_efficientnetv2_b0",
    "MixNet, ReXNet": "mixnet_s rexnet_100",
    "GhostNet": "ghostnet_100",
    "ShuffleNet": "torchvision:shufflenet_v2_x1_0",
    "SqueezeNet": "torchvision:squeezenet1_1",
    "DenseNet": "densenet121",
    "Darknet, CSP": "darknet17 cs3darknet_s cspdarknet53",
    "DLA": "dla46_c",
    "VoVNet": "ese_vovnet19b_slim_dw",
    "GENet": "gernet_s",
    "Xception": "legacy_xception",
    "RepVGG, MobileOne": "repvgg_a0 mobileone_s0",
    "ConvNeXt": "convnext_atto convnextv2_atto torchvision:convnext_tiny",
    "Split attention": "resnest14d skresnet18",
    "Inception": "inception_v3",
    "HRNet": "hrnet_w18_small",
    "Transformers": "vit_tiny_patch16_224 mobilevit_xxs",
}


def randomise(model: nn.Module, x: torch.Tensor) -> None:
    """Many blocks start at zero, and would convert exactly whatever was done to them."""
    for name, parameter in model.named_parameters():
        if parameter.squeeze().ndim <= 1:
            nn.init.uniform_(parameter, *((-0.2, 0.2) if name.endswith("bias") else (0.3, 0.7)))
    torch.optim.swa_utils.update_bn([x], model)


@torch.no_grad()
def cells(name: str) -> list[str]:
    torch.manual_seed(0)
    classifier = open_model(ModelConfig(name), None, pretrained=False)
    model, images = classifier.model, torch.randn(5, *classifier.preprocessing.shape)
    randomise(model, images[1:])
    x, skips = images[:1], ""
    try:
        skips = str(len(skipless.find_skips(model, x)))
        block_graph = extract_blocks(model, x)
        plain = exact_network(block_graph)
    except NotExact as error:
        return [skips, "warm start", "", "", "", str(error).partition(": ")[2]]
    except skipless.InputError as error:
        return [skips, "refused", "", "", "", str(error).partition(". ")[0] + "."]
    content = to_onnx(plain, x).content
    error = relative_error(Session(content).logits(x), model(x))
    cost = graph_cost(trace(plain, x)).macs / block_graph.cost.macs
    forks, gates = len(read_structure(content).forks), f"{len(block_graph.gates)} gates" if block_graph.gates else ""
    return [skips, "exact", f"{cost:.2f}×", f"{error:.0e}", str(forks), gates]


def main(wanted: list[str]) -> None:
    print("| Family | Model | Skips | Conversion | MACs | Error | Forks left | |\n|---|---|--:|---|--:|--:|--:|---|")
    listed = {name: family for family, names in FAMILIES.items() for name in names.split()}
    for name in wanted or listed:
        print("|", " | ".join([listed.get(name, ""), f"`{name}`", *cells(name)]), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
