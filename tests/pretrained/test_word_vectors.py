import gzip
import re
import struct
import zipfile

import numpy as np
import pytest
from safetensors.numpy import load_file

from pyg_textgnn.pretrained.word_vectors import read_vectors
from pyg_textgnn.utils.errors import InputError
from tests.pretrained.tiny_models import PIECES, tiny_model

GLOVE = "the 1 2\ncat 0.5 -1e-1\ncafé 3 4\n猫 5 6\n"
EXPECTED = {"the": [1, 2], "cat": [0.5, np.float16(-0.1)], "café": [3, 4], "猫": [5, 6]}
BINARY = b"4 2\n" + b"".join(k.encode() + b" " + struct.pack("<2f", *v) + b"\n" for k, v in EXPECTED.items())


@pytest.fixture
def read_content(tmp_path):
    def read_content(content, words=(), extra_count=100, name="vectors.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        vectors = read_vectors(tmp_path / name, words, extra_count)
        assert vectors.table.dtype == np.float16
        assert len(set(vectors.words)) == len(vectors.words)
        return dict(zip(vectors.words, vectors.table.tolist(), strict=True))

    return read_content


@pytest.mark.parametrize(
    "content",
    [
        GLOVE,
        GLOVE.rstrip(),
        "4 2\n" + GLOVE,
        "\ufeff4 2\n" + GLOVE,
        "\ufeff" + GLOVE,
        GLOVE.replace("\n", " \r\n"),
        GLOVE.replace("\n", "\n\n "),
        GLOVE.replace(" ", "\t"),
        GLOVE.replace(" ", "  "),
        GLOVE.replace("é", "e\u0301"),
        GLOVE.upper(),
    ],
)
def test_text_format_variants(read_content, content):
    assert read_content(content) == EXPECTED


def test_gzip_and_binary(read_content):
    assert read_content(gzip.compress(GLOVE.encode()), name="v.txt.gz") == EXPECTED
    assert read_content(BINARY, name="v.bin") == EXPECTED
    assert read_content(gzip.compress(BINARY), ["猫"], 0, name="v.bin.gz") == {"猫": [5, 6]}


def test_text_format_is_detected_regardless_of_extension(read_content):
    assert read_content("4 2\n" + GLOVE, name="v.bin") == read_content(GLOVE, name="v.bin") == EXPECTED


def test_advice_for_a_misnamed_binary_file_works(read_content):
    with pytest.raises(InputError) as error:
        read_content(BINARY, name="v.vec")
    assert (
        read_content(BINARY, name="v" + re.search(r"end its name in (\S+)", str(error.value))[1]) == EXPECTED
    )


@pytest.mark.parametrize("key", [b"\xd0\xb6\xd0", b" ", b"", b"\t", b"\r", b"\n", b"the 66"])
@pytest.mark.parametrize("index", [0, 2, 4])
@pytest.mark.parametrize("header", [b"", b"5 2\n"])
def test_invalid_key_is_skipped_and_counted(read_content, caplog, key, index, header):
    lines = GLOVE.encode().splitlines()
    lines.insert(index, key + b" 0.7 8")
    assert read_content(header + b"\n".join(lines)) == EXPECTED
    assert "1 of 5 keys" in caplog.text


def test_zip_archives(tmp_path):
    path = tmp_path / "glove.zip"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("small.txt", "cat 1\n")
    assert read_vectors(path, ["cat"]).table.tolist() == [[1]]
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("large.bin", BINARY)
    with pytest.raises(InputError, match="several files") as error:
        read_vectors(path, ["the"])
    assert read_vectors(re.findall("'(.*?)'", str(error.value))[1], ["the"]).table.tolist() == [[1, 2]]


def test_requested_words_do_not_count_toward_extra_count(read_content):
    assert list(read_content(GLOVE, ["the", "猫", "absent"], extra_count=1)) == ["the", "cat", "猫"]


def test_empty_result_preserves_the_dimension(tmp_path):
    (tmp_path / "v.txt").write_text(GLOVE, encoding="utf-8")
    assert read_vectors(tmp_path / "v.txt", ["absent"]).table.shape == (0, 2)


def test_lowercase_key_has_priority_over_the_first(read_content):
    content = "Cat 1 1\nDOG 2 2\nDog 3 3\ncat 4 4\ncat 5 5\nCAT 6 6\n"
    assert read_content(content, ["dog"], extra_count=1) == {"cat": [4, 4], "dog": [2, 2]}


def test_keys_with_spaces_and_numeric_keys(read_content):
    content = "new york 1 2\nnew 3 4\n. . . 5 6\n1990 7 8\n\xa0 9 0\n"
    assert read_content(content) == {
        "new york": [1, 2],
        "new": [3, 4],
        ". . .": [5, 6],
        "1990": [7, 8],
        "\xa0": [9, 0],
    }


def test_multiple_chunks(read_content):
    content = "".join(f"w{i} {i} {-i}\n" for i in range(1500))
    assert read_content(content, extra_count=1500) == {f"w{i}": [i, -i] for i in range(1500)}


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "v.txt", "empty"),
        ("0 300\n", "v.txt", "empty"),
        ("a 1 2\nb 1\n", "v.txt", "line 2 ends in 1 numbers, not 2"),
        ("a 1 2\nb  1\n", "v.txt", "line 2 ends in 1 numbers, not 2"),
        ("5 2\n" + GLOVE, "v.txt", r"fewer vectors \(4\) than its header says \(5\)"),
        ("5 2\n" + GLOVE, "v.bin", "fewer vectors"),
        (b"2 2\n" + b"".join(b"a " + struct.pack("<2d", 1, 2) for _ in "12"), "v.bin", "32-bit"),
        ("2 2\nthe 0,51 0,25\ncat 0,11 0,37\n", "v.bin", "not a word followed by numbers"),
        ("a good film\t1\na bad film\t0\n", "v.txt", "not a word followed by numbers"),
        ("猫 1 2\n狗 3 4\n鱼汤 5 6\n".encode("gb18030"), "v.txt", "not UTF-8"),
        ("1 3\na 1 2\n", "v.txt", "have 2 numbers, not 3"),
        ("text,label\n", "v.txt", "not a word followed by numbers"),
        ("a 1 x 2\n", "v.txt", "not a word followed by numbers"),
        ("a 1 2\nb 1 x\n", "v.txt", "line 2 .* not a finite number"),
        ("a 1 2\nb nan 1\n", "v.txt", "line 2 .* not a finite number"),
        ("a 1 2\nb 1 1e9\n", "v.txt", "line 2 .* not a finite number"),
        (GLOVE.encode("utf-16"), "v.txt", "in UTF-8"),
        (gzip.compress(GLOVE.encode(), mtime=0)[:-12], "v.gz", "not a valid gzip"),
        (BINARY[:-4], "v.bin", "fewer vectors"),
        (b"\xba\x16\x4f\x2f\x0c\0\0\0", "v.bin", "fastText's .vec file"),
    ],
)
def test_invalid_files_are_rejected(read_content, content, name, message):
    with pytest.raises(InputError, match=message):
        read_content(content, name=name)


