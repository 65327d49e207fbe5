"""INT8, targets, Vela and the hand-over bundle."""

import json
import shutil
import sys
from pathlib import Path

import networks
import numpy as np
import onnx
import pytest
import torch
from conftest import NETWORKS
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import conv_bn, randomised
from test_bad_input import assert_refused
from torch import nn

from skipless.cli.app import main
from skipless.deploy import mending
from skipless.deploy.camera import with_camera_input
from skipless.deploy.export import to_onnx
from skipless.deploy.graphs import Graph
from skipless.deploy.interpreter import LiteSession
from skipless.deploy.npu import check_tflite
from skipless.deploy.quantise import best_quantised, quantised, quantised_for_timing
from skipless.deploy.runtime import Session
from skipless.deploy.structure import read_structure
from skipless.deploy.target import open_target
from skipless.deploy.tflite import to_tflite
from skipless.deploy.vela import compile_with_vela
from skipless.scores import accuracy
from skipless.zoo.cifar import CifarResNet

ETHOS = "ethos-u55-128"


def noise(count, *shape):
    return list(np.random.default_rng(0).standard_normal((count, 1, *shape), np.float32))


def exported(model, *shape):
    return to_onnx(randomised(model), torch.zeros(1, *shape)).content


def report_in(folder):
    return json.loads(Path(folder, "report.json").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def shipped(teacher, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped") / "run"
    words = ["distill", *teacher, "--data", "digits", "--budget", 1, "--epochs", 4, "--max-drop", 4, "--target", ETHOS]
    with pytest.raises(SystemExit) as stop:
        main([*map(str, words), "--out", str(folder)])
    assert stop.value.code == 0
    return folder


@pytest.fixture
def run(cli, shipped):
    return Path(shutil.copytree(shipped, "run"))


def test_an_ethos_target_delivers_what_it_reports(shipped, digits):
    report, (x, y) = report_in(shipped), digits[1]
    int8, lite = (shipped / "model.int8.onnx").read_bytes(), LiteSession((shipped / "model.tflite").read_bytes())
    answers = torch.tensor(np.concatenate([lite.decoded(lite.run(lite.encoded(each))) for each in x.numpy()[:, None]]))
    assert report["int8"]["result"]["accuracy"] == pytest.approx(accuracy(Session(int8).logits(x), y))
    assert accuracy(answers, y) == pytest.approx(report["int8"]["result"]["accuracy"], abs=0.6)
    assert report["int8"]["against_float"]["drop"] < 1 and report["int8"]["teacher"]["accuracy"] > 90
    assert (
        read_structure(int8).plain
        and read_structure(int8).cost == read_structure((shipped / "model.onnx").read_bytes()).cost
    )
    assert [entry.version for entry in onnx.load_from_string(int8).opset_import] == [13] and b"/tmp" not in int8
    again = compile_with_vela((shipped / "model.tflite").read_bytes(), open_target(ETHOS).vela, None)
    assert again.facts() == report["npu"]["result"]["best"]["least"] and again.cpu_operators == []
    assert b"ethos-u" in (shipped / "model_vela.tflite").read_bytes()


@pytest.mark.parametrize("layout", ["float-nchw", "uint8-nhwc"])
def test_the_bundle_reproduces_its_golden_outputs(cli, run, layout):
    assert cli("export", run, "--target", ETHOS, "--input", layout, "--out", "out").status == 0
    bundle, logits = json.loads(Path("out/handover/handover.json").read_text()), []
    assert bundle["classes"] == list("0123456789") and len(bundle["models"]) == 3
    for name, ends in bundle["models"].items():
        x, y = (np.load(Path("out/handover", ends[end]["golden"])) for end in ("input", "output"))
        content = Path("out", name).read_bytes()
        assert np.array_equal(LiteSession(content).run(x) if name.endswith("tflite") else Session(content).run(x)[0], y)
        assert (x.dtype == np.uint8) == (layout == "uint8-nhwc")
        logits.append((y.astype(float) - ends["output"].get("zero_point", 0)) * ends["output"].get("scale", 1))
    before = np.load(run / "handover/model.onnx.output.npy")
    np.testing.assert_allclose(logits[0], before, atol=1e-4)
    np.testing.assert_allclose(logits[1], logits[2], atol=0.05 * np.abs(before).max())
    assert np.corrcoef(logits[2][0], before[0])[0, 1] > 0.98
    assert report_in("out")["npu"]["result"]["best"]["chosen"]["cpu_operators"] == []
    assert_refused(cli("export", run, "--out", "out"), "exists, and was not changed")


@settings(max_examples=8)
@given(st.sampled_from([1, 3]), st.integers(0, 255), st.floats(0.1, 0.9))
def test_the_camera_input_is_exact_at_the_borders(channels, level, mean):
    conv, means, std = nn.Conv2d(channels, 2, 3, padding=1), [mean, 0.2, 0.6][:channels], [0.3, 0.2, 0.1][:channels]
    pixels = np.random.default_rng(level).integers(0, level + 1, (1, 5, 4, channels), np.uint8)
    x = (torch.tensor(pixels) / 255 - torch.tensor(means)) / torch.tensor(std)
    (y,) = Session(with_camera_input(exported(conv, channels, 5, 4), means, std)).run(pixels)
    np.testing.assert_allclose(y, conv(x.movedim(-1, 1)).detach(), atol=1e-4)


def pooled():
    layers = [conv_bn(3, 16, 7, 2), nn.ReLU6(), nn.MaxPool2d(3, 2, 1), conv_bn(16, 16, 3, 2, 16), nn.MaxPool2d(3, 2, 1)]
    return nn.Sequential(
        *layers,
        conv_bn(16, 8, 3, 1, 2, 2),
        nn.Hardswish(),
        nn.Sigmoid(),
        nn.AvgPool2d(2),
        nn.Flatten(),
        nn.Linear(32, 5),
    )


@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: CifarResNet(8), (3, 16, 16)),
        (networks.preactivated, (3, 9, 9)),
        (networks.Inline, (3, 8, 8)),
        (lambda: networks.Homely(10), (1, 8, 8)),
        (pooled, (3, 64, 64)),
    ],
)
def test_tflite_computes_what_the_int8_file_does_on_the_npu_alone(build, shape):
    inputs = noise(8, *shape)
    int8 = best_quantised(exported(build(), *shape), inputs).content
    assert check_tflite(to_tflite(int8), int8, inputs)["largest_difference_steps"] <= 5
    assert compile_with_vela(to_tflite(int8), open_target(ETHOS).vela, None).cpu_operators == []


