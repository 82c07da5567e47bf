"""Detection of a text file's format and dialect from its first lines."""

import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice, takewhile
from statistics import median

from pyg_textgnn.io.columns import NO_HEADER
from pyg_textgnn.io.header import FULL_MATCH, LIKELY_TEXT_MATCH, TEXT_MATCH, find_header, make_numbered_header
from pyg_textgnn.io.options import ReadOptions
from pyg_textgnn.io.table import SAMPLE_ROW_COUNT, Hint
from pyg_textgnn.io.text_formats import Dialect, compile_fasttext_pattern, split_records
from pyg_textgnn.utils.errors import InputError, Option

logger = logging.getLogger("pyg_textgnn")

MAX_SAMPLE_LENGTH = 2**20  # Characters.
SINGLE_COLUMN = "\x1f"  # A delimiter that does not occur in text, so that commas stay literal.


def take_sample(lines: Iterator[str]) -> list[str]:
    """Consume enough lines to detect the format and the header."""
    sample = []
    row_count = length = 0
    for line in lines:
        sample.append(line)
        row_count += not line.isspace()
        length += len(line)
        if row_count == SAMPLE_ROW_COUNT or (length > MAX_SAMPLE_LENGTH and row_count != 1):
            break
    return sample


def detect_format(
    sample: list[str], name: str, options: ReadOptions, suffix_format: str | None, labelled: bool
) -> str:
    """Return the format of a text file whose suffix does not determine it."""
    if _is_json(sample):
        return "json"
    if any(re.match(r"(?i)@relation\s", line) for line in sample):
        raise InputError(f"{name} is in Weka's ARFF format: save it as CSV, with a text and a label column")
    dialect = detect_dialect(sample, options, "\t")
    has_header = dialect.is_conclusive or (suffix_format and dialect.header.rank)
    if has_header or options.delimiter not in (None, "\t", " "):
        return "tsv"
    if _is_fasttext(sample, options):
        return "fasttext"
    has_column_numbers = any(map(str.isdecimal, [*options.text_columns, *options.label_columns]))
    if has_column_numbers or (options.text_columns and suffix_format):
        return "tsv"
    if options.delimiter == " ":
        return "label-text"
    # Plain lines have no labels, so for training an error about the apparent columns is more useful.
    has_columns = labelled and detect_numbered_dialect(sample, ",;|", options.quote).is_conclusive
    return _detect_tab_format(sample) or suffix_format or ("csv" if has_columns else "lines")


def _is_json(sample: list[str]) -> bool:
    """Return whether the text starts with the first key of an object, optionally inside an array."""
    return bool(re.match(r'\s*(\[\s*)?\{\s*"[^"]*"\s*:', "".join(line[:1000] for line in sample)))


def _is_fasttext(sample: list[str], options: ReadOptions) -> bool:
    """Return whether at least half of the non-blank lines have a prefixed label."""
    pattern = compile_fasttext_pattern(options)
    has_label = [bool(pattern.search(line)) for line in sample if not line.isspace()]
    return any(has_label) and 2 * sum(has_label) >= len(has_label)


def _split_sample(sample: list[str], dialect: Dialect) -> list[list[str]]:
    return [cells for _, cells in split_records(sample, dialect) if any(map(str.strip, cells))]


def _detect_tab_format(sample: list[str]) -> str | None:
    """If most lines have a tab, return `label-text`, or `tsv` if they may be another kind of table."""
    rows = _split_sample(sample, Dialect("\t"))
    split_rows = [cells for cells in rows if len(cells) > 1]
    labels = [cells[0].strip() for cells in split_rows]
    if 2 * sum(map(bool, labels)) <= len(rows):
        return None
    texts = [" ".join(cells[1:]).strip() for cells in split_rows]
    text_length = median(map(len, texts))
    has_more_columns = 2 * sum(len(cells) > 2 and bool(cells[-1].strip()) for cells in rows) > len(texts)
    is_text_first = len(set(labels)) > len(set(texts)) and median(map(len, labels)) > text_length
    has_header = (
        labels.count(labels[0]) == 1 and len(texts[0].split()) <= 2 and 2 * len(texts[0]) < text_length
    )
    return "tsv" if has_more_columns or is_text_first or has_header else "label-text"


def detect_dialect(sample: list[str], options: ReadOptions, default_delimiter: str) -> Dialect:
    """Return the dialect under which `sample` has the best-ranked header."""
    delimiters = options.delimiter or dict.fromkeys(default_delimiter + ",;\t|")
    dialects = [_evaluate_delimiter(sample, options, delimiter) for delimiter in delimiters]
    best = max(dialects, key=lambda each: (each.header.rank, each.header.width))
    if not best.header.rank:  # The error message lists the columns of this dialect.
        return max(
            dialects, key=lambda each: (each.has_uniform_width, -each.header.row_index, each.header.width)
        )
    if not options.delimiter and best.header.width == 1 and set(delimiters).isdisjoint(sample[0]):
        return _evaluate_delimiter(sample, options, SINGLE_COLUMN)
    return best


