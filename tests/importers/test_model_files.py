"""ONNX and TFLite files as models. Every import is checked against the file's runtime, so most tests only import."""

import json
from pathlib import Path

import networks
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter
from helpers import ETHOS, assert_refused, exported, noise
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper

import skipless
from skipless.deploy.flatbuffer import serialised
from skipless.deploy.quantise import quantised
from skipless.deploy.tflite import to_tflite
from skipless.importers.files import import_file

FILES = ["resnet8-int8.tflite", "blazeface.tflite", "resnet8.tflite", "face-landmarks.tflite", "hand-landmarks.tflite"]
FILES += ["selfie-segmentation.tflite", "yolox-nano.onnx", "yunet.onnx", "ppocr-angle.onnx"]


def write_graph(path, nodes, shape, outputs=("y",), **constants):
    nodes = [helper.make_node(op, inputs.split(" "), [name], name, **given) for name, op, inputs, given in nodes]
    ends = [[helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]]
    ends.append([helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs])
    weights = [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()]
    graph = helper.make_graph(nodes, "test", *ends, weights)
    path.write_bytes(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8).SerializeToString()
    )
    return path


def weights(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32) / np.float32(
        np.sqrt(np.prod(shape[1:]))
    )


def run_onnx(path, x):
    session = onnxruntime.InferenceSession(path)
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, {"x": x}), strict=True))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


@pytest.fixture(scope="module")
def small_tflite():
    return to_tflite(quantised(exported(networks.Small(), 3, 8, 8), noise(8, 3, 8, 8))).content


def sequence_model(path):
    """A keyword spotter's shape: a residual block of one dimension, and two outputs."""
    padded = {"pads": [1, 1]}
    nodes = [
        ("a", "Conv", "x w0", padded),
        ("b", "Relu", "a", {}),
        ("c", "Conv", "b w1", padded),
        ("d", "Relu", "c", {}),
    ]
    nodes += [("e", "Conv", "d w1", padded), ("frames", "Add", "e b", {}), ("y", "ReduceMean", "frames", {"axes": [2]})]
    return write_graph(path, nodes, (1, 5, "length"), ("y", "frames"), w0=weights(8, 5, 3), w1=weights(8, 8, 3))


@settings(max_examples=25)
@given(
    st.sampled_from(["Conv", "MaxPool", "AveragePool", "ConvTranspose"]),
    st.tuples(st.integers(2, 4), st.integers(2, 4)),
    st.tuples(st.integers(1, 3), st.integers(1, 3)),
    st.lists(st.integers(0, 1), min_size=4, max_size=4),
    st.booleans(),
)
def test_windows_with_any_padding(folder, op, kernel, strides, pads, channels_last):
    assume(op != "AveragePool" or pads[:2] == pads[2:])
    settings = {"kernel_shape": kernel, "strides": strides, "pads": pads}
    nodes = [("a", "Transpose", "x", {"perm": [0, 3, 1, 2] if channels_last else [0, 1, 2, 3]})]
    nodes += [("b", op, "a w" if "Conv" in op else "a", settings), ("y", "Transpose", "b", {"perm": [0, 2, 3, 1]})]
    shape = (1, 9, 10, 3) if channels_last else (1, 3, 9, 10)
    path = write_graph(folder / "window.onnx", nodes, shape, w=weights(3, 3, *kernel))
    imported, x = import_file(path), noise(1, *shape[1:])[0]
    got = imported.model(imported.interface.planar(torch.tensor(x))).detach()
    np.testing.assert_allclose(got, run_onnx(path, x)["y"], atol=1e-5)


@pytest.mark.journey
def test_a_sequence_model_keeps_its_interface(cli):
    path = sequence_model(Path("Spotter.ONNX"))
    np.save("inputs.npy", x := np.concatenate(noise(60, 5, 12)).astype(np.float16))
    assert_refused(cli("convert", path), "dynamic shape", "--input-size")
    result = cli("convert", path, "--input-size", 12, "--data", "inputs.npy", "--budget", 3, "--out", "run", "--json")
    assert (result.json["teacher"]["skips"], result.json["result"]["skips"]) == (1, 0)
    before, after = (run_onnx(each, x[:1].astype(np.float32)) for each in (path, "run/model.onnx"))
    assert list(before) == list(after) == ["y", "frames"]
    for name in before:
        np.testing.assert_allclose(after[name], before[name], atol=1e-5)


def test_outputs_end_the_network_before_what_cannot_be_imported(cli):
    nodes = [("a", "Conv", "x w", {}), ("y", "Sin", "a", {})]
    path = write_graph(Path("a.onnx"), nodes, (1, 3, 6, 6), w=weights(4, 3, 1, 1))
    assert_refused(cli("inspect", path), "y (Sin)", "--outputs")
    assert_refused(cli("inspect", path, "--outputs", "b"), "no tensor called b")
    assert cli("inspect", path, "--outputs", "a", "--json").json["macs"] == 36 * 12


