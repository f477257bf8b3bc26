"""GPTQ (Frantar et al., 2022, arXiv:2210.17323): round one column at a time, and correct the later ones.

The paper's Algorithm 1, where Hinv is the upper Cholesky factor of H⁻¹, and the columns go in blocks of B:

      Q[:, j]       = quant(W[:, j])
      Err[:, j]     = (W[:, j] - Q[:, j]) / Hinv[j, j]
      W[:, j + 1:] -= Err[:, j] Hinv[j, j + 1:]        (for the later blocks, once at the end of each block)

We compute the same Q without inverting H, in the form that QuIP calls LDLQ (Chee et al., 2023, arXiv:2307.13304).
Let R = Hinv⁻¹, so that H = R Rᵀ with R upper triangular, and let L = (R / diag(R))ᵀ. W is never updated.
Instead we keep D = W - Q, of which the paper's Err is D R:

      Q[:, j] = quant(W[:, j] + Σ_{k < j} D[:, k] L[j, k])
      D[:, j] = W[:, j] - Q[:, j]

Where we differ from the paper:

- B is the group size, or 128 on a CPU. A block gathers the corrections for all earlier blocks when it begins.
- Each group's scale and bias are searched for the least Σ Err², and not taken from its minimum and maximum.
- Columns are rounded in order of falling H[j, j], but stay within their groups (`_group_aware_order`).
- Damping is 5% of the mean diagonal by default, and not 1%. It rises until H can be factored.
- A Hessian from few tokens gets a larger and more even diagonal, so that its noise counts less (`_try_cholesky`).
- For a routed expert, quant's argument is multiplied by a gain a little above 1 (`_gains`).
- On a codebook, a whole group of columns is rounded at once (`calibration/codebook_grids.py`).
- H is X Xᵀ, and not 2 X Xᵀ. The factor cancels.
- Every tensor has a first axis of matrices, so that a GPU rounds a batch of experts at once.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil

import torch
from torch import Tensor

from hubquant.calibration.codebook_grids import CodebookGrids
from hubquant.calibration.devices import fastest_dtype
from hubquant.calibration.grids import ColumnGroup, Grids, Rounded, stacked
from hubquant.calibration.method import MethodSettings
from hubquant.calibration.moments import Moments, importance_of
from hubquant.calibration.torch_threads import one_thread_each
from hubquant.calibration.transfers import upload

_LEAST_SHRINKAGE = 0.01  # This outweighs the error of bf16 products in channels far larger than the mean.
_EVEN_SHRINKAGE = 1.5  # With one token per column, the diagonal grows by this many times its median.
_ROUNDING_LOSS = 1.8  # The searched grid of b bits shrinks a weight by about this / 4^b of its size.
_CODEBOOK_LOSS = 1.25  # The same for a codebook, whose b is its bpw.
_CPU_BLOCK = 128  # A CPU rounds this many columns at once. With fewer, threads would mostly wait for Python.
_PART_ROWS, _PART_WEIGHTS = 512, 1 << 19  # A part for one thread has about this many rows, or else this many weights.
_CHOLESKY_BLOCK = 64


@dataclass(frozen=True)
class Factor:
    """The factorization of one Hessian. Columns are rounded in `order`, and the other tensors are in that order."""

    order: Tensor
    L: Tensor  # L[j, k] is how much column j takes of the error of the earlier column k.
    importance: Tensor  # 1 / Hinv[j, j]², which is what a squared error costs in column j.
    damping: float
    experts_per_token: int  # As in `Moments`.


def sweep(W: Tensor, factors: Sequence[Factor], grids: Grids, guards_sink: bool = False) -> Rounded:
    """Round W, which is (matrices, rows, columns), by Algorithm 1. Nothing here waits for the device.

    `guards_sink` keeps a codebook from shrinking the layers that form the attention sink. `best` leaves it off,
    because it fits those layers to the source's outputs.
    """
    restored = _restored_share(grids, factors[0].experts_per_token, guards_sink)
    if grids.device.type != "cpu":
        return _sweep_stack(W, factors, grids, restored)
    # Each thread takes some rows of one matrix. These parts depend only on the shape, and so do the codes.
    matrices, rows, columns = W.shape
    step = ceil(rows / ceil(min(rows / _PART_ROWS, rows * columns / _PART_WEIGHTS)))
    codes = W.new_empty((matrices, rows, columns // grids.group, grids.group), dtype=torch.uint8)
    scales, biases = W.new_empty((2, *codes.shape[:3], 1))

    def sweep_part(part: tuple[int, int]) -> None:
        n, span = part[0], slice(part[1], part[1] + step)
        rounded = _sweep_stack(W[n, None, span], [factors[n]], grids.for_part(n, span), restored)[0]
        codes[n, span], scales[n, span], biases[n, span] = rounded.codes, rounded.scales, rounded.biases

    one_thread_each(sweep_part, list(product(range(matrices), range(0, rows, step))))
    return Rounded(codes, scales, biases)


def _sweep_stack(W: Tensor, factors: Sequence[Factor], grids: Grids, restored: float) -> Rounded:
    """Run Algorithm 1 on all matrices at once. On a CPU, there is only one."""
    (matrices, rows, columns), size, on_cpu = W.shape, grids.group, grids.device.type == "cpu"
    B = max(size, _CPU_BLOCK) if on_cpu else size
    orders = stacked([factor.order for factor in factors])
    L = stacked([factor.L for factor in factors])
    importance = stacked([factor.importance for factor in factors])
    gains = _gains(importance, size, restored) if restored and not grids.codecs[0].is_codebook else None
    # From here on, W, D and Q are transposed, so that a column is contiguous.
    W = _permute(_transposed(W), orders, 1)
    # D only makes corrections, for which bf16 is precise enough. In float32, it takes W's place block by block.
    D = W.to(fastest_dtype(W.device)) if on_cpu else W
    Q = torch.empty_like(W, dtype=torch.uint8)  # Q is stored as codes.
    scales, biases = W.new_empty((2, matrices, columns // size, rows))
    groups = orders[:, ::size] // size

    for i in range(0, columns, B):
        block, in_block = slice(i, i + B), slice(i // size, (i + B) // size)
        W_block, L_block = W[:, block], L[:, block, block].contiguous()
        lazy_update = torch.bmm(L[:, block, :i].to(D.dtype), D[:, :i]).float()  # The paper's lazy batch update.
        of_block = W_block, lazy_update, L_block, importance[:, block]
        if isinstance(grids, CodebookGrids):
            swept = grids.sweep_groups(orders[:, block], *of_block, 1 + restored)
        else:
            gain = None if gains is None else gains[:, block, None]
            swept = _sweep_columns(grids, groups[:, in_block], *of_block, gain)
        Q[:, block], D[:, block], *ranges = swept
        scales[:, in_block], biases[:, in_block] = (tensor.view(matrices, -1, rows) for tensor in ranges)

    del W, D, W_block, of_block  # Free them before the columns are copied back into their original order.
    codes = _transposed(_permute(Q.clamp_(max=grids.codecs[0].top), orders.argsort(1), 1))
    scales, biases = (_permute(tensor, groups.argsort(1), 1).mT[..., None] for tensor in (scales, biases))
    return Rounded(codes.unflatten(2, (-1, size)), scales, biases)


def _sweep_columns(
    grids: Grids, groups: Tensor, W: Tensor, lazy_update: Tensor, L: Tensor, importance: Tensor, gain: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Round one block on a grid of scalars, a column at a time. The results are those of `Grids.sweep`."""
    updated = grids.updated_weights(W, lazy_update, L)  # The paper's W[:, i:i + B], to which the ranges are fitted.
    if gain is not None:  # Multiply W + lazy_update + L D by the gain, but leave W as it is for D = W - Q.
        lazy_update.mul_(gain).addcmul_(W, gain - 1)
        updated, L = updated.mul_(gain.mT), gain * L
    # The loop over the block's columns j is `sweep_group` in `hubquant_kernels/stacks.py`, where L is `feedback`.
    return grids.sweep(ColumnGroup(groups, updated, importance, W, lazy_update, L))


