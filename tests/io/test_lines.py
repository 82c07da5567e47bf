import pytest

from pyg_textgnn.io import ReadOptions, read_labelled


@pytest.mark.parametrize(
    "lines",
    [
        ["Good morning", "send me a message, text, or mail"],
        ["good", "bad", "Text, please", "yes, fine"],
        ["good", "text,please"],
        ["Text, please"],
    ],
)
def test_column_keyword_in_text_drops_no_rows(read_records, write_file, lines):
    assert read_records(write_file("a.txt", "\n".join(lines))) == lines


def test_column_keywords_in_labelled_line_drop_no_rows(write_file):
    path = write_file("a.tsv", "spam\tfree money for you\nham\tsee you at noon\ncategory\ttext\nham\tok\n")
    assert read_labelled(path).labels == ["spam", "ham", "category", "ham"]


@pytest.mark.parametrize("between", [" ", ", ", ",", "", "|", ";", "\t", " , "])
@pytest.mark.parametrize("before_text", [" ", "\t"])
@pytest.mark.parametrize("separator", [None, ","])
def test_the_prefix_is_never_part_of_a_label(write_file, between, before_text, separator):
    lines = f"__label__a{between}__label__b{before_text}x y\n__label__a{before_text}z\n"
    data = read_labelled(write_file("a.txt", lines), ReadOptions(label_separator=separator))
    assert (data.records, data.labels) == (["x y", "z"], [["a", "b"], ["a"]])


def test_tab_terminated_labels_differ_from_titles(write_file):
    data = read_labelled(write_file("a.txt", "__label__world food\tsoup\n__label__world sport\tgoal\tkick\n"))
    assert (data.records, data.labels) == (["soup", "goal\tkick"], ["world food", "world sport"])
    data = read_labelled(write_file("a.txt", "".join(f"__label__a title {i}\tbody\n" for i in range(9))))
    assert (data.records[0], set(data.labels)) == ("title 0\tbody", {"a"})


def test_schema_restores_label_prefix(write_file):
    path = write_file("a.txt", "+a x\n+b y\n")
    data = read_labelled(path, ReadOptions(label_prefix="+"))
    assert (data.records, data.labels) == (["x", "y"], ["a", "b"])
    assert read_labelled(path, ReadOptions().apply_schema(data.schema)) == data


@pytest.mark.parametrize("delimiter", " ,:")
def test_a_label_ends_at_the_first_delimiter(write_file, delimiter):
    path = write_file("a.txt", f'a{delimiter}the "good" one, or: two\n')
    data = read_labelled(path, ReadOptions(format="label-text", delimiter=delimiter))
    assert (data.records, data.labels) == (['the "good" one, or: two'], ["a"])
