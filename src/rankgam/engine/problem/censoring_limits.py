"""Detection of censoring from a point mass at the response's minimum or maximum."""

import numpy as np

from rankgam.arrays import Floats
from rankgam.data.links import CensoringLimit, Link
from rankgam.data.names import quote_value
from rankgam.errors import InputError

MIN_CENSORED_FRACTION = 0.01  # of the rows; a smaller point mass is ignored
MAX_TAIL_FRACTION = 0.05  # the extreme value of an uncensored tail holds fewer of the rows
POINT_MASS_Z_SCORE = 2.5  # in Poisson standard errors
MIN_CENSORED_RESPONSE_VALUES = 3  # without an uncensored value, effects have no scale
# With fewer common values between its ends, a response is rounded so coarsely that an uncensored
# tail may end in a value of any weight.
MIN_COMMON_INTERIOR_VALUES = 3


def build_link(
    link_name: str, response_name: str, values: Floats, weights: Floats, detect_censoring: bool
) -> Link:
    """Return the link `link_name`, with the censoring limits of the response.

    `values` are the response's sorted distinct values, and `weights` their total row weights.
    Under the log link, zeros are censored even if `detect_censoring` is false.
    """
    if link_name != "identity" and (values[0] < 0 or values[-1] == 0):
        raise InputError(
            f"The response {quote_value(response_name)} has the value {values[0]:g}, which "
            f"link={link_name!r} cannot take. Use link='identity', or correct it."
        )

    def build_limit(inward_values: Floats, end_weight: float) -> CensoringLimit:
        """Put the limit half a step outside the first uncensored value, `inward_values[1]`."""
        steps = np.diff(inward_values[:3])
        half_step = steps[np.abs(steps).argmin()] / 2
        (limit,) = Link(link_name).transform(inward_values[1:2] - half_step)
        return CensoringLimit(float(limit), float(end_weight / weights.sum()))

    minimum = maximum = lower = upper = None
    has_log_zeros = link_name == "log" and values[0] == 0
    if has_log_zeros or (detect_censoring and _starts_with_point_mass(weights)):
        minimum, lower = float(values[0]), build_limit(values, weights[0])
    if detect_censoring and _starts_with_point_mass(weights[::-1]):
        maximum, upper = float(values[-1]), build_limit(values[::-1], weights[-1])
    return Link(link_name, minimum, maximum, lower, upper)


def _starts_with_point_mass(weights: Floats) -> bool:
    """Return whether `weights[0]` significantly exceeds the weight of an uncensored end.

    That is at most `weights[1]` and, unless the response is coarse, at most `MAX_TAIL_FRACTION`.
    """
    total = weights.sum()
    if len(weights) < MIN_CENSORED_RESPONSE_VALUES or weights[0] < MIN_CENSORED_FRACTION * total:
        return False
    common_count = np.count_nonzero(weights[1:-1] >= MIN_CENSORED_FRACTION * total)
    max_tail_fraction = MAX_TAIL_FRACTION if common_count >= MIN_COMMON_INTERIOR_VALUES else 1.0
    excess = weights[0] - min(weights[1], max_tail_fraction * total)
    return bool(excess > POINT_MASS_Z_SCORE * weights[0] ** 0.5)
