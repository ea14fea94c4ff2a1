"""Notes on dependent rows: random effects, replicate effects, autocorrelation and clusters."""

from collections.abc import Iterator

from rankgam.limits import MAX_CLUSTERS
from rankgam.presentation.formatting import (
    MAX_LISTED_ITEMS,
    Note,
    format_count,
    format_list,
    format_name,
    format_names,
    format_number,
)
from rankgam.results import GroupEffects, Results, SerialCorrelation

HOURS_IN_DAY = 24
MIN_DESCRIBED_RANGE = 0.3  # in steps: with a shorter range, neighbouring times are independent


def describe_random_effect(results: Results, groups: GroupEffects) -> str:
    """Describe the number of `groups`, and the standard deviations of their intercepts and slopes.

    A slope's standard deviation is per unit of its column.
    """
    intercept_sd, *slope_sds = groups.covariance.diagonal() ** 0.5
    phrases = [format_number(intercept_sd)]
    for slope_sd, (column_index, _, scale) in zip(slope_sds, groups.slopes, strict=True):
        name = format_name(results.effects[column_index].column.name)
        phrases.append(f"{format_number(slope_sd / scale)} in the slope of {name}")
    noun = {"factor": "level", "batch": "value"}.get(groups.origin, "group")
    count = format_count(len(groups.keys), noun)
    return f"{count}, with a standard deviation of {' and '.join(phrases)}"


def build_dependence_notes(results: Results) -> Iterator[Note]:
    """Yield a note on each kind of dependence that the fit in `results` accounts for."""
    yield from _build_random_effect_notes(results)
    facts = results.facts
    for autocorrelation in facts.series:
        text = _describe_autocorrelation(autocorrelation)
        if results.series:
            text += (
                " Predictions, and R-squared, include the fitted errors, which fade with the lag."
            )
        yield Note("Autocorrelation", text)
    if facts.clusters:
        text = f"Labels and intervals allow for {format_count(facts.clusters, 'cluster')}"
        if facts.clusters == MAX_CLUSTERS:
            text += " or more"
        if facts.clustered_by is not None:
            text += f" by {format_name(facts.clustered_by)}, whose residuals remain dependent"
        yield Note("Clusters", f"{text}.")


def build_dependence_warnings(results: Results) -> Iterator[Note]:
    """Yield notes on untestable effects, and on autocorrelation that the fit ignores."""
    if untestable := [effect.column.name for effect in results.effects if effect.freedom == 0]:
        yield Note(
            "Cannot be tested",
            f"{format_names(untestable)}: the effect rests on a single cluster, and is confounded "
            "with that cluster's error.",
        )
    if (correlation := results.facts.order_correlation) is not None:
        yield Note(
            "Order of rows",
            f"Neighbouring rows have correlated residuals ({format_number(correlation, 2)}), "
            "which the fit does not allow for. If they are in time order, name a date or a time "
            "index in time= (--time). If they are sorted by group, name it in random_effects.",
        )


def _build_random_effect_notes(results: Results) -> Iterator[Note]:
    """Yield one note on the random effects in the model, and one on the replicate effects."""
    random_effects = []
    replicate_effects = []
    accepts_new_groups = False
    for name, groups in results.get_groups_by_name().items():
        if not groups.in_model:
            continue
        description = describe_random_effect(results, groups)
        if groups.origin == "batch":
            replicate_effects.append(f"{format_name(name)} ({description})")
        else:
            random_effects.append(f"{format_name(name)} has {description}")
            accepts_new_groups |= groups.origin != "factor"
    if random_effects and (within_scale := results.noise.within_scale) is not None:
        text = "; ".join(random_effects[:MAX_LISTED_ITEMS])
        text += f". Within them it is {format_number(within_scale)}."
        if accepts_new_groups:
            text += " A new group gets the average effect, and a wider interval."
        yield Note("Random effects", text)
    if replicate_effects:
        yield Note(
            "Replicate effects",
            f"Rows have a common random effect if they have the same "
            f"{format_list(replicate_effects)}. It is kept out of that column's effect, and is "
            "added to predictions at the very same values.",
        )


def _describe_autocorrelation(autocorrelation: SerialCorrelation) -> str:
    time_index = format_name(autocorrelation.time)
    if autocorrelation.within is not None:
        time_index += f" within {format_name(autocorrelation.within)}"
    if autocorrelation.memory < MIN_DESCRIBED_RANGE * autocorrelation.step:
        return (
            f"Rows with the same {time_index} have a common error, whose standard deviation is "
            f"{format_number(autocorrelation.spread)}. Labels and intervals allow for this."
        )
    return (
        f"The errors are autocorrelated along {time_index}: their correlation is "
        f"{format_number(autocorrelation.correlation, 2)} at a lag of "
        f"{_format_lag(autocorrelation)}. Labels and intervals allow for this."
    )


def _format_lag(autocorrelation: SerialCorrelation) -> str:
    """Return the typical time step of `autocorrelation`, in days or hours if it is a date's."""
    step = autocorrelation.step
    if not autocorrelation.is_date:
        return format_number(step)
    if step > 0.99:  # one day, up to rounding
        amount, unit = format_number(step), "day"
    else:
        amount, unit = format_number(HOURS_IN_DAY * step), "hour"
    return f"{amount} {unit}{'' if amount == '1' else 's'}"
