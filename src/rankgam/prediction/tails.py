"""The variance that predictions gain beyond the range of a covariate."""

import numpy as np

from rankgam.arrays import Floats
from rankgam.prediction.new_rows import NewRows
from rankgam.results import InteractionEffect, TailVariance


def compute_tail_variances(rows: NewRows, tail: TailVariance, variance_ratios: Floats) -> Floats:
    """Return the variance that `tail` adds to each of `rows`: 0 between its ends, and for NaN.

    `variance_ratios` multiply the prior variance. An interaction is held constant beyond the ends,
    though it may go on along its chord as a main effect does, so the square of that is added too.
    """
    variances = np.zeros(len(rows))
    if not rows.has_column(rows.results.effects[tail.column].column):  # a time without a term
        return variances
    values = rows.get_values(tail.column)
    steps = -tail.length, tail.length
    for end, step, variance in zip(tail.ends, steps, tail.variances, strict=True):
        outside = ((values - end) * step > 0).nonzero()[0]
        distances = (values[outside] - end) / step
        growth = (distances**2 + distances**tail.power) / 2
        variances[outside] = variance * growth * variance_ratios[outside]
        for interaction in rows.results.pairs:
            parents = interaction.term.parents
            if tail.column in parents and len(outside):
                points = np.stack([rows.get_values(parent)[outside] for parent in parents])
                at_end = _evaluate_interaction(interaction, points)
                points[parents.index(tail.column)] = end - step
                chords = np.nan_to_num(at_end - _evaluate_interaction(interaction, points))
                variances[outside] += (distances * chords) ** 2
    return variances


def _evaluate_interaction(interaction: InteractionEffect, points: Floats) -> Floats:
    basis = interaction.term
    return basis.evaluate_effect(interaction.coefficients, basis.to_positions(points))
