"""`skipless convert` and the plan that `skipless inspect` prints."""

from pathlib import Path

import networks
import onnx
import pytest
import torch
from conftest import NETWORKS, fitted_on

import skipless
from skipless.deploy.structure import read_structure


@pytest.fixture(scope="module")
def gated(digits, tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("gated") / "weights.pt"
    torch.save(fitted_on(networks.gates(), digits).state_dict(), path)
    return [f"{NETWORKS}:gates", "--weights", path, "--input-size", 8]


@pytest.mark.journey
def test_it_narrows_with_no_steps_and_distill_trains_on(cli, teacher):
    words = [*teacher[1:], "--data", "digits", "--budget", 0.5, "--max-drop", 0, "--out", "run", "--json"]
    result = cli("convert", *words)
    report = result.json
    assert (result.status, report["command"], report["training"]["steps"]) == (3, "convert", 0)
    assert report["result"]["plain"] and report["result"]["macs"] <= 0.5 * report["teacher"]["macs"]
    assert "--resume --time 10m --out run" in report["next_steps"][0]
    assert cli("export", "run", "--opset", 17).status == 0
    trained = cli("distill", "--teacher", *words, "--resume", "--epochs", 2).json
    assert trained["training"]["candidates"][0] == report["training"]["candidates"][0]
    assert trained["training"]["steps"] and trained["result"]["plan"] == report["result"]["plan"]


@pytest.mark.journey
def test_without_a_budget_it_finds_a_size_within_the_limit(cli, teacher):
    result = cli("convert", *teacher[1:], "--data", "digits", "--max-drop", 2, "--json")
    exact = cli("convert", *teacher[1:], "--json").json["result"]
    assert result.status == 0 and result.json["comparison"]["drop"] <= 2
    assert exact["exact"] and result.json["result"]["macs"] < exact["macs"]


def test_a_target_and_a_cap_shape_the_layers(cli, teacher):
    Path("chip.yaml").write_text("channel_step: 4")
    words = ["--data", "digits", "--budget", 1.7, "--target", "chip.yaml", "--max-sram", 1.3, "--json"]
    report = cli("convert", *teacher[1:], *words).json
    assert report["target"]["padded"] == [] and report["result"]["peak_activation_bytes"] <= 1.3 * 1024


@pytest.mark.journey
def test_gates_are_named_and_need_a_choice(cli, gated):
    left, kept = cli("convert", *gated), cli("convert", *gated, "--keep-gates", "--json")
    assert left.status == 3 and left.out.startswith("LIMIT MISSED: the result is skip-free, 3 gates left (blocks.0.")
    assert kept.status == 0 and not kept.json["result"]["plain"] and kept.json["result"]["skips"] == 0
    assert "plain network that" not in " ".join(kept.json["summary"])
    assert "needs images" in cli("convert", *gated, "--drop-gates").err


@pytest.mark.journey
@pytest.mark.parametrize("command", ["convert", "distill --epochs 2", "distill --method cut --epochs 1"])
def test_dropped_gates_are_held_to_the_accuracy_limit(cli, gated, command):
    result = cli(
        *command.split(),
        *["--teacher"] * (command != "convert"),
        *gated,
        "--drop-gates",
        "--data",
        "digits",
        "--budget",
        1.5,
        "--json",
    )
    report = result.json
    assert report["result"]["plain"] and not report["result"]["exact"] and report["result"]["gates"] == []
    assert (result.status == 3) == (report["comparison"]["drop"] > 1)
    assert "cut" in command or report["comparison"]["drop"] < 5


@pytest.mark.parametrize("activation", [torch.nn.ReLU6, torch.nn.SiLU, torch.nn.GELU, torch.nn.Hardswish])
def test_each_activation_exports_as_one_step_of_a_chain(activation, tmp_path):
    model, x = networks.randomised(networks.inverted(4, 4, activation=activation)), torch.zeros(1, 4, 8, 8)
    path = skipless.export_onnx(skipless.convert(model, x), x, tmp_path / "model.onnx")
    assert read_structure(onnx.load(path).SerializeToString()).plain


@pytest.mark.journey
def test_the_plan_adds_up_to_the_exact_conversion(cli, gated):
    facts, made = cli("inspect", *gated, "--json").json, cli("convert", *gated, "--json").json
    assert facts["exact_macs"] == made["result"]["macs"] and facts["gates"] == made["result"]["gates"]
    assert [block["how"] for block in facts["blocks"]] == ["carried"] * 3
    assert "carried as x and −x" in cli("inspect", "mobilenetv2_035", "--input-size", 32).out
    shown = cli("inspect", "convnext_atto", "--input-size", 32)
    assert shown.status == 0 and "nothing can be carried past layernorm in stages.0.blocks.0.norm" in shown.out


def test_the_lesion_study_agrees_with_surgery_by_hand(cli, teacher, trained, digits):
    lesions = cli("inspect", *teacher[1:], "--data", "digits", "--json").json["lesions"]
    (x, labels), block = digits[1], trained.blocks[2]
    with torch.no_grad():
        maps = trained.blocks[:2](trained.stem(x))
        for name, y in (("deleted", maps), ("cut", block.branch(maps).relu())):
            right = 100 * (trained.fc(y.mean((2, 3))).argmax(1) == labels).float().mean().item()
            assert lesions["blocks"]["blocks.2"][name] == pytest.approx(right, abs=2)
    assert lesions["whole"] > 90 and lesions["images"] == len(x)
    assert "no lesion study" in cli("inspect", "cifar_resnet20", "--data", "digits").out
