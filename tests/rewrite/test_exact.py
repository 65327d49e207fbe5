import copy

import networks
import pytest
import timm
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import Block, Excited, Padded, Paths, conv_bn, randomised
from timm.layers import BlurPool2d, Conv2dSame, DropPath
from torch import nn

import skipless
from skipless.graph.cost import graph_cost
from skipless.graph.skips import forks
from skipless.graph.trace import trace
from skipless.methods.combining import named
from skipless.methods.reparameterize import calibrate_batch_norm, reparameterize
from skipless.nn.folding import folded_copy
from skipless.nn.modes import relative_error
from skipless.nn.nonlinearities import Gate
from skipless.rewrite.block_graph import extract_blocks
from skipless.zoo.cifar import CifarResNet


def assert_converts(model, shape):
    x = torch.randn(2, *shape) * 3
    plain = skipless.convert(model, torch.zeros(1, *shape), keep_gates=True)
    assert not forks(trace(plain, x, leaves=(Gate,)))
    with torch.no_grad():
        assert relative_error(plain(x), model(x)) < 1e-4
    return plain


@st.composite
def blocks(draw):
    inputs, stride, hidden = draw(st.integers(2, 7)), draw(st.sampled_from([1, 2])), draw(st.sampled_from([2, 4, 6]))
    kind = draw(st.sampled_from(["identity", "projection", "zero-padding", "pooled projection"]))
    outputs, stride = (inputs, 1) if kind == "identity" else (inputs + draw(st.integers(0, 5)), stride)
    pooled = kind == "pooled projection"
    dilation = 1 if pooled else draw(st.sampled_from([1, 2]))
    if draw(st.booleans()):
        layers = [
            conv_bn(inputs, hidden, draw(st.sampled_from([3, 5])), stride),
            conv_bn(hidden, outputs, dilation=dilation),
        ]
    else:
        early = stride if not pooled and draw(st.booleans()) else 1
        middle = draw(st.sampled_from([hidden, 8]))
        layers = [
            conv_bn(inputs, hidden, 1, early),
            conv_bn(hidden, middle, 3, stride // early, draw(st.sampled_from([1, 2])), dilation),
            conv_bn(middle, outputs, 1),
        ]
    shortcut = {
        "identity": None,
        "projection": conv_bn(inputs, outputs, 1, stride),
        "zero-padding": Padded(outputs - inputs, stride),
        "pooled projection": nn.Sequential(nn.AvgPool2d(stride), conv_bn(inputs, outputs, 1)),
    }[kind]
    branch = nn.Sequential(*[part for layer in layers for part in (layer, nn.ReLU())][:-1])
    before = nn.ReLU() if draw(st.booleans()) else nn.Identity()
    size = [draw(st.integers(2, 5)) * 2 - (0 if pooled else draw(st.integers(0, 1))) for _ in range(2)]
    model = nn.Sequential(before, Block(branch, shortcut, final_relu=draw(st.booleans())))
    return randomised(model, draw(st.integers(0, 999))), (inputs, *size)


@given(blocks())
def test_generated_blocks_convert_exactly(case):
    assert_converts(*case)


class Spelt(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Scaled(nn.Module):
    def __init__(self, *shape):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.scale * x


ACTIVATIONS = [nn.ReLU, nn.ReLU6, lambda: nn.LeakyReLU(0.2), nn.SiLU, nn.GELU, nn.Hardswish, nn.PReLU]
ACTIVATIONS += [lambda: Spelt(lambda x: x * x.sigmoid()), lambda: Spelt(lambda x: x * nn.functional.relu6(x + 3) / 6)]


@st.composite
def paths(draw, inputs, outputs, stride, depth):
    """Layers of every kind, and blocks within them."""
    layers, width, count = [], inputs, draw(st.integers(1, 3))
    striding = draw(st.integers(0, count - 1))
    for number in range(count):
        step, wide = (
            stride if number == striding else 1,
            outputs if number == count - 1 else draw(st.integers(1, 4)) * 2,
        )
        groups = draw(st.sampled_from([count for count in (1, 2, width) if width % count == wide % count == 0]))
        kernel, activation = draw(st.sampled_from([1, 3, 5])), draw(st.sampled_from(ACTIVATIONS))()
        kind = draw(st.sampled_from(["conv", "conv", "same", "reflect", "blur", "pool", "max", "block"][: 7 + depth]))
        conv = conv_bn(width, wide, kernel, step, groups, draw(st.sampled_from([1, 2])))
        if kind == "same":
            conv[0] = Conv2dSame(width, wide, kernel + 1, step, groups=groups)
        elif kind == "reflect":
            conv[0] = nn.Conv2d(width, wide, 3, step, 1, padding_mode="reflect")
        elif kind == "block":
            conv = draw(any_blocks(width, wide, step, depth - 1))
        elif kind != "conv":
            pools = {
                "blur": BlurPool2d(wide, 3, step),
                "pool": nn.AvgPool2d(3, step, 1),
                "max": nn.MaxPool2d(3, step, 1),
            }
            conv = nn.Sequential(conv_bn(width, wide, kernel, 1, groups), pools[kind])
        order = draw(st.sampled_from(["after", "before", "norm last", "none"]))
        layers += {
            "after": [conv, activation],
            "before": [nn.BatchNorm2d(width), activation, conv],
            "norm last": [conv, activation, nn.BatchNorm2d(wide)],
            "none": [conv],
        }[order]
        extras = [nn.Identity(), nn.Identity(), Scaled(), Scaled(wide, 1, 1), DropPath(0.5), Excited(wide)]
        layers.append(draw(st.sampled_from(extras)))
        width = wide
    return nn.Sequential(*layers)


@st.composite
def any_blocks(draw, inputs, outputs, stride, depth):
    join = draw(st.sampled_from(["add", "cat"] if outputs > inputs else ["add"]))
    kept = outputs if join == "add" else inputs
    resampling = [nn.AvgPool2d(stride, ceil_mode=True), BlurPool2d(inputs, 3, stride), Padded(0, stride)]
    mixing = [conv_bn(inputs, kept, 1), *([Padded(kept - inputs, 1)] if kept >= inputs else [])]
    shortcut = nn.Sequential(draw(st.sampled_from(resampling)), draw(st.sampled_from(mixing)))
    shortcut = nn.Identity() if (kept, stride) == (inputs, 1) and draw(st.booleans()) else shortcut
    made = outputs if join == "add" else outputs - inputs
    branches = [draw(paths(inputs, made, stride, depth)) for _ in range(draw(st.integers(1, 2)))]
    branch = branches[0] if len(branches) == 1 else Paths("add", *branches)
    return nn.Sequential(Paths(join, shortcut, branch), draw(st.sampled_from([nn.Identity, *ACTIVATIONS]))())


@settings(max_examples=60)
@given(st.data(), st.sampled_from([2, 4]), st.sampled_from([2, 4, 6]), st.integers(1, 2), st.integers(0, 1))
def test_blocks_of_every_kind_convert_exactly(data, inputs, outputs, stride, depth):
    torch.manual_seed(data.draw(st.integers(0, 999)))
    before = data.draw(st.sampled_from([nn.Identity, nn.ReLU, nn.ReLU6]))()
    model = randomised(nn.Sequential(before, data.draw(any_blocks(inputs, outputs, stride, depth))))
    assert_converts(model, (inputs, data.draw(st.integers(5, 9)), data.draw(st.integers(5, 9))))


def test_a_pooled_shortcut_on_an_odd_map_is_still_a_shortcut():
    model = randomised(timm.create_model("resnet10t"))
    assert_converts(model, (3, 44, 44))
    assert extract_blocks(model, torch.zeros(1, 3, 44, 44)).block("layer2.0").shortcut.pooled


def test_an_unknown_function_after_the_add_stays_outside_the_block():
    block = Block(networks.basic(3, 3).branch, final_relu=False)
    assert_converts(randomised(nn.Sequential(block, Spelt(lambda x: x.clamp(0, 1)))), (3, 6, 6))


def test_values_far_above_six_pass_relu6():
    model, x = randomised(networks.inverted(4, 4)), 1e4 * torch.randn(2, 4, 6, 6)
    assert relative_error(skipless.convert(model, torch.zeros(1, 4, 6, 6))(x), model(x)) < 1e-5


@pytest.mark.journey
@pytest.mark.parametrize("name", ["resnet10t", "resnetv2_18", "ghostnet_050"])
def test_the_shape_of_the_result_does_not_depend_on_the_weights(name):
    models = timm.create_model(name).eval(), randomised(timm.create_model(name))
    fresh, used = (skipless.convert(model, torch.zeros(1, 3, 32, 32), keep_gates=True) for model in models)
    fresh.load_state_dict(used.state_dict())


@given(blocks(), st.sampled_from(["kd", "dirac", "repvgg", "qarepvgg"]))
def test_every_training_form_starts_and_folds_without_a_change(case, name):
    model, shape = case
    x = torch.randn(4, *shape)
    plain = skipless.convert(model, x)
    reparameterize(plain, named(name, {}).reparameterize_conv, warm=True)
    calibrate_batch_norm(plain.eval(), [x])
    assert any(isinstance(module, nn.BatchNorm2d) for module in plain.modules())
    assert relative_error(plain(x), model(x)) < 1e-4
    assert relative_error(folded_copy(plain)(x), model(x)) < 1e-4


@given(blocks(), st.sampled_from(["block", "channel"]), st.sampled_from([0.1, 0.4, 1.0]))
def test_a_fading_block_starts_as_the_residual_one_and_folds_at_any_alpha(case, per, progress):
    model, shape = case
    x, method = torch.randn(4, *shape), named("published-phase-out", {"per": per})
    student = method.prepare(model, [x])
    assert relative_error(student(x), model(x)) < 1e-4
    method.step(progress)
    assert relative_error(folded_copy(student)(x), student(x)) < 1e-4
    assert len(skipless.find_skips(folded_copy(student), x)) == (progress < 1)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    "build",
    [
        networks.Inline,
        networks.statements,
        networks.preactivated,
        lambda: CifarResNet(32),
        torchvision.models.resnet18,
        torchvision.models.resnext50_32x4d,
        lambda: timm.create_model("resnet26d", drop_path_rate=0.1),
        lambda: timm.create_model("resnet18", features_only=True, out_indices=(4,)),
        lambda: timm.create_model("resnetv2_18"),
        lambda: timm.create_model("mobilenetv2_035", features_only=True),
        lambda: timm.create_model("tf_efficientnet_lite0"),
        lambda: timm.create_model("resnetblur18"),
        lambda: timm.create_model("regnety_002"),
        lambda: timm.create_model("dla46_c"),
        lambda: timm.create_model("ese_vovnet19b_slim"),
        lambda: torchvision.models.DenseNet(4, (2, 3), 8),
        torchvision.models.shufflenet_v2_x0_5,
        torchvision.models.mobilenet_v3_small,
    ],
)
def test_whole_networks_convert_exactly(build):
    assert_converts(randomised(build()), (3, 64, 64))


@pytest.mark.journey
def test_resnet50_costs_under_four_times_and_keeps_its_class():
    model, example = randomised(timm.create_model("resnet50")), torch.zeros(1, 3, 64, 64)
    plain = assert_converts(model, (3, 64, 64))
    assert graph_cost(trace(plain, example)).macs < 4 * graph_cost(trace(model, example)).macs
    assert type(plain) is type(model) and isinstance(plain.bn1, nn.BatchNorm2d)
    assert len(skipless.find_skips(model, example)) == 16


def test_plain_weights_do_not_load_into_the_residual_class():
    plain = skipless.convert(randomised(networks.Small()), torch.zeros(1, 3, 8, 8))
    with pytest.raises(RuntimeError, match="Missing key"):
        networks.Small().load_state_dict(plain.state_dict())


def shared_weights():
    block = networks.basic(3, 3)
    return nn.Sequential(block, block)


def tied_weights():
    model = nn.Sequential(networks.basic(3, 3), networks.basic(3, 3))
    model[1].branch[0][0].weight = model[0].branch[0][0].weight
    return model


def u_net():
    inner = nn.Sequential(conv_bn(3, 3, stride=2), nn.ReLU(), nn.Upsample(scale_factor=2))
    return nn.Sequential(Paths("cat", nn.Identity(), inner))


def uneven_pool():
    return nn.Sequential(Block(nn.Sequential(conv_bn(3, 3), nn.ReLU(), nn.AvgPool2d(3, 1, 1, count_include_pad=False))))


def not_a_number():
    model = networks.Small()
    model.fc.weight.data[0, 0] = float("nan")
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (networks.skip_free, "no skip"),
        (networks.Moody, "control flow depends on the values"),
        (lambda: networks.Small(block=networks.group_normalised), r"blocks\.0 has no exact.*GroupNorm.*needs images"),
        (lambda: networks.Small(block=lambda *sizes: networks.inverted(*sizes, activation=nn.Mish)), "Mish"),
        (lambda: timm.create_model("test_vit", img_size=32), r"blocks\.0.*transformer"),
        (lambda: torchvision.models.VisionTransformer(32, 16, 1, 2, 8, 8), "transformer"),
        (u_net, r"long skip across 0\.paths\.1\.2"),
        (shared_weights, "more than once"),
        (tied_weights, r"0\.branch\.0\.0 and 1\.branch\.0\.0 share"),
        (uneven_pool, "Cannot make 0 plain"),
        (not_a_number, r"NaN.*fc\.weight"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(build, message):
    model = randomised(build()).train()
    before = copy.deepcopy(model)
    with pytest.raises(skipless.InputError, match=message):
        skipless.convert(model, torch.zeros(1, 3, 32, 32))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0, equal_nan=True)
    assert repr(model) == repr(before) and all(module.training for module in model.modules())


def test_gates_that_stay_are_named_and_survive_saving(tmp_path):
    model, x = randomised(networks.gates()), torch.randn(2, 3, 8, 8)
    with pytest.warns(UserWarning, match=r"skip-free, 3 gates left \(blocks\.0\.branch\.3"):
        result = skipless.convert(model, x)
    skipless.save(result, tmp_path / "model.safetensors")
    assert relative_error(skipless.load(tmp_path)(x), model(x)) < 1e-4


def test_outputs_keep_their_structure():
    class Features(networks.Small):
        def forward(self, x):
            early = self.blocks[0](self.stem(x))
            return {"early": early, "late": (self.blocks[2](self.blocks[1](early)), early.mean())}

    model, x = randomised(Features()), torch.randn(64, 3, 8, 8)
    exact, narrowed = (skipless.convert(model, x, *more)(x) for more in ((), (x, 1.5)))
    assert list(exact) == list(narrowed) == ["early", "late"] and isinstance(narrowed["late"], tuple)
    assert relative_error(exact, model(x)) < 1e-4 and 1e-4 < relative_error(narrowed, model(x)) < 0.26
