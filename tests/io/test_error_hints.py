"""Each test applies the options that an error message suggests, and checks the resulting data."""

import ast
import re
import shlex
import shutil
import zipfile

import click
import openpyxl
import pytest

from pyg_textgnn.cli.options import label_options, pop_read_options, text_options
from pyg_textgnn.cli.program import _format_flag
from pyg_textgnn.io import CORPORA, read_labelled, stream_rows
from pyg_textgnn.labels.validation import check_labels
from pyg_textgnn.utils.errors import InputError

TEXTS = ["I liked the soup", "We saw the goal", "They baked the bread", "Nobody won the match"]
LABELS = ["food", "sport", "food", "sport"]
QUESTION = "What did you think of your visit,\nand what would you like us to do better next time?"
OTHER_TASK = "--task"  # What follows is advice for labels that are not classes.
QUOTED = r"""'[^']*'|"[^"]*\""""


@click.command()
@text_options
@label_options
@click.option("--group-column")
def parse_read_options(**flags):
    return pop_read_options(flags)


def parse_options(words):
    return parse_read_options.main(list(words), standalone_mode=False)


def format_table(template, header=""):
    return header + "".join(
        template.format(text=t, label=y) + "\n" for t, y in zip(TEXTS, LABELS, strict=True)
    )


def get_error_message(action, *arguments):
    with pytest.raises(InputError) as error:
        action(*arguments)
    return error.value.format_message(_format_flag)


def extract_flags(text, selections):
    """Return the flags that `text` suggests, with `selections[flag]` where the user must pick a value."""
    words = []
    for flag, value in re.findall(
        rf"(--[a-z-]+)(?: ({QUOTED}|(?!and\b|or\b|if\b)[\w|,-]+(?=[ .,]|$)))?", text
    ):
        if flag in selections:
            words += [flag, select_choice(text, selections[flag])]
        else:
            words += [flag, *shlex.split(value)]
    return words


def select_choice(text, start):
    """Return the listed column name or number that contains `start`, or `start` if none are listed."""
    if "choose from" not in text and "name one of" not in text:
        return start
    choices = re.split("choose from|name one of", text)[1]
    found = [
        (number, ast.literal_eval(name)) for number, name in re.findall(rf"(?:(\d+) \()?({QUOTED})", choices)
    ]
    return next(number or name for number, name in found if start in name)


def assert_expected_data(data, texts=TEXTS):
    assert [record if isinstance(record, str) else record["text"] for record in data.records] == texts
    assert data.labels == LABELS


BOTH = {"--text-column": "I liked", "--label-column": "food"}


