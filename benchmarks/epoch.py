"""Time complete training epochs of the library's trainer, of a user's `DataLoader` loop, and of stock PyG.

All have the same weights, documents, precision and optimizer. The `DataLoader` loops get graphs that were
built beforehand, and run with each number of persistent workers, with pinned memory on a GPU. Stock PyG also
runs compiled. The implementations alternate, and a time is the median over the epochs after the first, which
compiles. On a GPU, memory is the peak allocation up to the end of the first epoch, corpus included.

    python -m benchmarks.epoch [CORPORA] --device cuda
"""

import argparse
import copy
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import median

import numpy as np
import torch
import torch.nn.functional as F
from torch_geometric.loader import DataLoader

from benchmarks.implementations import enable_dynamic_compilation, synchronize
from benchmarks.results import Record, Results, make_parser
from benchmarks.stock_pyg import StockGNN, get_stock_arguments
from benchmarks.tables import format_table
from benchmarks.timing import time_call, time_interleaved
from benchmarks.workloads import NETWORKS, NUM_CLASSES, Workload, make_workload, parse_batch_shape
from pyg_textgnn.labels.multiclass import MulticlassTarget
from pyg_textgnn.ops import backend
from pyg_textgnn.training.optimizer import Optimizer, Schedule
from pyg_textgnn.training.trainer import LabeledBatchSource, Trainer
from pyg_textgnn.utils.batching import BatchSource
from pyg_textgnn.utils.device import choose_device, choose_dtype, enable_autocast

CASES = ("32x128", "32x512", "8x2048", "2x32768", "mr", "20ng")
TIMED_EPOCHS = 3
Epoch = Callable[[int], None]


def get_schedule(workload: Workload) -> Schedule:
    return replace(workload.schedule, epochs=TIMED_EPOCHS + 1, batch_size=len(workload.shuffled_batches[0]))


def make_trainer_epoch(workload: Workload, device: torch.device, dtype: torch.dtype) -> Epoch:
    network = copy.deepcopy(workload.model).to(device)
    source = BatchSource(workload.lengths, workload.datasets[True].collate)
    data = LabeledBatchSource(source, np.arange(len(workload.lengths)) % NUM_CLASSES)
    target = MulticlassTarget(list(range(NUM_CLASSES)))
    trainer = Trainer(network, target, data, None, get_schedule(workload), dtype, seed=0)

    def run_epoch(index: int) -> None:
        trainer.train_epoch(verbose=False)
        synchronize(device)

    return run_epoch


def make_loader_epoch(
    workload: Workload, graphs: list, device: torch.device, dtype: torch.dtype, kind: str, num_workers: int
) -> Epoch:
    """Return an epoch function. `kind` is `"loader"` (for `TextGNN`), `"stock"` or `"compiled"`."""
    network = (
        copy.deepcopy(workload.model)
        if kind == "loader"
        else StockGNN(workload.model, "edge_weight" in graphs[0])
    )
    network.to(device)
    if kind == "compiled":
        network.compile_submodules()
    schedule = get_schedule(workload)
    optimizer = Optimizer(network, schedule, num_steps=1000)
    loader = DataLoader(
        graphs,
        schedule.batch_size,
        shuffle=True,
        num_workers=num_workers,
        persistent_workers=num_workers > 0,
        # Any other start method would copy every graph to each worker.
        multiprocessing_context="fork" if num_workers and sys.platform == "linux" else None,
        pin_memory=device.type == "cuda",
    )

    def run_epoch(index: int) -> None:
        for data in loader:
            data = data.to(device, non_blocking=True)
            with enable_autocast(dtype, device):
                logits = network(data) if kind == "loader" else network(*get_stock_arguments(data))
            F.cross_entropy(logits.float(), data.y).backward()
            optimizer.step(100)
        synchronize(device)

    return run_epoch


