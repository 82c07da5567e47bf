import errno
import itertools
import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch

from pyg_textgnn import InputError, TextGNNClassifier
from pyg_textgnn.storage import model_directory
from tests.estimators.tasks import CLASSIFIER_FACTORIES, make_task


def write(directory, version):
    def save_encoder(path):
        path.mkdir()
        with (path / "config.json").open("w") as file:
            file.write(str(version))
            os.fsync(file.fileno())

    model_directory.write_model(
        directory, {"v": version}, {"v": version}, {"v": np.array([version])}, save_encoder
    )


def read_version(directory):
    return model_directory.load_model(directory, get_stored_version)


def get_stored_version(stored):
    encoder = int((stored.encoder_directory / "config.json").read_text())
    (version,) = {stored.description["v"], stored.state["v"], int(stored.arrays["v"][0]), encoder}
    return version


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def model():
    return CLASSIFIER_FACTORIES["default"]().fit(*make_task())


@pytest.mark.parametrize("kind", CLASSIFIER_FACTORIES)
def test_model_directory_contains_only_json_and_safetensors(kind, tmp_path, monkeypatch):
    fitted = CLASSIFIER_FACTORIES[kind]().fit(*make_task())
    fitted.save(tmp_path / "new" / "model")
    files = read_files(tmp_path)
    assert sorted(path.suffix for path in files) == [".json", ".json", ".safetensors"]
    for path, content in files.items():
        assert (json.loads if path.suffix == ".json" else safetensors.numpy.load)(content)
    index = json.loads(files[tmp_path / "new" / "model" / "model.json"])
    assert index["format_version"] == 3
    assert index["settings"]["dropout"] == fitted.settings_["dropout"] > 0
    for module, name in ((pickle, "load"), (pickle, "loads"), (torch, "load"), (np, "load")):
        monkeypatch.delattr(module, name)
    assert type(fitted).load(tmp_path / "new" / "model").classes_.tolist() == fitted.classes_.tolist()


