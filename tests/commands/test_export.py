"""INT8, targets, Vela and the hand-over bundle."""

import json
import re
import shutil
import sys
from pathlib import Path

import networks
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from conftest import NETWORKS, linked
from helpers import ETHOS, assert_refused, exported, noise
from hypothesis import given, settings
from hypothesis import strategies as st
from networks import conv_bn
from torch import nn

import skipless
from skipless.cli.app import main
from skipless.deploy import equalize
from skipless.deploy.calibration import calibrate
from skipless.deploy.camera import with_camera_input
from skipless.deploy.export import to_onnx
from skipless.deploy.graphs import Graph
from skipless.deploy.interpreter import LiteSession
from skipless.deploy.qdq import scale_owners
from skipless.deploy.quantise import best_quantised, quantised, quantised_for_timing
from skipless.deploy.runtime import Session
from skipless.deploy.structure import read_structure
from skipless.deploy.substitutes import with_int8_operators
from skipless.deploy.tflite import to_tflite
from skipless.files import locked
from skipless.targets.target import open_target
from skipless.targets.vela import compile_with_vela
from skipless.tasks import accuracy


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


@pytest.mark.quick_cases(1)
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


def test_tflite_micro_gives_the_firmwares_test_output_within_the_stated_arena(shipped):
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    firmware = shipped / "handover/firmware"
    stated = dict(re.findall(r"#define MODEL_(\w+) (.*)", (firmware / "model.h").read_text()))
    micro = runtime.Interpreter.from_file(str(shipped / "model.tflite"), arena_size=int(stated["MICRO_ARENA_BYTES"]))
    details = micro.get_input_details(0)
    micro.set_input(np.fromfile(firmware / "input.bin", np.int8).reshape(details["shape"]), 0)
    micro.invoke()
    assert micro.get_output(0).tobytes() == (firmware / "output.bin").read_bytes()
    assert np.float32(stated["INPUT_SCALE"].rstrip("f")) == details["quantization_parameters"]["scales"][0]
    assert int(stated["NPU_SRAM_BYTES"]) == 1024 * report_in(shipped)["npu"]["result"]["best"]["chosen"]["sram_kib"]


def test_rockchips_target_says_how_to_get_its_compiler(cli, teacher, monkeypatch):
    monkeypatch.setenv("SKIPLESS_RKNN", "nowhere")
    assert_refused(cli("optimize", *teacher[1:], "--target", "rk3588"), "at nowhere", "uv pip install")


@pytest.mark.journey
@pytest.mark.parametrize("command", ["export", "optimize", "report"])
def test_rockchips_compiler_takes_the_files(cli, run, teacher, command):
    try:
        open_target("rk3588")
    except skipless.InputError:
        pytest.skip("rknn-toolkit2 is not set up")
    model = {"export": [run], "optimize": [*teacher[1:], "--data", "digits"], "report": [run / "teacher.onnx"]}[command]
    result = cli(command, *model, "--target", "rk3588", "--out", "out", "--json")
    before, after = (result.json["npu"][name]["best"]["chosen"] for name in ("teacher", "result"))
    assert result.status == 0 and 0 < after["sram_kib"] <= before["sram_kib"] and after["cycles"] > 0
    assert "feature memory" in Path("out/report.html").read_text()
    if command != "report":
        assert result.json["npu"]["simulated"]["cosine"] > 0.99 and Path("out/model.rknn").read_bytes()[:4] == b"RKNN"


@settings(max_examples=8)
@given(st.sampled_from([1, 3]), st.integers(0, 255), st.floats(0.1, 0.9))
def test_the_camera_input_is_exact_at_the_borders(channels, level, mean):
    conv, means, std = nn.Conv2d(channels, 2, 3, padding=1), [mean, 0.2, 0.6][:channels], [0.3, 0.2, 0.1][:channels]
    pixels = np.random.default_rng(level).integers(0, level + 1, (1, 5, 4, channels), np.uint8)
    x = (torch.tensor(pixels) / 255 - torch.tensor(means)) / torch.tensor(std)
    (y,) = Session(with_camera_input(exported(conv, channels, 5, 4), means, std)).run(pixels)
    np.testing.assert_allclose(y, conv(x.movedim(-1, 1)).detach(), atol=1e-4)