@settings(max_examples=14)
@given(
    st.integers(5, 12),
    st.integers(5, 12),
    st.sampled_from([3, 5]),
    st.sampled_from([2, 3]),
    st.booleans(),
    st.booleans(),
)
def test_splitting_a_pool_changes_no_bit(height, width, kernel, stride, signed, followed):
    layers = [nn.Conv2d(2, 3, 1), nn.Identity() if signed else nn.ReLU(), nn.MaxPool2d(kernel, stride, kernel // 2)]
    layers += [nn.Conv2d(3, 4, 1)] * followed
    int8 = quantised(exported(nn.Sequential(*layers), 2, height, width), inputs := noise(1, 2, height, width))
    whole, split = (LiteSession(to_tflite(int8, each)) for each in (False, True))
    y = split.run(x := whole.encoded(inputs[0]))
    assert to_tflite(int8, True) != to_tflite(int8) and np.array_equal(whole.run(x), y)
    assert (
        np.abs(split.decoded(y).transpose(0, 3, 1, 2) - Session(int8).run(inputs[0])[0]).max()
        < 2.5 * split.output["quantization"][0]
    )


@settings(max_examples=10)
@given(st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]), st.booleans())
def test_equalising_changes_no_output(first, second, pool):
    middle = [nn.ReLU(), nn.MaxPool2d(2)] if pool else []
    model = nn.Sequential(conv_bn(4, 4, 3, 1, first), *middle, conv_bn(4, 8, 3, 1, second), networks.basic(8, 8))
    content, inputs = exported(model, 4, 6, 6), noise(4, 4, 6, 6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mending, "WEIGHT_LEVELS", 1e7)  # No rounding to speak of.
        equalised = mending.mended(content, inputs)
    kernels = [graph.value(graph.nodes[0].input[1]) for graph in map(Graph, (content, equalised))]
    assert not np.allclose(*kernels, rtol=0.01)
    np.testing.assert_allclose(Session(equalised).run(inputs[0])[0], Session(content).run(inputs[0])[0], atol=1e-5)


def test_uneven_channels_are_mended_by_default(trained, digits):
    model, (x, y) = networks.Small().eval(), digits[1]
    model.load_state_dict(trained.state_dict())
    for block in model.blocks:
        for parameter in block.branch[0][1].parameters():
            parameter.data[0] *= 300
        block.branch[2][0].weight.data[:, 0] /= 300
    content, inputs = to_onnx(model, x[:1]).content, list(digits[0][0][:256].numpy()[:, None])
    naive, best = (
        accuracy(Session(each).logits(x), y)
        for each in (quantised(content, inputs), best_quantised(content, inputs).content)
    )
    assert naive < 80 and best > accuracy(trained(x), y) - 1


