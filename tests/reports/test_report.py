"""`skipless report`, the liveness figure and the page."""

import json
import math
import re
import shutil
import warnings
from pathlib import Path

import networks
import numpy as np
import onnx
import pytest
import timm
import torch
from helpers import ETHOS, assert_refused, exported
from onnx import TensorProto, helper, numpy_helper
from playwright.sync_api import sync_playwright
from torch import nn

import skipless
from skipless.deploy.quantise import quantised_for_timing
from skipless.deploy.structure import read_structure
from skipless.deploy.timing import mean_ratio
from skipless.reports.verdict import judge

HOSTILE = "<img src=x onerror=document.title=1>{{7*7}}$a^$"


def by_hand(text, shape=(1, 2, 4, 4), outputs=("y",), opset=13):
    """A graph from lines such as `a = Conv x 8`: a 1×1 convolution of x to 8 channels."""
    nodes, weights, widths = [], [], {"x": shape[1]}
    for name, _, op, *inputs in map(str.split, text.split(";")):
        widths[name] = int(inputs.pop()) if op == "Conv" else widths[inputs[0]]
        if op == "Conv":
            weights.append(
                numpy_helper.from_array(np.ones((widths[name], widths[inputs[0]], 1, 1), np.float32), f"w{name}")
            )
            inputs.append(f"w{name}")
        nodes.append(helper.make_node(op, inputs, [name], name))
    ends = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, size) for name in names]
        for names, size in ((["x"], shape), (outputs, None))
    ]
    graph = helper.make_graph(nodes, "hand", *ends, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8).SerializeToString()


BLOCK = "a = Conv x 8; b = Relu a; c = Conv b 2; y = Add c x"


# In channels of 16 values: all that is alive at each layer, and the part that only waits.
@pytest.mark.parametrize(
    ("text", "outputs", "live", "waiting"),
    [
        ("a = Conv x 8; b = Relu a; y = Conv b 3", "y", [2, 10, 8, 11], [0, 0, 0, 0]),
        (BLOCK, "y", [2, 10, 10, 12, 4], [0, 0, 2, 2, 0]),
        ("a = Conv x 1; b = Conv a 6; s = Conv x 6; y = Add b s", "y", [2, 3, 9, 14, 12], [0, 0, 2, 6, 0]),
        ("a = Relu x; b = Conv a 2; y = Add b x", "y", [2, 4, 6, 4], [0, 0, 2, 0]),  # The ReLU may not overwrite x.
        ("a = Conv x 4; b = Conv a 1; y = Conv b 3", "ay", [2, 6, 5, 8], [0, 0, 0, 4]),
    ],
)
def test_liveness_agrees_with_graphs_worked_by_hand(text, outputs, live, waiting):
    structure = read_structure(by_hand(text, outputs=outputs))
    assert [(layer.live, layer.waiting) for layer in structure.layers] == [
        (16 * a, 16 * b) for a, b in zip(live, waiting, strict=True)
    ]
    assert structure.cost.peak_activations == 16 * max(live)


def test_the_interval_of_a_ratio():
    # The logarithms have mean 0 and deviation 0.1.
    ratio, (low, high) = mean_ratio([math.exp(value) for value in (-0.1, -0.1, 0, 0.1, 0.1)])
    assert (ratio, low, high) == pytest.approx((1, 0.8139, 1.2286), abs=1e-4)


@pytest.mark.parametrize(
    ("memory", "time", "interval", "words"),
    [
        (100, 0.98, (0.97, 0.99), "Keep your skips"),
        (100, 0.8, (0.6, 1.1), "Too close to call"),
        (100, 0.8, (0.7, 0.9), "Removing the skips pays"),
        (120, 0.8, (0.7, 0.9), "Removing the skips is a trade-off: 20% faster, but 20% more peak memory"),
        (150, 1.8, (1.7, 1.9), "Keep your skips"),
        (60, 1.2, (1.1, 1.3), "Removing the skips is a trade-off: 40% less peak memory, but 20% slower"),
        (60, 1.0, (0.9, 1.1), "Removing the skips saves memory, and may cost time"),
        (60, 1.0, (0.98, 1.02), "Removing the skips pays"),
    ],
)
def test_the_verdict(memory, time, interval, words):
    result = {"skips": 0, "peak_activation_bytes": memory, "latency_ratio": time, "latency_ratio_interval_99": interval}
    teacher = {"skips": 3, "peak_activation_bytes": 100, "latency_ms": 1}
    assert judge({"teacher": teacher, "result": result | {"latency_ms": time}}).startswith(words)


