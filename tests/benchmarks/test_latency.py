import pytest

from benchmarks import latency


@pytest.mark.slow
def test_in_process_jobs_are_reported(tmp_path, read_recorded):
    waits = [name for name in latency.JOBS if name not in ("commands", "busy")]
    sizes = ["--documents", "12", "--long-documents", "8", "--repeats", "1", "--generated-vectors", "50"]
    latency.main(["--out", str(tmp_path), *sizes, "--jobs", *waits])
    records = {record["wait"]: record for record in read_recorded("latency")}
    assert list(records) == waits
    default_seconds, svm = records["svm"]["fit 8 documents"]
    page = (tmp_path / "latency.md").read_text()
    assert f" | {default_seconds / svm:.2f} |" in page
    assert "| read 50-words.txt | " in page