def test_max_drop_holds_for_the_int8_file(cli, run):
    drop = report_in(run)["int8"]["comparison"]["drop"]
    report = report_in(run) | {"limits": {"budget": 1, "max_drop": drop - 0.01}}
    (run / "report.json").write_text(json.dumps(report))
    result = cli("export", run, "--int8")
    assert (
        result.status == 3
        and f"the INT8 file loses {drop:.2f} points against the teacher" in result.out.splitlines()[0]
    )
    assert cli("export", run, "--int8", "--max-drop", 4).status == 0


def test_files_stay_while_the_weights_do(cli, run, teacher):
    words, before = ["distill", *teacher, "--data", "digits", "--budget", 1, "--out", run, "--resume"], report_in(run)
    for command in (["export", run, "--opset", 17], words):
        cli(*command)
        assert (run / "model_vela.tflite").exists() and report_in(run)["npu"] == before["npu"]
    assert "no longer matches" in cli(*words, "--epochs", 20).err
    assert not [*run.rglob("*tflite*"), *run.rglob("*int8*")] and "int8" not in report_in(run)


def test_a_target_of_ones_own_names_what_does_not_fit(cli, run):
    Path("chip.yaml").write_text("opset: 12\noperators: [conv, Relu, Flatten, Gemm]\nchannel_step: 16\nsram_kib: 0.9\n")
    result, nodes = cli("export", run, "--target", "chip.yaml"), onnx.load(run / "model.onnx").graph.node
    target, (pool,) = report_in(run)["target"], [node.name for node in nodes if node.op_type == "GlobalAveragePool"]
    assert result.status == 3 and f"{pool} (GlobalAveragePool) is no operator" in result.out.splitlines()[0]
    assert (
        any("needs 1.0 KiB of the 0.9" in line for line in target["misfits"])
        and f"{nodes[0].name} (Conv) has 8 channels" in target["padded"]
    )
    assert onnx.load(run / "model.onnx").opset_import[0].version == 12 and not (run / "model.tflite").exists()
    assert [cli("export", run, "--target", name).status for name in ("rknn", "generic")] == [0, 0]


def test_too_little_sram_is_a_missed_limit(cli, run):
    Path("tiny.yaml").write_text(
        f"sram_kib: 0.1\nvela: {{accelerator: {ETHOS}, system_config: Ethos_U55_Deep_Embedded}}\n"
    )
    result = cli("export", run, "--target", "tiny.yaml")
    assert result.status == 3 and "KiB of SRAM, and tiny has 0.1" in result.out


def test_operators_left_on_the_cpu_are_read_from_vela():
    content = quantised_for_timing(exported(nn.Sequential(nn.Conv2d(3, 8, 1), nn.MaxPool2d(300, 1)), 3, 300, 300))
    (name,) = compile_with_vela(to_tflite(content), open_target(ETHOS).vela, None).cpu_operators
    assert "MaxPool" in name or "Passthrough" in name


@pytest.mark.parametrize(
    ("words", "phrase"),
    [
        ("--target ethos", "Choose among ethos-u55-128"),
        ("--target rknn --opset 20", "rknn takes opsets up to 19"),
        ("--int8 --opset 12", "needs opset 13"),
        ("--opset 21", "11 to 20"),
        ("--int8 --data nowhere", "nowhere does not exist"),
        ("--data digits", "Add --int8"),
        ("--target typo.yaml", "typo.yaml, line 3: ONNX has no operator Conv2d. Did you mean Conv?"),
        ("--target other.yaml", "Vela failed"),
    ],
)
def test_an_export_that_cannot_be_honoured_changes_nothing(cli, run, words, phrase):
    Path("typo.yaml").write_text("operators:\n  - Relu\n  - Conv2d\n")
    Path("other.yaml").write_text("vela: {accelerator: ethos-u99, system_config: none}")
    before = {path: path.read_bytes() for path in run.rglob("*.*") if path.name != ".lock"}
    assert_refused(cli("export", run, *words.split()), phrase)
    assert all(path.read_bytes() == content for path, content in before.items())


def test_int8_needs_images_and_ethos_the_extra(cli, teacher, monkeypatch):
    assert_refused(cli("distill", *teacher, "--int8"), "Add --data")
    monkeypatch.setitem(sys.modules, "ethosu", None)  # As if it were not installed.
    assert_refused(cli("distill", *teacher, "--data", "digits", "--target", ETHOS), "pip install 'skipless[npu]'")


def test_train_ships_too(cli):
    words = ["--model", f"{NETWORKS}:Small", "--data", "digits", "--method", "qarepvgg", "--epochs", 8, "--opset", 15]
    report = cli("train", *words, "--int8", "--json").json
    assert abs(report["int8"]["result"]["accuracy"] - report["result"]["accuracy"]) < 2
    assert onnx.load(Path(report["folder"], "model.int8.onnx")).opset_import[0].version == 15
