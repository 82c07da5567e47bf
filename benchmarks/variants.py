"""The model variants of the accuracy and long-document benchmarks, and their calls to `compare`."""

import argparse
import logging
from typing import Any

from benchmarks.corpora import Corpus
from benchmarks.fast_text import FastText
from benchmarks.results import make_parser
from benchmarks.text_gcn import TextGCN
from pyg_textgnn import TextGNNClassifier
from pyg_textgnn.experiments import Comparison, Metric, compare

REPORTED_SEEDS = 10
WINDOW = 512

# Each model is a variant, and also has a `+vectors` variant.
MODELS: dict[str, dict[str, Any]] = {
    "default": {},
    "no-steps": {"num_steps": 0, "lexical": False},
    "single-words": {"num_steps": 0, "pair_statistics": False, "lexical": False},
    "arcs": {"edges": [*TextGNNClassifier().check_settings()["edges"], "spans:arcs"]},
    "windowed": {"window": WINDOW},
    "passage": {"preset": "passage"},
    "han": {"model": "han"},
}
ENCODER_ONLY = {"lexical": False, "word_statistics": False, "positions": False}
FINE_TUNED = {
    "freeze_embeddings": False,
    "epochs": 2,
}  # One epoch less than the default, to suit a small CPU.
# Each of the first three differs from the one before it in one setting.
ENCODER_VARIANTS: dict[str, dict[str, Any]] = {
    "tuned-512": ENCODER_ONLY | FINE_TUNED | {"num_steps": 0, "max_pieces": 512},
    "tuned-all": ENCODER_ONLY | FINE_TUNED | {"num_steps": 0},
    "tuned-steps": ENCODER_ONLY | FINE_TUNED,
    "frozen-steps": ENCODER_ONLY,
    "default+encoder": {},
}
VARIANT_NAMES = [
    "svm",
    *(model + source for model in MODELS for source in ("", "+vectors")),
    *ENCODER_VARIANTS,
    *("fasttext", "textgcn"),
]


def make_variant_parser(description: str | None) -> argparse.ArgumentParser:
    parser = make_parser(description)
    parser.add_argument("--corpora", nargs="+", help="subdirectory names, sotu or sotu-addresses")
    parser.add_argument(
        "--rows", nargs="+", choices=VARIANT_NAMES, metavar="ROW", help=", ".join(VARIANT_NAMES)
    )
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="default: 0 1 2")
    parser.add_argument("--vectors", help="word vectors for the +vectors variants")
    parser.add_argument("--chinese-vectors", help="word vectors for Chinese corpora")
    parser.add_argument("--encoder", help=f"a Hugging Face encoder for {', '.join(ENCODER_VARIANTS)}")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    parser.add_argument("--device", default="auto")
    return parser


def make_variant(variant_name: str, corpus: Corpus, args: argparse.Namespace) -> Any:
    """Return the variant for `compare`, or None if `corpus` or `args` lack an input that it requires."""
    if variant_name == "svm":
        return {"model": "svm"}
    if variant_name == "fasttext":
        return FastText()
    if variant_name == "textgcn":
        return None if corpus.is_multilabel or corpus.span_fields else TextGCN(corpus.test.texts)

    model, _, source = variant_name.partition("+")
    if variant_name in ENCODER_VARIANTS:
        settings = ENCODER_VARIANTS[variant_name] | {"encoder": args.encoder}
    elif source:
        settings = MODELS[model] | {"vectors": args.chinese_vectors if corpus.is_chinese else args.vectors}
    else:
        settings = MODELS[model]
    if None in settings.values() or (model == "arcs" and "arcs" not in corpus.fields):
        return None
    if corpus.span_fields and model != "han":
        settings = settings | {"features": [f"mark:{field}" for field in corpus.span_fields]}
    return settings | {"precision": args.precision, "device": args.device}


def train_variants(name: str, corpus: Corpus, variants: dict[str, Any], args: argparse.Namespace) -> None:
    """Train the runs of `variants` that are missing from the corpus's shared output directory."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("pyg_textgnn").setLevel(logging.INFO)
    if skipped := [variant_name for variant_name, settings in variants.items() if settings is None]:
        print(f"{name}: skipping {', '.join(skipped)}: missing vectors, encoder or corpus fields")
    if len(skipped) < len(variants):
        print(name, flush=True)
        _run_comparison(name, corpus, variants, args, seeds=args.seeds, redo=args.redo)


def load_completed_runs(
    name: str,
    corpus: Corpus,
    variants: dict[str, Any],
    args: argparse.Namespace,
    metric: Metric | None = None,
) -> Comparison:
    """Load all stored runs of `variants`, without training."""
    seeds = sorted({*range(REPORTED_SEEDS), *args.seeds})
    return _run_comparison(name, corpus, variants, args, seeds=seeds, metric=metric, train=False)


def _run_comparison(
    name: str, corpus: Corpus, variants: dict[str, Any], args: argparse.Namespace, **options: Any
) -> Comparison:
    return compare(
        *corpus.train,
        {variant_name: settings for variant_name, settings in variants.items() if settings is not None},
        test_data=corpus.test,
        validation_data=corpus.validation,
        groups=corpus.groups,
        test_groups=corpus.test_groups,
        out=args.out / "corpora" / name,
        **options,
    )
