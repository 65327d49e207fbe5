"""Our own readers take anything: each gives a result or an InputError, and is quick to refuse what is too large."""

import copy
import io
import json
import math
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest
import torch
import yaml
from helpers import ROOT
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import skipless
from skipless.benchmark.recipe import RecipeFile
from skipless.config import Config, seconds_in
from skipless.data.images import Images
from skipless.data.preprocessing import IMAGENET, Preprocessing
from skipless.data.sources import find_data
from skipless.paths import BUILT_IN_TARGETS
from skipless.targets.target import open_target
from skipless.zoo.design import Design
from skipless.zoo.families import FAMILIES
from skipless.zoo.names import build

RUN = ROOT / "tests/samples/format-1/warm"
RECIPES = [*ROOT.glob("recipes/papers/*cifar10.yaml"), ROOT / "recipes/equal-conditions.yaml"]
RECIPES += [ROOT / "recipes/comparisons/cifar10-20-teacher.yaml"]

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8)
scalars |= st.sampled_from([0, -1, 10**400, "1e-3", "cut", "resnet", "dense", "", "\0", "a" * 5000])
values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner))
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow])


@st.composite
def mutated(draw, documents):
    """One of these with a value at any depth replaced, or its key removed or renamed."""
    document = inner = copy.deepcopy(draw(st.sampled_from(documents)))
    while True:
        key = draw(st.sampled_from(list(inner) if isinstance(inner, dict) else range(len(inner))))
        if not (isinstance(inner[key], dict | list) and inner[key] and draw(st.integers(0, 4))):
            break
        inner = inner[key]
    change = draw(st.sampled_from(["replace", "replace", "remove", "rename"]))
    if change == "replace":
        inner[key] = draw(values)
    elif (value := inner.pop(key)) and change == "rename" and isinstance(inner, dict):
        inner[draw(scalars)] = value
    return document


def parsed(paths):
    return [yaml.safe_load(path.read_bytes()) for path in sorted(paths)]


def manifest():
    with safe_open(RUN / "model.safetensors", "pt") as stored:
        return json.loads(stored.metadata()["skipless"])


@in_one_folder
@given(mutated(parsed(RECIPES)).map(lambda recipe: yaml.safe_dump(recipe, sort_keys=False).encode()) | st.binary())
def test_any_recipe(tmp_path, content):
    (tmp_path / "recipe.yaml").write_bytes(content)
    try:
        recipe = RecipeFile(tmp_path / "recipe.yaml").recipe
    except skipless.InputError as error:
        assert "recipe.yaml" in str(error)
    else:
        assert len(recipe.rows) == len(yaml.safe_load(content)["rows"])
        with suppress(skipless.InputError):
            recipe.scaled(recipe.small or recipe)


@in_one_folder
@given(mutated(parsed(BUILT_IN_TARGETS.values())))
def test_any_target(tmp_path, target):
    (tmp_path / "chip.yaml").write_text(yaml.safe_dump(target, sort_keys=False))
    try:
        assert open_target(tmp_path / "chip.yaml").channel_step >= 1
    except skipless.InputError as error:
        assert "chip.yaml" in str(error)


@in_one_folder
@given(mutated([manifest()]))
def test_any_manifest(tmp_path, changed):
    save_file(load_file(RUN / "model.safetensors"), tmp_path / "model.safetensors", {"skipless": json.dumps(changed)})
    try:
        assert isinstance(skipless.load(tmp_path), torch.fx.GraphModule)
    except skipless.InputError as error:
        assert "model.safetensors" in str(error)
    else:
        stated = build(str(tmp_path), False).preprocessing
        assert not stated or Preprocessing.from_dict(stated).example().ndim == 4


parts = st.tuples(
    st.sampled_from(list(Design.model_fields)),
    st.integers(-3, 70) | st.floats(0, 4) | scalars | st.sampled_from(["dense", "resnext", "imagenet", "additive"]),
)
zoo_names = st.builds(
    lambda family, given: ",".join([family, *(f"{part}={value}" for part, value in given)]),
    st.sampled_from(["resnet", "densenet", "resnext", "shake-shake", *FAMILIES]),
    st.lists(parts, max_size=3),
)
other_names = st.builds("{}{}{}".format, st.sampled_from(["", "torchvision:", "no.py:", "resnet18."]), scalars, scalars)


