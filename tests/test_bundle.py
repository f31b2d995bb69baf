import json
import shutil

import pytest

import cnewscls
from cnewscls import bundle
from cnewscls.errors import ModelError


@pytest.fixture
def model(tiny_cascade, tmp_path):
    return shutil.copytree(tiny_cascade, tmp_path / "model")


def test_every_serving_file_is_missed_when_gone_and_noticed_when_damaged(model):
    names = bundle.serving_files(model, "fp32")
    assert len(names) == 6
    for name in names:
        whole = (model / name).read_bytes()
        (model / name).write_bytes(whole[:-9] + b"\x01" + whole[-8:])
        with pytest.raises(ModelError, match="damaged"):
            cnewscls.Classifier.load(model)
        (model / name).unlink()
        with pytest.raises(ModelError, match=name):
            cnewscls.Classifier.load(model)
        (model / name).write_bytes(whole)


def test_a_newer_format_is_refused(model):
    path = model / bundle.MANIFEST
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"format": bundle.FORMAT + 1}))
    with pytest.raises(ModelError, match=rf"format {bundle.FORMAT + 1}.*Upgrade"):
        bundle.read_manifest(model)


def test_a_changed_label_is_damage(model):
    path = model / bundle.MANIFEST
    path.write_text(path.read_text("utf-8").replace("体育", "体操", 1), "utf-8")
    with pytest.raises(ModelError, match="does not match its hash"):
        bundle.read_manifest(model)


def test_serving_needs_no_training_files(model, tiny_cascade):
    shutil.rmtree(model / bundle.TRAINING)
    texts = ["球队赢得比赛", "央行宣布降息"]
    assert cnewscls.Classifier.load(model).predict(texts) == cnewscls.Classifier.load(tiny_cascade).predict(
        texts
    )
    with pytest.raises(ModelError, match=r"checkpoint\.pt is missing"):
        cnewscls.export_onnx(model, precision="fp16")


def test_one_run_at_a_time_changes_a_folder(model):
    with bundle.locked(model), pytest.raises(ModelError, match="Another run"):
        cnewscls.export_onnx(model)
