import json
import re
import statistics
from pathlib import Path

import pytest
import torch
from conftest import NETWORKS, linked
from helpers import ROOT, assert_refused
from matplotlib.image import imread

import skipless
from skipless.benchmark.recipe import RecipeFile
from skipless.tasks import accuracy
from skipless.training import loop
from skipless.training.checkpoint import Checkpoint
from skipless.zoo.names import build

RECIPES = ROOT / "recipes"
HEAD = f"model: {NETWORKS}:Small\ndata: digits\nsteps: 30\n"


def recipe(text):
    Path("recipe.yaml").write_text(text, encoding="utf-8")
    return "recipe.yaml"


@pytest.mark.journey
def test_methods_and_seeds_give_a_table_and_curves(cli, digits):
    rows = """
teacher: {row: residual}
rows:
  - name: residual
  - {name: "_a|b <i> $x^$", methods: {phase-out: {per: channel}}, seeds: [0, 1, 2]}
  - {methods: [repvgg, residual-distillation], init: teacher, budget: 0.7}
"""
    result = cli("compare", recipe(HEAD + rows), "--int8")
    folder = Path("runs/recipe-1")
    _, fading, narrow = json.loads((folder / "results.json").read_text(encoding="utf-8"))["rows"]
    scores = [accuracy(skipless.load(folder / each["model"])(digits[1][0]), digits[1][1]) for each in fading["trials"]]
    spread = f"{statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f}"
    assert result.status == 0 and spread.split()[0] in result.out and len(set(scores)) > 1
    line = (folder / "table.md").read_text(encoding="utf-8").splitlines()[3]
    assert line.startswith(r"| \_a\|b \<i\> \$x^\$ | 3 |") and spread in line
    assert {(each["steps"], each["skips"]) for row in (fading, narrow) for each in row["trials"]} == {(30, 0)}
    assert [point["alpha"] for point in fading["trials"][0]["curve"]][::4] == [0, 1]
    assert line.endswith(f"| {fading['trials'][0]['int8_accuracy'] - scores[0]:+.2f} |")
    assert narrow["trials"][0]["macs_ratio"] <= 0.7 and imread(folder / "curves.png").shape[1] > 1000


def test_rows_see_the_same_images_whatever_comes_before(cli):
    rows = "rows: [{methods: repvgg}, {methods: cut}]"
    both = cli("compare", recipe(HEAD + rows), "--json").json["rows"]
    (alone,) = cli("compare", recipe(HEAD + "curve_points: 9\nrows: [{methods: cut}]"), "--json").json["rows"]
    assert alone["accuracy"] == both[1]["accuracy"] != both[0]["accuracy"]


@pytest.mark.journey
def test_equal_time_gives_a_cheaper_method_more_steps(cli, teacher):
    rows = "teacher: {}\nrows: [{methods: cut}, {methods: [repvgg, residual-distillation, lit]}]"
    standings = cli("compare", recipe(HEAD + rows), "--weights", teacher[3], "--time", "1s", "--json").json
    cheap, dear = (row["trials"][0] for row in standings["rows"])
    assert (
        standings["equal"] == "time" and min(cheap["seconds"], dear["seconds"]) >= 1 and cheap["steps"] > dear["steps"]
    )


def test_resuming_runs_only_what_is_missing(cli, monkeypatch):
    first = cli("compare", recipe(HEAD + "rows: [{methods: cut}]"), "--out", "run", "--json").json["rows"]
    longer = recipe(HEAD + "rows: [{methods: cut}, {methods: phase-out}]")
    assert "already in use" in cli("compare", longer, "--out", "run").err

    def stop_at_step_ten(clock, *elapsed, tick=loop.Clock.tick):
        tick(clock, *elapsed)
        if clock.elapsed.steps == 10:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop.Clock, "tick", stop_at_step_ten)
        assert cli("compare", longer, "--out", "run", "--resume").status == 130
    (stopped,) = [state for state in map(Checkpoint.open, Path("run/checkpoints").iterdir()) if state.live]
    rows = cli("compare", longer, "--out", "run", "--resume", "--json").json["rows"]
    trial = rows[1]["trials"][0]
    assert rows[:1] == first and stopped.elapsed.steps == 10
    assert (trial["steps"], trial["skips"], trial["curve"][:2]) == (30, 0, stopped.scores)


