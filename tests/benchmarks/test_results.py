import pytest

from benchmarks.results import Results, make_parser


@pytest.fixture
def open_results(tmp_path):
    return lambda *flags: Results("x", make_parser("").parse_args([".", "--out", str(tmp_path), *flags]))


def test_measure_skips_cached_entries(open_results):
    open_results().measure({"a": 1}, lambda: {"value": 1}, setup=("same",))
    open_results().measure({"a": 1}, lambda: {"value": 2}, setup=("same",))
    open_results("--report").measure({"a": 2}, lambda: {"value": 2})
    assert open_results().read_records() == [{"a": 1, "value": 1}]
    open_results().measure({"a": 1}, lambda: {"value": 3}, setup="other")
    assert open_results().read_records() == [{"a": 1, "value": 3}]
    open_results("--redo").measure({"a": 1}, lambda: {"value": 4}, setup="other")
    assert open_results().read_records() == [{"a": 1, "value": 4}]


def test_truncated_line_does_not_corrupt_later_entries(open_results):
    results = open_results()
    results.path.write_text('{"key": {"a"')
    results.measure({"a": 1}, lambda: {"value": 1})
    assert results.read_records() == [{"a": 1, "value": 1}]


def test_concurrent_run_skips_locked_keys(open_results):
    def measure_concurrently():
        for a in (1, 2):
            open_results().measure({"a": a}, lambda: {"by": "second"})
        return {"by": "first"}

    results = open_results()
    results.measure({"a": 1}, measure_concurrently)
    assert results.read_records() == [{"a": 2, "by": "second"}, {"a": 1, "by": "first"}]
    assert len(results.path.read_text().splitlines()) == 2
