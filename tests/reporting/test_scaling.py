import numpy as np
import pytest

import finetune
from tests.support import tiny


def pretrain_one_layer(run_directory, width, validation_texts):
    recipe = {
        "model": "preset:gpt2",
        "architecture": {"layers": 1, "width": width, "heads": 1, "context": 16},
        "data": {"train": tiny.make_documents(4), "validation": validation_texts},
    }
    return finetune.pretrain(recipe, ["train.batch_size=4"], out=run_directory, quiet=True)


@pytest.mark.pretrained
def test_report_fits_power_law_only_to_runs_with_same_validation_tokens(tmp_path):
    widths = np.array([4, 8, 16])
    runs = [pretrain_one_layer(tmp_path / f"width-{width}", int(width), ["the cat sat"]) for width in widths]
    html = finetune.report([run.folder for run in runs], tmp_path / "page.html").read_text()
    losses = [run.metrics["validation"]["loss"] for run in runs]
    parameter_counts = 12 * widths**2 + 15 * widths
    slope, intercept = np.polyfit(np.log(parameter_counts), np.log(losses), 1)
    assert f"Loss = {np.exp(intercept):.3g} × parameters^{slope:.3f}" in html
    assert "× FLOPs^-0." in html

    other_run = pretrain_one_layer(tmp_path / "other", 4, ["a dog ran"])
    html = finetune.report([other_run.folder, runs[1].folder], tmp_path / "page.html").read_text()
    assert "not comparable" in html
    assert "Loss = " not in html
