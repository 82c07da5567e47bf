import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq

from pyg_textgnn.io import ReadOptions, read_labelled


def test_parquet(tmp_path):
    pq.write_table(pa.table({"text": ["x", None, "z"], "label": [1, 2, None]}), tmp_path / "a.parquet")
    data = read_labelled(tmp_path / "a.parquet")
    assert (data.records, data.labels, data.unlabelled) == (["x", ""], [1, 2], ["row 3"])


def write_class_labels(path, labels, feature):
    metadata = {"huggingface": json.dumps({"info": {"features": {"label": feature}}})}
    pq.write_table(pa.table({"text": ["x"] * len(labels), "label": labels}, metadata=metadata), path)
    return path


def test_class_label_names_and_unlabelled_rows(tmp_path):
    feature = {"names": ["neg", "pos"], "_type": "ClassLabel"}
    path = write_class_labels(tmp_path / "a.parquet", [1, -1, 0], feature)
    data = read_labelled(path)
    assert (data.labels, data.unlabelled) == (["pos", "neg"], ["row 2"])
    assert read_labelled(path, ReadOptions(label_ids=True)).labels == [1, 0]
    assert read_labelled(path, ReadOptions().apply_schema(None, [0, 1])).labels == [1, 0]
    assert read_labelled(path, ReadOptions().apply_schema(None, ["neg", "pos"])).labels == ["pos", "neg"]
    write_class_labels(path, [[0, 1], [], [-1]], {"feature": feature, "_type": "List"})
    assert read_labelled(path).labels == [["neg", "pos"], []]
    assert read_labelled(write_class_labels(path, ["a", "b"], feature)).labels == ["a", "b"]
    assert read_labelled(write_class_labels(path, [-1, 1], {"_type": "Value"})).labels == [-1, 1]


def test_nanosecond_timestamps_without_pandas(tmp_path):
    timestamp = pa.timestamp("ns")
    columns = {
        "text": ["x"],
        "label": ["a"],
        "sent": pa.array([1], timestamp),
        "edits": pa.array([[{"at": 1}]], pa.list_(pa.struct([("at", timestamp)]))),
        "delay": pa.array([1], pa.duration("ns")),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    code = """
import sys
class BlockPandas:
    def find_spec(self, name, *arguments):
        if name == "pandas":
            raise ImportError(name)
sys.meta_path.insert(0, BlockPandas())
from pyg_textgnn.io import ReadOptions, read_labelled
print(read_labelled(sys.argv[1]).records[0]["sent"])
"""
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "a.parquet"], text=True)
    assert output.strip() == "1970-01-01 00:00:00.000000001"
