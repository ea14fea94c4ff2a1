"""The score function psi, which is the derivative of the loss with respect to a residual."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.rows import kernels

# Near zero a bin is about 1/250 of the scale wide, which is well below any smoothing bandwidth.
SCORE_GRID_BINS = 512
_UNIFORM_GRID = np.linspace(-1, 1, SCORE_GRID_BINS + 1) * (1 - 1e-9)
# The nodes for a scale of 1. This inverts `kernels.compute_grid_position`.
UNIT_GRID = _UNIFORM_GRID / (1 - np.abs(_UNIFORM_GRID))


@dataclass(frozen=True, eq=False)
class ScoreFunction:
    """The function `psi(e) = table(e) + slope * e`, with `table` given at `scale * UNIT_GRID`.

    The table replaces the ranks of the residuals, so a pass over the rows needs no sort and its
    sums merge across chunks. Under censoring, `censored_scores` holds the functions for the rows
    whose `censoring` indicator is -1 (left) and 1 (right). `site_scores` is the linear function
    that replaces them in a chunk with sites, and is None unless psi is the score of a loss.
    """

    scale: float
    table: Floats
    slope: float = 0.0
    censored_scores: tuple[ScoreFunction, ...] = ()
    site_scores: ScoreFunction | None = None

    def __call__(self, residuals: Floats, censoring: Ints | None = None) -> Floats:
        scores = np.empty(len(residuals))
        kernels.interpolate_scores(residuals, self.scale, self.table, self.slope, scores)
        for rows, function in self._find_censored_rows(censoring):
            scores[rows] = function(residuals[rows])
        return scores

    def _find_censored_rows(self, censoring: Ints | None) -> list[tuple[Ints, ScoreFunction]]:
        """Return the left-censored and the right-censored rows, each with their score function."""
        if censoring is None:
            return []
        return [
            ((censoring == indicator).nonzero()[0], function)
            for indicator, function in zip((-1, 1), self.censored_scores, strict=True)
        ]

    def evaluate_step(
        self, residuals: Floats, steps: Floats, weights: Floats, censoring: Ints | None = None
    ) -> tuple[Floats, float]:
        """Return the scores at `residuals - steps`, and the change in the weighted loss."""
        scores = np.empty(len(residuals))
        uncensored_weights = weights if censoring is None else weights * (censoring == 0)
        loss_change = kernels.interpolate_scores_after_step(
            residuals,
            steps,
            uncensored_weights,
            self.scale,
            self.table,
            *self._antiderivative,
            self.slope,
            scores,
        )
        for rows, function in self._find_censored_rows(censoring):
            scores[rows], change = function.evaluate_step(
                residuals[rows], steps[rows], weights[rows]
            )
            loss_change += change
        return scores, loss_change

    @cached_property
    def _antiderivative(self) -> tuple[Floats, Floats]:
        """The nodes, and the trapezoidal integral of `table` from zero to each node."""
        nodes = self.scale * UNIT_GRID
        middle = SCORE_GRID_BINS // 2
        areas = np.diff(nodes) * (self.table[1:] + self.table[:-1]) / 2
        below_zero = -areas[middle - 1 :: -1].cumsum()[::-1]
        return nodes, np.concatenate([below_zero, [0], areas[middle:].cumsum()])

    def with_shift(self, shift: float) -> ScoreFunction:
        """Return the function that gives the same scores at `residuals + shift`."""
        if self.slope:
            table = self.table - self.slope * shift
        else:
            table = self(self.scale * UNIT_GRID - shift)
        censored_scores = tuple(function.with_shift(shift) for function in self.censored_scores)
        site_scores = self.site_scores and self.site_scores.with_shift(shift)
        return ScoreFunction(self.scale, table, self.slope, censored_scores, site_scores)

    def find_root(self) -> float:
        """Return the residual at which the score changes from negative to positive."""
        nodes = self.scale * UNIT_GRID
        scores = self(nodes)
        # Redescending scores are increasing only between their extremes.
        rising = slice(scores.argmin(), max(scores.argmax(), scores.argmin()) + 1)
        return float(np.interp(0, scores[rising], nodes[rising])) if np.ptp(scores) else 0.0

    def compute_slopes(self, residuals: Floats, censoring: Ints | None = None) -> Floats:
        """Return the derivative `psi'` at each of `residuals`."""
        slopes = np.empty(len(residuals))
        kernels.interpolate_slopes(residuals, self.scale, self.table, self.slope, slopes)
        for rows, function in self._find_censored_rows(censoring):
            slopes[rows] = function.compute_slopes(residuals[rows])
        return slopes
