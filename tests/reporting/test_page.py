from html.parser import HTMLParser

import pytest

import finetune
from finetune import UserError
from tests.support import tiny

MARKUP_TEXT = '</title></text><script>alert("x")</script><img src=x>'


class ParsedPage(HTMLParser):
    """The start tags, attribute names and text content of an HTML file."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.attribute_names, self.text = [], set(), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attribute_names |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_input_texts_are_escaped_and_absent_from_run_directory(make_recipe, tmp_path):
    recipe_path, report_path = make_recipe(), tmp_path / "page.html"
    rows = [{"text": f"{MARKUP_TEXT} secret {index}", "label": f"{MARKUP_TEXT}{index % 6}"} for index in range(60)]
    tiny.write_rows(tmp_path / "train.jsonl", rows)
    overrides = ["data.validation=", "data.test=", "train.max_steps=2"]
    run = finetune.train(recipe_path, overrides, out=tmp_path / "<script>run", quiet=True)

    stored_page = ParsedPage(run.folder / "report.html")
    page_with_texts = ParsedPage(finetune.report(run.folder, report_path))
    for page in (stored_page, page_with_texts):
        assert {"script", "img", "link", "iframe"}.isdisjoint(page.tags)
        assert {"src", "href"}.isdisjoint(page.attribute_names)
        assert f"{MARKUP_TEXT}3" in page.text
        assert "train.jsonl, line" in page.text
    assert f"{MARKUP_TEXT} secret" in page_with_texts.text
    assert not any(b"secret" in path.read_bytes() for path in run.folder.iterdir())

    (tmp_path / "train.jsonl").unlink()
    assert "no file" in ParsedPage(finetune.report(run.folder, report_path)).text
    with pytest.raises(UserError, match="already exists"):
        finetune.report(run.folder, recipe_path)


def test_report_compares_runs_of_all_tasks(run_cli, trained_run, tmp_path):
    runs = [trained_run(task) for task in tiny.TASKS]
    run_cli("report", *(run.folder for run in runs), "--out", tmp_path / "page.html")
    page = ParsedPage(tmp_path / "page.html")
    titles = [
        "Task loss",
        "Language-model loss",
        "Calibration",
        "Precision by recall",
        "Accuracy by coverage",
        "TF-IDF baseline",
        "Confusion matrix",
        "Predicted score",
        "Largest errors",
    ]
    for title in titles:
        assert title in page.text
    for run in runs:
        metric = run.recipe.train.metric
        assert format(run.metrics["test"][metric], ".3f" if metric == "pearson" else ".1%") in page.text
    assert page.tags.count("polyline") >= 3 * len(runs)