@given(zoo_names | other_names)
@example("a" * 5000)
def test_any_model_name(name):
    try:
        with torch.device("meta"):
            assert isinstance(build(name, False).model, torch.nn.Module)
    except skipless.InputError as error:
        assert str(error).endswith((".", "?"))


@given(st.text("0123456789.hms HMSine-+٣²\t", max_size=45) | st.text())
def test_any_duration_size_or_mean(text):
    with suppress(skipless.InputError):
        assert 0 <= Config.read("", {"time": text}).train.time < math.inf
    with suppress(skipless.InputError):
        assert max(Config.read("", {"input_size": text}).model.input_size) <= 4096
    with suppress(skipless.InputError):
        assert all(map(math.isfinite, Config.read("", {"mean": text}).model.mean))


@given(st.integers(0, 99), st.integers(0, 999), st.floats(0, 99).map(lambda seconds: round(seconds, 2)))
def test_a_duration_is_the_sum_of_its_parts(hours, minutes, seconds):
    assert seconds_in(f"{hours}h {minutes}m{seconds}s") == pytest.approx(3600 * hours + 60 * minutes + seconds)


@in_one_folder
@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP"]),
    st.lists(st.tuples(st.integers(0, 200), st.integers(0, 255)), max_size=4),
)
def test_any_damage_to_a_picture(tmp_path, kind, damage):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x010F: "camera", 0x011A: 72.0})
    Image.fromarray(np.arange(192, dtype=np.uint8).reshape(8, 8, 3)).save(file := io.BytesIO(), kind, exif=exif)
    content = bytearray(file.getvalue())
    for place, value in damage:
        content[place % len(content)] = value
    (tmp_path / "photo.jpg").write_bytes(content)
    images = Images(find_data(str(tmp_path)).train, Preprocessing((8, 8), *IMAGENET), None)
    assert len(list(images.batches())) + len(images.decoder.unreadable) == 1


CAPPED = """
import resource, sys, time
from pathlib import Path
import skipless.benchmark.compare
from skipless.cli.app import main

pages = int(Path("/proc/self/statm").read_text().split()[0])
resource.setrlimit(resource.RLIMIT_AS, (pages * resource.getpagesize() + 2**29, -1))
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 30, -1))
for command in sys.argv[1:]:
    try:
        main(command.split())
    except SystemExit:
        pass
"""


@pytest.mark.journey
@pytest.mark.skipif(sys.platform != "linux", reason="caps memory")
def test_input_past_a_limit_is_refused_in_little_time_and_memory(tmp_path):
    merges = [f"a{n}: &a{n} {{<<: [{', '.join([f'*a{n - 1}'] * 9)}]}}" for n in range(1, 30)]
    recipes = {
        "long": ("#" * 300_000, "over 256 KiB"),
        "deep": ("rows: " + "[" * 100_000, "20 levels"),
        "merged": ("\n".join(["a0: &a0 {x: 1}", *merges]), "100,000 values"),
        "circular": ("rows: &rows [*rows]", "100,000 values"),
    }
    for name, (text, _) in recipes.items():
        (tmp_path / name).write_text(text)
    wide, large = manifest(), manifest() | {"padding": " " * 2**23}
    wide["about"]["preprocessing"]["size"] = [10**6, 10**6]
    for name, changed in (("wide", wide), ("large", large)):
        (tmp_path / name).mkdir()
        save_file(
            load_file(RUN / "model.safetensors"),
            tmp_path / name / "model.safetensors",
            {"skipless": json.dumps(changed)},
        )
    (tmp_path / "huge").mkdir()
    Image.new("1", (20_000, 20_000)).save(tmp_path / "huge/0.png")
    Image.new("1", (1_000_000, 1)).save(tmp_path / "huge/1.png")
    cases = {f"compare {name}": phrase for name, (_, phrase) in recipes.items()}
    cases |= {"inspect large": "limit of 8 MiB", "inspect wide": "Cannot load"}
    cases |= {"inspect resnet,depth=9998,width=1000": "parameters"}
    cases |= {f"inspect {RUN.with_name('train')} --data huge": "can be read"}
    done = subprocess.run([sys.executable, "-c", CAPPED, *cases], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, phrase in zip(done.stderr.splitlines(), cases.values(), strict=True):
        assert phrase in line