@pytest.mark.parametrize("source", ["glove.txt", "vectors/glove.6B.txt.gz", "./glove", "a/b/c", "here/glove"])
def test_mistyped_path_is_not_a_hub_name(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    with pytest.raises(InputError, match="no such file"):
        read_vectors(source, ["cat"])


@pytest.mark.parametrize("options", [{}, {"fast": False}, {"architecture": "DPRContextEncoder"}])
def test_embedding_table(options, tmp_path):
    vectors = read_vectors(tiny_model(tmp_path, **options), ["cat", "cats", "🦜"], extra_count=1000)
    assert set(vectors.words) == {
        "cats",
        *(subword for subword in PIECES if not subword.startswith(("##", "["))),
    }

    weights = load_file(tmp_path / "model.safetensors")
    (table,) = (weight for name, weight in weights.items() if "word_embeddings" in name)
    for word, subwords in [("cat", ["cat"]), ("cats", ["cat", "##s"])]:
        expected = table[list(map(PIECES.index, subwords))].mean(0)
        np.testing.assert_allclose(vectors.table[vectors.words.index(word)], expected, atol=1e-3)


@pytest.mark.parametrize("key", ["new york", "a b c", "東京 都", " "])
@pytest.mark.parametrize("end", [b"", b"\n"])
def test_binary_key_may_contain_a_space(read_content, key, end):
    rows = np.random.default_rng(0).normal(size=(3, 50)).astype("<f4")
    entries = dict(zip(["the", key, "cat"], rows, strict=True))
    content = b"".join(word.encode() + b" " + row.tobytes() + end for word, row in entries.items())
    expected = {word: row.astype(np.float16).tolist() for word, row in entries.items() if word.strip()}
    assert read_content(b"3 50\n" + content, name="v.bin") == expected


def test_key_may_contain_a_space_and_a_line_break(read_content):
    assert read_content(GLOVE + "new york\ncity 7 8\n").items() >= EXPECTED.items()
