import pytest
import torch

import finetune
from finetune import UserError
from finetune.backends.device import DeviceConfig


@pytest.fixture
def install_fake_gpu(monkeypatch):
    def patch_cuda(capability, architectures):
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    return patch_cuda


@pytest.mark.parametrize(
    "capability, architectures, expected",
    [
        ((6, 1), ["sm_75", "sm_80", "compute_120"], "cpu"),
        ((7, 0), ["sm_75"], "cpu"),
        ((8, 9), ["sm_75", "sm_86"], "cuda"),
        ((12, 0), ["sm_80", "sm_90"], "cpu"),
        ((12, 0), ["sm_90", "compute_90"], "cuda"),
        ((9, 0), ["sm_90a"], "cuda"),
        ((10, 3), ["sm_100a", "compute_100a"], "cpu"),
        ((10, 3), ["sm_100f"], "cuda"),
        ((9, 0), [], "cuda"),
    ],
)
def test_auto_selects_gpu_only_with_kernels(install_fake_gpu, capability, architectures, expected):
    install_fake_gpu(capability, architectures)
    assert DeviceConfig.from_options("auto", "fp32").device.type == expected


def test_gpu_without_kernels_is_reported(install_fake_gpu, caplog):
    install_fake_gpu((5, 2), ["sm_75"])
    with pytest.raises(UserError, match=r"compute capability 5\.2.*sm_75"):
        DeviceConfig.from_options("cuda", "fp32")
    DeviceConfig.from_options("auto", "fp32")
    assert "Using the CPU" in caplog.text


@pytest.mark.parametrize(
    "installed_command, cc_variable, expected",
    [("gcc", None, True), ("clang", None, True), ("ld", None, False), ("icx", "icx", True), ("gcc", "icx", False)],
)
def test_can_compile_requires_c_compiler(
    install_fake_gpu, monkeypatch, tmp_path, installed_command, cc_variable, expected
):
    install_fake_gpu((9, 0), ["sm_90"])
    monkeypatch.setattr("finetune.backends.device.find_spec", lambda name: object())
    (tmp_path / installed_command).touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    if cc_variable:
        monkeypatch.setenv("CC", cc_variable)
    assert DeviceConfig(torch.device("cuda"), "bf16").can_compile == expected


def test_cpu_training_does_not_seed_cuda(make_recipe, tmp_path, monkeypatch):
    recipe_path, seeds = make_recipe(), []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    monkeypatch.setattr(torch.cuda, "manual_seed", seeds.append)
    expected = torch.get_rng_state()
    finetune.train(recipe_path, ["train.max_steps=1"], out=tmp_path / "run", quiet=True)
    assert seeds == []
    assert torch.equal(torch.get_rng_state(), expected)


def test_fork_rng_restores_device_generator(monkeypatch):
    generator = torch.Generator().manual_seed(1)
    monkeypatch.setattr(torch.cuda, "manual_seed", generator.manual_seed)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: generator.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: generator.set_state(state))
    device_config = DeviceConfig(torch.device("cuda"), "bf16")
    with device_config.fork_rng():
        device_config.set_seed(2)
        assert generator.initial_seed() == 2
    assert generator.initial_seed() == 1


@pytest.mark.gpu
def test_gpu_training_restores_cuda_generator(make_recipe, tmp_path):
    recipe_path = make_recipe()
    torch.cuda.manual_seed(123)
    expected = torch.cuda.get_rng_state()
    overrides = ["train.max_steps=2", "train.device=cuda", "lora.rank=2"]
    finetune.train(recipe_path, overrides, out=tmp_path / "run", quiet=True)
    assert torch.equal(torch.cuda.get_rng_state(), expected)