@pytest.mark.parametrize(
    ("name", "contents", "flags", "selections"),
    [
        ("a.tsv", format_table("src\t{label}\t\t{text}"), "", BOTH),
        (
            "a.tsv",
            format_table("src\t{label}\t\t{text}").replace("sport\t", "sport\t*"),
            "",
            BOTH,
        ),
        ("a.txt", format_table("{text}\t{label}"), "", BOTH),
        ("a.txt", format_table("{label};{text}"), "", BOTH),
        ("a.csv", format_table('"{label}","A note","{text}"'), "", BOTH),
        ("a.csv", format_table("__label__{label} , {text}").replace(" , ", " ,"), "", BOTH),
        ("a.csv", format_table("{label},{text}"), "--no-header", BOTH),
        ("a.txt", format_table("{label}\t{text}"), "--text-column 2 --label-column 1", BOTH),
        ("a.csv", format_table("{label},{text}"), "--no-header --text-column 2", {"--label-column": "food"}),
        ("a.csv", format_table("{label},{text}", f'label,"{QUESTION}"\n'), "", {"--text-column": "What did"}),
        (
            "a.txt",
            format_table("{label}\t{text}", "Art\tInhalt\n"),
            "",
            {"--text-column": "Inh", "--label-column": "Art"},
        ),
        (
            "a.txt",
            format_table("{label},{text}", "Art,Inhalt\n"),
            "",
            {"--text-column": "Inh", "--label-column": "Art"},
        ),
        ("a.csv", format_table(",{label},{text}", ",Art,text\n"), "", {"--label-column": ""}),
        (
            "a.csv",
            format_table("{label},x,{text}", "label,review,comment\n"),
            "",
            {"--text-column": "comment"},
        ),
        ("a.csv", format_table("x,{label},{text}", "label,label,text\n"), "", {"--label-column": "label "}),
        ("a.csv", format_table("{label},,{text}", "label,text,story\n"), "", {"--text-column": "story"}),
        ("a.csv", format_table("{label}^{text}", "label^text\n"), "", {"--delimiter": "^"}),
        ("a.csv", format_table("'{label}';'{text}'", "'label';'text'\n"), "", {}),
        (
            "a.csv",
            format_table("{label},{text}", "label,text\n").encode("utf-16"),
            "",
            {"--encoding": "utf-16"},
        ),
        ("a.csv", format_table("__label__{label} {text}"), "", {}),
        ("a.csv", format_table("__class__{label} {text}"), "", {}),
        ("a.txt", format_table("__class__{label} {text}"), "", {}),
        ("a.txt", format_table("__class__{label} {text}"), "--format fasttext", {}),
        ("a.txt", format_table("{label} {text}"), "", {}),
        ("a.txt", format_table("{label}:{text}"), "--format label-text", {"--delimiter": ":"}),
        ("a.json", format_table("{label},{text}", "label,text\n"), "", {"--format": "csv"}),
        ("a.xlsx", format_table("{label},{text}", "label,text\n"), "", {"--format": "csv"}),
        ("a.parquet", format_table("{label},{text}", "label,text\n"), "", {"--format": "csv"}),
        (
            "a.jsonl",
            format_table('{{"text": [], "en": "{text}", "label": "{label}"}}'),
            "",
            {"--text-column": "en"},
        ),
        (
            "a.jsonl",
            format_table('{{"text": "{text}", "y": "{label}", "label": {{}}}}'),
            "",
            {"--label-column": "y"},
        ),
        ("a.csv", format_table("{label},4,{text}", "label,tokens,story\n"), "", {"--text-column": "story"}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 10 else "",
)
def test_suggested_options_yield_expected_data(write_file, name, contents, flags, selections):
    path = write_file(name, contents)
    hint = get_error_message(read_labelled, path, parse_options(flags.split())).partition(
        ". If it has no header"
    )[0]
    assert_expected_data(
        read_labelled(path, parse_options([*flags.split(), *extract_flags(hint, selections)]))
    )


def test_data_row_is_not_listed_as_column_names(write_file):
    hint = get_error_message(read_labelled, write_file("a.tsv", format_table("src\t{label}\t{text}")))
    assert re.findall(r"--[a-z-]+", hint) == ["--no-header", "--text-column", "--label-column"]


@pytest.mark.parametrize(
    ("contents", "flags", "selections", "first"),
    [
        (
            format_table("{label};{text}", "label;text\n").replace(TEXTS[0], "'Hot; good'"),
            "",
            {},
            "Hot; good",
        ),
        (
            format_table("{label},{text}", "label,text\n").replace(TEXTS[0], '"Hot" soup'),
            "",
            {},
            '"Hot" soup',
        ),
        (
            format_table("{label},{text}").replace(TEXTS[0], "Hot, good"),
            "--no-header",
            {"--delimiter": ","},
            "Hot, good",
        ),
    ],
    ids=["single", "none", "unquoted"],
)
def test_quotation_marks(write_file, contents, flags, selections, first):
    path = write_file("a.csv", contents)
    words = [flags, "--text-column", "2", "--label-column", "1"] if flags else []
    hint = get_error_message(read_labelled, path, parse_options(words))
    assert_expected_data(
        read_labelled(path, parse_options([*words, *extract_flags(hint, selections)])), [first, *TEXTS[1:]]
    )


def test_ambiguous_header_suggests_no_header(write_file):
    path = write_file("a.csv", "rare,Hi\n" + format_table("{label},{text}"))
    hint = get_error_message(read_labelled, path).partition("If it has no header")[2]
    data = read_labelled(
        path, parse_options([*extract_flags(hint, {}), "--text-column", "2", "--label-column", "1"])
    )
    assert (data.records, data.labels) == (["Hi", *TEXTS], ["rare", *LABELS])


def test_plain_lines_in_a_csv_file(write_file):
    path = write_file("a.csv", format_table("{text}"))
    hint = get_error_message(stream_rows, path).partition("If each line")[2]
    assert [row.record for row in stream_rows(path, parse_options(extract_flags(hint, {})))] == TEXTS


def test_ambiguous_line_suggests_both_formats(write_file):
    schema = read_labelled(
        write_file("a.csv", format_table("{label},{text}")),
        parse_options(shlex.split("--no-header --text-column 2 --label-column 1")),
    ).schema
    path = write_file("b.txt", "Well,thanks\n")
    either, other = get_error_message(stream_rows, path, parse_options([]).apply_schema(schema)).split(
        ", or "
    )
    for hint, text in [(either, "thanks"), (other, "Well,thanks")]:
        assert [
            row.record
            for row in stream_rows(path, parse_options(extract_flags(hint, {})).apply_schema(schema))
        ] == [text]


@pytest.mark.parametrize("flags", [[], ["--sheet", "July"], ["--sheet", "Sheet"]])
def test_sheets(tmp_path, flags):
    book = openpyxl.Workbook()
    for title, size in [("May", 1), ("June", 4)]:
        sheet = book.create_sheet(title)
        for row in [("text", "label"), *zip(TEXTS[:size], LABELS, strict=False)]:
            sheet.append(row)
    book.save(tmp_path / "a.xlsx")
    hint = get_error_message(read_labelled, tmp_path / "a.xlsx", parse_options(flags))
    assert_expected_data(
        read_labelled(tmp_path / "a.xlsx", parse_options(extract_flags(hint, {"--sheet": "June"})))
    )


@pytest.mark.parametrize("inside", ["", "absent.csv"])
def test_error_lists_archive_members(tmp_path, inside):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("README", "Read me")
        archive.writestr("data/train.csv", format_table("{label},{text}", "label,text\n"))
    assert_expected_data(
        read_labelled(
            select_choice(get_error_message(read_labelled, tmp_path / "a.zip" / inside), "train.csv")
        )
    )


@pytest.mark.parametrize("name", ["./a.csv", "/home/a.csv"])
def test_a_name_in_an_archive_may_start_with_a_slash(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, format_table("{label},{text}", "label,text\n"))
    assert_expected_data(read_labelled(tmp_path / "a.zip"))


@pytest.mark.parametrize("archive_format", ["gztar", "bztar", "tar"])
def test_tar_archives_are_rejected(write_file, tmp_path, archive_format):
    directory = write_file("data/a.csv", format_table("{label},{text}", "label,text\n")).parent
    assert "extract it" in get_error_message(
        stream_rows, shutil.make_archive(tmp_path / "a", archive_format, directory)
    )


def test_groups(write_file):
    path = write_file("a.csv", format_table("{label},{text},{label}", "label,text,author\n"))
    hint = get_error_message(read_labelled, path, parse_options(["--group-column", "who"]))
    assert read_labelled(path, parse_options(extract_flags(hint, {"--group-column": ""}))).groups == LABELS


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--text-column text --label-column text", "both text and label"),
        ("--label-column label --label-column flag", "name only one"),
    ],
)
def test_too_many_label_columns(write_file, flags, words):
    path = write_file("a.csv", format_table("{label},{text},1", "label,text,flag\n"))
    hint = get_error_message(read_labelled, path, parse_options(flags.split()))
    assert words in hint
    flag = re.findall(r"--[a-z-]+", hint.partition(OTHER_TASK)[0])[-1]
    assert_expected_data(read_labelled(path, parse_options([flag, "label"])))


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["a|b", "a"], [["a", "b"], ["a"]]),
        (["a,b", "a"], [["a", "b"], ["a"]]),
        (["['a' 'b']", "['c']"], [["a", "b"], ["c"]]),
        (["[1,0,0]", "[0,1,1]"], [[1, 0, 0], [0, 1, 1]]),
        (["[1. 0.]", "[0. 1.]"], [[1, 0], [0, 1]]),
        (["[True, False]", "[False, True]"], [[1, 0], [0, 1]]),
    ],
)
def test_joined_tags(write_file, cells, labels):
    path = write_file("a.tsv", "text\tlabel\n" + "".join(f"x\t{cell}\n" for cell in cells))
    hint = get_error_message(check_labels, read_labelled(path).labels).partition(" does, or")[0]
    data = read_labelled(path, parse_options(extract_flags(hint.partition(OTHER_TASK)[0], {})))
    check_labels(data.labels)
    assert data.labels == labels


def test_listed_corpora_and_splits_exist():
    assert re.search(r"corpus \((.*);", get_error_message(read_labelled, "absent"))[1].split(", ") == list(
        CORPORA
    )
    name = re.search(r"use (\S+) or (\S+)", get_error_message(read_labelled, "sotu-addresses:val"))[2]
    assert len(read_labelled(name).records) == 46


def test_fasttext_with_no_header_suggests_format(write_file):
    path = write_file("a.txt", format_table("__label__{label} {text}"))
    hint = get_error_message(read_labelled, path, parse_options(["--no-header"]))
    assert_expected_data(read_labelled(path, parse_options(["--no-header", *extract_flags(hint, {})])))
