import hashlib
import io
import tarfile
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from pyg_textgnn.io import CORPORA, is_corpus, read_labelled
from pyg_textgnn.utils.errors import InputError


@pytest.fixture
def server(monkeypatch, tmp_path):
    """Serves `files`, leaving off their last `missing` bytes. `host(name)` points a corpus at it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = state.files[self.path]
            state.failure_count -= 1
            self.send_response(503 if state.failure_count >= 0 else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[: len(body) - state.missing])

    def host(name, **changes):
        url = f"http://127.0.0.1:{http.server_port}/d"
        changes = {"url": url, "row_counts": (2, 1), "digests": (None, None)} | changes
        monkeypatch.setitem(CORPORA, name, replace(CORPORA[name], **changes))

    def stop():
        http.shutdown()
        http.server_close()

    monkeypatch.setenv("PYG_TEXTGNN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("pooch.core.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    http = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
    state = SimpleNamespace(files={}, missing=0, failure_count=0, host=host, stop=stop)
    yield state
    stop()


def make_archive(*names):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as tar:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(name)
            tar.addfile(member, io.BytesIO(name.encode()))
    return file.getvalue()


@pytest.mark.parametrize("name", ["r8", "r52"])
def test_only_complete_download_is_cached(server, name):
    server.host(name)
    server.files = {"/d/train.txt": b"earn\tprofit up\n", "/d/test.txt": b"acq\tbid made\n"}
    with pytest.raises(InputError, match="1 train rows instead of 2"):
        read_labelled(name)
    server.files["/d/train.txt"] += b"acq\tfirm sold\n"
    server.missing = 3
    with pytest.raises(InputError, match="3 more expected"):
        read_labelled(name)
    server.missing = 0
    assert read_labelled(name).records == ["profit up", "firm sold"]
    server.stop()
    assert read_labelled(f"{name}:test").labels == ["acq"]


def test_failed_request_is_retried(server):
    server.host("r8")
    server.files = {"/d/train.txt": b"earn\tup\nacq\tsold\n", "/d/test.txt": b"acq\tbid\n"}
    server.failure_count = 2
    assert read_labelled("r8").records == ["up", "sold"]


def test_altered_documents_are_rejected_in_download_and_cache(server, tmp_path):
    server.host("r8", digests=(hashlib.sha256(b"acq\tfirmsold\nearn\tup").hexdigest(), None))
    server.files = {"/d/train.txt": b"earn\tup\nacq\tfirm so", "/d/test.txt": b"acq\tbid\n"}
    with pytest.raises(InputError, match="digest of its train rows"):
        read_labelled("r8")
    server.files["/d/train.txt"] += b"ld\r\n"
    assert read_labelled("r8").records == ["up", "firm sold"]
    cached = tmp_path / "cache/corpora/r8/train.jsonl"
    assert sorted(path.name for path in cached.parent.iterdir()) == ["test.jsonl", "train.jsonl"]
    cached.write_text(cached.read_text().replace("up", "down"))
    with pytest.raises(InputError, match="corrupt"):
        read_labelled("r8")


def test_offline(server):
    server.host("r8")
    server.stop()
    with pytest.raises(InputError, match="check the connection"):
        read_labelled("r8")


def test_mr(server):
    server.host("mr")
    files = {
        "label_train": b"1\r\n0\r\n",
        "text_train": b"fun\x85 \nclich\xe9\n",
        "label_test": b"1",
        "text_test": b"x",
    }
    server.files = {f"/d/{name}.txt": body for name, body in files.items()}
    data = read_labelled("mr")
    assert (data.records, data.labels) == (["fun…", "cliché"], ["pos", "neg"])


def test_ohsumed_ignores_path_traversal_members(server, tmp_path):
    server.host("ohsumed")
    names = [
        f"r/data/ohsumed_single_23/{name}" for name in ("training/C02/1", "training/C01/2", "test/C01/3")
    ]
    server.files["/d"] = make_archive(*names, "../../../escaped", str(tmp_path / "escaped"))
    assert read_labelled("ohsumed").labels == ["C01", "C02"]
    assert not list(tmp_path.rglob("escaped"))


def test_imdb(server):
    names = ("train/pos/1_9", "train/neg/1_2", "train/unsup/1_0", "test/neg/1_1")
    server.files["/d"] = make_archive(*(f"aclImdb/{name}.txt" for name in names))
    server.host("imdb")
    with pytest.raises(InputError, match="SHA256"):
        read_labelled("imdb")
    server.host("imdb", sha256=hashlib.sha256(server.files["/d"]).hexdigest())
    assert read_labelled("imdb").labels == ["neg", "pos"]


def test_20ng(monkeypatch):
    def fetch(subset, **_):
        return SimpleNamespace(data=[subset], target=[1], target_names=["rec.autos", "sci.med"])

    monkeypatch.setattr("sklearn.datasets.fetch_20newsgroups", fetch)
    data = read_labelled("20ng", split="test")
    assert (data.records, data.labels) == (["test"], ["sci.med"])


def test_sotu_splits_have_disjoint_addresses():
    train, test, addresses = map(read_labelled, ["sotu", "sotu:test", "sotu-addresses:test"])
    assert set(train.groups).isdisjoint(test.groups)
    assert set(train.labels) == {"Democratic", "Republican"}
    assert len(set(train.groups)) // 3 == len(set(test.groups)) == len(addresses.records)
    assert " ".join(test.records).split() == " ".join(addresses.records).split()
    assert all(750 <= len(text.split()) <= 1500 for text in test.records)


def test_path_takes_precedence_over_corpus_name(write_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert is_corpus("mr")
    write_file("mr/pos/1.txt", "mine")
    assert read_labelled("mr").records == ["mine"]