@pytest.mark.parametrize("name", [b"Relu", b"frames", b"pads"])
def test_a_name_that_is_not_text_is_refused(cli, name):
    path = sequence_model(Path("a.onnx"))
    path.write_bytes(path.read_bytes().replace(name, b"\x80" + name[1:]))
    assert_refused(cli("inspect", path, "--input-size", 12), "is not text")


def test_a_file_from_a_newer_onnx_package_imports(folder):
    model = onnx.load(path := sequence_model(folder / "newer.onnx"))
    model.ir_version = onnx.IR_VERSION + 1
    onnx.save(model, path)
    assert import_file(path, (12, 12)).interface.output_names == ("y", "frames")


def test_pictures_need_a_stated_normalisation(cli, digit_folders):
    path = write_graph(Path("a.onnx"), [("y", "Conv", "x w", {})], (1, 3, 8, 8), w=weights(4, 3, 1, 1))
    assert_refused(cli("optimize", path, "--target", "generic", "--data", digit_folders), "Give --mean and --std")


def test_a_custom_operator_is_named(cli, small_tflite):
    model = schema.ModelT.InitFromPackedBuf(small_tflite)
    model.operatorCodes[-1].customCode = b"Wobble"
    Path("a.tflite").write_bytes(serialised(model))
    assert_refused(cli("inspect", "a.tflite"), "(Wobble): skipless does not know")


def test_a_huge_input_is_refused_before_memory_runs_out(cli, small_tflite):
    model = schema.ModelT.InitFromPackedBuf(small_tflite)
    model.subgraphs[0].tensors[model.subgraphs[0].inputs[0]].shape = [1, 10_000, 10_000, 3]
    Path("a.tflite").write_bytes(serialised(model))
    assert_refused(cli("inspect", "a.tflite"), "over the limit")


def test_a_file_that_aborts_litert_gets_a_message(cli, small_tflite):
    model = schema.ModelT.InitFromPackedBuf(small_tflite)
    graph, kinds = model.subgraphs[0], [code.builtinCode for code in model.operatorCodes]
    add = next(each for each in graph.operators if kinds[each.opcodeIndex] == schema.BuiltinOperator.ADD)
    graph.tensors[add.outputs[0]].quantization.scale = [1e-12]
    Path("a.tflite").write_bytes(serialised(model))
    assert_refused(cli("inspect", "a.tflite"), "makes LiteRT crash")


@settings(max_examples=settings.default.max_examples * 2)
@given(st.floats(0, 1), st.lists(st.tuples(st.floats(0, 0.999), st.integers(0, 255)), max_size=4), st.booleans())
def test_a_damaged_file_imports_or_gets_one_message(folder, small_tflite, kept, changes, is_tflite):
    content = bytearray(small_tflite if is_tflite else sequence_model(folder / "a.onnx").read_bytes())
    for place, value in changes:
        content[int(place * len(content))] = value
    path = folder / f"damaged.{'tflite' if is_tflite else 'onnx'}"
    path.write_bytes(content if changes else content[: int(kept * len(content))])
    try:
        assert import_file(path, None if is_tflite else (12, 12)).interface.output_names
    except skipless.InputError as refusal:
        assert "\n" not in str(refusal)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", FILES)
def test_published_files_import(name, shared_data):
    facts = skipless.inspect(
        shared_data / "models" / name, target=ETHOS, input_size="48x192" if "ocr" in name else None
    )
    assert len(facts["target"]["skips"]) >= 2 and facts["target"]["least_kib"] <= facts["target"]["sram_kib"]


@pytest.mark.journey
def test_blazeface_loses_two_fifths_of_its_sram_and_keeps_its_interface(cli, shared_data):
    source = shared_data / "models/blazeface.tflite"
    result = cli("optimize", source, "--target", ETHOS, "--data", shared_data / "coco128", "--out", "run")
    facts = json.loads(Path("run/report.json").read_text())["optimization"]
    assert result.status == 0 and facts["delivered"]["sram_kib"] < 0.6 * facts["original"]["sram_kib"]

    def ends(path):
        lite = Interpreter(str(path))
        return [(each["name"], list(each["shape"])) for each in (*lite.get_input_details(), *lite.get_output_details())]

    assert ends("run/model.tflite") == ends("run/teacher.tflite") == ends(source)


class Checked(networks.Small):
    """As Hugging Face's models do, it looks at its input in a way that torch.fx cannot follow."""

    def forward(self, x):
        if len(x) > 1000:
            raise ValueError
        return super().forward(x)


@pytest.mark.journey
def test_a_model_that_cannot_be_traced_goes_by_way_of_onnx(trained, digits):
    (model := Checked()).load_state_dict(trained.state_dict())
    result = skipless.distill(model.eval(), example=(x := digits[1][0])[:1])
    assert result.report["result"]["plain"]
    torch.testing.assert_close(result.model(x), trained(x), atol=1e-3, rtol=0)
