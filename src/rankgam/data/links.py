"""The link function and the censoring limits, which map the response to the linear predictor."""

import math
from dataclasses import dataclass

import numpy as np

from rankgam.arrays import Floats, Ints

LINK_POWERS = {"identity": 1.0, "sqrt": 0.5, "log": 0.0}  # the Box-Cox power of each link
MAX_LOG_RESPONSE = 300.0  # the exponential of this, and its square, are finite in float64


@dataclass(frozen=True)
class CensoringLimit:
    """Censoring at one end of the response's range.

    `share` is the fraction of the rows that are censored. Their latent values lie beyond `limit`,
    which is on the link scale, half a step short of the nearest uncensored value.
    """

    limit: float
    share: float


@dataclass(frozen=True)
class Link:
    """A link function, with optional censoring of the response.

    `name` is a key of `LINK_POWERS`. `floor` and `cap` are the lower and upper bounds of the
    predictions, in response units. `below` and `above` describe left and right censoring at them.
    """

    name: str = "identity"
    floor: float | None = None
    cap: float | None = None
    below: CensoringLimit | None = None
    above: CensoringLimit | None = None

    @property
    def censored_fractions(self) -> tuple[float, float]:
        """The fractions of the rows that are left-censored and right-censored."""
        return self.below.share if self.below else 0.0, self.above.share if self.above else 0.0

    @property
    def has_additive_errors(self) -> bool:
        """Whether the response is the linear predictor plus an error, uncensored."""
        return self.name == "identity" and not any(self.censored_fractions)

    @property
    def mean_origin(self) -> float:
        """The value from which the mean response is measured: the lower bound, or else 0."""
        return self.floor or 0.0

    @property
    def censoring_limits(self) -> tuple[float, float]:
        """The lower and upper limits on the link scale. An uncensored end's limit is infinite."""
        lower = self.below.limit if self.below else -math.inf
        upper = self.above.limit if self.above else math.inf
        return lower, upper

    def transform(self, values: Floats) -> Floats:
        """Map the response `values` to the link scale, and censored values to their limits."""
        if self.name != "identity":
            function = np.log if self.name == "log" else np.sqrt
            with np.errstate(divide="ignore"):
                values = function(np.maximum(values, 0))
        return np.clip(values, *self.censoring_limits) if any(self.censored_fractions) else values

    def compute_censoring_indicators(self, link_values: Floats) -> Ints | None:
        """Return -1 for left-censored `link_values`, 1 for right-censored and 0 for the others.

        Return None if the response is not censored.
        """
        if not any(self.censored_fractions):
            return None
        lower, upper = self.censoring_limits
        return (link_values >= upper).astype(np.int8) - (link_values <= lower)

    def inverse_transform(self, link_values: Floats) -> Floats:
        """Map `link_values` to response units. A value beyond a censoring limit gives its bound."""
        if self.name == "identity":
            values = link_values
        elif self.name == "log":
            values = np.exp(np.minimum(link_values, MAX_LOG_RESPONSE))
        else:
            values = np.maximum(link_values, 0) ** 2
        if self.below:
            values = np.where(link_values <= self.below.limit, self.floor or 0.0, values)
        if self.above:
            values = np.where(link_values >= self.above.limit, self.cap or 0.0, values)
        return self.clip_to_bounds(values)

    def clip_to_bounds(self, values: Floats) -> Floats:
        """Clip `values`, in response units, to the interval from `floor` to `cap`."""
        is_unbounded = self.floor is None and self.cap is None
        return values if is_unbounded else np.clip(values, self.floor, self.cap)

    def compute_inverse_derivative(self, link_values: Floats) -> Floats | float:
        """Return the derivative of `inverse_transform` at `link_values`, ignoring the bounds."""
        if self.name == "identity":
            return 1.0
        if self.name == "log":
            return np.exp(np.minimum(link_values, MAX_LOG_RESPONSE))
        return 2 * np.abs(link_values)
