import pytest
from benchmarks.gpu import checks

from finetune.backends.sdpa import backend as sdpa_backend
from finetune.training.loop import TrainingLoop


@pytest.mark.gpu
@pytest.mark.parametrize("name", checks.CASES)
def test_checks_pass_on_gpu(name, tmp_path):
    checks.run_check(name, tmp_path, "cuda")  # raises AssertionError on failure


@pytest.mark.parametrize("name", ["language_modelling", "band+strided:16", "4-bit"])
def test_checks_pass_on_cpu(name, tmp_path):
    checks.run_check(name, tmp_path, "cpu")  # raises AssertionError on failure


def test_gradient_check_detects_wrong_mask(tmp_path, monkeypatch):
    monkeypatch.setattr(sdpa_backend, "is_dense", lambda pattern, seq_len: True)
    with pytest.raises(AssertionError, match="gradient error"):
        checks.run_check("gpt_neo", tmp_path, "cpu")


def test_resume_check_detects_missing_optimizer_state(tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingLoop, "state_dict", lambda loop: loop.parameters)
    with pytest.raises(AssertionError, match="resumed run"):
        checks.check_resume(checks.CASES["gpt2"], tmp_path, "cpu")