def _evaluate_delimiter(sample: list[str], options: ReadOptions, delimiter: str) -> Dialect:
    quote = options.quote or '"'
    grid = list(split_records(sample, Dialect(delimiter, quote)))
    header = find_header([cells for _, cells in grid], options)
    line_number, names = grid[header.row_index]
    is_padded = delimiter != "\t" and f"{delimiter} " in sample[line_number - 1]
    same_width = [len(cells) == len(names) for _, cells in grid[header.row_index + 1 :] if cells]
    is_uniform = header.width > 1 and 2 * sum(same_width) > len(same_width)
    if header.width == 1:
        is_conclusive = header.rank == TEXT_MATCH and bool(options.text_columns)
    else:
        # "Text, please" is a sentence, unless it is the first line and rows of equal width follow.
        is_sentence = is_padded and (header.row_index > 0 or not same_width)
        is_conclusive = header.rank == FULL_MATCH or (
            header.rank == TEXT_MATCH and (is_uniform or not same_width) and not is_sentence
        )
    return Dialect(delimiter, quote, is_padded, header, is_conclusive, is_uniform)


def detect_numbered_dialect(sample: list[str], delimiters: Iterable[str], quote: str | None) -> Dialect:
    """Return the dialect of a headerless file: the first delimiter that gives the most uniform row width.

    It is conclusive if all rows have that width. If no delimiter splits most rows, there is one column.
    """
    quote = quote or '"'
    best_fraction = 0.0
    best = Dialect(SINGLE_COLUMN, quote, header=make_numbered_header([[line.strip()] for line in sample]))
    for delimiter in delimiters:
        is_padded = delimiter not in "\t " and any(f"{delimiter} {quote}" in line for line in sample)
        grid = _split_sample(sample, Dialect(delimiter, quote, is_padded))
        header = make_numbered_header(grid)
        widths = list(map(len, grid))
        if header.width > 1 and (fraction := widths.count(header.width) / len(widths)) > best_fraction:
            best_fraction = fraction
            best = Dialect(delimiter, quote, is_padded, header, is_conclusive=fraction == 1)
    return best


def detect_headerless_dialect(
    sample: list[str], name: str, options: ReadOptions, file_format: str | None
) -> Dialect | None:
    """Return a numbered dialect if `no_header` is set or the file has the saved layout, or else `None`."""
    layout = options.schema.get("layout")
    if not (options.no_header or layout) or _is_json(sample) or not any(map(str.strip, sample)):
        return None
    delimiters = options.delimiter or ("\t,;|" if file_format == "csv" else "\t;|,")
    saved = None
    if layout:
        delimiter = options.delimiter or layout.get("delimiter") or delimiters
        dialect = detect_numbered_dialect(sample, delimiter, options.quote or layout.get("quote"))
        saved = dialect if dialect.header.width == layout["width"] and dialect.is_conclusive else None
    if options.no_header:
        if detect_dialect(sample, ReadOptions(), ",").header.rank == FULL_MATCH:
            logger.warning("%s seems to have a header, which is read as a row of data", name)
        return saved or detect_numbered_dialect(sample, delimiters, options.quote)
    names = tuple(column for column in options.text_columns if not column.isdecimal())
    named_options = replace(options, text_columns=names, label_columns=())
    if not saved or detect_dialect(sample, named_options, ",").header.rank >= LIKELY_TEXT_MATCH:
        return None
    if file_format is None and saved.delimiter == "," and len(sample) < 5:
        raise InputError(
            f"{name} has as many commas on each line as the table that the model was trained on: pass ",
            NO_HEADER,
            " if it is such a table, or ",
            Option("format", "lines"),
            " if each line is one text",
        )
    logger.info("%s is read without a header, like the table that the model was trained on", name)
    return saved


def build_fasttext_hint(sample: list[str], options: ReadOptions) -> Hint:
    """Suggest fastText's format if the lines start with its label prefix or with another common prefix."""
    if _is_fasttext(sample, options):
        return "its lines are in fastText's format, so pass ", Option("format", "fasttext")
    first_words = [line.split(maxsplit=1)[0] for line in sample if line.strip()]
    common = takewhile(lambda characters: len(set(characters)) == 1, zip(*first_words, strict=False))
    prefix = re.match(r"\D*[\W_]", "".join(characters[0] for characters in islice(common, 50)))
    if not prefix or len(set(first_words)) < 2:
        return ()
    condition = f"if {first_words[0][:60]!r} is a label with a prefix, pass "
    return condition, Option("format", "fasttext"), " and ", Option("label_prefix", prefix[0])