def test_a_skip_that_cannot_be_deleted_is_counted(tmp_path):
    dense = networks.Paths("cat", nn.Identity(), nn.Sequential(networks.conv_bn(8, 8), nn.ReLU()))
    model = nn.Sequential(networks.conv_bn(3, 8), nn.ReLU(), networks.basic(8, 8), dense, networks.basic(16, 16))
    (tmp_path / "a.onnx").write_bytes(exported(model, 3, 8, 8))
    report = skipless.report(tmp_path / "a.onnx")
    assert (report["titles"]["result"], report["result"]["skips"]) == ("Without 2 of 3 skips", 1)
    assert "with 1 of the 3 skips left" in report["verdict"]


@pytest.mark.journey
def test_a_file_alone_is_compared_with_its_layers_without_skips(cli):
    model = networks.randomised(networks.Small())
    torch.onnx.export(model, (torch.zeros(2, 3, 8, 8),), "theirs.onnx", dynamic_shapes=[{0: "batch"}], verbose=False)
    result = cli("report", "theirs.onnx", "--target", "ethos-u85-256")
    report = json.loads(Path("runs/theirs-report-1/report.json").read_text())
    assert result.status == 0 and report["titles"]["result"] == "Without skips" and "estimated" in result.out
    assert (report["teacher"]["skips"], report["result"]["plain"]) == (3, True)
    assert report["teacher"]["macs"] - report["result"]["macs"] == 8 * 16 * 4 * 4  # The projection.
    assert report["npu"]["result"]["best"]["chosen"]["cycles"] < report["npu"]["teacher"]["best"]["chosen"]["cycles"]
    Path("theirs.onnx.data").unlink()
    assert "theirs.onnx.data, which is missing" in cli("report", "theirs.onnx").err