def _restored_share(grids: Grids, experts_per_token: int, guards_sink: bool) -> float:
    """Return the share of each weight that is added before rounding, to undo its shrinking by the grid.

    The grid of the least squared error shrinks the weights, by a tenth at 2 bits. Undoing that adds noise, and a dense
    matrix loses by it. But a token averages several experts, which lessens their noise and not their shrinking.
    """
    codec = grids.codecs[0]
    loss: float = (_CODEBOOK_LOSS if codec.is_codebook else _ROUNDING_LOSS) / 4**codec.bpw
    if guards_sink and isinstance(grids, CodebookGrids) and grids.may_form_sink:
        return loss
    return loss * (1 - 1 / experts_per_token)


def _gains(importance: Tensor, group_size: int, restored: float) -> Tensor:
    """Return the factor that restores each column on a grid of scalars."""
    # The range search fits a column that dominates its group almost exactly, so that column does not shrink.
    by_group = importance.unflatten(1, (-1, group_size))
    shares: Tensor = by_group / by_group.sum(2, keepdim=True)
    return (1 - shares).pow(4).flatten(1).mul(restored).add(1)


def factorize(moments: Sequence[Moments], group_size: int, settings: MethodSettings) -> list[Factor | None]:
    """Factor each Hessian with the least damping that makes it positive definite. Use None if no damping does."""
    if len(moments) > 1 and moments[0].sums.device.type == "cpu":
        return one_thread_each(lambda matrix: factorize([matrix], group_size, settings)[0], moments)
    factors: list[Factor | None] = [None] * len(moments)
    damping, waiting = settings.damping, list(range(len(moments)))
    ordered_group_size = group_size if settings.group_aware else None
    while damping < 1 and waiting:
        attempts = _try_cholesky([moments[number] for number in waiting], ordered_group_size, damping)
        for number, factor in zip(waiting, attempts, strict=True):
            factors[number] = factor
        # No damping helps a Hessian that has overflowed.
        waiting = [number for number in waiting if not factors[number] and moments[number].importance.isfinite().all()]
        damping += max(settings.damping_step, 0.001)
    return factors


