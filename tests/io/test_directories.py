import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pyg_textgnn.io import ReadOptions, read_labelled
from pyg_textgnn.utils.errors import InputError


def test_directory_per_class(read_records, write_file, tmp_path):
    for name in ["train/bus/1.txt", "train/train/deep/2", "train/README", "test/bus/3.txt"]:
        write_file(name, name[-5:])
    write_file("train/bus/.DS_Store", b"\xff")
    data = read_labelled(tmp_path)
    assert (data.records, data.labels, data.unlabelled) == (
        ["1.txt", "eep/2"],
        ["bus", "train"],
        ["file README"],
    )
    assert read_labelled(tmp_path / "train") == data
    assert read_records(tmp_path) == ["3.txt"]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_document_line_endings_are_normalized(write_file, tmp_path, newline):
    write_file("a/1.txt", f"one{newline}two")
    assert read_labelled(tmp_path).records == ["one\ntwo"]


def test_splits_ignore_other_directories(write_file, tmp_path):
    for name in ("train", "dev", "test"):
        write_file(f"{name}.csv", f"text,label\n{name},a\n")
    write_file("model/model.json", "{}")
    assert [read_labelled(tmp_path, split=split).records for split in ("train", "val")] == [
        ["train"],
        ["dev"],
    ]


@pytest.mark.parametrize(
    ("train", "other", "split"), [("train", "val", "val"), ("Training", "testing", "test")]
)
def test_splits_are_never_classes(write_file, tmp_path, train, other, split):
    for name in (f"{train}/a/1", f"{train}/b/2", f"{other}/a/3", "logs/4"):
        write_file(name, name[-1])
    assert read_labelled(tmp_path).labels == ["a", "b"]
    assert read_labelled(tmp_path, split=split).records == ["3"]


def test_directory_of_tables_is_concatenated(read_records, write_file, tmp_path):
    write_file("parts/a.csv", "text,label\nx,a\ny,b\n")
    write_file("parts/b.jsonl", '{"label": "a", "text": "z"}')
    assert read_records(tmp_path / "parts", format="folder")[0].startswith("text,label")
    write_file("parts/_SUCCESS", "")
    assert read_records(tmp_path / "parts") == ["x", "y", "z"]
    write_file("parts/c.csv", "body,label\nw,a\n")
    with pytest.raises(InputError, match=r"c\.csv has other columns"):
        read_records(tmp_path / "parts")

    table = pa.table({"text": ["x", "y", "z"], "label": ["a/b", "c", None]})
    pq.write_to_dataset(table, tmp_path / "partitioned", ["label"])
    data = read_labelled(tmp_path / "partitioned")
    assert (data.records, data.labels, len(data.unlabelled)) == (["x", "y"], ["a/b", "c"], 1)

    for i, name in enumerate(["train-00000-of-00002", "train-00001-of-00002", "test-00000-of-00001"]):
        pq.write_table(table.slice(i, 1), write_file(f"shards/{name}.parquet", ""))
    assert read_labelled(tmp_path / "shards").records == ["x", "y"]
    assert read_records(tmp_path / "shards") == ["z"]


def test_texts_and_labels_in_parallel_files(write_file, tmp_path):
    write_file("train_labels.txt", "1\n0\n")
    texts = write_file("train_text.txt", "good soup\nlate goal\n")
    for source in (tmp_path, texts):
        with pytest.raises(InputError, match="one table with a text column and a label column"):
            read_labelled(source)


@pytest.mark.parametrize("pattern", ["{}.txt", "reviews.{}", "{}/part.txt"])
def test_file_per_class(write_file, tmp_path, pattern):
    write_file(pattern.format("neg"), "dull\n\nslow\n")
    write_file(pattern.format("pos"), "fun\n")
    if "/" not in pattern:
        with pytest.raises(InputError, match="format='lines'"):
            read_labelled(tmp_path)
    data = read_labelled(tmp_path, ReadOptions(format="lines"))
    assert (data.records, data.labels) == (["dull", "slow", "fun"], ["neg", "neg", "pos"])