@pytest.mark.parametrize("part", ["model.json", "state-*", "weights-*", "encoder-*/config.json"])
@pytest.mark.parametrize("damage", ["remove", "cut", "edit"])
def test_corruption_raises_and_save_repairs_it(part, damage, tmp_path):
    write(tmp_path, 77)
    (path,) = tmp_path.glob(part)
    content = path.read_bytes()
    path.write_bytes(
        content[: len(content) // 2] if damage == "cut" else content.replace(b"77", b"78").replace(b"M", b"N")
    )
    if damage == "remove":
        path.unlink()
    with pytest.raises(InputError, match=part.split("-")[0]):
        model_directory.load_model(tmp_path, lambda stored: stored)
    write(tmp_path, 77)
    assert read_version(tmp_path) == 77


def test_newer_model_format_raises(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(model_directory, "FORMAT_VERSION", model_directory.FORMAT_VERSION + 1)
        write(tmp_path, 1)
    with pytest.raises(InputError, match=r"format 4.*upgrade"):
        TextGNNClassifier.load(tmp_path)


@pytest.mark.parametrize("change", [{"model": "lstm"}, {"params": {"new_setting": 1}}])
def test_unknown_model_type_or_setting_raises(model, change, tmp_path):
    model.save(tmp_path)
    stored = model_directory.load_model(tmp_path, lambda stored: stored)
    model_directory.write_model(tmp_path, stored.description | change, stored.state, stored.arrays)
    with pytest.raises(InputError, match="upgrade"):
        TextGNNClassifier.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "content"),
    [("thesis.txt", "mine"), ("model.json", '{"format": "layers"}'), ("model.json", "{"), ("a/b", "")],
)
def test_unrelated_directory_is_not_modified(model, name, content, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(content)
    for destination in (tmp_path, tmp_path / name, tmp_path / name / "below"):
        with pytest.raises(InputError, match=r"not a model|is a file"):
            model.save(destination)
    with pytest.raises(InputError):
        TextGNNClassifier.load(tmp_path)
    assert read_files(tmp_path) == {tmp_path / name: content.encode()}


def test_missing_directory_raises(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        TextGNNClassifier.load(tmp_path / "missing")


def test_overwrite_preserves_user_files(tmp_path):
    write(tmp_path, 1)
    (tmp_path / "weights-notes.txt").write_text("mine")
    write(tmp_path, 2)
    assert read_version(tmp_path) == 2
    assert len(read_files(tmp_path)) == 5 and (tmp_path / "weights-notes.txt").read_text() == "mine"


def test_metadata_must_be_json(model, tmp_path, monkeypatch):
    model.save(tmp_path)
    before = read_files(tmp_path)
    monkeypatch.setattr(model, "metadata_", {"when": object()})
    with pytest.raises(InputError, match="metadata_"):
        model.save(tmp_path)
    assert read_files(tmp_path) == before


def patch_filesystem_calls(patch, action):
    def wrap_with_action(function):
        return lambda *args, **kwargs: (action(), function(*args, **kwargs))[1]

    for owner, name in (
        (os, "fsync"),
        (Path, "replace"),
        (Path, "rename"),
        (Path, "unlink"),
        (shutil, "rmtree"),
    ):
        patch.setattr(owner, name, wrap_with_action(getattr(owner, name)))


def test_save_is_atomic_if_the_process_is_killed(tmp_path, monkeypatch):
    directory, snapshots = tmp_path / "model", []
    write(directory, 1)
    with monkeypatch.context() as patch:  # A snapshot equals the state that a killed process leaves.
        patch_filesystem_calls(
            patch, lambda: snapshots.append(shutil.copytree(directory, tmp_path / str(len(snapshots))))
        )
        write(directory, 2)
    versions = list(map(read_version, snapshots))
    assert versions == sorted(versions) and set(versions) == {1, 2}
    for snapshot in snapshots:
        write(snapshot, 3)
        assert read_version(snapshot) == 3 and len(read_files(snapshot)) == 4


@pytest.mark.parametrize(
    "error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()], ids=repr
)
@pytest.mark.parametrize("new_version", [1, 2])
def test_save_is_atomic_if_an_exception_is_raised(error, new_version, tmp_path, monkeypatch):
    for point in itertools.count():
        directory, calls = tmp_path / str(point), itertools.count()
        write(directory, 1)
        before = read_files(directory)

        def fail(calls=calls, point=point):
            if next(calls) == point:
                raise error

        try:
            with monkeypatch.context() as patch:
                patch_filesystem_calls(patch, fail)
                write(directory, new_version)
            break
        except type(error):
            assert read_version(directory) == new_version or read_files(directory) == before
    assert point > 8


def test_concurrent_saves_and_loads(tmp_path):
    write(tmp_path, 0)
    with ThreadPoolExecutor(3) as pool:
        saves = [pool.submit(write, tmp_path, version % 3) for version in range(12)]
        while not all(save.done() for save in saves):
            assert read_version(tmp_path) in (0, 1, 2)
    assert [save.exception() for save in saves] == [None] * 12
    assert read_version(tmp_path) in (0, 1, 2) and len(read_files(tmp_path)) == 4


@pytest.mark.parametrize("reads_encoder", [True, False])
@pytest.mark.parametrize("read_only", [True, False])
def test_load_retries_if_the_encoder_is_replaced_concurrently(
    reads_encoder, read_only, tmp_path, monkeypatch
):
    def deny(path):
        raise PermissionError(errno.EROFS, "Read-only file system")

    def restore(stored):
        if stored.description["v"] == 1:
            write(tmp_path, 2)
            if read_only:
                monkeypatch.setattr(model_directory, "acquire_file_lock", deny)
        return get_stored_version(stored) if reads_encoder else stored.description["v"]

    write(tmp_path, 1)
    assert model_directory.load_model(tmp_path, restore) == 2
