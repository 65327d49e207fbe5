"""Models with hooks, pruned or computed weights, or other shapes than a classifier's: right, or refused by name."""

import copy

import networks
import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import skipless
from skipless.deploy.export import to_onnx
from skipless.deploy.structure import read_structure
from skipless.errors import first_line
from skipless.graph.cost import graph_cost
from skipless.graph.trace import trace
from skipless.nn.modes import relative_error

X = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def model(trained):
    return copy.deepcopy(trained)


@pytest.mark.parametrize(
    "change",
    [
        lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.spectral_norm,
    ],
    ids=["pruned", "weight-norm", "spectral-norm", "spectral-norm-hook"],
)
def test_computed_weights_convert_and_save(change, model, tmp_path):
    change(model.blocks[0].branch[0][0])
    expected, names = model.eval()(X), set(model.state_dict())
    skipless.save(model, tmp_path / "model.safetensors")
    for result in (skipless.convert(model, X), skipless.load(tmp_path / "model.safetensors")):
        assert relative_error(result(X), expected) < 1e-4
    assert set(model.state_dict()) == names and torch.equal(model(X), expected)


@pytest.mark.parametrize("path", ["", "stem", "blocks.1"])
def test_a_hook_on_a_container_is_saved_as_what_it_computes(path, model, tmp_path):
    model.get_submodule(path).register_forward_hook(lambda _, __, y: 2 * y)
    skipless.save(model, tmp_path / "model.safetensors", X)
    assert relative_error(skipless.load(tmp_path / "model.safetensors")(X), model(X)) < 1e-5


def test_a_hook_on_a_layer_is_refused_only_if_it_changes_the_outputs(model, tmp_path):
    model.fc.register_forward_hook(lambda *_: None)
    skipless.save(model, tmp_path / "watched.safetensors", X)
    model.blocks[0].branch[0][0].register_forward_pre_hook(lambda _, args: 2 * args[0])
    for use in (lambda: skipless.save(model, tmp_path / "doubled.safetensors", X), lambda: skipless.convert(model, X)):
        with pytest.raises(skipless.InputError, match=r"blocks\.0\.branch\.0\.0 has a forward hook that changes"):
            use()
    assert [path.name for path in tmp_path.iterdir()] == ["watched.safetensors"]


class TwoInputs(networks.Small):
    def forward(self, image, depth):
        return super().forward(image + depth)


def tied():
    model = networks.Small()
    model.blocks[0].branch[2][0].weight = model.blocks[0].branch[0][0].weight
    return model


def one_dimensional():
    return networks.Block(nn.Sequential(nn.Conv1d(3, 3, 3, padding=1), nn.ReLU(), nn.Conv1d(3, 3, 3, padding=1)))


@pytest.mark.parametrize(
    ("build", "example", "message"),
    [
        (TwoInputs, X, r"takes 2 inputs \(image, depth\)"),
        (tied, X, "share their weights"),
        (lambda: nn.Sequential(*[networks.basic(3, 3)] * 2), X, "runs more than once"),
        (one_dimensional, X[:, :, 0], "^(?!.*transformer).*Conv1d"),
        (networks.Small, X.long(), "one floating-point tensor"),
    ],
)
def test_what_is_not_handled_is_refused_by_name(build, example, message):
    with pytest.raises(skipless.InputError, match=message):
        skipless.convert(networks.randomised(build()), example)


def test_a_transposed_convolution_has_a_cost():
    model = nn.Sequential(nn.ConvTranspose2d(3, 5, 4, 2, 1)).eval()
    cost = graph_cost(trace(model, X[:1]))
    assert (cost.macs, cost.parameters) == (8 * 8 * 3 * 5 * 16, 3 * 5 * 16 + 5)
    assert read_structure(to_onnx(model, X[:1]).content).cost == cost


def test_another_librarys_error_is_cut_between_words():
    assert set(first_line("convolution " * 100).split()) == {"convolution", "…"}
