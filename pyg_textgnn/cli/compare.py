"""The `compare` command."""

import json
import logging
import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from pyg_textgnn.cli.data import load_splits, locate_errors
from pyg_textgnn.cli.options import drop_unset, model_options, pop_read_options, training_options
from pyg_textgnn.cli.threads import reserve_cpu_core
from pyg_textgnn.cli.user_code import import_code, resolve_code_settings
from pyg_textgnn.labels.validation import check_labels
from pyg_textgnn.utils.errors import InputError

if TYPE_CHECKING:
    from pyg_textgnn.experiments.variants import Variant

logger = logging.getLogger("pyg_textgnn")

variant_parser = click.option("--name")(model_options(click.Command("--variant", add_help_option=False)))


def _parse_integers(text: str) -> list[int]:
    return [int(number) for number in text.split(",")]


@click.command()
@click.option(
    "--out", required=True, type=Path, metavar="DIR", help="Directory for the runs, tables and plot."
)
@click.option(
    "--variant",
    "variants",
    multiple=True,
    metavar="'FLAGS'",
    help="A model, as flags of train and an optional --name. Repeatable. The first is the reference.",
)
@click.option("--baselines", default="", metavar="svm,han", help="Baselines to add (ridge for regression).")
@click.option("--seeds", type=click.IntRange(1, 1000), default=5, metavar="N", help="Seed count (default 5).")
@click.option("--folds", type=int, metavar="N", help="Cross-validation folds, without test data (default 5).")
@click.option("--lengths", type=_parse_integers, metavar="N,N", help="Bin the scores at these token counts.")
@click.option("--redo", is_flag=True, help="Invalidate these variants' stored runs, and train again.")
@click.option("--train/--no-train", default=True, help="--no-train only reports the finished runs in DIR.")
@click.option("--jobs", "n_jobs", type=int, metavar="N", help="Concurrent runs (default 1; -1: one per CPU).")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of tables.")
@training_options
@model_options
def compare(
    data: str, out: Path, val: str | None, test_data: str | None, as_json: bool, **flags: Any
) -> None:
    """Train variants of a model on DATA with the same seeds, and test whether their scores differ.

    --metric also accepts weighted_f1, and for regression r2 (the default), rmse, mae, spearman or kappa.

    A setting outside --variant applies to every variant and baseline that accepts it, and --seed is the
    first seed. Repeating the command trains only the runs that are new or changed.

    \b
    pyg-textgnn compare train.csv --test test.csv --out results --baselines svm \\
        --variant='' --variant='--edges sequential,passage,sentence'
    """
    read_options = pop_read_options(flags)
    arguments = {name: flags.pop(name) for name in ("folds", "lengths", "redo", "train", "n_jobs")}
    first_seed = flags.pop("random_state") or 0
    arguments["seeds"] = range(first_seed, first_seed + flags.pop("seeds"))
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError("compare does not run under torchrun: use --jobs")
    specs, baselines = list(map(_parse_variant, flags.pop("variants"))), flags.pop("baselines")
    if not specs and not baselines:
        raise InputError(
            "there is nothing to compare: pass --variant='' for the default, and one with a change"
        )
    if flags["verbose"] is False:
        logger.setLevel(logging.WARNING)
    variants = _make_variants(specs, baselines, drop_unset(flags), read_options.task)
    training, validation, test = load_splits(
        data, val, test_data, read_options, out, default_test=arguments["folds"] is None, test_groups=True
    )
    if read_options.task == "classification" and not flags["keep_labels"]:
        check_labels(training.labels)
    if validation:
        arguments["validation_data"] = validation.records, validation.labels
    if test:
        arguments |= {"test_data": (test.records, test.labels), "test_groups": test.groups}
    arguments |= {"task": read_options.task, "groups": training.groups}
    arguments |= {"metric": flags["metric"], "verbose": flags["verbose"]}

    from pyg_textgnn import experiments

    has_encoder = any(variant.settings.get("encoder") for variant in variants)
    with reserve_cpu_core(has_encoder), locate_errors(training.locations, validation, test):
        comparison = experiments.compare(training.records, training.labels, variants, out=out, **arguments)
    if not comparison.runs:
        raise InputError(f"{out} has no finished run of these variants on this data: remove --no-train")
    if not arguments["train"]:
        comparison.save(out)
    logger.info("the tables and the plot are in %s", out)
    click.echo(json.dumps(comparison.to_dict(), ensure_ascii=False) if as_json else comparison.to_markdown())


def _parse_variant(text: str) -> dict[str, Any]:
    """Return the flags that are set in the value of one `--variant`, with its `name`."""
    try:
        flags = variant_parser.make_context("--variant", shlex.split(text)).params
        if flags["random_state"] is not None:
            raise click.NoSuchOption("--seed")
    except (click.UsageError, ValueError) as error:
        reason = error.format_message() if isinstance(error, click.UsageError) else str(error)
        if isinstance(error, click.NoSuchOption) and any(
            error.option_name in option.opts for option in compare.params
        ):
            reason = f"{error.option_name} applies to all variants: pass it outside --variant"
        raise click.UsageError(f"--variant={text!r}: {reason}") from None
    return drop_unset(flags) | {"name": flags["name"] or " ".join(text.split()) or "default"}


def _make_variants(
    specs: list[dict[str, Any]], baselines: str, shared: dict[str, Any], task: str
) -> list["Variant"]:
    """Import each variant's plugins, and build it with the `shared` flags that its model accepts."""
    from pyg_textgnn.experiments.scorers import TUNABLE_METRICS
    from pyg_textgnn.experiments.variants import Variant, parse_baselines, reject_unused_settings

    if shared.get("metric") not in TUNABLE_METRICS:
        shared.pop("metric", None)
    shared_plugins, shared_model = shared.pop("plugins"), shared.pop("model", "ggnn")
    variants = []
    for spec in [*specs, *({"name": name, "model": name} for name in parse_baselines(baselines, task))]:
        name, modules = spec.pop("name"), map(import_code, (*shared_plugins, *spec.pop("plugins", ())))
        files = [module.__file__ for module in modules if module.__file__]
        settings = {"model": shared_model} | spec | resolve_code_settings(spec)
        variants.append(Variant(name, settings, shared | resolve_code_settings(shared), files, task))
    reject_unused_settings(shared.keys() - {"verbose"}, variants)
    for variant in variants:
        if variant.resolve_code() != variant.code:
            raise InputError(
                f"a later variant's plugin registers a name that the variant {variant.name!r} uses: "
                "give the two versions different names"
            )
    return variants
