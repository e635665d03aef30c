"""Zero-shot and few-shot evaluation, which ranks candidate answers by their log-likelihood."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import batched
from pathlib import Path

from finetune.backends.device import DeviceConfig
from finetune.console import ProgressReporter, format_omissions, log_info, log_warning, silence_progress
from finetune.data.labeled.records import Record
from finetune.inference.likelihood import LikelihoodScorer
from finetune.inference.model_loading import load_frozen_decoder
from finetune.jobs.base import build_base_manifest
from finetune.jobs.prompting import PromptingJob, prepare_prompting_job
from finetune.metrics.builtin import Metrics
from finetune.metrics.evaluation import EvaluationResult
from finetune.metrics.external import ExternalMetrics
from finetune.recipe import Overrides, RecipeLike, list_overrides
from finetune.reporting.page import write_evaluation_results
from finetune.runs.atomic_io import write_text
from finetune.runs.folder import RECIPE_FILE, StoredRun, write_manifest
from finetune.runs.locking import is_empty_directory, lock_run_directory, make_exists_error
from finetune.transforms.requests import Likelihood

SCORING_BATCH_SIZE = 256
PREVIEW_CHARACTERS = 300


def prompt(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    shots: int | None = None,
    data_dir: str | Path | None = None,
    out: str | Path | None = None,
    quiet: bool = False,
) -> dict[str, Metrics]:
    """Evaluate a recipe's task by prompting the model, without training.

    Args:
        recipe: A path, a built-in recipe's name or a dict.
        overrides: Recipe overrides: one `key=value` string, a list of them or a dict.
        shots: The number of few-shot examples; by default the recipe's `prompt.shots`.
        data_dir: The directory of the dataset's original files.
        out: A new directory for the results, which `report` accepts alongside run directories.
        quiet: Whether to hide progress.

    Returns:
        The metrics of each evaluated split, by split name.

    Raises:
        UserError: If the recipe or its data is invalid, or `out` is not empty.
    """
    with silence_progress(quiet):
        output_directory = Path(out) if out is not None else None
        results = evaluate_prompt(recipe, overrides, shots, data_dir, output_directory)
    return {split_name: result.metrics for split_name, result in results.items()}


def evaluate_prompt(
    recipe: RecipeLike,
    overrides: Overrides,
    shots: int | None,
    data_dir: str | Path | None,
    output_directory: Path | None,
) -> dict[str, EvaluationResult]:
    """Evaluate as `prompt` does, and return each split's full result, with intervals and baselines."""
    if shots is not None:
        overrides = [*list_overrides(overrides), f"prompt.shots={shots}"]
    if output_directory and not is_empty_directory(output_directory):
        raise make_exists_error(output_directory)
    with lock_run_directory(output_directory, resume=False) if output_directory else nullcontext():
        job = prepare_prompting_job(recipe, overrides, data_dir)
        external_metrics = ExternalMetrics(job.recipe.train.metrics)
        scorer = PromptScorer(job)
        results = {}
        for split_name, split in job.splits.items():
            result = job.method.evaluate_records(split.records, scorer, external_metrics)
            result.truncated = scorer.truncated_count
            log_warning(
                format_omissions(len(split.records), scorer.truncated_count, split.unlabeled_count, split.empty_count)
            )
            results[split_name] = result
        if output_directory:
            _save_results(job, results, output_directory)
    return results


class PromptScorer:
    """Loads a job's model, and computes the likelihood of each candidate answer of each record.

    Attributes:
        truncated_count: The number of truncated records in the most recent call.
    """

    def __init__(self, job: PromptingJob) -> None:
        self.job = job
        self.truncated_count = 0
        for split in job.splits.values():  # rejects a row that does not match the template before the weights load
            first_row_candidates, *_ = map(job.method.build_candidates, split.records)
        device_config = DeviceConfig.from_options(job.recipe.train.device, job.recipe.train.precision)
        context, continuation = first_row_candidates[0]
        log_info(f"{job.recipe.model} on {device_config.device} in {device_config.precision}: {len(job.shots)}-shot")
        log_info(
            f"Example context: {context[-PREVIEW_CHARACTERS:]!r}; continuation: {continuation[:PREVIEW_CHARACTERS]!r}."
        )
        prefix_ids = job.encoder.get_shared_prefix_ids(job.method.template_prefix)
        decoder = load_frozen_decoder(job.model_spec, device_config)
        self.likelihood_scorer = LikelihoodScorer(decoder, device_config, prefix_ids)

    def __call__(self, records: Sequence[Record]) -> list[list[Likelihood]]:
        """Return the likelihoods, indexed by record and then by candidate."""
        likelihoods: list[list[Likelihood]] = []
        self.truncated_count = 0
        with ProgressReporter(len(records)) as progress:
            for batch in batched(records, SCORING_BATCH_SIZE):
                candidates = [self.job.method.build_candidates(record) for record in batch]
                requests = list(self.job.encoder.encode(candidates))
                self.truncated_count += sum(request.truncated for request in requests)
                likelihoods += self.likelihood_scorer.score_requests(requests)
                progress.update(len(likelihoods), f"{len(likelihoods):,} of {len(records):,} rows")
        return likelihoods


def _save_results(job: PromptingJob, results: dict[str, EvaluationResult], output_directory: Path) -> None:
    manifest = build_base_manifest(job.recipe, job.model_spec, job.target)
    manifest.prompted = True
    if "validation" in job.splits:
        manifest.validation_sha256 = job.splits["validation"].compute_fingerprint()
    write_text(output_directory / RECIPE_FILE, job.recipe.to_yaml())
    write_evaluation_results(StoredRun(output_directory, job.recipe, manifest), results)
    write_manifest(output_directory, manifest)
