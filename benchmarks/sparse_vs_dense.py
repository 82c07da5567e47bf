"""Time `TextGNN`, stock PyG and `DenseTwin` interleaved, with equal weights, documents and precision.

Outputs are checked first. A step starts from tokenized documents on the host, so it includes collation and
any adjacency; a training step ends after the optimizer, which is the preset's for all. Each variant warms
up on other batches than it is timed on, and compiling is not timed. A time is the median over generated
batches, or the mean over a corpus's, which differ in size. `dense-sorted` gets batches of similar lengths
from the whole corpus, and its time is scaled to the same number of tokens. Ratios are against a baseline's
best variant. Stock PyG has no sweep, so the default's network reports only FLOP utilization: the FLOP/s
of its required matrix products as a fraction of this machine's peak.

Memory is the peak of all that a training step allocates on the largest batch, gradients included, without the
weights and the optimizer's state. The vocabulary of `passage` has 30,000 words. Its `fit` and `predict` run
from strings against a stock PyG script, uncompiled because compilation would dominate so short a job.

    python -m benchmarks.sparse_vs_dense [CORPORA] [--quick] [--device cuda]
    python -m benchmarks.sparse_vs_dense --plugin my_edges.py --edges sequential,passage,my_type
"""

import argparse
import math
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median

if not __package__:
    sys.path[0] = str(Path(__file__).resolve().parents[1])

import torch

from benchmarks.corpora import generate_split, read_corpus
from benchmarks.default_vs_svm import concatenate_by_class
from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.results import Record, Results, make_parser
from benchmarks.runner import BenchmarkCase
from benchmarks.speed_report import publish_report
from benchmarks.stock_pyg import StockClassifier
from benchmarks.timing import time_interleaved
from benchmarks.workloads import NETWORKS, make_passage_settings, make_workload, parse_batch_shape
from pyg_textgnn.cli.user_code import import_code
from pyg_textgnn.estimators import TextGNNClassifier
from pyg_textgnn.graph import TextToGraph
from pyg_textgnn.utils.device import choose_device, has_native_bf16
from pyg_textgnn.utils.errors import InputError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
MAIN_CASES = ("32x128", "8x2048", "20ng:2048")
# No batch has a single document, which would make the compiled baselines recompile.
ALL_CASES = ("32x32", "32x128", "32x512", "8x2048", "2x8192", "2x32768", "mr", "20ng:2048", "allsides_subset")
EPOCHS = 2
LONG_TEXTS = "800-token"
LONG_REVIEWS = "800-token imdb"


def has_corpus(args: argparse.Namespace, case: str) -> bool:
    return args.directory is not None and (args.directory / case.partition(":")[0]).is_dir()


def select_cases(args: argparse.Namespace, network: str) -> list[str]:
    default_cases = ALL_CASES if network == "passage" and not args.quick else MAIN_CASES
    return args.cases or [case for case in default_cases if parse_batch_shape(case) or has_corpus(args, case)]


def select_implementations(args: argparse.Namespace, network: str, case: str) -> list[str]:
    excluded = {
        "scatter": find_spec("torch_scatter") is None,
        "sorted": parse_batch_shape(case) is not None,
        "compiled": args.no_compile or (args.quick and not args.implementations),
        "dense": network in ("default", "five-types") and not args.implementations,
    }
    return [
        name
        for name in args.implementations or IMPLEMENTATIONS
        if not any(map(excluded.get, name.split("-")))
    ]


def measure_steps(
    args: argparse.Namespace, network: str, case: str, precision: str, names: list[str]
) -> Record:
    workload = make_workload(args.networks[network], case, args.directory, args.batches)
    names = [name for name in names if workload.has_stock_equivalent or not name.startswith("stock")]
    return BenchmarkCase(workload, names, args.device, DTYPES[precision], args.memory_limit * 1e9).run()


