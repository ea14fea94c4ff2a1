"""Kriging of a fitted series at any time.

The process is Markov, so only the fitted times on either side of a new one matter.
"""

from typing import NamedTuple

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.results import SeriesEffects


class KrigingWeights(NamedTuple):
    """A series at new rows, as a combination of two fitted effects plus an independent innovation.

    `indexes` and `weights` have the shape (rows, 2), for the previous and the next fitted time in
    the row's group. A weight is 0 if there is no such time.
    """

    indexes: Ints
    weights: Floats
    innovation_variances: Floats

    def take(self, batch: slice) -> KrigingWeights:
        return KrigingWeights(*(field[batch] for field in self))  # type: ignore[arg-type]

    def interpolate(self, values: Floats) -> Floats:
        """Return each row's combination of `values`, whose first axis is the fitted times."""
        return np.einsum("ij,ij...->i...", self.weights, values[self.indexes])  # type: ignore[no-any-return]


def compute_kriging_weights(series: SeriesEffects, groups: Floats, times: Floats) -> KrigingWeights:
    """Return the weights of `series` at `times` within `groups`. NaN in either gives the prior."""
    # Complex numbers are ordered by their real part, and then by their imaginary part.
    following = (series.groups + 1j * series.times).searchsorted(groups + 1j * times)
    neighbours = following[:, None] + np.array([-1, 0])
    indexes = np.clip(neighbours, 0, len(series.times) - 1)
    lags = np.abs(series.times[indexes] - times[:, None])
    exists = (indexes == neighbours) & (series.groups[indexes] == groups[:, None]) & (lags >= 0)
    decays = np.where(exists, lags / series.range, np.inf)
    unexplained = -np.expm1(-2 * decays)  # one minus the squared correlation with each neighbour
    determinants = -np.expm1(-2 * decays.sum(axis=1))
    weights = np.exp(-decays) * unexplained[:, ::-1] / determinants[:, None]
    variances = series.prior_variance * unexplained.prod(axis=1) / determinants
    return KrigingWeights(indexes, weights, variances)


def compute_series_variances(
    series: SeriesEffects, kriging: KrigingWeights, partner_design: Floats
) -> Floats:
    """Return the variance that the fitted effects of `series` add to each row's prediction.

    It is given the coefficients, and includes twice the covariance with the row's partners (see
    `SeriesEffects.covariances`), whose multipliers are the columns of `partner_design`.
    """
    indexes, weights, _ = kriging
    variances = (weights**2 * series.covariances[indexes, 0]).sum(axis=1)
    neighbour_covariances = weights.prod(axis=1) * series.covariances[indexes[:, 0], 1]
    partner_covariances = kriging.interpolate(series.covariances[:, 2:]) * partner_design
    return variances + 2 * (neighbour_covariances + partner_covariances.sum(axis=1))  # type: ignore[no-any-return]


def compute_lag_df(series: SeriesEffects, kriging: KrigingWeights) -> Floats:
    """Return the degrees of freedom of each row's innovation variance.

    They are the number of segments of the fitted series as long as the row's effective lag. That
    is its distance from the fitted times if it is short, and at most half the range.
    """
    length = np.diff(series.times)[np.diff(series.groups) == 0].sum()
    lags = series.range / 2 * kriging.innovation_variances / series.prior_variance
    return length / np.maximum(lags, length / len(series.times))  # type: ignore[no-any-return]