def _try_cholesky(moments: Sequence[Moments], group_size: int | None, damping: float) -> list[Factor | None]:
    """Order, damp and factor the Hessians. Without a `group_size`, the columns keep their order."""
    diagonals = importance_of(moments)
    columns = diagonals.shape[1]
    if group_size:
        orders = _group_aware_order(diagonals, group_size)
    else:
        orders = torch.arange(columns, device=diagonals.device).expand_as(diagonals)
    # Cholesky gives H = Uᵀ U with U upper triangular. With H's rows and columns reversed, U reversed is Rᵀ.
    backwards = orders.flip(1)
    H = _permute(stacked([matrix.hessian for matrix in moments]), backwards, 1)
    H = _permute(H, backwards, 2)
    # With few tokens per column, as in an expert, correlations are partly noise, so the diagonal grows in proportion.
    # Channels that were quiet in so few tokens may be loud in other text, so it also grows by one amount everywhere.
    noise = upload([[columns / matrix.tokens] for matrix in moments], diagonals.dtype, diagonals.device)
    median = diagonals.sort(1).values[:, columns // 2, None]  # A few huge channels would dominate a mean.
    added = damping * diagonals.mean(1, keepdim=True) + _EVEN_SHRINKAGE * noise * median
    H.diagonal(dim1=1, dim2=2).mul_(1 + noise.clamp(min=_LEAST_SHRINKAGE)).add_(added)
    U, failed = _cholesky(H)
    del H
    succeeded = ((failed == 0) & U.sum((1, 2)).isfinite()).tolist()
    R_diagonal = U.diagonal(dim1=1, dim2=2).flip(1)
    L, importance = U.flip(1, 2).div_(R_diagonal[..., None]), R_diagonal.square()
    return [
        Factor(orders[n], L[n], importance[n], damping, moments[n].experts_per_token) if ok else None
        for n, ok in enumerate(succeeded)
    ]


def _cholesky(H: Tensor) -> tuple[Tensor, Tensor]:
    """Return each upper triangular U with H = Uᵀ U, and a number that is 0 unless that failed. H is overwritten."""
    if H.device.type != "cpu":
        lower, failed = torch.linalg.cholesky_ex(H)
        return lower.mT, failed
    # LAPACK's routine can be three times as slow as this one, which does nearly all of its work in matrix products.
    (U,), failures, eye = H, [], torch.eye(_CHOLESKY_BLOCK)
    for i in range(0, len(U), _CHOLESKY_BLOCK):
        block = slice(i, i + _CHOLESKY_BLOCK)
        strip = torch.addmm(U[block, i:], U[:i, block].T, U[:i, i:], alpha=-1)
        size = len(strip)
        lower, failed = torch.linalg.cholesky_ex(strip[:, :size])
        inverse = torch.linalg.solve_triangular(lower.contiguous(), eye[:size, :size].contiguous(), upper=False)
        torch.mm(inverse, strip[:, size:], out=U[block, i + size :])
        U[block, :i], U[block, block] = 0, lower.T
        failures.append(failed)
    return H, torch.stack(failures).amax(0, keepdim=True)


def _group_aware_order(diagonals: Tensor, group_size: int) -> Tensor:
    """Order the groups, and the columns within each, by falling H[j, j]. Groups stay whole, so no g_idx is needed."""
    groups = diagonals.view(len(diagonals), -1, group_size)
    group_order = groups.amax(2).argsort(dim=1, descending=True, stable=True)
    in_group = _permute(groups.argsort(dim=2, descending=True, stable=True), group_order, 1)
    return (in_group + group_size * group_order[..., None]).flatten(1)


def _permute(matrices: Tensor, orders: Tensor, axis: int) -> Tensor:
    """Reorder each matrix's rows (axis 1) or columns (axis 2) by its own row of `orders`."""
    if axis == 2:
        return matrices.gather(2, orders[:, None].expand_as(matrices))
    firsts = matrices.shape[1] * torch.arange(len(matrices), device=matrices.device)
    return matrices.flatten(0, 1).index_select(0, (orders + firsts[:, None]).flatten()).view(matrices.shape)


def _transposed(matrices: Tensor) -> Tensor:
    """Transpose each matrix into a new tensor. On a CPU, torch does that seven times as fast with only two axes."""
    return matrices[0].T.contiguous()[None] if len(matrices) == 1 else matrices.mT.contiguous()
