"""Formats the results of GPU benchmarks, and compares finetune with the fastest baseline."""

from collections.abc import Sequence

from benchmarks.gpu.workloads import BASELINES


def format_result(result: dict) -> str:
    """Return the measurements of one benchmark as a line, or its error."""
    title = f"{result['workload']}, {result['implementation']}"
    if "error" in result:
        return f"FAILED {title}: {result['error']}"
    fields = []
    if "tokens_per_second" in result:
        step_milliseconds = 1000 * result["seconds"] / result["step_count"]
        fields += [f"{result['tokens_per_second']:,.0f} tokens/s", f"{step_milliseconds:.2f} ms/step"]
    elif "seconds" in result:
        fields.append(f"{result['seconds']:.2f} s")
    if "matmul_utilization" in result:
        fields.append(
            f"{result['matmul_utilization']:.0%} of the matmul rate ({result['matmul_rate'] / 1e12:.3g} TFLOP/s)"
        )
    if "peak_gb" in result:
        fields.append(f"peak {result['peak_gb']:.1f} GB")
    if "load_seconds" in result:
        fields.append(f"load {result['load_seconds']:.1f} s, first epoch {result['epoch_seconds'][0]:.2f} s")
    if "cold_seconds" in result:
        fields.append(f"{result['cold_seconds']:.2f} s with empty kernel caches")
    if "rows_per_second" in result:
        fields.append(f"{result['rows_per_second']:,.0f} rows/s")
    if "batch_size" in result:
        fields.append(f"batch size {result['batch_size']}")
    if "compiled_graph_count" in result:
        fields.append(f"compiled graphs: {result['compiled_graph_count']}")
    if result.get("skipped_cuda_graph_count"):
        fields.append(f"skipped CUDA graphs: {result['skipped_cuda_graph_count']}")
    if dense_seconds := result.get("dense_seconds"):
        fields.append(f"dense {1000 * dense_seconds:.2f} ms")
        for pattern, seconds in result["pattern_seconds"].items():
            fields.append(f"{pattern} {1000 * seconds:.2f} ms ({dense_seconds / seconds:.2f}×)")
    fields.append(f"warm-up {result['warmup_seconds']:.0f} s")
    return f"{title}: {', '.join(fields)}"


def compute_speedups(results: Sequence[dict]) -> list[dict]:
    """Compare each finetune result with the fastest baseline of its workload.

    Returns:
        One record for each finetune result that has a measured baseline. Its `failed_baselines` might have been faster.
    """
    speedups = []
    for result in results:
        if result["implementation"] in BASELINES or "seconds" not in result:
            continue
        workload_results = [other for other in results if other["workload"] == result["workload"]]
        baselines = [other for other in workload_results if other["implementation"] in BASELINES]
        measured_baselines = [baseline for baseline in baselines if "seconds" in baseline]
        if not measured_baselines:
            continue
        fastest_baseline = min(measured_baselines, key=lambda baseline: baseline["seconds"])
        speedup = {
            "workload": result["workload"],
            "implementation": result["implementation"],
            "baseline": fastest_baseline["implementation"],
            "speedup": fastest_baseline["seconds"] / result["seconds"],
            "failed_baselines": [baseline["implementation"] for baseline in baselines if "error" in baseline],
        }
        if "cold_seconds" in result:
            speedup["cold_speedup"] = fastest_baseline["seconds"] / result["cold_seconds"]
        speedups.append(speedup)
    return speedups


def format_speedup(speedup: dict) -> str:
    """Return a record of `compute_speedups` as a line."""
    line = f"{speedup['workload']}, {speedup['implementation']}: "
    line += f"{speedup['speedup']:.2f}× transformers ({speedup['baseline']})"
    if "cold_speedup" in speedup:
        line += f"; {speedup['cold_speedup']:.2f}× with empty kernel caches"
    if speedup["failed_baselines"]:
        line += f"; an upper bound, since these baselines failed: {', '.join(speedup['failed_baselines'])}"
    return line
