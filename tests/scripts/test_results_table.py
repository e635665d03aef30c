import json

from scripts import results_table
from scripts.results_table import DOCS_DIRECTORY, PaperTask, ResultRow


def test_results_page_contains_table_of_current_records():
    records = json.loads((DOCS_DIRECTORY / "results.json").read_bytes())
    assert results_table.format_results(records) in (DOCS_DIRECTORY / "results.md").read_text(encoding="utf-8")
    assert all(any(row.matches_record(record) for row in results_table.build_rows()) for record in records)


def test_row_reports_mean_and_deviation_of_matching_records(trained_run, monkeypatch):
    run_directory = trained_run().folder
    record = results_table.read_record(run_directory)
    row = ResultRow(PaperTask("t", 96, "accuracy", 0), str(run_directory / "recipe.yaml"))
    monkeypatch.setattr(results_table, "build_rows", lambda: [row])

    def build_record(accuracy, rows=96, **changes):
        settings = record["settings"] | {f"train.{key}": value for key, value in changes.items()}
        return record | {"metrics": {"validation": {"accuracy": accuracy}}, "rows": rows, "settings": settings}

    mismatched_records = [build_record(0, rows=50), build_record(0, lr=1), build_record(0, max_steps=5)]
    assert row.matches_record(record)
    assert "| 70.0 ± 10.0 | 3 |" in results_table.format_results(
        [build_record(0.6), build_record(0.7), build_record(0.8), *mismatched_records]
    )
    assert "not measured" in results_table.format_results(mismatched_records)


def test_tasks_have_distinct_train_row_counts():
    assert len({task.train_row_count for task in results_table.TASKS}) == len(results_table.TASKS)
