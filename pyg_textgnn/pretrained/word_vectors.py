"""Pretrained word vectors from GloVe and word2vec files, or from a Hugging Face model's embedding."""

import codecs
import logging
import re
from collections.abc import Collection, Iterator
from itertools import islice, takewhile
from pathlib import Path
from statistics import mode
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pyg_textgnn.io.compression import find_parent_archive, open_bytes, resolve_archive_member
from pyg_textgnn.pretrained.loading import load_subword_embeddings
from pyg_textgnn.text.scanner import normalize_text, remove_dot_above_i
from pyg_textgnn.utils.errors import InputError

logger = logging.getLogger("pyg_textgnn")

_HEADER = re.compile(rb"\s*(\d{1,12})\s+([1-9]\d{0,5})\s*")  # word2vec's first line: words, dimensions.
_NUMBER = re.compile(rb"[-+]?(\d++\.?\d*+|\.\d+)(e[-+]?\d+)?|[-+]?(nan|inf)", re.IGNORECASE)
_KEY_SUFFIX = re.compile(rb"([^\0- ]*+) ")
_SAMPLE_BYTES = 2**18  # The prefix from which the format and the dimension are detected.
_CHUNK_LINES = 512  # The number of lines parsed in one call.


class VectorTable(NamedTuple):
    """Distinct normalized `words`, and their vectors as a float16 `table` of shape `[num_words, dim]`."""

    words: list[str]
    table: np.ndarray


def is_vector_file(source: str | Path) -> bool:
    """Return whether `source` is a file or a member of a zip archive, as opposed to a model."""
    path = Path(source).expanduser()
    return path.is_file() or bool(find_parent_archive(path))


def read_vectors(
    source: str | Path,
    words: Collection[str],
    extra_count: int = 0,
    revision: str | None = None,
    legacy: bool = False,
) -> VectorTable:
    """Read the vectors of selected words.

    Args:
        source: A GloVe or word2vec text file or a word2vec `.bin` file, optionally compressed. Alternatively,
            the name or directory of a Hugging Face or model2vec model, where a word outside the vocabulary
            gets the mean of its subwords.
        words: The words to look up, ignoring case. Among the case variants in `source`, the lowercase one has
            priority, followed by the first.
        extra_count: How many other words to keep from the start of `source`, which is sorted by frequency.
        revision: The hub branch, tag or commit hash of a model.
        legacy: Whether to normalize words as `Tokenizer(legacy=True)` does.

    Returns:
        The words that have a vector, and their vectors.

    Raises:
        InputError: If `source` is missing or malformed.
    """
    selector = _KeySelector(words, extra_count, legacy)
    if is_vector_file(source):
        table = _read_vector_file(Path(source).expanduser(), selector)
    else:
        table = _read_model_vectors(source, revision, selector)
    return VectorTable(list(selector.rows), table[list(selector.rows.values())])


class _KeySelector:
    """Selects keys from a stream, and records in `rows` the index of each word among the accepted keys."""

    def __init__(self, words: Collection[str], extra_count: int, legacy: bool) -> None:
        self._normalize = normalize_text if legacy else lambda word: remove_dot_above_i(normalize_text(word))
        self.requested = set(map(self._normalize, words))
        self.rows: dict[str, int] = {}
        self.total_count = self.invalid_count = self._accepted_count = 0
        self._extra_count = extra_count
        self._provisional: set[str] = set()  # Words whose row comes from an unnormalized key.

    def accept_bytes(self, key: bytes) -> bool:
        """Count a key from a file, and pass it to `accept_key` if it is valid text."""
        self.total_count += 1
        word = key.decode(errors="replace")  # word2vec truncates long keys in the middle of a character.
        if not key.strip() or word.encode() != key:
            self.invalid_count += 1
            return False
        return self.accept_key(word)

    def accept_key(self, key: str) -> bool:
        """Return whether the vector of `key` must be read."""
        word = self._normalize(key)
        if word in self.rows:
            if key != word or word not in self._provisional:
                return False
            self._provisional.remove(word)
        elif word not in self.requested:
            if self._extra_count <= 0 or not word:
                return False
            self._extra_count -= 1
        if key != word:
            self._provisional.add(word)
        self.rows[word] = self._accepted_count
        self._accepted_count += 1
        return True


