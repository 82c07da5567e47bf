import abc
import dataclasses
import functools
import importlib
import os
import pickle
import subprocess
import sys
import types

import pytest
import torch
from torch_geometric.nn import MessagePassing

from pyg_textgnn.experiments.fingerprint import compute_digest, compute_path_digest

SOURCE = """
import functools, re
from pyg_textgnn import EdgeType
WORDS = {"not", "never", "no"}
PATTERN = re.compile("a+")

@functools.cache
def is_cue(token):
    return token in WORDS or PATTERN.match(token)

def make_edge_type(distance):
    class Cues(EdgeType):
        def __call__(self, document, first=0):
            return [distance + first for token in document.tokens if is_cue(token)]
    return Cues

edge_type = make_edge_type(3)
"""


def compute_source_digest(source):
    namespace = {"__name__": "notebook_cell"}
    exec(source, namespace)
    return compute_digest(namespace["edge_type"])


@pytest.mark.parametrize(
    "edit", [('"never"', '"nor"'), ("a+", "b+"), ("(3)", "(4)"), ("first=0", "first=1"), (" or ", " and ")]
)
def test_edit_of_referenced_code_changes_digest(edit):
    assert compute_source_digest(SOURCE.replace(*edit)) != compute_source_digest(SOURCE)


def test_comments_and_unrelated_lines_keep_digest():
    assert compute_source_digest("# A comment.\nseeds = 5\n" + SOURCE) == compute_source_digest(SOURCE)


@pytest.mark.slow
def test_digest_is_equal_across_processes():
    program = f"""from pyg_textgnn.experiments.fingerprint import compute_digest
exec({SOURCE!r}, namespace := {{"__name__": "notebook_cell"}})
print(compute_digest(namespace["edge_type"]))"""
    output = subprocess.check_output(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONHASHSEED": "7"}
    )
    assert output.decode().strip() == compute_source_digest(SOURCE)


def test_layer_digest_is_unchanged_by_forward_pass():
    class Layer(MessagePassing):
        def forward(self, x, edge_index):
            return self.propagate(edge_index, x=x)

    before = compute_digest(Layer)
    Layer()(torch.ones(2, 1), torch.tensor([[0], [1]]))
    assert compute_digest(Layer) == before


def test_archive_digest_depends_on_contents_and_member(tmp_path):
    archive = tmp_path / "vectors.zip"
    archive.write_text("first")
    digests = {compute_path_digest(archive / "a.txt"), compute_path_digest(archive / "b.txt")}
    archive.write_text("second")
    assert len(digests | {compute_path_digest(archive / "a.txt")}) == 3


def test_torch_module_digest_depends_on_weights():
    first, second = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    assert compute_digest(first) != compute_digest(second)
    second.load_state_dict(first.state_dict())
    assert compute_digest(first) == compute_digest(second)


def test_static_model_digest_includes_subdirectory(tmp_path):
    table = tmp_path / "0_StaticEmbedding" / "model.safetensors"
    table.parent.mkdir()
    table.write_text("first")
    before = compute_path_digest(tmp_path)
    table.write_text("second")
    assert compute_path_digest(tmp_path) != before


def test_namespace_package_is_hashed_by_contents(tmp_path, monkeypatch):
    (tmp_path / "word_lists").mkdir()
    (tmp_path / "word_lists" / "cues.py").write_text("WORDS = ['not']")
    monkeypatch.syspath_prepend(tmp_path)
    cues = importlib.import_module("word_lists.cues")
    before = compute_digest(sys.modules["word_lists"])
    cues.WORDS.append("never")
    assert compute_digest(sys.modules["word_lists"]) != before


def get_distance(document, distance=1):
    return distance


class ScalingDecorator:
    def __init__(self, function, factor):
        functools.update_wrapper(self, function)
        self.factor = factor


@pytest.mark.parametrize(
    "wrap",
    [
        lambda value: functools.update_wrapper(functools.partial(get_distance, distance=value), get_distance),
        lambda value: ScalingDecorator(get_distance, value),
        lambda value: functools.wraps(os.path.join)(lambda document, distance=value: distance),
        lambda value: types.new_class(
            "Dynamic", (abc.ABC,), exec_body=lambda body: body.update(distance=value)
        ),
    ],
    ids=["partial", "decorator object", "named after installed code", "dynamic class"],
)
def test_wrapper_state_changes_digest(wrap):
    assert compute_digest(wrap(1)) == compute_digest(wrap(1)) != compute_digest(wrap(3))


def test_module_without_file_is_hashed_by_contents(monkeypatch):
    module = types.ModuleType("generated_module")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("def get_distance(): return DISTANCE", vars(module))
    digests = set()
    for module.DISTANCE in (1, 3):
        digests |= {compute_digest(module), compute_digest(module.get_distance)}
    assert len(digests) == 4


def test_dynamic_global_lookup_has_no_digest():
    with pytest.raises(pickle.PicklingError, match="calls globals"):
        compute_digest(lambda name: globals()[name])


def test_dataclass_digest_depends_on_fields_and_not_on_use():
    @dataclasses.dataclass
    class Skip:
        distance: int = 2

    before = compute_digest(Skip())
    assert repr(dataclasses.replace(Skip())).endswith("(distance=2)")
    assert Skip.__annotations__ == {"distance": int}
    assert before == compute_digest(Skip()) != compute_digest(Skip(3))
