"""The tables and the plot of the speed benchmark."""

import json

from benchmarks.implementations import IMPLEMENTATIONS
from benchmarks.plots import Panel, save_plot
from benchmarks.results import Record, Results
from benchmarks.tables import format_table
from benchmarks.workloads import parse_batch_shape

METRIC_TITLES = {
    "train_ms": "Training step, ms",
    "infer_ms": "Inference, ms",
    "train_mb": "Training memory, MB",
}
BASELINES = {
    "stock PyG": ("stock", "stock-scatter", "stock-compiled"),
    "dense": ("dense", "dense-compiled"),
    "dense, sorted": ("dense-sorted", "dense-sorted-compiled"),
}
KEY_FIELDS = ("network", "case", "precision")


def find_minimum(record: Record, names: tuple[str, ...], metric: str) -> float | None:
    return min((record[name][metric] for name in names if isinstance(record.get(name), dict)), default=None)


def publish_report(results: Results) -> None:
    records = sorted(results.read_records(), key=lambda record: (record["network"], record["precision"]))
    step_records = [record for record in records if "tokens" in record]
    results.path.with_suffix(".json").write_text(json.dumps(records, indent=1))
    panel_rows = [
        [_make_panel(step_records, precision, metric) for metric in METRIC_TITLES]
        for precision in ("fp32", "bf16")
    ]
    save_plot(results.path.with_suffix(".png"), panel_rows)
    results.publish(
        *(_format_step_table(step_records, metric) for metric in METRIC_TITLES),
        _format_end_to_end_table([record for record in records if "tokens" not in record]),
        _format_utilization_table(step_records),
    )


def _format_step_table(records: list[Record], metric: str) -> str:
    names = [name for name in IMPLEMENTATIONS if any(name in record for record in records)]
    baselines = {baseline: variants for baseline, variants in BASELINES.items() if set(variants) & set(names)}
    rows = []
    for record in records:
        sparse_result = find_minimum(record, ("ours",), metric)
        cells = [record.get(name, "") for name in names]
        baseline_results = [find_minimum(record, variants, metric) for variants in baselines.values()]
        rows.append(
            [record[field] for field in KEY_FIELDS]
            + [
                f"**{baseline / sparse_result:.1f}x**" if baseline and sparse_result else ""
                for baseline in baseline_results
            ]
            + [cell if isinstance(cell, str) else f"{cell[metric]:,.1f}" for cell in cells]
        )
    ratios = [f"best {baseline} / ours" for baseline in baselines]
    return format_table(METRIC_TITLES[metric], [*KEY_FIELDS, *ratios, *names], rows)


def _format_end_to_end_table(records: list[Record]) -> str:
    rows = []
    for record in records:
        for call in ("fit", "predict"):
            sparse_result, stock = record["ours"][call], record["stock"][call]
            cells = [call, f"**{stock / sparse_result:.1f}x**", f"{sparse_result:.2f}", f"{stock:.2f}"]
            rows.append([record[field] for field in KEY_FIELDS] + cells)
    return format_table("From strings, seconds", [*KEY_FIELDS, "call", "stock / ours", "ours", "stock"], rows)


def _format_utilization_table(records: list[Record]) -> str:
    rows = []
    for record in records:
        if isinstance(sparse_result := record.get("ours"), dict):
            cells = [
                f"{sparse_result['train_share']:.0%}",
                f"{sparse_result['infer_share']:.0%}",
                f"{sparse_result['best_gflops']:,.0f}",
            ]
            rows.append([record[field] for field in KEY_FIELDS] + cells)
    columns = [*KEY_FIELDS, "training", "inference", "best product, GFLOP/s"]
    return format_table("FLOP utilization", columns, rows)


def _make_panel(records: list[Record], precision: str, metric: str) -> Panel:
    lines: dict[str, dict[float, float]] = {"pyg_textgnn": {}, "stock PyG": {}, "dense": {}}
    for record in records:
        shape = parse_batch_shape(record["case"])
        if shape and (record["network"], record["precision"]) == ("passage", precision):
            for name, line in lines.items():
                if value := find_minimum(record, BASELINES.get(name, ("ours",)), metric):
                    line[shape[1]] = 1000 * value / record["tokens"]
    title, unit = METRIC_TITLES[metric].split(", ")
    return Panel(
        f"{title}, {precision}", "tokens in a document", f"{unit} for 1,000 tokens", lines, log_y=True
    )