@pytest.mark.journey
def test_the_rewrite_is_used_where_it_gains_and_credited_to_itself(tmp_path):
    stem = [networks.conv_bn(3, 32, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
    (tmp_path / "a.onnx").write_bytes(
        quantised_for_timing(exported(nn.Sequential(*stem, networks.basic(32, 32)), 3, 128, 128))
    )
    report = skipless.report(tmp_path / "a.onnx", target=ETHOS)
    usual, best = (report["npu"]["teacher"][form] for form in ("exported", "best"))
    before, after = (form["least"]["sram_kib"] for form in (usual, best))
    assert best["rewrites"] == ["split-pool"] and after < 0.8 * before
    assert re.search(rf"{before:.0f} → \d+ KiB as exported, and {after:.0f} → ", report["summary"][-1])
    assert [path.name for path in tmp_path.iterdir()] == ["a.onnx"]


def test_a_baseline_with_dynamic_shapes_and_an_old_opset(tmp_path):
    (tmp_path / "a.onnx").write_bytes(by_hand("y = Conv x 3", (1, 2, 6, 10)))
    (tmp_path / "b.onnx").write_bytes(by_hand(BLOCK, ("n", 2, "h", "w"), opset=9))
    report = skipless.report(tmp_path / "a.onnx", tmp_path / "b.onnx", "generic", (6, 10), tmp_path / "out")
    assert (report["teacher"]["macs"], report["result"]["macs"]) == (60 * 32, 60 * 6)
    with pytest.raises(skipless.InputError, match="exists, and was not changed"):
        skipless.report(tmp_path / "a.onnx", out=tmp_path / "out")


@pytest.mark.parametrize(
    ("content", "words", "phrase"),
    [
        (b"", "", "is not an ONNX file"),
        (b"PK\x03\x04 weights", "", "is not an ONNX file"),
        (by_hand(BLOCK)[:-30], "", "is not an ONNX file"),
        (by_hand(BLOCK, ("n", 2, "h", "w")), "", "dynamic shape (n×2×h×w). Give --input-size"),
        (by_hand(BLOCK), "--input-size 9", "takes a fixed 1×2×4×4"),
        (by_hand(BLOCK, (1, 2, 40000, 40000)), "", "over the limit"),
        (by_hand("y = Wobble x"), "", "not standard ONNX: y (Wobble)"),
        (by_hand("a = Conv x 3; y = Add a x"), "", "does not run"),
        (by_hand("a = Conv x 3; y = Sin a"), f"--target {ETHOS}", "y (Sin) cannot be written as TFLite"),
        (by_hand(BLOCK), "--target tpu", "There is no target tpu"),
        (by_hand(BLOCK), "--baseline none.onnx", "none.onnx does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_reported_on(cli, content, words, phrase):
    Path("bad.onnx").write_bytes(content)
    assert_refused(cli("report", "bad.onnx", *words.split()), phrase)


def test_external_weights_outside_the_files_folder_are_not_read(cli):
    model = onnx.load_from_string(by_hand(BLOCK))
    Path("inner").mkdir()
    Path("secret").write_bytes(bytes(64))
    onnx.external_data_helper.set_external_data(weight := model.graph.initializer[0], "../secret")
    weight.ClearField("raw_data")
    Path("inner/model.onnx").write_bytes(model.SerializeToString())
    assert_refused(cli("report", "inner/model.onnx"), "external weights")


@pytest.mark.journey
@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium")
def test_the_page_in_a_browser(cli, teacher, digit_folders):
    shutil.copytree(digit_folders, "data")
    for part in ("train", "val"):
        Path("data", part, "9").rename(Path("data", part, f"9{HOSTILE}"))
    shutil.copy(networks.__file__, "<b>nets.py")
    words = ["--teacher", "<b>nets.py:Small", *teacher[2:], "--data", "data", "--budget", 1, "--epochs", 3, "--no-flip"]
    report = cli("distill", *words, "--target", ETHOS, "--out", "run", "--json").json
    with sync_playwright() as playwright:
        page, events = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page(), []
        for kind in ("request", "console", "pageerror"):
            page.on(kind, lambda event: events.append(event))
        page.goto(Path("run/report.html").resolve().as_uri())
        assert len(events) == 1 and page.locator("img, script, header b").count() == 0
        assert page.title() == "<b>nets.py:Small: skipless report" and page.inner_text("h1") == report["verdict"]
        assert page.locator("#classes li").last.text_content() == f"9{HOSTILE}"
        assert f"{report['int8']['result']['accuracy']:.2f}%" in page.inner_text("#costs")
        accuracy, sram, time = page.locator("header .value").all_inner_texts()
        assert accuracy == "{teacher_accuracy:.2f}% → {accuracy:.2f}%".format(**report["npu"]["tflite"]["comparison"])
        assert sram.endswith(f"{report['npu']['result']['best']['least']['sram_kib']:.1f} KiB") and time.endswith("ms")
        assert page.locator("#next li").all_inner_texts() == report["next_steps"] != []
        bases = {
            "memory": "analytic",
            "sweep": "estimated",
            "graphs": "analytic",
            "training": "measured",
            "candidates": "measured",
        }
        assert {name: page.inner_text(f"#{name} .basis") for name in bases} == bases
        assert all(page.locator(f"#{name} svg").bounding_box()["height"] > 150 for name in bases)
        colours = (
            "[getComputedStyle(document.body).backgroundColor, getComputedStyle(document.querySelector('text')).fill]"
        )
        assert page.evaluate(colours) == ["rgb(255, 255, 255)", "rgb(27, 35, 48)"]
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(colours) == ["rgb(18, 22, 28)", "rgb(229, 233, 240)"]
        page.set_viewport_size({"width": 380, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= 380


def test_shapes_that_the_graph_computes_are_resolved(tmp_path):
    model, x = timm.create_model("test_vit", img_size=32).eval(), torch.zeros(1, 3, 32, 32)
    with warnings.catch_warnings(action="ignore"):  # Users' files come from the old exporter too.
        torch.onnx.export(model, (x,), tmp_path / "a.onnx", input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    report = skipless.report(tmp_path / "a.onnx", target="rknn")
    assert report["teacher"]["skips"] == 12 and any(
        "(Erf)" in line or "(Gelu)" in line for line in report["target"]["misfits"]
    )
