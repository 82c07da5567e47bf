import json
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from pyg_textgnn.pretrained.loading import PretrainedModel
from pyg_textgnn.pretrained.word_vectors import read_vectors
from pyg_textgnn.utils.errors import InputError, Option
from tests.pretrained.tiny_models import tiny_model


def test_remote_code_is_not_executed(tmp_path):
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    with pytest.raises(InputError, match="custom code"):
        PretrainedModel(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_hub_kernels_are_disabled(tiny_bert):
    assert not PretrainedModel(tiny_bert).model.use_kernels


def test_invalid_model_paths_are_rejected(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(InputError, match=r"no config\.json"):
        PretrainedModel(tmp_path)
    with pytest.raises(InputError, match="is a file"):
        PretrainedModel(tmp_path / "notes")


def test_missing_tokenizer_dependency_is_reported(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fugashi", None)
    settings = tiny_model(tmp_path, fast=False) / "tokenizer_config.json"
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "word_tokenizer_type": "mecab"}))
    with pytest.raises(InputError, match=r"needs a package.*(fugashi|protobuf)"):
        PretrainedModel(tmp_path)


TABLE = np.array([[9, 9], [1, 0], [0, 1], [0.5, 0]], np.float32)
EXPECTED = {"cat": [1, 0], "dog": [0, 1], "cats": [0.75, 0]}


def write_static_model(directory, tensors, kind="WordPiece"):
    if kind == "WordPiece":
        tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "cat": 1, "dog": 2, "##s": 3}, unk_token="[UNK]"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    else:
        tokenizer = Tokenizer(
            models.Unigram([(subword, -1) for subword in ["[UNK]", "▁cat", "▁dog", "s"]], 0)
        )
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    directory.mkdir(exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    save_file(tensors, directory / "model.safetensors")


def read_as_dict(directory):
    vectors = read_vectors(directory, ["cats", "bird"], extra_count=10)
    return dict(zip(vectors.words, vectors.table.tolist(), strict=True))


@pytest.mark.parametrize("kind", ["WordPiece", "Unigram"])
@pytest.mark.parametrize(
    ("subdirectory", "tensors"),
    [
        ("", {"embeddings": TABLE}),
        (
            "",
            {"embeddings": TABLE[:3], "mapping": np.array([0, 1, 2, 1]), "weights": np.array([1, 1, 1, 0.5])},
        ),
        ("", {"embedding.weight": TABLE.astype(np.float16)}),
        ("0_StaticEmbedding", {"embedding.weight": TABLE}),
    ],
)
def test_static_layouts(subdirectory, tensors, kind, tmp_path):
    write_static_model(tmp_path / subdirectory, tensors, kind)
    assert read_as_dict(tmp_path) == EXPECTED


def test_int8_embeddings_are_dequantized(tmp_path):
    write_static_model(tmp_path, {"embeddings": (127 * TABLE.clip(max=1)).astype(np.int8)})
    assert read_as_dict(tmp_path)["cat"] == [1, 0]


def test_static_model_as_encoder_error_recommends_vectors(tmp_path):
    write_static_model(tmp_path, {"embeddings": TABLE})
    (tmp_path / "config.json").write_text('{"model_type": "model2vec", "architectures": ["StaticModel"]}')
    with pytest.raises(InputError, match="no encoder") as error:
        PretrainedModel(tmp_path)
    assert Option("vectors") in error.value.args
    assert read_as_dict(tmp_path) == EXPECTED


def test_missing_tokenizer_file_is_reported(tmp_path):
    save_file({"embeddings": TABLE}, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        read_as_dict(tmp_path)