@settings(max_examples=10)
@given(st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4]), st.booleans())
def test_equalising_changes_no_output(first, second, pool):
    middle = [nn.ReLU(), nn.MaxPool2d(2)] if pool else []
    model = nn.Sequential(conv_bn(4, 4, 3, 1, first), *middle, conv_bn(4, 8, 3, 1, second), networks.basic(8, 8))
    content, inputs = exported(model, 4, 6, 6), noise(4, 4, 6, 6)
    graph = Graph(content)
    convs = [node for node in graph.nodes if node.op_type == "Conv"]
    equalised = equalize.equalized(content, calibrate(graph, inputs, scale_owners(graph), convs))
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


@pytest.mark.journey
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


@pytest.mark.journey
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


@pytest.mark.journey
def test_too_little_sram_is_a_missed_limit(cli, run):
    Path("tiny.yaml").write_text(
        f"sram_kib: 0.1\nvela: {{accelerator: {ETHOS}, system_config: Ethos_U55_Deep_Embedded}}\n"
    )
    result = cli("export", run, "--target", "tiny.yaml")
    assert result.status == 3 and "KiB of SRAM, and tiny has 0.1" in result.out


def test_operators_left_on_the_cpu_are_read_from_vela():
    content = quantised_for_timing(exported(nn.Sequential(nn.Conv2d(3, 8, 1), nn.MaxPool2d(300, 1)), 3, 300, 300))
    (name,) = compile_with_vela(to_tflite(content).content, open_target(ETHOS).vela, None).cpu_operators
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


@pytest.mark.journey
def test_train_ships_too(cli):
    words = ["--model", f"{NETWORKS}:Small", "--data", "digits", "--method", "qarepvgg", "--epochs", 8, "--opset", 15]
    report = cli("train", *words, "--int8", "--json").json
    assert abs(report["int8"]["result"]["accuracy"] - report["result"]["accuracy"]) < 2
    assert onnx.load(Path(report["folder"], "model.int8.onnx")).opset_import[0].version == 15


@pytest.mark.journey
def test_report_and_distill_agree_on_the_same_pair(shipped):
    again = skipless.report(shipped / "model.onnx", shipped / "teacher.onnx", ETHOS)
    assert again["verdict"].partition(":")[0] == report_in(shipped)["verdict"].partition(":")[0]
    assert again["verdict"].endswith("accuracy was not compared.")