def measure_case(args: argparse.Namespace, network: str, case: str) -> Record:
    """Return each implementation's milliseconds per step, first epoch's seconds and peak megabytes."""
    workload = make_workload(NETWORKS[network], case, args.directory, args.steps // 2)
    device, dtype = args.device, choose_dtype(args.precision, args.device, training=True)
    graphs = list(workload.datasets[True])
    for index, graph in enumerate(graphs):
        graph.y = index % NUM_CLASSES
    factories = {"fit": partial(make_trainer_epoch, workload, device, dtype)}
    variants = [
        (kind, count)
        for kind in ["loader", "stock"][: 1 + workload.has_stock_equivalent]
        for count in args.workers
    ]
    variants += [("compiled", max(args.workers))] * (workload.has_stock_equivalent and not args.no_compile)
    for kind, count in variants:
        factories[f"{kind}-{count}"] = partial(
            make_loader_epoch, workload, graphs, device, dtype, kind, count
        )

    epochs, record = {}, {}
    is_cuda = device.type == "cuda"
    with enable_dynamic_compilation():
        for name, make_epoch in factories.items():
            if is_cuda:
                torch.cuda.reset_peak_memory_stats(device)
            baseline = torch.cuda.memory_allocated(device) if is_cuda else 0
            epochs[name] = make_epoch()
            record[name] = {"first_epoch_seconds": time_call(epochs[name], 0)[1]}
            if is_cuda:
                record[name]["megabytes"] = (torch.cuda.max_memory_allocated(device) - baseline) / 1e6
        seconds = time_interleaved(epochs, TIMED_EPOCHS)
    if backend.fallback_reason:
        raise RuntimeError(f"the run did not use the kernels: {backend.fallback_reason}")
    step_count = -(-len(workload.lengths) // len(workload.shuffled_batches[0]))
    for name, times in seconds.items():
        record[name]["milliseconds"] = 1e3 * median(times) / step_count
    return record


def format_row(record: Record) -> list[str]:
    def find_best(prefixes: tuple[str, ...], metric: str) -> float | None:
        return min(
            (record[name][metric] for name in record if name.startswith(prefixes) and metric in record[name]),
            default=None,
        )

    fit, loader, stock = (
        find_best(kinds, "milliseconds") for kinds in [("fit",), ("loader",), ("stock", "compiled")]
    )
    speedups = [stock and stock / fit, stock and stock / loader]
    memory = [find_best(kinds, "megabytes") for kinds in [("fit",), ("stock", "compiled")]]
    formats = [".2f"] * 3 + [".1f"] * 2 + [".0f"] * 2
    values = zip([fit, loader, stock, *speedups, *memory], formats, strict=True)
    return [
        record["network"],
        record["case"],
        *("" if value is None else format(value, spec) for value, spec in values),
    ]


def main(argv: list[str] | None = None) -> None:
    parser = make_parser(__doc__, needs_corpora=False)
    parser.add_argument("--device", type=choose_device, default="auto")
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=["passage", "default"])
    parser.add_argument(
        "--cases", nargs="+", help="DOCUMENTSxTOKENS, CORPUS, or CORPUS:TOKENS to truncate it"
    )
    parser.add_argument("--steps", type=int, default=100, help="approximate steps per epoch (default: 100)")
    parser.add_argument(
        "--workers", nargs="+", type=int, default=[0, 4], help="DataLoader worker counts (default: 0 4)"
    )
    parser.add_argument("--no-compile", action="store_true", help="skip compiled stock PyG")
    args = parser.parse_args(argv)

    results = Results(f"epoch_{args.device.type}", args)
    cases = args.cases or [case for case in CASES if parse_batch_shape(case) or args.directory]
    setup = {"steps": args.steps, "workers": args.workers, "compiled": not args.no_compile}
    for network in args.networks:
        for case in cases:
            key = {"network": network, "case": case, "precision": args.precision}
            results.measure(key, partial(measure_case, args, network, case), setup)
    records = [record for record in results.read_records() if record["precision"] == args.precision]
    header = ["network", "batch", "fit, ms", "DataLoader loop, ms", "best stock PyG, ms", "fit speed-up"]
    header += ["loop speed-up", "fit, MB", "stock PyG, MB"]
    results.publish(format_table("Training epochs, per step", header, map(format_row, records)))


if __name__ == "__main__":
    main()
