"""The unbiased squared MMD under the polynomial kernel of KID, (x·y/d + 1)³."""

import torch
from torch import Tensor

from ddim_demo.evaluation.metrics import (
    JACKKNIFE_GROUP_COUNT,
    Estimate,
    assign_jackknife_groups,
    compute_jackknife_error,
)

BLOCK_SIZE = 2048  # The kernel matrix is summed in blocks: whole, it takes 20 GB at 50,000 images.


def compute_kernel_distance(features: Tensor, reference_features: Tensor) -> float:
    """Return the squared MMD between `features` (N, d) and `reference_features` (M, d)."""
    cross_mean = _sum_kernel_rows(features, reference_features).mean() / len(reference_features)
    within_set_term = compute_within_set_mean(features) + compute_within_set_mean(
        reference_features
    )
    return within_set_term - 2 * float(cross_mean)


def compute_within_set_mean(features: Tensor) -> float:
    """Return the mean kernel over the pairs of distinct rows of `features` (N, d), for N >= 2."""
    return float(_sum_distinct_pairs(features)) / (len(features) * (len(features) - 1))


def estimate_sample_terms(features: Tensor, reference_features: Tensor) -> Estimate:
    """Estimate the squared MMD less its constant term, the reference set's within-set mean.

    The kernel is summed once for each pair of jackknife groups, and all replicates reuse that.
    """
    group_indices = assign_jackknife_groups(len(features))
    groups = [features[group_indices == index] for index in range(JACKKNIFE_GROUP_COUNT)]
    groups = [group for group in groups if len(group)]
    sizes = torch.tensor(list(map(len, groups)))
    cross_sums = torch.stack(
        [_sum_kernel_rows(group, reference_features).sum() for group in groups]
    )
    pair_sums = torch.diag(torch.stack(list(map(_sum_distinct_pairs, groups))))
    for i, j in torch.combinations(torch.arange(len(groups))).tolist():
        pair_sums[i, j] = pair_sums[j, i] = _sum_kernel_rows(groups[i], groups[j]).sum()

    def compute_terms(is_kept: Tensor) -> float:
        count = int(sizes[is_kept].sum())
        within_set_mean = pair_sums[is_kept][:, is_kept].sum() / (count * (count - 1))
        cross_mean = cross_sums[is_kept].sum() / (count * len(reference_features))
        return float(within_set_mean - 2 * cross_mean)

    replicates = list(map(compute_terms, ~torch.eye(len(groups), dtype=torch.bool)))
    return Estimate(compute_terms(sizes > 0), compute_jackknife_error(replicates))


def _sum_distinct_pairs(x: Tensor) -> Tensor:
    diagonal = (torch.linalg.vector_norm(x, dim=1, dtype=torch.float64) ** 2 / x.shape[1] + 1) ** 3
    return _sum_kernel_rows(x, x).sum() - diagonal.sum()


def _sum_kernel_rows(x: Tensor, y: Tensor) -> Tensor:
    """Return the sum of the kernel over `y` for each row of `x`, in float64."""
    row_sums = torch.zeros(len(x), dtype=torch.float64)
    for x_block, block_sums in zip(x.split(BLOCK_SIZE), row_sums.split(BLOCK_SIZE), strict=True):
        for y_block in y.split(BLOCK_SIZE):
            products = x_block.double() @ y_block.double().T
            block_sums += products.div_(x.shape[1]).add_(1).pow_(3).sum(1)
    return row_sums
