import io
import json

import numpy as np
import pyarrow as pa
import pytest
import torch
from PIL import Image
from pyarrow import parquet

import skipless
from skipless.data import shards
from skipless.data.classes import ClassMap
from skipless.data.images import Images, split
from skipless.data.preprocessing import IMAGENET, Preprocessing
from skipless.data.sources import find_data

TINY = Preprocessing((8, 8), *IMAGENET)


def encoded(image):
    image.save(content := io.BytesIO(), "PNG")
    return {"bytes": content.getvalue(), "path": None}


def greys(values):
    return [encoded(Image.fromarray(np.full((8, 8), value, np.uint8))) for value in values]


def write(path, names=None, **columns):
    features = {name: {"_type": "ClassLabel", "names": names} for name in list(columns)[-1:] if names}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if names else None
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table(columns, metadata=metadata), path, row_group_size=10)


@pytest.mark.journey
def test_shards_give_the_run_that_folders_do(cli, teacher, digit_folders, tmp_path):
    source = find_data(str(digit_folders))
    names = ["nought", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
    for split_name, listing in (("train", source.train), ("validation", source.validation)):
        for number, rows in enumerate(np.array_split(range(len(listing)), 2)):
            columns = {"image": [encoded(listing.open(row)) for row in rows]}
            columns["label"] = listing.labels[rows]
            write(tmp_path / f"set/data/{split_name}-0000{number}-of-00002.parquet", names, **columns)
    write(tmp_path / "set/data/test-00000-of-00001.parquet", names, image=greys([0]), label=[-1])
    ours, theirs = (
        split(each, TINY, ClassMap(each.train.classes, ""), 0.1, 100) for each in (find_data("set"), source)
    )
    for part in ("train", "val", "test"):
        torch.testing.assert_close(*(list(getattr(each, part).batches()) for each in (ours, theirs)))
    report = cli("distill", *teacher, "--data", "set", "--budget", 1, "--epochs", 1, "--json").json
    assert report["result"]["accuracy"] > 90 and report["data"]["quoted"] == 360
    assert report["classes"] == names and report["teacher"]["class_mapping"] == "in stored order"


@pytest.mark.parametrize(
    ("columns", "labels"),
    [
        ({"img": greys([1, 2]), "coarse_label": [0, 0], "fine_label": [7, 3]}, ["7", "3"]),
        ({"image": [cell["bytes"] for cell in greys([1, 2])], "Label": ["dog", "cat"]}, ["dog", "cat"]),
        ({"image": greys([1, 2]), "species": [1, 0], "names": ["cat", "dog"]}, ["dog", "cat"]),
        ({"image": greys([1, 2]), "label": [1, 0], "names": ["crane", "Crane"]}, ["Crane (1)", "crane (0)"]),
        ({"image": greys([1, 2]), "label": [-1, -1]}, [None, None]),
        ({"image": greys([1, 2]), "caption": ["a", "b"]}, [None, None]),
    ],
)
def test_columns_as_people_name_them(tmp_path, columns, labels):
    write(tmp_path / "Train/0000.PARQUET", **columns)
    for name in (tmp_path, tmp_path / "Train/0000.PARQUET"):
        listing = find_data(str(name)).train
        assert [listing.label(row) for row in (0, 1)] == labels
        assert next(Images(listing, TINY, None).batches())[0][:, 0, 0, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.parquet": {"text": ["a"]}}, "0 columns of images among text"),
        ({"train.parquet": {"image": greys([1, 2]), "label": [0, None]}}, "1 of 2 rows have no label"),
        ({"train.parquet": {"image": greys([1]), "label": [2], "names": ["a", "b"]}}, "label 2, which is no class"),
        ({"train-0.parquet": {"image": greys([1])}, "train-1.parquet": {"img": greys([1])}}, "lacks the column image"),
        ({"val-0.parquet": {"image": greys([1])}, "val-1.parquet": {"image": greys([1])}}, "no training files"),
        ({f"{name}/train.parquet": {"image": greys([1])} for name in "ab"}, "several data sets"),
        ({"train.parquet": None}, r"Cannot read .*train\.parquet"),
    ],
)
def test_shards_that_cannot_be_used_are_named(tmp_path, files, message):
    for name, columns in files.items():
        write(tmp_path / name, **columns) if columns else (tmp_path / name).write_text("version https://git-lfs")
    with pytest.raises(skipless.InputError, match=message):
        find_data(str(tmp_path))


def test_a_pass_reads_each_row_group_once_and_names_broken_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "WINDOW_BYTES", 4000)
    write(tmp_path / "train.parquet", image=[*greys(range(199)), {"bytes": b"text", "path": None}])
    listing = find_data(str(tmp_path)).train
    assert 1 < listing.window < 10
    order = listing.shuffled(torch.arange(200), torch.Generator().manual_seed(0))
    images = Images(listing, TINY, None, cache_bytes=0)
    values = [value for row in order for pixels, _ in images.part(row[None]).batches() for value in pixels[:, 0, 0, 0]]
    assert values != sorted(values) == list(range(199))
    assert listing._group.cache_info().misses == 20
    assert images.decoder.unreadable == [f"{tmp_path / 'train.parquet'}, row 199"]
