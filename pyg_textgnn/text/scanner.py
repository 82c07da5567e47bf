"""Text normalization, the built-in word tokenization rules, and Numba kernels over arrays of code points."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple, Self

import numpy as np
import regex

from pyg_textgnn.utils.jit import jit_kernel

_HAN = r"\p{Script=Han}"
_HIRAGANA = r"\p{Script=Hiragana}"
_KATAKANA = r"\p{Script=Katakana}ーｰﾞﾟ"
_SOUTHEAST_ASIAN = r"\p{Script=Thai}\p{Script=Lao}\p{Script=Khmer}\p{Script=Myanmar}"
_UNSPACED = _HAN + _HIRAGANA + _KATAKANA + _SOUTHEAST_ASIAN
_LETTER = rf"[[\p{{L}}\p{{N}}]--[{_UNSPACED}]]"
_LATIN = "a-z0-9ß-öø-ɏ"
_SEPARATORS = "-=_*~^"
_LATIN_PUNCTUATION = "¡-©«®°´·»¿‐-‧€™"

# As in GloVe, "don't" is one token and "'s" is split off. A horizontal rule ("-----") is one token.
_TEMPLATE = r"{word}(?:'t(?!{letter}))?|'(?:s|re|ve|ll|d|m)(?!{letter})|\.++|[{separators}]++|{other}"

# Group 1 captures the token. Consuming the preceding space avoids one failed match per word.
_LATIN_PATTERN = " ?({})".format(
    _TEMPLATE.format(
        word=f"[{_LATIN}]++", letter=f"[{_LATIN}]", separators=_SEPARATORS, other=f"[!-~{_LATIN_PUNCTUATION}]"
    )
)
_NON_LATIN_PATTERN = rf"[^\x00-\xa0{_LATIN}{_LATIN_PUNCTUATION}]"
_UNICODE_PATTERN = r" ?([a-z0-9]++(?=[ ,.])|{})".format(
    _TEMPLATE.format(
        word=rf"{_LETTER}[{_LETTER}\p{{M}}\u200c\u200d]*+",
        letter=_LETTER,
        separators=_SEPARATORS,
        other="|".join(
            [
                rf"{_HAN}[{_HAN}\p{{M}}]*+",
                rf"{_HIRAGANA}[{_HIRAGANA}ー\p{{M}}]*+",
                rf"[{_KATAKANA}][{_KATAKANA}\p{{M}}]*+",
                rf"[[{_SOUTHEAST_ASIAN}]&&[\p{{L}}\p{{N}}\p{{M}}]]++",
                r"\p{Regional_Indicator}{2}",
                # Any other visible character, with its emoji modifiers and zero-width-joiner sequence.
                r"[^\s\p{Cc}\p{Cf}]"
                r"(?:[\p{M}\p{Emoji_Modifier}\U000e0020-\U000e007f]|\u200d\p{Extended_Pictographic})*+",
            ]
        ),
    )
)

_HAN_RUN = regex.compile(f"{_HAN}+")
_HAN_TOKEN = regex.compile(rf"{_HAN}[{_HAN}\p{{M}}]*+")
_KANA_RUN = regex.compile(f"[{_HIRAGANA}{_KATAKANA}]+")
_BIGRAM_SCRIPT = regex.compile(f"[{_HAN}{_HIRAGANA}{_SOUTHEAST_ASIAN}]")
_GRAPHEME = regex.compile(r".\p{M}*")
_CHUNK_BOUNDARY = re.compile("[ \n\t,!?。，]")  # No token spans one of these characters.
_CHUNK_CHARACTERS = 1 << 18
_MAX_CASED_CODE = 0x1F18A  # This and all higher code points are caseless.
_MAX_CLASSIFIED_CODE = 0x1FFFF  # This and all higher code points are `UNSUPPORTED`.

_SURROGATE = re.compile("[\ud800-\udfff]")
# Sequences whose length normalization can change: a base character with the combining marks or Hangul jamo
# that may compose with it, and characters that expand. `\X` takes quadratic time on flag emoji.
_VARIABLE_LENGTH_CLUSTER = regex.compile(
    r"(?s).[\p{M}\p{Grapheme_Cluster_Break=V}\p{Grapheme_Cluster_Break=T}]+|[İ\p{NFC_Quick_Check=No}]"
)
_LONG_MARK_SEQUENCE = regex.compile(r"\p{M}{30,}")

# Character classes of `_scan_codes`.
SPACE, LETTER, HAN, MARK, SEPARATOR, PUNCTUATION, UNSUPPORTED = range(7)

# Capitalization classes of a token. A single uppercase letter is title case.
LOWERCASE, TITLE_CASE, UPPERCASE, MIXED_CASE = range(4)

_APOSTROPHE, _DOT, _D, _E, _L, _M, _R, _S, _T, _V = map(ord, "'.delmrstv")
_NO_WORD_LENGTHS = np.zeros(0, np.int64)
_compile_pattern = cache(regex.compile)


def normalize_text(text: str) -> str:
    """Lowercase `text`, apply Unicode NFC, and replace typographic apostrophes with ASCII ones."""
    lowercase = text.lower()
    if lowercase.isascii():
        return lowercase
    if not unicodedata.is_normalized("NFC", lowercase):
        lowercase = unicodedata.normalize("NFC", _LONG_MARK_SEQUENCE.sub(_sort_marks, lowercase))
    return _replace_characters(lowercase)


def _replace_characters(text: str) -> str:
    # A lone surrogate cannot be encoded as UTF-8, so it must not enter a vocabulary.
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text).replace("’", "'")


def _preserves_offsets(text: str, lowercase: str) -> bool:
    """Return whether normalization maps each character of `text` to one character, given `text.lower()`."""
    return len(lowercase) == len(text) and unicodedata.is_normalized("NFC", lowercase)


def remove_dot_above_i(word: str) -> str:
    """Drop the combining dot that lowercasing `İ` leaves after `i`, so that `İyi` equals `iyi`."""
    return word.replace("i\u0307", "i")


def map_offsets_to_original(text: str, offsets: np.ndarray) -> np.ndarray:
    """Convert `offsets` into `normalize_text(text)`, of shape `[num_tokens, 2]`, to offsets into `text`."""
    if _preserves_offsets(text, text.lower()):
        return offsets
    # Normalization does not cross cluster boundaries, so the boundaries correspond in both strings.
    boundaries = [0]
    length_changes = [0]
    for cluster in _VARIABLE_LENGTH_CLUSTER.finditer(text):
        boundaries += cluster.span()
        length_changes += [0, len(normalize_text(cluster[0])) - len(cluster[0])]
    boundaries.append(len(text))
    starts, ends = np.interp(offsets, boundaries + np.cumsum([*length_changes, 0]), boundaries).T
    return np.stack([np.floor(starts), np.ceil(ends)], axis=1).astype(np.int64)


def _sort_marks(marks: regex.Match[str]) -> str:
    """Put combining marks in canonical order. The insertion sort in `unicodedata` takes quadratic time."""
    decomposed = "".join(unicodedata.normalize("NFD", mark) for mark in marks[0])
    runs = groupby(decomposed, key=lambda mark: unicodedata.combining(mark) > 0)
    return "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)


class TokenSpans(NamedTuple):
    """Consecutive tokens as character spans, so that only distinct tokens need a string object.

    Attributes:
        text: The normalized text.
        spans: The start and end of each token in `text`, of shape `[num_tokens, 2]`.
        original: The text before normalization.
        original_spans: The start and end of each token in `original`.
        start: The offset of `original` in its document.
    """

    text: str
    spans: np.ndarray
    original: str
    original_spans: np.ndarray
    start: int = 0

    @classmethod
    def from_tokens(cls, tokens: list[str]) -> Self:
        """Wrap the output of an external tokenizer."""
        normalized = list(map(normalize_text, tokens))
        return cls(*_join_strings(normalized), *_join_strings(tokens))

    @classmethod
    def concatenate(cls, chunks: Sequence["TokenSpans"]) -> Self:
        """Concatenate the texts and the tokens of `chunks`."""
        texts, spans, originals, original_spans, _ = zip(*chunks, strict=True)
        return cls(*_join_spans(texts, spans), *_join_spans(originals, original_spans))

    def select(self, indices: slice | np.ndarray) -> Self:
        """Return the tokens at `indices`."""
        return self._replace(spans=self.spans[indices], original_spans=self.original_spans[indices])

    def get_tokens(self) -> list[str]:
        """Return the normalized tokens as strings."""
        starts, ends = self.spans.T.tolist()
        return [self.text[start:end] for start, end in zip(starts, ends, strict=True)]

    def factorize_tokens(self) -> tuple[list[str], np.ndarray]:
        """Return the distinct tokens in order of first occurrence, and each token's index among them."""
        first_occurrences, token_ids = _factorize_spans(get_code_points(self.text), self.spans)
        return self.select(first_occurrences).get_tokens(), token_ids

    def classify_case(self) -> np.ndarray:
        """Return the capitalization class of each token, from `LOWERCASE` to `MIXED_CASE`."""
        return _classify_case(get_code_points(self.original), self.original_spans, *_build_case_tables())


