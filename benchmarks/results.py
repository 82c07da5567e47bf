"""Benchmark results on disk, for resuming a run and for distributing it over several processes."""

import argparse
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import xxhash
from filelock import FileLock, Timeout

from benchmarks.machine import describe_machine, format_machine

Record = dict[str, Any]


def make_parser(description: str | None, needs_corpora: bool = True) -> argparse.ArgumentParser:
    """Return a parser with the arguments common to all benchmarks."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "directory",
        type=Path,
        nargs=None if needs_corpora else "?",
        help="the corpora: NAME/train.jsonl.gz, test.jsonl.gz and optionally val.jsonl.gz",
    )
    parser.add_argument(
        "--out", type=Path, default=Path("results"), help="output directory (default: results)"
    )
    parser.add_argument("--redo", action="store_true", help="repeat recorded measurements")
    parser.add_argument("--report", action="store_true", help="only print the recorded results")
    return parser


class Results:
    """The log `OUT/NAME.jsonl`, with one line per measurement. The last entry for a key takes precedence."""

    def __init__(self, name: str, args: argparse.Namespace) -> None:
        self.path, self.redo, self.report_only = args.out / f"{name}.jsonl", args.redo, args.report
        self.lock_directory = args.out / ".locks" / name
        self.lock_directory.mkdir(parents=True, exist_ok=True)
        self.path.touch()

    def measure(self, key: Record, run: Callable[[], Record], setup: Any = None) -> None:
        """Record the result of `run`, unless `key` is already recorded or locked by another process.

        `setup` holds the remaining parameters of the measurement. A change invalidates the entry.
        """
        if self.report_only:
            return
        entry = json.loads(json.dumps({"key": key, "setup": setup}, default=str))
        lock = FileLock(self.lock_directory / xxhash.xxh3_64_hexdigest(_serialize_key(key).encode()))
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return
        try:
            previous_entry = self._read_entries().get(_serialize_key(key))
            if self.redo or previous_entry is None or previous_entry["setup"] != entry["setup"]:
                measurements = run()
                self._append_entry(entry | {"figures": measurements, "machine": describe_machine()})
                print(_format_value(key), "->", _format_value(measurements), flush=True)
        finally:
            lock.release()

    def read_records(self) -> list[Record]:
        """Return each measurement's key and values, merged into one dict."""
        return [entry["key"] | entry["figures"] for entry in self._read_entries().values()]

    def publish(self, *sections: str) -> None:
        """Print `sections` and write them to `OUT/NAME.md`."""
        machines = sorted({format_machine(entry["machine"]) for entry in self._read_entries().values()})
        page = "\n\n".join([*filter(None, sections), *(f"Measured on {line}." for line in machines)]) + "\n"
        self.path.with_suffix(".md").write_text(page, encoding="utf-8")
        print("\n" + page, end="", flush=True)

    def _read_entries(self) -> dict[str, Record]:
        entries = {}
        for line in self.path.read_bytes().splitlines():
            with suppress(ValueError):  # An incomplete line from a running or killed writer.
                entry = json.loads(line)
                entries[_serialize_key(entry["key"])] = entry
        return entries

    def _append_entry(self, entry: Record) -> None:
        with FileLock(self.lock_directory / "append"):
            is_truncated = self.path.read_bytes()[-1:] not in (b"", b"\n")
            with self.path.open("a", encoding="utf-8") as file:
                file.write("\n" * is_truncated + json.dumps(entry) + "\n")


def _serialize_key(key: Record) -> str:
    return json.dumps(key, sort_keys=True)


def _format_value(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_format_value(item)}" for name, item in value.items()) + "}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)
