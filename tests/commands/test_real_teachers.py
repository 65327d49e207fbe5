"""Published weights on real images. These need SKIPLESS_TEST_DATA."""

import subprocess
import sys

import pytest
from conftest import linked

pytestmark = pytest.mark.journey


@pytest.fixture(scope="module")
def cifar(shared_data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cifar")
    subprocess.run([sys.executable, shared_data / "unpack-cifar10", folder, "50"], check=True)
    return folder


def test_cifar_resnet20_stays_close_at_its_own_cost(cli, shared_data, cifar):
    weights = shared_data / "teachers/cifar10-resnet20.th"
    words = ["--teacher", "cifar_resnet20", "--weights", weights, "--data", cifar, "--budget", 1, "--epochs", 1]
    report = cli("distill", *words, "--no-flip", "--json").json
    assert report["teacher"]["accuracy"] == pytest.approx(91.7, abs=2)
    assert report["result"]["plain"] and report["result"]["macs"] <= report["teacher"]["macs"]
    assert report["comparison"]["drop"] < 2.5 and report["comparison"]["agreement"] > 92
    untrained, trained, _ = (each["divergence"] for each in report["training"]["candidates"])
    assert untrained != trained < 1.2 and report["training"]["steps"] > 0


def test_imagenet_folders_map_by_wordnet_id(cli, shared_data, tmp_path):
    photos = linked(shared_data / "imagenette", tmp_path / "photos", 10)
    words = ["distill", "--teacher", "resnet18", "--data", photos, "--input-size", 128]
    assert "only 10 of the teacher's 1000" in cli(*words).err
    report = cli(*words, "--only-these-classes", "--budget", 2, "--json").json
    assert report["result"]["exact"] and report["comparison"]["classes"] == 10
    assert report["result"]["accuracy"] == report["teacher"]["accuracy"] > 85
