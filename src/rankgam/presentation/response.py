"""Notes on the response's censoring limits and link, and on missing covariate values."""

import math
from collections.abc import Iterator

from rankgam.data.links import MAX_LOG_RESPONSE
from rankgam.presentation.formatting import (
    Note,
    format_list,
    format_name,
    format_name_counts,
    format_number,
)
from rankgam.results import Results

LINK_FORMATS = {"identity": "{}", "log": "log({})", "sqrt": "sqrt({})"}


def format_link_scale(results: Results) -> str:
    """Return the response's name on the scale of the linear predictor, such as "log(price)"."""
    return LINK_FORMATS[results.link.name].format(results.response.name)


def to_percent_change(effect: float) -> float:
    """Convert an `effect` on the log scale to a percentage, clipped so that it cannot overflow."""
    return 100 * math.expm1(min(effect, MAX_LOG_RESPONSE))


def format_target_quantile(results: Results) -> str:
    """Return the name of the quantile that was modelled, such as "median" or "0.9 quantile"."""
    level = results.options.quantile
    return "median" if level == 0.5 else f"{level:g} quantile"


def build_response_notes(results: Results) -> Iterator[Note]:
    """Yield notes on the response's limits, its link, and any link that would fit better."""
    link = results.link
    response = format_name(results.response.name)
    censored = [
        f"{format_number(100 * censoring.share, 2)}% at {side} limit of {limit:,.10g}"
        for side, limit, censoring in (
            ("a lower", link.floor, link.below),
            ("an upper", link.cap, link.above),
        )
        if censoring
    ]
    sentences = []
    if censored:
        sentences.append(
            f"Rows are censored: {' and '.join(censored)}. Effects are on the uncensored "
            "response, and no prediction passes a limit."
        )
    if link.floor is not None and not link.below:
        sentences.append(f"{response} is never negative, and so no prediction is.")
    if sentences:
        yield Note("Censoring" if censored else "Bounds", " ".join(sentences))
    if link.name != "identity":
        opening = "Effects multiply, and sizes are on" if link.name == "log" else "Effects add on"
        reason = ", which predicted best" if results.options.link == "auto" else ""
        link_scale = format_name(format_link_scale(results))
        yield Note("Link", f"{opening} the scale of {link_scale}{reason}.")
    if better_link := results.facts.better_link:
        yield Note(
            "A better link",
            "The effects add up clearly better on the scale of "
            f"{LINK_FORMATS[better_link].format(response)}. Try link={better_link!r}.",
        )


def build_missing_value_notes(results: Results) -> Iterator[Note]:
    """Yield notes on imputed covariates, and on those whose missingness predicts the response."""
    effects = {effect.column.name: effect for effect in results.effects}
    missing_counts = [(name, count) for name, count in results.facts.missing if name in effects]
    if missing_counts and results.options.missing == "keep":
        yield Note(
            "Missing values",
            f"{format_name_counts(missing_counts)}. Those rows are kept, and any missing effect "
            "is imputed from the other columns.",
        )
    treatments = {  # only a model from a format 2 file can have a shift that was not fitted
        True: "The model allows for that.",
        False: "The model leaves that out: it would bias the other effects if the response "
        "causes the missingness.",
    }
    response = format_name(format_link_scale(results))
    for is_fitted, treatment in treatments.items():
        shifts = [
            f"{format_name(name)} ({format_number(shift, 3, '+')})"
            for name, shift in results.facts.telling_gaps
            if bool(effects[name].gap_shift) == is_fitted
        ]
        if shifts:
            yield Note(
                "Informative missingness",
                f"Being missing itself predicts {response}: {format_list(shifts)}. {treatment}",
            )
