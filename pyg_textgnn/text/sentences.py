"""Sentence segmentation with NLTK's Punkt, memoized by the shape of each candidate boundary's context."""

import re
from functools import cache, lru_cache

import numpy as np

from pyg_textgnn.text.scanner import get_code_points
from pyg_textgnn.utils.jit import jit_kernel

_OTHER_TERMINALS = "。！？｡।॥؟۔။។"
_BOUNDARY_CHARACTER = re.compile(rf"[.?!{_OTHER_TERMINALS}\n<]")

# Boundaries that Punkt misses: terminal punctuation of other scripts, and blank lines in text or HTML.
# These patterns start with a character set and then look behind, because `re` skips quickly to such a prefix.
_EXTRA_BOUNDARY = re.compile(
    rf"[{_OTHER_TERMINALS}\n<](?:(?<=\n)[ \t\r]*\n|(?<=<)br ?/?>\s*(?:<br ?/?>\s*)+"
    rf"|(?<![\n<])[{_OTHER_TERMINALS}]*[”’」』）》]*)"
)
_BOUNDARY_AFTER_NUMBER = re.compile(r"\.(?<=\d\.)(?=\s)")

_MAX_CACHED_SHAPES = 1 << 16
_MAX_CACHED_SHAPE_LENGTH = 100
_MAX_CLASSIFIED_CODE = 0x3001  # This and all higher code points are neither whitespace nor Punkt's quotes.

# Character flags. Punkt excludes `NON_WORD` characters from words, and keeps `CLOSING` ones with the sentence
# that they follow.
SPACE, ASCII_SPACE, TERMINAL, NON_WORD, CLOSING = 1, 2, 4, 8, 16

_DOT, _HYPHEN, _ZERO, _NINE, _A, _Q, _Z = map(ord, ".-09aqz")
_LOWERCASE_BIT = 0x20
_SHAPE_SEPARATOR = 0xDFFF  # A lone surrogate, which Punkt treats like U+FFFD.


def may_have_inner_boundary(text: str) -> bool:
    """Return False if no sentence can end before the last visible character of `text`."""
    return _BOUNDARY_CHARACTER.search(text, 0, len(text.rstrip()) - 1) is not None


def find_sentence_ends(text: str, abbreviations: tuple[str, ...]) -> list[int]:
    """Return the unsorted character offsets at which a sentence of `text` ends.

    It uses NLTK's Punkt, with `abbreviations` instead of a downloaded model.
    """
    ends = [match.end() for match in _EXTRA_BOUNDARY.finditer(text)]
    if "." in text or "?" in text or "!" in text:
        ends += _get_punkt(abbreviations).find_ends(text)
        if text.islower():  # After a number, Punkt requires an uppercase letter.
            ends += [match.end() for match in _BOUNDARY_AFTER_NUMBER.finditer(text)]
    return ends


class MemoizedPunkt:
    """Finds the same sentence ends as `PunktSentenceTokenizer.span_tokenize`. It is thread-safe.

    Punkt decides each candidate from its context: the word that it ends, and the next word. With no trained
    statistics, the decision depends only on the context's shape, in which each run of ASCII digits is `0`,
    and each run of ASCII letters is `q`, `qq`, `Q` or `Qq` unless it may belong to an abbreviation. A corpus
    has few distinct shapes, so a kernel extracts them and Punkt decides each once.

    Args:
        abbreviations: Lowercase ASCII letters and inner periods, such as `"u.s"`. No part may be `q` or `qq`.
    """

    def __init__(self, abbreviations: tuple[str, ...]) -> None:
        # Slow to import.
        from nltk.tokenize.punkt import PunktLanguageVars, PunktParameters, PunktSentenceTokenizer

        parameters = PunktParameters()
        parameters.abbrev_types = set(abbreviations)
        self._has_boundary = PunktSentenceTokenizer(parameters).text_contains_sentbreak
        self._has_boundary_cached = lru_cache(_MAX_CACHED_SHAPES)(self._has_boundary)
        parts = [get_code_points(part) for word in abbreviations for part in word.split(".")]
        self._part_hashes = np.sort(np.array([_hash_letters(part, 0, len(part)) for part in parts], np.int64))

        # The flags come from Punkt's own patterns, which differ between releases of NLTK.
        language = PunktLanguageVars()
        self._flags = np.zeros(_MAX_CLASSIFIED_CODE + 1, np.uint8)
        self._flags[get_code_points(" \t\n\r\v\f")] = ASCII_SPACE
        self._flags[get_code_points(".?!")] = TERMINAL
        for code, character in enumerate(map(chr, range(_MAX_CLASSIFIED_CODE))):
            if character.isspace() or (character.isprintable() and not character.isalnum()):
                if match := language.period_context_re().match(f".{character}a"):
                    self._flags[code] |= SPACE if match["next_tok"] else NON_WORD
                if language.re_boundary_realignment.match(character):
                    self._flags[code] |= CLOSING

    def find_ends(self, text: str) -> list[int]:
        """Return the offset of the end of each sentence of `text`. The last one may be repeated."""
        length = len(text.rstrip())
        codes = get_code_points(text.replace(chr(_SHAPE_SEPARATOR), "\ufffd") + "  ")
        ends, shape_codes = _find_candidates(codes, length, self._flags, self._part_hashes)
        shapes = shape_codes.tobytes().decode("utf-32-le", "surrogatepass").split(chr(_SHAPE_SEPARATOR))
        return [
            end
            for end, shape in zip(ends.tolist(), shapes, strict=False)
            if (self._has_boundary if len(shape) > _MAX_CACHED_SHAPE_LENGTH else self._has_boundary_cached)(
                shape
            )
        ] + [length]