def measure_end_to_end(args: argparse.Namespace, source: str, precision: str) -> Record:
    if source == LONG_TEXTS:
        train, test = (generate_split(args.documents, 800, seed) for seed in (0, 1))
    elif source == LONG_REVIEWS:
        splits = (split.sample(4 * args.documents) for split in read_corpus(args.directory, "imdb")[:2])
        train, test = (concatenate_by_class(split, args.documents) for split in splits)
    else:
        train, test = (split.sample(args.documents) for split in read_corpus(args.directory, source)[:2])
    classifiers = {
        "ours": TextGNNClassifier(
            "passage", epochs=EPOCHS, device=str(args.device), precision=precision, verbose=False
        ),
        "stock": StockClassifier(EPOCHS, args.device, DTYPES[precision]),
    }
    for classifier in classifiers.values():  # Warm-up: excludes imports from the timings.
        classifier.fit(*generate_split(20, 100))

    record: Record = {name: {} for name in classifiers}
    for method, arguments in (("fit", train), ("predict", [test.texts])):
        calls = {name: partial(getattr(model, method), *arguments) for name, model in classifiers.items()}
        runs = {name: lambda _, call=call: call() for name, call in calls.items()}
        for name, seconds in time_interleaved(runs, args.rounds).items():
            record[name][method] = median(seconds)
    return record


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = make_parser(__doc__, needs_corpora=False)
    parser.add_argument("--device", type=choose_device, default="cpu")
    parser.add_argument(
        "--quick", action="store_true", help="the main cases, fewer batches, nothing compiled"
    )
    parser.add_argument("--no-compile", action="store_true", help="skip the compiled implementations")
    parser.add_argument("--networks", nargs="*", choices=NETWORKS, help="default: all, or none with --edges")
    parser.add_argument(
        "--edges",
        action="append",
        default=[],
        metavar="A,B",
        help="time `passage` on these edge types; repeatable",
    )
    parser.add_argument(
        "--plugin",
        action="append",
        default=[],
        metavar="FILE|MODULE",
        help="import code that registers edge types",
    )
    parser.add_argument(
        "--cases", nargs="+", help="DOCUMENTSxTOKENS, CORPUS, or CORPUS:TOKENS to truncate it"
    )
    parser.add_argument("--implementations", nargs="+", choices=IMPLEMENTATIONS)
    parser.add_argument("--precisions", nargs="+", choices=DTYPES, help="default: fp32, and bf16 if native")
    parser.add_argument("--batches", type=int, help="number of timed batches (default: 9, or 3 if quick)")
    parser.add_argument(
        "--documents", type=int, help="for fit and predict (default: 1000, or 300); 0 for none"
    )
    parser.add_argument("--rounds", type=int, default=3, help="of fit and predict (default: %(default)s)")
    parser.add_argument(
        "--memory-limit", type=float, help="GB for dense (default: 4 on a CPU, half of a GPU)"
    )
    args = parser.parse_args(argv)
    args.documents = 0 if args.edges and args.documents is None else args.documents
    names = args.networks if args.networks is not None else [] if args.edges else NETWORKS
    args.networks = {name: NETWORKS[name] for name in names}
    try:
        for plugin in args.plugin:
            import_code(plugin)
        for edges in args.edges:
            args.networks[edges] = make_passage_settings(edges.split(","))
            TextToGraph(args.networks[edges]["edges"])
    except InputError as error:
        parser.error(str(error))
    # Emulated bf16 would take hours.
    args.precisions = args.precisions or (list(DTYPES) if has_native_bf16(args.device) else ["fp32"])
    args.batches = args.batches or (3 if args.quick else 9)
    args.documents = (300 if args.quick else 1000) if args.documents is None else args.documents
    args.memory_limit = args.memory_limit or (4 if args.device.type == "cpu" else math.inf)
    return args


def main(argv: list[str] | None = None) -> None:
    args = parse_arguments(argv)
    results = Results(f"sparse_vs_dense_{args.device.type}", args)
    for precision in args.precisions:
        for network in args.networks:
            for case in select_cases(args, network):
                key = {"network": network, "case": case, "precision": precision}
                names = select_implementations(args, network, case)
                preset = args.networks[network] | {"edges": network}
                setup = {"preset": preset, "contenders": names, "batches": args.batches}
                setup["plugins"] = [Path(path).read_text() for path in args.plugin if Path(path).is_file()]
                results.measure(key, partial(measure_steps, args, network, case, precision, names), setup)
        sources = ["20ng"] * has_corpus(args, "20ng")
        sources.append(LONG_REVIEWS if has_corpus(args, "imdb") else LONG_TEXTS)
        for source in sources if args.documents else ():
            case = f"{args.documents:,} {source} texts, {EPOCHS} epochs"
            key = {"network": "passage", "case": case, "precision": precision}
            results.measure(key, partial(measure_end_to_end, args, source, precision), args.rounds)
    publish_report(results)


if __name__ == "__main__":
    main()
