"""Sums over rows, in a fixed order: the gradients of biases, norms and embeddings."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from finetune.backends.cuda.kernels.launch import launch_kernel


@triton.jit(do_not_specialize=["row_count", "accumulate"])
def _sum_rows_kernel(
    x_ptr, out_ptr, row_count, width, stride, accumulate, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr
):
    columns = tl.program_id(0) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
    totals = tl.zeros([BLOCK_ROWS, BLOCK_WIDTH], tl.float32)
    for row_start in range(0, row_count, BLOCK_ROWS):
        rows = row_start + tl.arange(0, BLOCK_ROWS)
        mask = (rows < row_count)[:, None] & (columns < width)[None, :]
        totals += tl.load(x_ptr + rows[:, None].to(tl.int64) * stride + columns[None, :], mask, 0.0).to(tl.float32)
    previous_sum = tl.load(out_ptr + columns, columns < tl.where(accumulate != 0, width, 0), 0.0)
    tl.store(out_ptr + columns, previous_sum + tl.sum(totals, 0), columns < width)


def sum_rows(x: Tensor, out: Tensor, accumulate: bool) -> None:
    """Write or add `x.sum(0)` to the fp32 `out`."""
    row_count, width = x.shape
    block_width = 32
    launch_kernel(
        _sum_rows_kernel,
        (triton.cdiv(width, block_width),),
        x,
        out,
        row_count,
        width,
        x.stride(0),
        int(accumulate),
        512,
        block_width,
        num_warps=16,
    )


@triton.jit(do_not_specialize=["row_count", "first_id", "id_count"])
def _scatter_add_kernel(
    x_ptr, sorted_ids_ptr, order_ptr, out_ptr, row_count, first_id, id_count,
    WIDTH: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
):  # fmt: skip
    """The program at the start of each run of equal ids sums that run. The others exit."""
    start = tl.program_id(0)
    row_id = tl.load(sorted_ids_ptr + start)
    is_run_start = row_id != tl.load(sorted_ids_ptr + start - 1, start > 0, -1)
    if is_run_start & (row_id >= first_id) & (row_id < first_id + id_count):
        columns = tl.program_id(1) * BLOCK_WIDTH + tl.arange(0, BLOCK_WIDTH)
        out_ptrs = out_ptr + (row_id - first_id).to(tl.int64) * WIDTH + columns
        total = tl.load(out_ptrs, columns < WIDTH, 0.0)
        match_count = tl.full([], BLOCK_ROWS, tl.int32)
        while match_count == BLOCK_ROWS:
            sorted_indices = start + tl.arange(0, BLOCK_ROWS)
            matches = tl.load(sorted_ids_ptr + sorted_indices, sorted_indices < row_count, -1) == row_id
            rows = tl.load(order_ptr + sorted_indices, matches, 0)
            mask = matches[:, None] & (columns < WIDTH)[None, :]
            total += tl.sum(tl.load(x_ptr + rows[:, None] * WIDTH + columns[None, :], mask, 0.0), 0)
            match_count = tl.sum(matches.to(tl.int32))
            start += BLOCK_ROWS
        tl.store(out_ptrs, total, columns < WIDTH)


def sort_ids(ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the `sorted_ids` and `order` arguments of `scatter_add_rows`."""
    sorted_ids, order = ids.to(torch.int32).sort(stable=True)
    return sorted_ids, order


def scatter_add_rows(
    x: Tensor, sorted_ids: Tensor, order: Tensor, out: Tensor, accumulate: bool, first_id: int = 0
) -> None:
    """A deterministic `out.index_add_(0, ids - first_id, x)` in fp32, which skips the ids that are outside `out`."""
    if not accumulate:
        out.zero_()
    row_count, width = x.shape
    block_width = min(256, triton.next_power_of_2(width))
    launch_kernel(
        _scatter_add_kernel,
        (row_count, triton.cdiv(width, block_width)),
        x,
        sorted_ids,
        order,
        out,
        row_count,
        first_id,
        len(out),
        width,
        16,
        block_width,
        num_warps=2,
    )