_get_punkt = cache(MemoizedPunkt)


@jit_kernel
def _hash_letters(codes: np.ndarray, start: int, stop: int) -> int:
    """Return a case-insensitive hash of the ASCII letters `codes[start:stop]`."""
    digest = 0
    for index in range(start, stop):
        digest = digest * 131 + (codes[index] | _LOWERCASE_BIT)
    return digest


@jit_kernel
def _append_shape(
    codes: np.ndarray, start: int, stop: int, part_hashes: np.ndarray, shapes: list[int]
) -> None:
    """Append the shape of `codes[start:stop]` to `shapes`."""
    while start < stop:
        end = start
        while end < stop and _A <= codes[end] | _LOWERCASE_BIT <= _Z:
            end += 1
        if end > start:
            if codes[end] == _DOT and _hash_letters(codes, start, end) in part_hashes:
                for index in range(start, end):
                    shapes.append(codes[index])
            else:
                shapes.append(_Q if codes[start] & _LOWERCASE_BIT else _Q - _LOWERCASE_BIT)
                if end > start + 1:
                    shapes.append(_Q)
        else:
            while end < stop and _ZERO <= codes[end] <= _NINE:
                end += 1
            shapes.append(_ZERO if end > start else codes[start])
        start = max(end, start + 1)


@jit_kernel
def _find_candidates(
    codes: np.ndarray, length: int, flags: np.ndarray, part_hashes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the sentence boundaries that Punkt considers.

    A candidate is `.`, `?` or `!` before whitespace and a word, or before a `NON_WORD` character. Of several
    in one word, Punkt considers the last, and also one that starts the word.

    Args:
        codes: The code points of the text, followed by two spaces so that lookahead needs no bounds check.
        length: The length of the text without trailing whitespace.
        flags: The flags of each code point. The last entry applies to all higher code points.
        part_hashes: The hashes of the runs of letters in the abbreviations.

    Returns:
        The offset at which each candidate's sentence would end, and the code points of their contexts'
        shapes.
    """
    max_code = len(flags) - 1
    ends = [0][:0]  # Numba infers the element type of these empty lists.
    shapes = [0][:0]
    contexts = [(0, 0, 0, 0)][:0]
    word_start = 0
    for index in range(len(codes) - 2):
        flag = flags[min(codes[index], max_code)]
        if flag & ASCII_SPACE and index:
            word_start = index + 1
        if not flag & TERMINAL:
            continue
        next_start = index + 1
        while next_start < len(codes) and flags[min(codes[next_start], max_code)] & SPACE:
            next_start += 1
        if next_start == len(codes):
            break
        stop = next_start + 1
        if next_start > index + 1:
            while not flags[min(codes[stop], max_code)] & SPACE:
                stop += 1
        elif not flags[min(codes[next_start], max_code)] & NON_WORD:
            continue
        if contexts and contexts[-1][1] > word_start:
            contexts.pop()
        contexts.append((word_start, index, next_start, stop))

    for word_start, index, next_start, stop in contexts:
        end = next_start
        while flags[min(codes[end], max_code)] & CLOSING:
            end += 1
        is_closed = (
            end == length
            or flags[min(codes[end], max_code)] & SPACE
            or codes[end] == codes[end + 1] == _HYPHEN
        )
        ends.append(end if end > next_start and is_closed else index + 1)
        _append_shape(codes, word_start, stop, part_hashes, shapes)
        shapes.append(_SHAPE_SEPARATOR)
    return np.array(ends), np.array(shapes).astype(np.uint32)