def _read_model_vectors(name: str | Path, revision: str | None, selector: _KeySelector) -> np.ndarray:
    tokenizer, embeddings = load_subword_embeddings(name, revision)
    tokenizer.validate_size(len(embeddings), name)

    def encode_words(words: list[str]) -> list[list[int]]:
        # Byte-level tokenizers mark the start of a word by the preceding space.
        return [ids for ids, _ in tokenizer.encode_texts(f" {word}" for word in words)]

    vocabulary_ids = sorted(set(tokenizer.vocabulary.values()))
    entries = [text.strip().removeprefix("▁") for text in tokenizer.decode_ids(vocabulary_ids)]
    # An entry is a complete word if encoding its text returns its id, which excludes "##ing".
    sequences = [
        ids
        for i, entry, ids in zip(vocabulary_ids, entries, encode_words(entries), strict=True)
        if ids == [i] and i != tokenizer.unknown_id and selector.accept_key(entry)
    ]
    remaining = sorted(selector.requested - selector.rows.keys())
    sequences += [
        ids
        for word, ids in zip(remaining, encode_words(remaining), strict=True)
        if ids and tokenizer.unknown_id not in ids and selector.accept_key(word)
    ]
    return np.fromiter((embeddings[ids].mean(0) for ids in sequences), (np.float16, embeddings.shape[1:]))


def _read_vector_file(path: Path, selector: _KeySelector) -> np.ndarray:
    """Return the float16 vectors of the keys that `selector` accepts, in file order."""
    name = resolve_archive_member(str(path))
    with open_bytes(name, name) as file:
        try:
            table = _detect_and_read(file, selector, name.lower().removesuffix(".gz").endswith(".bin"))
        except InputError as error:
            raise InputError(f"Cannot read word vectors from {name}: ", *error.args) from None
    if selector.invalid_count:
        logger.warning(
            f"{name}: skipped {selector.invalid_count:,} of {selector.total_count:,} keys as invalid"
        )
    return table


def _detect_and_read(file: IO[bytes], selector: _KeySelector, may_be_binary: bool) -> np.ndarray:
    prefix = file.read(_SAMPLE_BYTES).removeprefix(codecs.BOM_UTF8)
    file.seek(0)
    lines = [line for line in prefix.split(b"\n") if line.strip()][:20]
    header = _HEADER.fullmatch(lines[0]) if lines else None
    entries = lines[1:] if header else lines
    if not entries:
        raise InputError("it is empty; pass a GloVe or word2vec file")
    dim = mode(_count_trailing_numbers(line.split()[1:]) for line in entries)
    if not header and dim < 5 and mode(len(line.split()) > dim + 1 for line in entries):
        dim = 0  # Texts that end in a numeric label would be parsed as long keys with short vectors.
    if dim and header and dim != int(header[2]):
        raise InputError(f"its vectors have {dim} numbers, not {int(header[2])}; correct its first line")
    if dim:
        table = _read_text(file, selector, dim, header is not None)
    elif not header or re.fullmatch(rb"[\s -~]*", prefix):
        raise InputError(
            "its lines are not a word followed by numbers; pass a GloVe or word2vec file in UTF-8 or "
            "word2vec's binary format, with a name ending in .gz or .zip if it is compressed, or "
            "fastText's .vec file"
        )
    elif may_be_binary:
        table = _read_binary(file, selector, int(header[1]), int(header[2]))
    else:
        raise InputError("it is not text; if it is in word2vec's binary format, end its name in .bin")
    if header and selector.total_count < int(header[1]):
        raise InputError(
            f"it has fewer vectors ({selector.total_count:,}) than its header says ({int(header[1]):,}); "
            "download it again, or correct its first line if it was truncated deliberately"
        )
    if selector.invalid_count > max(1, selector.total_count / 2):
        raise InputError("most of its keys are not UTF-8 text; save it as UTF-8")
    return table


