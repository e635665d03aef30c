"""Formats the CPU benchmark's results, each a `Comparison` as a dict, as Markdown tables."""

from itertools import batched

from benchmarks.cpu.workloads import WORKLOADS
from benchmarks.tables import format_table

IMPLEMENTATION_TITLES = {
    "default": "default",
    "tuned": "tuned",
    "tuned_malloc": "tuned, with malloc settings",
    "python": "finetune from Python",
    "command": "finetune command",
}
SPEEDUP_COLUMNS = ["command × tuned", "Python × tuned", "× fastest baseline", "× default", "upper bound"]


def format_results(results: dict[str, dict]) -> str:
    """Return the tables for `results`, which maps workload names to their comparisons."""
    names = [name for name in WORKLOADS if name in results]
    comparisons = {name: results[name] for name in names if WORKLOADS[name].kind != "scaling"}
    tables = [_format_speedups(comparisons), _format_throughputs(comparisons)] if comparisons else []
    tables += [_format_scaling(results[name]) for name in names if name not in comparisons]
    return "\n".join(tables)


def compute_speedups(comparison: dict) -> dict[str, float | None]:
    """Return SPEEDUP_COLUMNS and `matmul utilization`. A value is None if a timing that it needs is missing.

    The upper bound is the speedup over the tuned baseline if finetune did only its matmuls, at peak throughput.
    """
    throughputs = {name: timing["examples_per_second"] for name, timing in comparison["timings"].items()}
    finetune_throughput = throughputs.get("command") or throughputs["python"]
    tuned_throughput = throughputs["tuned"]
    flops = comparison["flops_per_example"].get("finetune")
    peak_throughput = _compute_ratio(comparison["matmul_rate"], flops)
    best_baseline_throughput = (
        max(tuned_throughput, throughputs["tuned_malloc"]) if "tuned_malloc" in throughputs else None
    )
    speedups = [
        _compute_ratio(throughputs.get("command"), tuned_throughput),
        _compute_ratio(throughputs.get("python"), tuned_throughput),
        _compute_ratio(finetune_throughput, best_baseline_throughput),
        _compute_ratio(finetune_throughput, throughputs.get("default")),
        _compute_ratio(peak_throughput, tuned_throughput),
    ]
    return dict(zip(SPEEDUP_COLUMNS, speedups, strict=True)) | {
        "matmul utilization": _compute_ratio(finetune_throughput, peak_throughput)
    }


def _format_speedups(comparisons: dict[str, dict]) -> str:
    rows = []
    for name, comparison in comparisons.items():
        speedups = compute_speedups(comparison)
        timings = comparison["timings"]
        cells = [_format_number(speedups[column]) for column in SPEEDUP_COLUMNS]
        rows.append([WORKLOADS[name].title, *cells, _format_number(speedups["matmul utilization"], ".0%")])
        if "int8" in timings:
            speedup = timings["int8"]["examples_per_second"] / timings["tuned"]["examples_per_second"]
            rows.append([f"{WORKLOADS[name].title}, int8", _format_number(speedup), *[""] * len(SPEEDUP_COLUMNS)])
    return format_table(["workload", *SPEEDUP_COLUMNS, "share of matmul rate"], rows)


def _format_throughputs(comparisons: dict[str, dict]) -> str:
    rows = []
    for name, comparison in comparisons.items():
        workload = WORKLOADS[name]
        timings = comparison["timings"]
        is_startup = workload.kind.startswith("start-")
        cells = [_format_timing(timings.get(implementation), is_startup) for implementation in IMPLEMENTATION_TITLES]
        rows.append([workload.title, *cells, timings["tuned"]["setup"], f"{comparison['matmul_rate'] / 1e9:.0f}"])
    header = ["examples/s (peak GB)", *IMPLEMENTATION_TITLES.values(), "tuned settings", "matmul GFLOP/s"]
    return format_table(header, rows)


def _format_scaling(comparison: dict) -> str:
    rows = []
    timings = comparison["timings"]
    flops = comparison["flops_per_example"]
    for small_input, large_input in batched(timings, 2):
        small_timing = timings[small_input]
        large_timing = timings[large_input]
        flop_ratio = flops[large_input] / flops[small_input]
        time_ratio = small_timing["examples_per_second"] / large_timing["examples_per_second"]
        memory_cell = f"{small_timing['peak_gb']:.1f} → {large_timing['peak_gb']:.1f}"
        rows.append([small_input, large_input, _format_number(flop_ratio), _format_number(time_ratio), memory_cell])
    return format_table(["from", "to", "× FLOPs", "× time", "peak GB"], rows)


def _compute_ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _format_number(value: float | None, format_spec: str = ".2f") -> str:
    return "" if value is None else format(value, format_spec)


def _format_timing(timing: dict | None, as_seconds: bool) -> str:
    if timing is None:
        return ""
    throughput = timing["examples_per_second"]
    timing_text = f"{1 / throughput:.1f} s" if as_seconds else f"{throughput:.3g}"
    return f"{timing_text} ({timing['peak_gb']:.1f})"
