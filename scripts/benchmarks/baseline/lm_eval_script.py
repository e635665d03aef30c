"""Times lm-evaluation-harness on local rows, for benchmark_prompting.py. It runs in a separate environment.

Its argument is a JSON request. It prints one line of JSON for each task and batch size.
"""

import json
import sys
import time
from pathlib import Path

import lm_eval
from lm_eval.api.task import ConfigurableTask
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks._yaml_loader import load_yaml

TASK_CONFIG_PATHS = {
    "lambada": "lambada/lambada_openai.yaml",
    "hellaswag": "hellaswag/hellaswag.yaml",
    "piqa": "piqa/piqa.yaml",
    "winogrande": "winogrande/default.yaml",
    "arc_easy": "arc/arc_easy.yaml",
}


def build_local_task(name: str, rows_path: str, shots_path: str | None) -> ConfigurableTask:
    """Return the harness's task `name` on local files, with the same few-shot examples before every row."""
    config = load_yaml(Path(lm_eval.__file__).parent / "tasks" / TASK_CONFIG_PATHS[name])
    config |= {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": {"test": rows_path, "train": shots_path or rows_path}},
        "training_split": "train",
        "validation_split": None,
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
    }
    if name == "hellaswag":  # these rows are already preprocessed
        config |= {"process_docs": None, "doc_to_target": "gold"}
    task = ConfigurableTask(config=config)
    task.set_config("num_fewshot", len(Path(shots_path).read_bytes().splitlines()) if shots_path else 0)
    return task


def main() -> None:
    request = json.loads(sys.argv[1])
    dtype = {"fp32": "float32", "bf16": "bfloat16"}[request["precision"]]
    model = HFLM(request["model"], device=request["device"], dtype=dtype)
    for name, files in request["tasks"].items():
        task = build_local_task(name, **files)
        for batch_size in request["batch_sizes"]:
            model.batch_size_per_gpu = batch_size
            start_time = time.perf_counter()
            results = lm_eval.evaluate(model, {name: task}, bootstrap_iters=0, log_samples=True)
            seconds = time.perf_counter() - start_time
            (metrics,) = results["results"].values()
            (samples,) = results["samples"].values()
            samples.sort(key=lambda sample: sample["doc_id"])
            log_likelihoods = [[value for value, _ in sample["filtered_resps"]] for sample in samples]
            result = {"task": name, "batch_size": batch_size, "seconds": seconds, "metrics": metrics}
            print(json.dumps(result | {"log_likelihoods": log_likelihoods}))


if __name__ == "__main__":
    main()
