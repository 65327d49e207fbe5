from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from conftest import linked
from PIL import Image
from timm.data import create_transform

import skipless
from skipless.data.augment import augment
from skipless.data.classes import match_classes
from skipless.data.images import Images, split
from skipless.data.preprocessing import IMAGENET, Preprocessing
from skipless.data.sources import find_data
from skipless.zoo.names import build

TINY = Preprocessing((8, 8), *IMAGENET)
GREY = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)


def write(path, pixels=GREY):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, "PNG")


@pytest.mark.parametrize("size", [(300, 451), (517, 240), (224, 224), (100, 90)])
def test_preprocessing_is_timms(size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    ours = Preprocessing((224, 224), *IMAGENET, 0.95, "bicubic")
    actual = ours.normalise(torch.tensor(ours.pixels(image)).permute(2, 0, 1))
    torch.testing.assert_close(actual, create_transform(224, crop_pct=0.95, interpolation="bicubic")(image))


def test_pictures_as_people_save_them_give_the_same_pixels(tmp_path):
    clean, turned = Image.fromarray(GREY), Image.Exif()
    turned[0x0112] = 6
    clean.save(tmp_path / "grey é.PNG")
    clean.convert("RGBA").save(tmp_path / "alpha.png")
    clean.convert("P").save(tmp_path / "palette.bmp")
    clean.convert("CMYK").save(tmp_path / "print.tiff")
    clean.save(tmp_path / "web.webp", lossless=True)
    Image.fromarray(GREY.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    clean.rotate(90).save(tmp_path / "turned.png", exif=turned)
    pixels, _ = next(Images(find_data(str(tmp_path)).train, TINY, None).batches())
    assert torch.equal(pixels, torch.tensor(GREY).expand(7, 3, 8, 8))


def test_layout_ignores_case_and_clutter(tmp_path):
    for name in ("Train/cat/1.png", "Train/dog/more/2.JPG", "Train/.ipynb_checkpoints/3.png", "Train/cat/._1.png"):
        write(tmp_path / name)
    for name in ("Valid/dog/4.png", "test/cat/5.png", "__MACOSX/Train/6.png", "Train/preview.png"):
        write(tmp_path / name)
    (tmp_path / "Train/cat/Thumbs.db").touch()
    (tmp_path / "Train/cat/loop").symlink_to(tmp_path / "Train/cat")
    source = find_data(str(tmp_path))
    found = [(source.train.place(at), source.train.label(at)) for at in range(len(source.train))]
    assert found == [(str(tmp_path / "Train/cat/1.png"), "cat"), (str(tmp_path / "Train/dog/more/2.JPG"), "dog")]
    classes = match_classes(source.train.classes, None, 2, False)
    assert Images(source.validation, TINY, classes).labels.tolist() == [1]


@pytest.mark.parametrize("cache", [0, 2**30])
def test_unreadable_pictures_are_named_and_left_out(tmp_path, cache):
    write(tmp_path / "a/good.png")
    write(tmp_path / "b/good.png")
    (tmp_path / "a/broken.png").write_bytes(b"not a picture")
    images = Images(find_data(str(tmp_path)).train, TINY, match_classes(["a", "b"], None, 2, False), cache)
    for _ in range(2):
        assert next(images.batches())[1].tolist() == [0, 1]
    assert images.decoder.unreadable == [str(tmp_path / "a/broken.png")] and len(images.readable()) == 2


def test_pictures_whose_values_or_format_are_unknown_are_named(tmp_path):
    write(tmp_path / "good.png")
    Image.fromarray((GREY / 255).astype(np.float32)).save(tmp_path / "float.tif")
    (tmp_path / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    images = Images(find_data(str(tmp_path)).train, TINY, None).readable(3)
    assert images.decoder.unreadable == [str(tmp_path / name) for name in ("float.tif", "phone.HEIC")]


def test_classes_that_differ_only_in_case_stay_apart():
    for known in (None, ["A", "B", "a"]):
        assert match_classes(["A", "B", "a"], known, 3, False).index(["A", "a", "b"]) == {"A": 0, "a": 2, "b": 1}


def test_splits_share_no_image(digit_folders):
    splits = split(find_data(str(digit_folders / "train")), TINY, None, 0.1, 1000)
    members = torch.cat([part.members for part in (splits.train, splits.val, splits.test)])
    assert splits.test_is_training and sorted(members.tolist()) == list(range(1437))
    assert (len(splits.test), len(splits.val)) == (287, 115)


def test_a_set_larger_than_the_cache_gives_the_same_batches(digit_folders):
    listing, classes = find_data(str(digit_folders)).validation, match_classes(list("0123456789"), None, 10, False)
    streams = [
        Images(listing, TINY, classes, 192 * room).endless(36, torch.Generator().manual_seed(0)) for room in (50, 1000)
    ]
    small, large = ([next(stream) for _ in range(20)] for stream in streams)
    torch.testing.assert_close(small, large)
    labels = torch.cat([labels for _, labels in small])
    assert torch.equal(labels[:360].bincount(), labels[360:].bincount()) and not torch.equal(*labels.chunk(2))


def test_class_matching():
    known = ["zebra", "Sea lion", "cat"]
    by_name = match_classes(["cat", "sea_lion", "zebra"], known, 3, False)
    assert by_name.index(["cat", "zebra"]) == {"cat": 2, "zebra": 0}
    subset = match_classes(["cat", "zebra"], known, 3, True)
    assert (subset.kept, subset.index(["cat"])) == ([0, 2], {"cat": 1})
    assert match_classes(["a", "b", "c"], known, 3, False).how == "in sorted order"
    for folders in (["cat", "zebra"], ["a", "b"], ["cat", "dog", "emu"]):
        with pytest.raises(skipless.InputError, match=r"`finetune=True`.*`ignore_labels=True`"):
            match_classes(folders, known, 3, False)


@pytest.mark.parametrize("size", [(16, 24), (96, 80)])
def test_augmentation_mirrors_only_when_allowed(size):
    torch.manual_seed(0)
    ramp = torch.arange(size[1], dtype=torch.uint8).expand(64, 3, *size)

    def rising(mirror):
        row = augment(ramp, mirror)[:, 0, size[0] // 2].float()
        return (row[:, size[1] // 2 + 2] > row[:, size[1] // 2 - 2]).sum()

    assert rising(False) == 64 and 16 < rising(True) < 48


@pytest.mark.parametrize(("crop_mode", "resize"), [("squash", "stretch"), ("border", "letterbox")])
@pytest.mark.parametrize("size", [(300, 451), (517, 240)])
def test_timms_other_crop_modes(crop_mode, resize, size):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8))
    ours = Preprocessing((224, 224), *IMAGENET, 0.95, "bicubic", resize)
    actual = ours.normalise(torch.tensor(ours.pixels(image)).permute(2, 0, 1))
    expected = create_transform(224, crop_pct=0.95, interpolation="bicubic", crop_mode=crop_mode)(image)
    torch.testing.assert_close(actual, expected)


def test_a_timm_model_brings_its_crop_mode():
    assert timm.get_pretrained_cfg(name := "convnext_tiny.fb_in22k_ft_in1k_384").crop_mode == "squash"
    with torch.device("meta"):
        assert build(name, False).preprocessing["resize"] == "stretch"


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P"])
@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_transparent_ground_shows(mode, ink, ground, tmp_path):
    strokes = GREY > 128
    drawing = Image.fromarray(np.dstack([*[np.full_like(GREY, ink)] * 3, 255 * strokes.astype(np.uint8)]))
    drawing.convert(mode).save(tmp_path / "drawing.png")
    assert np.array_equal(TINY.pixels(Image.open(tmp_path / "drawing.png"))[..., 0], np.where(strokes, ink, ground))


@pytest.mark.parametrize("bits", [8, 12, 16])
def test_deep_grey_is_scaled_by_the_bits_that_it_uses(bits):
    assert np.array_equal(TINY.pixels(Image.fromarray(GREY.astype(np.uint16) << (bits - 8)))[..., 0], GREY)


def test_images_of_one_colour_are_no_data_set(tmp_path):
    for number in range(30):
        write(tmp_path / f"{number}.png", np.full((8, 8), 7, np.uint8))
    with pytest.raises(skipless.InputError, match="each decodes to the one colour 7, 7, 7"):
        split(find_data(str(tmp_path)), TINY, None, 0.1, 10)


@pytest.mark.parametrize(
    ("train", "validation"),
    [("seg_train/seg_train", "seg_test/seg_test"), ("Training", "Testing"), ("train", "eval"), ("TrainSet", "val2017")],
)
def test_split_folders_under_other_names(train, validation, tmp_path):
    for name in (f"{train}/cat/1.png", f"{train}/dog/2.png", f"{validation}/cat/3.png", "seg_pred/4.png"):
        write(tmp_path / name)
    source = find_data(str(tmp_path))
    assert (source.train.classes, len(source.train), len(source.validation)) == (["cat", "dog"], 2, 1)


def test_a_class_may_be_called_train(tmp_path):
    for name in ("bus", "tank", "tractor", "train"):
        write(tmp_path / name / "1.png")
    assert find_data(str(tmp_path)).train.classes == ["bus", "tank", "tractor", "train"]


def test_folders_that_look_like_splits_are_not_taken_for_classes(tmp_path):
    for name in ("a/cat", "a/dog", "b/cat", "b/dog"):
        write(tmp_path / name / "1.png")
    with pytest.raises(skipless.InputError, match="look like splits"):
        find_data(str(tmp_path))


def test_an_empty_class_folder_shifts_no_label(cli, teacher, digit_folders):
    data = linked(digit_folders, Path("data"), 20)
    for picture in data.glob("*/3/*"):
        picture.unlink()
    report = cli("convert", *teacher[1:], "--data", data, "--budget", 3, "--json").json
    assert report["classes"] == list("0123456789") and report["teacher"]["accuracy"] > 90
    assert "class folder 3 in" in cli("train", "--model", "cifar_resnet20", "--data", data).err


def test_more_class_folders_than_outputs_are_refused(cli, teacher):
    for number in range(300):
        write(Path("data", f"class{number // 3}", f"{number}.png"), np.roll(GREY, number))
    result = cli("convert", *teacher[1:], "--data", "data", "--budget", 3)
    assert result.status == 2 and "100 classes do not match the teacher's 10 outputs" in result.err
    result = cli("convert", *teacher[1:], "--data", "data", "--budget", 3, "--ignore-labels", "--mean", 0.5, "--json")
    assert "no labels, as --ignore-labels asks" in result.err and result.json["data"]["quoted"] == 60