def test_resuming_notices_that_a_models_code_has_changed(cli):
    words = ["compare", recipe("model: own.py:build\ndata: digits\nsteps: 1\nrows: [{}]"), "--out", "run", "--resume"]
    sizes = []
    for width in (4, 12):
        Path("own.py").write_text(f"import networks\nbuild = lambda: networks.Small(width={width})")
        sizes.append(cli(*words, "--json").json["rows"][0]["trials"][0]["parameters"])
    assert sizes[0] < sizes[1]


@pytest.mark.parametrize(
    ("text", "line", "phrase"),
    [
        ("row:\n  - methods: cut", 4, "Did you mean rows?"),
        ("rows:\n  - methods: cut\n  - methods: [dirac, phaseout]", 6, "Did you mean phase-out?"),
        ("rows:\n  - methods:\n    - dirac\n    - phase-out: {per: layer}", 7, "cannot take per='layer'"),
        ("rows:\n  - methods: {kd: {temprature: 2}}", 5, "kd has no option temprature"),
        ("rows:\n  - methods: cut\n  - methods: [dirac, repvgg]", 6, "dirac and repvgg cannot be combined"),
        ("rows:\n  - methods: cut\n    seeds: [1, x]", 6, "seeds is wrong"),
        ("rows:\n  - methods: cut\n  - methods: cut", 6, "Two rows are called cut"),
        ("rows:\n  - methods: lit", 5, "lit needs a teacher"),
        ("rows:\n  - methods: cut\n    optimiser: {name: sgd}", 6, "needs a step size"),
        ("rows:\n  - optimiser:\n      name: sgd\n      lr: 1\n      decay: 1", 8, "no field decay"),
        ("rows:\n  - {methods: cut, optimiser: {name: muon}}", 5, "muon is for a warm start"),
        ("rows:\n  - methods: cut\n  - {name: other, model: resnet1800}", 6, "Unknown model resnet1800"),
        ("rows:\n  - methods: cut\nsteps: 3", 6, "steps is given twice"),
        ("rows:\n\t- methods: cut", 5, "Mend the YAML"),
        ("rows: [cut]", 4, "a mapping of fields"),
        ("rows: !!python/object/apply:os.getcwd []", 4, "Mend the YAML"),
        ("epochs: 2\nrows: [{}]", 4, "epochs and steps both"),
        ("rows: [{}]\nformat_version: 2", 5, "newer skipless"),
        ("rows: [{}]\nteacher: {weights: missing.pt}", 5, "missing.pt does not exist"),
    ],
)
def test_a_mistake_is_named_with_its_line(cli, text, line, phrase):
    assert_refused(cli("compare", recipe(HEAD + text)), f"recipe.yaml, line {line}: ", phrase)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_windows_saves_it(encoding, tmp_path):
    clean = HEAD + "optimiser: {name: sgd, lr: 0.01}\nrows:\n  - {name: α, methods: phase-out}\n"
    typed = clean.replace("0.01", "1e-2").replace("phase-out", "Phase_Out").replace("\n", "\r\n\r\n")
    (tmp_path / "clean.yaml").write_text(clean, encoding="utf-8")
    (tmp_path / "typed.YML").write_bytes(typed.encode(encoding))
    assert RecipeFile(tmp_path / "typed.YML").recipe == RecipeFile(tmp_path / "clean.yaml").recipe


@pytest.mark.parametrize("path", sorted(RECIPES.glob("comparisons/*.yaml")), ids=lambda path: path.stem)
def test_the_measured_comparisons_are_valid_and_have_their_floor(path):
    assert "cut" in [row.name for row in RecipeFile(path).recipe.rows]


def shallow(path):
    """The recipe's text with a network of a few layers, as a deep one only takes longer to trace."""
    model = "resnet,depth=8" if "cifar" in path.stem else "resnet-b,depth=14,width=0.125"
    return re.sub(r"(?m)^model: (?!diracnet).*", f"model: {model}", path.read_text(encoding="utf-8"))


@pytest.mark.journey
@pytest.mark.parametrize("path", sorted(RECIPES.glob("papers/*.yaml")), ids=lambda path: path.stem)
def test_every_papers_small_version_runs(cli, path, digit_folders, tmp_path):
    whole, data = RecipeFile(path).recipe, linked(digit_folders, tmp_path / "few", 4)
    with torch.device("meta"):
        build(whole.model, False)
    rows = cli("compare", recipe(shallow(path)), "--small", "--data", data, "--json").json["rows"]
    assert [row["name"] for row in rows] == [row.name for row in whole.rows]
    assert not any(row["trials"][0]["diverged"] or (row["methods"] and row["trials"][0]["skips"]) for row in rows)
