"""The distribution of a missing covariate value around its imputation.

In a row with a missing value, each basis function is replaced by its mean over that distribution.
"""

from dataclasses import dataclass, field

import numpy as np

from rankgam.arrays import Floats

# The offsets in a knot interval at which a cubic interpolates that mean, and the matrix that maps
# the four values there to the cubic's coefficients.
INTERPOLATION_NODES = (np.arange(4) + 0.5) / 4
NODES_TO_COEFFICIENTS = np.linalg.inv(np.vander(INTERPOLATION_NODES, increasing=True))


@dataclass(frozen=True, eq=False)
class ImputationNoise:
    """The imputation errors of a covariate that is missing in `missing_fraction` of the rows.

    `offsets[i]` holds equally probable errors for the imputed value `anchors[i]`. Empty `anchors`
    mean that there is no imputation model, and the basis is then zero in those rows.
    """

    missing_fraction: float
    anchors: Floats = field(default_factory=lambda: np.empty(0))
    offsets: Floats = field(default_factory=lambda: np.empty((0, 0)))

    def compute_plausible_values(self, imputations: Floats) -> Floats:
        """Return a column of equally probable true values for each of `imputations`."""
        errors = [np.interp(imputations, self.anchors, offsets) for offsets in self.offsets.T]
        return imputations + np.array(errors)  # type: ignore[no-any-return]
