"""Directory layouts: train and test splits, shards of a table, and one subdirectory per class."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path
from urllib.parse import unquote

from pyg_textgnn.io.compression import is_hidden, read_lines, resolve_archive_member
from pyg_textgnn.io.options import ReadOptions, get_suffix_format
from pyg_textgnn.io.table import LocatedRow, Table
from pyg_textgnn.utils.errors import InputError, Option, format_values

SPLIT_BY_NAME = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["test", "testing"], "test"),
    **dict.fromkeys(["val", "valid", "validation", "dev"], "val"),
}
SHARD_SUFFIX = re.compile(r"-\d+-of-\d+")  # As in Hugging Face's `train-00000-of-00002.parquet`.
NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def find_split(directory: Path, split: str) -> list[Path]:
    """Return the files or subdirectory of `split`, or `[directory]` if `directory` has no splits."""
    splits: dict[str | None, list[Path]] = defaultdict(list)
    for entry in _list_entries(directory):
        splits[SPLIT_BY_NAME.get(SHARD_SUFFIX.split(entry.name.partition(".")[0].lower())[0])].append(entry)
    if not splits["train"]:
        return [directory]
    # A class can also be named "train": it contains documents, whereas a split contains classes or tables.
    train = splits["train"][0]
    classes = _list_subdirectories(train)
    is_class = train.is_dir() and not classes and not contains_only_tables([train])
    has_validation = any(path.is_file() or classes & _list_subdirectories(path) for path in splits["val"])
    if is_class or (any(map(Path.is_dir, splits[None])) and not (splits["test"] or has_validation)):
        return [directory]
    paths = splits[split]
    if not paths or (len(paths) > 1 and not all(SHARD_SUFFIX.search(path.name) for path in paths)):
        raise InputError(f"{directory} does not have exactly one {split!r} split: pass the path to read")
    return paths


def contains_only_tables(paths: list[Path]) -> bool:
    """Return whether `paths` contain at least one data file, and all have the suffix of a table format."""
    has_table_suffix = (get_suffix_format(file.name) for file in _iter_data_files(paths))
    return bool(next(has_table_suffix, None)) and all(has_table_suffix)


def read_shards(paths: list[Path], open_file: Callable[[str], Table], label_by_file: bool) -> Table:
    """Concatenate the tables in `paths`. A Hive partition directory, `key=value`, adds a column.

    Args:
        paths: One directory, or several files in one directory.
        open_file: Opens one file as a table.
        label_by_file: Whether each file holds the lines of one class. The label is the name of its
            top-level subdirectory, or else its stem (`pos.txt`), or else its suffix (`reviews.pos`).
    """
    directory = paths[0].parent if len(paths) > 1 else paths[0]
    files = list(_iter_data_files(paths))
    if not files:
        raise InputError(f"{directory} has no files: provide a directory with at least one table")
    has_common_stem = len({file.stem for file in files}) == 1

    def open_shard(file: Path) -> Table:
        table = open_file(str(file))
        path = file.relative_to(directory)
        partitions = (name.split("=", 1) for name in path.parent.parts if "=" in name)
        constants = {
            unquote(key): "" if value == NULL_PARTITION else unquote(value) for key, value in partitions
        }
        if label_by_file:
            label = file.suffix[1:] if has_common_stem else Path(file.name.removesuffix(".gz")).stem
            constants.setdefault("label", path.parts[0] if len(path.parts) > 1 else label)
            table.rows = ((number, cells) for number, cells in table.rows if cells["text"].strip())
        rows = ((f"{number} of {path.as_posix()}", cells | constants) for number, cells in table.rows)
        return replace(table, columns=list(dict.fromkeys([*table.columns, *constants])), rows=rows)

    first = open_shard(files[0])

    def iter_rows() -> Iterator[LocatedRow]:
        for shard in chain([first], map(open_shard, files[1:])):
            if set(shard.columns) != set(first.columns):
                raise InputError(f"{shard.name} has other columns than {first.name}: pass one of the files")
            yield from shard.rows

    return replace(first, name=str(directory), rows=iter_rows(), files=files)


def read_class_directories(directory: Path, options: ReadOptions) -> Table:
    """Read one document per file. Its label is the name of its top-level subdirectory, if it has one."""
    files = list(_iter_files(directory))
    if not files:
        raise InputError(f"{directory} has no files: create one subdirectory of text files per class")

    def read_document(file: Path) -> LocatedRow:
        path = file.relative_to(directory)
        lines = read_lines(resolve_archive_member(str(file)), str(file), options.encoding)
        text = re.sub(r"\r\n?", "\n", "".join(lines))
        label = path.parts[0] if len(path.parts) > 1 else ""
        return path.as_posix(), {"file": path.as_posix(), "label": label, "text": text}

    hint = (
        f"its files ({format_values([file.name for file in files], 4)}) are not in class directories. "
        "If each file is a class, with one text per line, pass ",
        Option("format", "lines"),
        ". If each is a document, create one directory per class. If one has texts and another their labels, "
        "join them into one table with a text column and a label column. If one is a table, pass its path",
    )
    rows = map(read_document, files)
    return Table(str(directory), ["file", "label", "text"], rows, "folder", "file", hint=hint, files=files)


def _iter_data_files(paths: list[Path]) -> Iterator[Path]:
    """Iterate over the files in `paths`, without marker files such as Spark's `_SUCCESS`."""
    files = chain.from_iterable(map(_iter_files, paths))
    return (file for file in files if get_suffix_format(file.name) or not file.name.startswith("_"))


def _iter_files(path: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    if not path.is_dir():
        yield path
    elif (resolved := path.resolve()) not in ancestors:  # Avoid symbolic link cycles.
        for entry in _list_entries(path):
            yield from _iter_files(entry, (*ancestors, resolved))


def _list_subdirectories(path: Path) -> set[str]:
    return {entry.name for entry in _list_entries(path) if entry.is_dir()} if path.is_dir() else set()


def _list_entries(directory: Path) -> list[Path]:
    try:
        return sorted(entry for entry in directory.iterdir() if not is_hidden(entry.name))
    except OSError as error:
        raise InputError(f"{directory} cannot be read: {error.strerror}") from None