class TokenPatterns(NamedTuple):
    """The regular expressions that define tokens. A saved model stores them.

    Chinese is further segmented into words by jieba. Japanese, Thai, Lao, Khmer and Burmese are split into
    overlapping character bigrams, which need no dictionary. Katakana words are not split.

    Attributes:
        latin_pattern: A pattern for `re` that agrees with `unicode_pattern` on Latin text.
        unicode_pattern: The pattern for any script.
        non_latin_pattern: Matches a character that `latin_pattern` does not support.
    """

    latin_pattern: str = _LATIN_PATTERN
    unicode_pattern: str = _UNICODE_PATTERN
    non_latin_pattern: str = _NON_LATIN_PATTERN

    def scan_text(self, text: str) -> Iterator[TokenSpans]:
        """Yield the tokens of `text` in chunks, so that the caller can stop early."""
        start = 0
        while start < len(text):
            boundary = _CHUNK_BOUNDARY.search(text, start + _CHUNK_CHARACTERS)
            original = text[start : boundary.start() if boundary else None]
            lowercase = original.lower()  # Slow unless the text is ASCII, so the common case does it once.
            is_aligned = _preserves_offsets(original, lowercase)
            chunk = _replace_characters(lowercase) if is_aligned else normalize_text(original)
            spans = self._find_spans(chunk)
            original_spans = spans if is_aligned else map_offsets_to_original(original, spans)
            yield TokenSpans(chunk, spans, original, original_spans, start)
            start += len(original)

    def _find_spans(self, text: str) -> np.ndarray:
        if self == _DEFAULT_PATTERNS:  # The kernel implements only these.
            codes = get_code_points(text + "    ")
            buffer = np.empty((len(text), 2), np.int64)
            count, has_han = _scan_codes(codes, _build_character_classes(), _NO_WORD_LENGTHS, buffer)
            if has_han:
                word_lengths = np.array(_compute_word_lengths(" ".join(_HAN_TOKEN.findall(text))), np.int64)
                count, _ = _scan_codes(codes, _build_character_classes(), word_lengths, buffer)
            if count >= 0:
                return buffer[:count].copy()
        matches = _compile_pattern(self.unicode_pattern, regex.VERSION1).finditer(text)
        spans = [match.span(1) for match in matches]
        if _BIGRAM_SCRIPT.search(text):
            spans = list(_segment_unspaced_runs(text, spans))
        return np.array(spans, np.int64).reshape(-1, 2)


