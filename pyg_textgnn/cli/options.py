"""The options that several commands share, including a flag for each estimator setting."""

import os
from collections.abc import Callable
from dataclasses import fields
from functools import reduce
from pathlib import Path
from typing import Any

import click

from pyg_textgnn.io import FORMATS, TASKS, ReadOptions
from pyg_textgnn.settings import CODE_SETTINGS, GraphSettings, HANSettings, get_setting_specs
from pyg_textgnn.utils.errors import InputError

Decorator = Callable[[Any], Any]

SETTING_SPECS = get_setting_specs(GraphSettings) | get_setting_specs(HANSettings)
# The commands that apply a saved model accept these settings and `CODE_SETTINGS`.
HARDWARE_SETTINGS = ("device", "precision")


def compose_decorators(*decorators: Decorator) -> Decorator:
    """Compose `decorators` into one, in the order in which they would be stacked."""
    return lambda command: reduce(lambda inner, decorator: decorator(inner), reversed(decorators), command)


text_options = compose_decorators(
    click.option(
        "--text-column", "text_columns", multiple=True, metavar="C", help="The text column. Repeatable."
    ),
    click.option("--pair-column", metavar="C", help="The second text of a pair (default: text_pair)."),
    click.option("--span-column", metavar="C", help="The spans to label (default: spans, or the sentences)."),
    click.option("--format", type=click.Choice(FORMATS), metavar="F", help=f"One of {', '.join(FORMATS)}."),
    click.option("--sheet", metavar="NAME", help="A worksheet's name, or its number from 1."),
    click.option("--encoding", metavar="NAME", help="The encoding of text files, if it is not UTF-8."),
    click.option("--delimiter", metavar="CHAR", help="The character between a table's cells, or 'tab'."),
    click.option("--no-header", is_flag=True, help="The table has no header: columns are numbered, from 1."),
    click.option("--quote", metavar="CHAR", help="The quote character, if it is not \", or 'none'."),
    click.option("--label-prefix", metavar="TEXT", help="The label prefix, if it is not __label__."),
    click.option(
        "--span-field",
        "span_fields",
        multiple=True,
        metavar="NAME=START,END",
        help="Combine two offset columns into the span field NAME. Repeatable.",
    ),
)

label_options = compose_decorators(
    click.option(
        "--label-column",
        "label_columns",
        multiple=True,
        metavar="C",
        help="The label column. If repeated, a 0/1 column for each tag, or a column for each score.",
    ),
    click.option("--label-separator", metavar="TEXT", help="Split each label cell into several labels."),
    click.option("--label-ids", is_flag=True, help="Read Parquet ClassLabel columns as ids, not as names."),
    click.option("--decimal", metavar="CHAR", help="The decimal separator of scores such as 1,234."),
)


def _make_option(name: str) -> Decorator:
    """Create the flag of a setting. Its default and its validation are left to the estimator."""
    spec = SETTING_SPECS[name]
    flag = name.replace("_", "-")
    if spec.constraint.parse is None:
        return click.option(spec.flag or f"--{flag}/--no-{flag}", name, default=None, help=spec.help)
    value: dict[str, Any] = {"type": spec.constraint.parse, "metavar": spec.constraint.metavar}
    return click.option(spec.flag or f"--{flag}", name, help=spec.help, **value)


def make_setting_options(*names: str) -> Decorator:
    """Return a decorator that adds the flags of the settings `names` to a command."""
    return compose_decorators(*map(_make_option, names))


code_options = compose_decorators(
    click.option(
        "--plugin",
        "plugins",
        multiple=True,
        metavar="FILE|MODULE",
        help="Import code that registers edge types and node features. Repeatable.",
    ),
    make_setting_options(*CODE_SETTINGS),
)
hardware_options = make_setting_options(*HARDWARE_SETTINGS)
training_options = compose_decorators(
    click.argument("data"),
    click.option("--val", metavar="DATA", help="Validation data (default: a held-out fraction of DATA)."),
    click.option("--test", "test_data", metavar="DATA", help="Test data (default: a corpus's test split)."),
    click.option(
        "--task",
        type=click.Choice(TASKS),
        default="classification",
        help="Predict classes or tags (the default), numbers, or a label for each span.",
    ),
    text_options,
    label_options,
    click.option("--group-column", metavar="C", help="Rows with equal values stay in one split or fold."),
)
# The flags that configure a model. In `compare`, they also form a --variant.
model_options = compose_decorators(
    click.option("--model", type=click.Choice(["ggnn", "han"]), help="The graph network, or the baseline."),
    code_options,
    hardware_options,
    make_setting_options(*(name for name in SETTING_SPECS if name not in CODE_SETTINGS + HARDWARE_SETTINGS)),
)


def drop_unset(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that are set."""
    return {name: value for name, value in flags.items() if value is not None}


def pop_read_options(flags: dict[str, Any]) -> ReadOptions:
    """Pop the read options from `flags`, and return them as `ReadOptions`."""
    return ReadOptions(
        **drop_unset({field.name: flags.pop(field.name, None) for field in fields(ReadOptions)})
    )


def check_output_path(path: Path, flag: str, suffixes: tuple[str, ...]) -> None:
    """Raise `InputError` if `path`, the value of `flag`, is not writable or has none of `suffixes`."""
    if path.suffix.lower() not in suffixes:
        raise InputError(f"{flag} {path} must end in {' or '.join(suffixes)}")
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"{flag} {path} cannot be written: name a file in a writable directory")
