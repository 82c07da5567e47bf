"""Byte and line streams of files that may be gzipped, or addressed as `archive.zip/member`."""

import gzip
import io
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from pyg_textgnn.utils.errors import InputError, Option, format_values

SYSTEM_FILES = ("__macosx", "thumbs.db", "desktop.ini", "icon\r")
MAX_BUFFER_BYTES = 2**30  # For a workbook or Parquet file that is decompressed in memory.
MAX_LINE_LENGTH = 2**28  # Characters, about 40 million words.


def is_hidden(name: str) -> bool:
    """Return whether `name` is a hidden file, a system file or an Office lock file."""
    return name.startswith((".", "~$")) or name.lower() in SYSTEM_FILES


def find_parent_archive(path: str | Path) -> Path | None:
    """Return the zip archive that is `path` or one of its parents, if any."""
    candidates = (Path(path), *Path(path).parents)
    return next((each for each in candidates if each.suffix.lower() == ".zip" and each.is_file()), None)


def resolve_archive_member(path: str) -> str:
    """Return `path`, with the name of the only member appended if it is a zip archive.

    Raises:
        InputError: If the member does not exist or is ambiguous.
    """
    if (archive := find_parent_archive(path)) is None:
        return path
    with _translate_errors(path), zipfile.ZipFile(archive) as zip_file:
        members = _index_members(zip_file)
    requested = Path(path).relative_to(archive).as_posix()
    if requested in members:
        return path
    choices = [f"{archive}/{name}" for name in members if not any(map(is_hidden, Path(name).parts))]
    if not choices:
        raise InputError(f"{archive} has no files: provide an archive of one file")
    if requested == "." and len(choices) == 1:
        return choices[0]
    cause = "has several files" if requested == "." else f"has no file {requested!r}"
    raise InputError(f"{archive} {cause}: extract it, or name one of {format_values(choices, width=None)}")


def _index_members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    """Return the files of `archive` by name, without any leading `./` or `/`."""
    files = (member for member in archive.infolist() if not member.is_dir())
    return {Path(member.filename.lstrip("/")).as_posix(): member for member in files}


@contextmanager
def open_bytes(path: str, name: str) -> Iterator[IO[bytes]]:
    """Open a path from `resolve_archive_member`, or standard input for `-`.

    Error messages refer to it as `name`.
    """
    with _translate_errors(name), ExitStack() as stack:
        file: Any
        if path == "-":
            file = sys.stdin.buffer
        elif (archive := find_parent_archive(path)) and archive != Path(path):
            zip_file = stack.enter_context(zipfile.ZipFile(archive))
            try:
                member = _index_members(zip_file)[Path(path).relative_to(archive).as_posix()]
                file = stack.enter_context(zip_file.open(member))
            except (RuntimeError, KeyError):
                raise InputError(f"{name} has a password or unsupported compression: extract it") from None
        else:
            file = stack.enter_context(open(path, "rb"))
        if path.lower().endswith(".gz"):
            file = stack.enter_context(gzip.open(file))
        yield file


def open_seekable(path: str, name: str) -> IO[bytes]:
    """Open `path` for random access, buffering it in memory if it is compressed or is a pipe."""
    if Path(path).is_file() and not path.lower().endswith(".gz"):
        with _translate_errors(name):
            return open(path, "rb")
    buffer = io.BytesIO()
    with open_bytes(path, name) as file:
        while chunk := file.read(2**20):
            buffer.write(chunk)
            if buffer.tell() > MAX_BUFFER_BYTES:
                raise InputError(
                    f"{name} has over {MAX_BUFFER_BYTES:,} bytes: save it as an uncompressed file"
                )
    buffer.seek(0)
    return buffer


def read_lines(path: str, name: str, encoding: str) -> Iterator[str]:
    """Yield each decoded line with its line ending, without a byte-order mark."""
    with open_bytes(path, name) as binary:
        text = io.TextIOWrapper(binary, encoding, newline="")
        try:
            while line := text.readline(MAX_LINE_LENGTH):
                if len(line) == MAX_LINE_LENGTH:
                    raise InputError(f"{name} has a line of over {MAX_LINE_LENGTH:,} characters: split it")
                # Concatenated files can have a byte-order mark on any line.
                if line := line.removeprefix("\ufeff"):
                    yield line
        except UnicodeError:
            raise InputError(
                f"{name} is not {encoding} text: if it is compressed, extract it. If it is text, "
                "save it as UTF-8 or name its encoding, such as cp1252, utf-16 or gb18030, with ",
                Option("encoding"),
            ) from None
        finally:
            if not text.closed:
                text.detach()  # Otherwise the wrapper would close standard input.


@contextmanager
def _translate_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, zipfile.BadZipFile, EOFError, zlib.error):
        raise InputError(f"{name} is not a valid gzip or zip file: download or compress it again") from None
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}") from None
