"""Two-way fixed effects by least squares, with standard errors clustered by unit."""

import numpy as np
import pandas as pd

RANK_TOLERANCE = 1e-7  # the default of R's `lm`


class TwoWayFixedEffects:
    """The regression of `response` on `covariates`, with an effect for each unit and each time.

    `covariates` is a numeric frame, and the other arguments are series with its index. As in R's
    `lm`, a column that is collinear with earlier ones is dropped. The time indicators come last, so
    a covariate that rises by 1 in each period stays, and carries the average trend.
    """

    def __init__(self, covariates, units, times, response):
        self.times = np.unique(times)
        design = self._build_design(covariates, times)
        within = design - design.groupby(units).transform("mean")
        residual_norms = np.abs(np.diag(np.linalg.qr(within, mode="r")))
        within = within.loc[:, residual_norms > RANK_TOLERANCE * np.linalg.norm(design, axis=0)]
        pseudoinverse = pd.DataFrame(np.linalg.pinv(within), within.columns, within.index)
        self.coefficients = pseudoinverse @ response
        partial_residuals = response - design[within.columns] @ self.coefficients
        self.unit_effects = partial_residuals.groupby(units).mean()

        residuals = partial_residuals - units.map(self.unit_effects)
        influences = (pseudoinverse * residuals).T.groupby(units).sum()
        (row_count, column_count), unit_count = within.shape, len(influences)
        # The small-sample correction of Stata's `xtreg, fe vce(cluster)`.
        correction = (
            unit_count / (unit_count - 1) * (row_count - 1) / (row_count - column_count - 1)
        )
        self.std_errors = (correction * (influences**2).sum()) ** 0.5

    def predict(self, covariates, units, times):
        """Predict rows of training `units`. A new time has the last earlier time's effect."""
        design = self._build_design(covariates, times)[self.coefficients.index]
        return design @ self.coefficients + units.map(self.unit_effects)

    def _build_design(self, covariates, times):
        time_indexes = np.searchsorted(self.times, times, side="right") - 1
        indicators = pd.DataFrame(
            time_indexes[:, None] == np.arange(1, len(self.times)), covariates.index
        )
        return pd.concat([covariates, indicators.add_prefix("time ")], axis=1).astype(float)