def _count_trailing_numbers(fields: list[bytes]) -> int:
    return len(list(takewhile(_NUMBER.fullmatch, reversed(fields))))


def _read_text(file: IO[bytes], selector: _KeySelector, dim: int, has_header: bool) -> np.ndarray:
    def iter_accepted_lines() -> Iterator[tuple[int, bytes]]:
        stripped = (line.removeprefix(codecs.BOM_UTF8).rstrip() for line in file)
        non_empty = ((line_number, line) for line_number, line in enumerate(stripped, 1) if line)
        for line_number, line in islice(non_empty, int(has_header), None):
            if line.count(b" ") == dim and b"\t" not in line and b"  " not in line:
                key, _, values = line.partition(b" ")
            else:
                key, values = _split_line(line, line_number, dim)
            if values and selector.accept_bytes(key):
                yield line_number, values

    lines = iter_accepted_lines()
    chunks = [np.empty((0, dim), np.float16)]
    while chunk := list(islice(lines, _CHUNK_LINES)):
        chunks.append(_parse_lines(chunk))
    return np.concatenate(chunks)


def _split_line(line: bytes, line_number: int, dim: int) -> tuple[bytes, bytes]:
    """Split a line with irregular whitespace into its key and its values."""
    fields = line.split()
    count = _count_trailing_numbers(
        fields if line[:1].isspace() else fields[1:]
    )  # The key itself may be a space.
    if not count and not any(map(_NUMBER.fullmatch, fields[1:])):  # A key with a line break starts here.
        return b"", b""
    if count < dim:
        raise InputError(f"line {line_number} ends in {count} numbers, not {dim}; repair or delete that line")
    is_unambiguous = (
        _count_trailing_numbers(fields[1:]) <= dim
    )  # "route 66" may be "route" with an extra value.
    return b" ".join(fields[:-dim]) if is_unambiguous else b"", b" ".join(fields[-dim:])


def _parse_lines(lines: list[tuple[int, bytes]]) -> np.ndarray:
    fields = pc.split_pattern(pa.array([values for _, values in lines]), " ").flatten()
    try:
        return _to_float16(fields.cast(pa.float32()).to_numpy()).reshape(len(lines), -1)
    except (pa.ArrowInvalid, InputError) as error:
        if len(lines) == 1:
            raise InputError(
                f"line {lines[0][0]} has a value that is not a finite number within ±65504; "
                "repair or delete that line"
            ) from error
    return np.concatenate([_parse_lines([line]) for line in lines])  # To identify the invalid line.


def _read_binary(file: IO[bytes], selector: _KeySelector, count: int, dim: int) -> np.ndarray:
    file.readline()
    table = bytearray()
    for _ in range(count):
        key = bytearray()
        while (byte := file.read(1)) not in (b" ", b""):
            key += byte
        values = file.read(4 * dim)
        # A space ends the key, unless text follows instead of a vector.
        while (suffix := _KEY_SUFFIX.match(values)) and not _is_vector(values):
            key += b" " + suffix[1]
            values = values[suffix.end() :] + file.read(suffix.end())
        if len(values) < 4 * dim:
            break
        if selector.accept_bytes(bytes(key).lstrip(b"\n")):
            table += _to_float16(np.frombuffer(values, "<f4")).tobytes()
    if file.read(_SAMPLE_BYTES).strip():
        raise InputError(f"it does not hold {count:,} vectors of {dim} 32-bit numbers; export it again")
    return np.frombuffer(table, np.float16).reshape(-1, dim)


def _is_vector(values: bytes) -> bool:
    """Return whether `values` look like float32 data. A space as a high byte would mean about 1e-19."""
    return _fits_float16(np.frombuffer(values, "<f4", len(values) // 4)) and b" " not in values[3:32:4]


def _fits_float16(values: np.ndarray) -> bool:
    return np.abs(values).max(initial=0) <= np.finfo(np.float16).max


def _to_float16(values: np.ndarray) -> np.ndarray:
    if not _fits_float16(values):
        raise InputError("a value is not a finite number within ±65504; export the vectors again")
    return values.astype(np.float16)
