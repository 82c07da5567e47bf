"""Alignment of an external tokenizer's tokens with character offsets in the original text."""

from collections.abc import Sequence

import numpy as np

from pyg_textgnn.text.scanner import map_offsets_to_original, normalize_text

_MAX_SKIPPED_CHARACTERS = 5000  # Between two aligned tokens. The bound keeps alignment linear in time.


def align_tokens(original: str, tokens: Sequence[str]) -> np.ndarray:
    """Locate the tokens of an external tokenizer in their text.

    The tokenizer may drop text or produce overlapping tokens. A token that does not occur in the text, such
    as a lemma, gets the span between its neighbors.

    Args:
        original: The text before normalization.
        tokens: Its normalized tokens, in order.

    Returns:
        The start and end offset of each token in `original`, of shape `[num_tokens, 2]`.
    """
    text = normalize_text(original)
    spans: list[tuple[int, int]] = []
    start = end = 0
    for index, (token, next_token) in enumerate(zip(tokens, [*tokens[1:], ""], strict=False)):
        match = _find_word(text, token, end, end + _MAX_SKIPPED_CHARACTERS + len(token))
        if match < 0 or text[end:match].strip():
            overlapping = text.find(token, max(start + 1, end - len(token) + 1), end + len(token) - 1)
            if overlapping >= 0:
                match = overlapping
            elif match >= 0 and next_token[:1].isalnum() and _find_word(text, next_token, end, match) >= 0:
                continue  # `next_token` precedes the match, which is therefore a later occurrence.
        if match >= 0:
            span = match, match + len(token)
            if index > len(spans):
                spans += [span if match < end else _strip_span(text, end, match)] * (index - len(spans))
            spans.append(span)
            start, end = span
    spans += [_strip_span(text, end, len(text))] * (len(tokens) - len(spans))
    return map_offsets_to_original(original, np.array(spans, np.int64).reshape(-1, 2))


def _find_word(text: str, token: str, start: int, stop: int) -> int:
    """Call `str.find`, skipping matches that begin inside a word of a space-delimited script."""
    index = text.find(token, start, stop)
    while index > start and text[index - 1 : index + 1].isalnum() and text[index - 1] < "\u0e00":
        index = text.find(token, index + 1, stop)
    return index


def _strip_span(text: str, start: int, stop: int) -> tuple[int, int]:
    """Return the span of `text[start:stop]` without leading and trailing whitespace."""
    stripped = text[start:stop].lstrip()
    return stop - len(stripped), stop - len(stripped) + len(stripped.rstrip())
