import pytest
import torch
from torch.testing import assert_close

from finetune.backends.matmul import accumulate_matmul


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("inner_size", [0, 7])
def test_accumulate_matmul_overwrites_nan_and_then_adds(dtype, inner_size):
    torch.manual_seed(0)
    left, right = torch.randint(4, (inner_size, 5)), torch.randint(4, (inner_size, 3))
    output, expected = torch.full((5, 3), torch.nan), (left.T @ right).float()
    accumulate_matmul(output, left.to(dtype).T, right.to(dtype), overwrite=True)
    assert_close(output, expected)
    accumulate_matmul(output, left.to(dtype).T, right.to(dtype))
    assert_close(output, 2 * expected)