_DEFAULT_PATTERNS = TokenPatterns()


def _segment_unspaced_runs(text: str, runs: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Split the `runs` that are in a script without spaces into Chinese words or character bigrams."""
    # Kana are rare in Chinese and frequent in Japanese.
    is_chinese = 8 * len("".join(_KANA_RUN.findall(text))) < len("".join(_HAN_RUN.findall(text)))
    for start, end in runs:
        if end - start == 1 or not _BIGRAM_SCRIPT.match(text, start):
            yield start, end
        elif is_chinese and _HAN_RUN.match(text, start, start + 1):
            yield from pairwise(accumulate(_compute_word_lengths(text[start:end]), initial=start))
        else:
            bounds = list(accumulate(map(len, _GRAPHEME.findall(text, start, end)), initial=start))
            yield from zip(bounds, bounds[2:] or [end], strict=False)


def _compute_word_lengths(text: str) -> list[int]:
    """Segment Chinese `text`, and return the length of each word. A space is a word of its own."""
    import rjieba  # Slow to import, because it loads its dictionary.

    return list(map(len, rjieba.cut(text)))


def get_code_points(text: str) -> np.ndarray:
    """Return the code points of `text` as a read-only uint32 array."""
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _join_strings(strings: Sequence[str]) -> tuple[str, np.ndarray]:
    """Concatenate `strings`, and return the result with the span of each string in it."""
    lengths = np.fromiter(map(len, strings), np.int64, len(strings))
    ends = lengths.cumsum()
    return "".join(strings), np.column_stack([ends - lengths, ends])


def _join_spans(texts: Sequence[str], spans: Sequence[np.ndarray]) -> tuple[str, np.ndarray]:
    """Concatenate `texts`, and shift the `spans` of each by its offset in the result."""
    text, text_spans = _join_strings(texts)
    return text, np.concatenate(spans) + text_spans[:, [0, 0]].repeat(list(map(len, spans)), axis=0)


@cache
def _build_case_tables() -> tuple[np.ndarray, np.ndarray]:
    characters = np.arange(_MAX_CASED_CODE + 1, dtype=np.uint32).view("U1")
    return np.strings.isupper(characters), np.strings.islower(characters)


@cache
def _build_character_classes() -> np.ndarray:
    """Tabulate the class of each code point up to `_MAX_CLASSIFIED_CODE`."""
    codes = np.arange(_MAX_CLASSIFIED_CODE, dtype="<u4")
    characters = codes.tobytes().decode("utf-32-le", "surrogatepass")
    classes = np.full(len(codes) + 1, PUNCTUATION, np.uint8)
    classes[-1] = UNSUPPORTED
    patterns = {  # Later patterns override earlier ones.
        SPACE: r"[\s\p{Cc}\p{Cf}]",
        SEPARATOR: f"[{_SEPARATORS}]",
        LETTER: r"[\p{L}\p{N}]",
        MARK: r"\p{M}",
        HAN: _HAN,
        UNSUPPORTED: rf"[{_HIRAGANA}{_KATAKANA}{_SOUTHEAST_ASIAN}[{_HAN}&&\p{{M}}]"
        r"\u200c\u200d\p{Regional_Indicator}\p{Emoji_Modifier}]",
    }
    for character_class, pattern in patterns.items():
        for run in regex.finditer(pattern + "+", characters, regex.VERSION1):
            classes[run.start() : run.end()] = character_class
    return classes


@jit_kernel
def _scan_codes(
    codes: np.ndarray, classes: np.ndarray, word_lengths: np.ndarray, spans: np.ndarray
) -> tuple[int, bool]:
    """Write the matches of the default Unicode pattern into `spans`, with runs of Han split into words.

    Args:
        codes: The code points of the text, followed by four spaces so that lookahead needs no bounds check.
        classes: The class of each code point. The last entry applies to all higher code points.
        word_lengths: The lengths of the Chinese words, with one ignored entry between runs. If it is empty,
            the runs are skipped.
        spans: The output buffer, of shape `[num_characters, 2]`.

    Returns:
        The number of tokens and whether the text has Han, or `(-1, False)` if a character is `UNSUPPORTED`.
    """
    max_code = len(classes) - 1
    count = 0
    word_index = 0
    end = 0
    while end < len(codes):
        start = end
        code = codes[start]
        character_class = classes[min(code, max_code)]
        end += 1
        if character_class == SPACE:
            continue
        if character_class == UNSUPPORTED:
            return -1, False
        suffix_length = 0  # Characters that belong to the token unless a letter follows them.
        if character_class in (LETTER, HAN):
            while classes[min(codes[end], max_code)] in (np.int64(character_class), MARK):
                end += 1
            if codes[end] == _APOSTROPHE and codes[end + 1] == _T:
                suffix_length = 2
        elif character_class == SEPARATOR:
            while classes[min(codes[end], max_code)] == SEPARATOR:
                end += 1
        elif code == _DOT:
            while codes[end] == _DOT:
                end += 1
        else:
            if code == _APOSTROPHE:
                first = codes[end]
                second = codes[end + 1]
                if first in (_S, _D, _M):
                    suffix_length = 1
                elif (first in (_R, _V) and second == _E) or (first == _L and second == _L):
                    suffix_length = 2
            while classes[min(codes[end], max_code)] == MARK:
                end += 1
        if character_class == HAN:
            while start < end and word_index < len(word_lengths):
                spans[count, 0] = start
                start += word_lengths[word_index]
                spans[count, 1] = start
                count += 1
                word_index += 1
            word_index += 1
            continue
        if suffix_length and classes[min(codes[end + suffix_length], max_code)] != LETTER:
            end += suffix_length
        spans[count, 0] = start
        spans[count, 1] = end
        count += 1
    return count, word_index > 0


@jit_kernel
def _factorize_spans(codes: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the first span of each distinct string, and each span's index among those."""
    size = 2
    while 2 * size < 3 * len(spans) + 2:
        size *= 2
    table = np.full(size, -1, np.int32)  # Open addressing with linear probing.
    first_occurrences = np.empty(len(spans), np.int64)
    token_ids = np.empty(len(spans), np.int32)
    count = 0
    for token in range(len(spans)):
        start = spans[token, 0]
        length = spans[token, 1] - start
        digest = 0
        for offset in range(length):
            digest = (digest ^ codes[start + offset]) * 0x2545F4914F6CDD1D
        slot = (digest >> 32) & (size - 1)
        while table[slot] >= 0:
            other_start = spans[table[slot], 0]
            if spans[table[slot], 1] - other_start == length:
                matched = 0
                while matched < length and codes[start + matched] == codes[other_start + matched]:
                    matched += 1
                if matched == length:
                    break
            slot = (slot + 1) & (size - 1)
        if table[slot] < 0:
            table[slot] = token
            first_occurrences[count] = token
            token_ids[token] = count
            count += 1
        token_ids[token] = token_ids[table[slot]]
    return first_occurrences[:count], token_ids


@jit_kernel
def _classify_case(
    codes: np.ndarray, spans: np.ndarray, is_upper: np.ndarray, is_lower: np.ndarray
) -> np.ndarray:
    """Return each span's capitalization class. The tables' last entries apply to all higher code points."""
    max_code = len(is_upper) - 1
    cases = np.full(len(spans), LOWERCASE, np.uint8)
    for token in range(len(spans)):
        start = spans[token, 0]
        upper_count = 0
        lower_count = 0
        for position in range(start, spans[token, 1]):
            code = min(codes[position], max_code)
            upper_count += is_upper[code]
            lower_count += is_lower[code]
        if upper_count == 1 and is_upper[min(codes[start], max_code)]:
            cases[token] = TITLE_CASE
        elif upper_count:
            cases[token] = MIXED_CASE if lower_count else UPPERCASE
    return cases
