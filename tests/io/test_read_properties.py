import csv
import io
import json

from hypothesis import given
from hypothesis import strategies as st

from pyg_textgnn.io import read_labelled, stream_rows
from pyg_textgnn.utils.errors import InputError

TEXTS = st.text(st.sampled_from("ab ,;|\"'\\\n\r\x00\u2028é体🙂")).filter(str.strip)
ROWS = st.lists(st.tuples(TEXTS, st.sampled_from(["007", "NA", "1.0", "体育", "null"])), min_size=1)


@given(ROWS, st.sampled_from(",;\t|"), st.sampled_from([csv.QUOTE_ALL, csv.QUOTE_MINIMAL]), st.booleans())
def test_delimited_round_trip(write_file, rows, delimiter, quoting, titled):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("text", "label"), *rows])
    data = read_labelled(write_file("a.csv", "\ufeffA title\n\n" * titled + file.getvalue()))
    assert list(zip(data.records, data.labels, strict=True)) == rows


@given(ROWS, st.booleans(), st.booleans())
def test_json_round_trip(write_file, rows, escaped, as_array):
    lines = [json.dumps({"text": text, "label": label}, ensure_ascii=escaped) for text, label in rows]
    data = read_labelled(
        write_file("a.json", "[" + ",\n".join(lines) + "]" if as_array else "\n".join(lines))
    )
    assert list(zip(data.records, data.labels, strict=True)) == rows


FRAGMENTS = ["text", "label", '"text":', "__label__", "sep=", "1", *',;\t\n\r "{}[]\ufeff']


@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.sampled_from(["csv", "tsv", "json", "txt"]))
def test_any_file_is_read_or_raises_input_error(write_file, contents, suffix):
    path = write_file(f"a.{suffix}", contents)
    try:
        data = read_labelled(path)
    except InputError as error:
        assert "\n" not in str(error)
    else:
        assert len(list(stream_rows(path))) == len(data.records) + len(data.unlabelled)
