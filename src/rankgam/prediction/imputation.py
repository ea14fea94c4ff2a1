"""Imputation of the effects of missing covariates from the effects that a row has."""

import numpy as np

from rankgam.arrays import Floats

# A linear term's effect is proportional to its first basis function, so the covariance is singular.
EFFECT_IMPUTATION_RIDGE = 1e-4
MAX_BATCHED_SOLVE_ENTRIES = 2_000_000  # bounds the memory of the systems that are solved together


def impute_effects(features: Floats, moments: Floats) -> tuple[Floats, Floats]:
    """Return each row's effects with the missing ones imputed, and the variance of their sum.

    `features` has shape (rows, 2 * terms): each term's effect and then its first basis function, or
    NaN. `moments` is their covariance. With P its inverse, the best linear predictor of the missing
    entries m from the observed entries o is `-P_mm^-1 P_mo x_o`, with covariance `P_mm^-1`.
    """
    is_missing = np.isnan(features)
    scales = np.sqrt(np.abs(moments.diagonal())) + 1e-300
    correlation = moments / scales / scales[:, None]
    precision = np.linalg.inv(correlation + EFFECT_IMPUTATION_RIDGE * np.eye(len(scales)))
    standardised = np.where(is_missing, 0, features / scales)
    observed_products = standardised.dot(precision)
    sum_weights = scales * (np.arange(len(scales)) % 2 == 0)  # they sum the effects
    missing_counts = is_missing.sum(axis=1)
    variances = np.zeros(len(features))
    # Rows with equally many missing entries have systems of one size, which are solved as a batch.
    for count in np.unique(missing_counts[missing_counts > 0]):
        matching_rows = (missing_counts == count).nonzero()[0]
        batch_count = 1 + len(matching_rows) * count**2 // MAX_BATCHED_SOLVE_ENTRIES
        for rows in np.array_split(matching_rows, batch_count):
            missing = is_missing[rows].nonzero()[1].reshape(-1, count)
            right_sides = np.stack(
                [-observed_products[rows[:, None], missing], sum_weights[missing]], axis=2
            )
            solutions = np.linalg.solve(
                precision[missing[:, :, None], missing[:, None]], right_sides
            )
            standardised[rows[:, None], missing] = solutions[..., 0]
            variances[rows] = (solutions[..., 1] * right_sides[..., 1]).sum(axis=1)
    return (standardised * scales)[:, ::2], variances