def test_no_cpu_can_saturate_on_the_int8_file(shipped, tmp_path):
    """x86 without VNNI saturates only on unsigned activations times signed weights, so those must never meet."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "fused.onnx"), 3
    onnxruntime.InferenceSession(shipped / "model.int8.onnx", options, providers=["CPUExecutionProvider"])
    graph = onnx.load(tmp_path / "fused.onnx").graph
    types = {tensor.name: tensor.data_type for tensor in graph.initializer}
    fused = [node for node in graph.node if node.op_type in ("QLinearConv", "QGemm")]
    assert len(fused) > 5 and {types[node.input[3]] for node in fused} == {onnx.TensorProto.UINT8}


def test_tensorrt_gets_a_symmetric_file(cli, run):
    report = cli("export", run, "--int8", "--target", "tensorrt", "--max-drop", 5, "--json").json
    graph = Graph((run / "model.int8.onnx").read_bytes())
    recoding = [node for node in graph.nodes if node.op_type.endswith("uantizeLinear")]
    zero_points = [graph.value(node.input[2]) for node in recoding]
    assert zero_points and all(each.dtype == np.int8 and not each.any() for each in zero_points)
    assert not any(node.input[0] in graph.constants for node in recoding if node.op_type == "DequantizeLinear")
    assert report["status"] == "ok" and report["int8"]["against_float"]["agreement"] > 97


def test_batch_norms_with_equal_tensors_quantise():
    """The exporter stores equal tensors once, so two layers may share one and differ in the others."""
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4)).eval()
    for shift, norm in enumerate(model[2::2]):
        norm.weight.data.fill_(2)
        norm.running_var.fill_(4 + 12 * shift)
    content, (x,) = to_onnx(model, torch.zeros(1, 3, 4, 4)).content, noise(1, 3, 4, 4)
    (got,) = Session(with_int8_operators(content)).run(x)
    np.testing.assert_allclose(got, model(torch.tensor(x)).detach(), atol=1e-5)


@pytest.mark.journey
def test_a_pyramidnet_is_quantised(cli):
    words = ["--model", "pyramidnet,depth=8,alpha=6", "--data", "digits", "--input-size", 8, "--epochs", 4]
    report = cli("train", *words, "--int8", "--json").json
    assert report["int8"]["against_float"]["agreement"] > 90


def test_a_targets_limits_name_the_layer(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 16, 3, 8), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1))
    (tmp_path / "a.onnx").write_bytes(exported(model, 3, 32, 32))
    (misfit,) = skipless.report(tmp_path / "a.onnx", target="rknn")["target"]["misfits"]
    assert misfit.endswith("(Conv) has strides 8, 8, and the target takes up to 7")
    (tmp_path / "chip.yaml").write_text("limits: {Conv: {stride: 2}}")
    with pytest.raises(skipless.InputError, match=r"line 1: Conv has no stride\. Choose among .*strides"):
        open_target(tmp_path / "chip.yaml")


@pytest.mark.journey
def test_sram_that_is_a_cache_is_not_called_a_need(cli, run):
    Path("cached.yaml").write_text(
        "vela: {accelerator: ethos-u65-256, system_config: Ethos_U65_High_End, memory_mode: Dedicated_Sram}"
    )
    result = cli("export", run, "--target", "cached.yaml")
    assert (
        result.status == 0 and "DRAM" in result.out.splitlines()[0] and "only a cache" in str(report_in(run)["summary"])
    )
    assert "smallest build" not in (result.out + (run / "report.html").read_text(encoding="utf-8")).lower()


@pytest.mark.journey
def test_export_compiles_for_max_sram(cli, run):
    least = report_in(run)["npu"]["result"]["best"]["least"]["sram_kib"]
    fits = cli("export", run, "--target", ETHOS, "--max-sram", least, "--json")
    assert fits.status == 0 and fits.json["npu"]["result"]["best"]["chosen"]["sram_kib"] <= least
    over = cli("export", run, "--target", ETHOS, "--max-sram", least / 4)
    assert over.status == 3 and f"and --max-sram is {least / 4:g}" in over.out.splitlines()[0]


def test_two_exports_cannot_share_a_folder(cli, run):
    with locked(Path("out")):
        assert_refused(cli("export", run, "--out", "out"), "Another skipless is running")
    assert not Path("out/model.onnx").exists()


@pytest.mark.journey
def test_export_scores_int8_on_the_runs_own_images(cli, teacher, digit_folders):
    data = linked(digit_folders, Path("data"), 30) / "train"
    words = ["--data", data, "--budget", 1, "--max-drop", 100, "--out", "run", "--json"]
    made, again = cli("convert", *teacher[1:], *words).json, cli("export", "run", "--int8", "--json").json
    assert again["int8"]["data"] == made["data"] | {"may_overlap": False}
    assert again["int8"]["against_float"]["teacher_accuracy"] == made["result"]["accuracy"]
    next(data.glob("3/*")).unlink()
    assert_refused(cli("export", "run", "--int8"), "have changed since the run")
    assert "not the run's own images" in cli("export", "run", "--int8", "--data", data).out
