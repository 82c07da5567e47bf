import pytest

from pyg_textgnn.io import ReadOptions, stream_rows


@pytest.fixture
def read_records():
    return lambda source, **options: [row.record for row in stream_rows(source, ReadOptions(**options))]


@pytest.fixture
def write_file(tmp_path):
    def save(name, contents):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return path

    return save
