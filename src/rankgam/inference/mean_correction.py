"""The conditional mean of a response that has a nonlinear link or is censored.

The error distribution implies that mean only if its shape is the same in all rows, and zeros often
have causes of their own. So the implied mean m is corrected by a quasi-Poisson regression to
`m^power exp(f(x))`, with f an additive function. The model's own coefficients are not affected.
"""

import math
from dataclasses import replace

import numpy as np
from scipy.special import softmax

from rankgam.arrays import Floats
from rankgam.auxiliary.scale import build_coarse_terms
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.design import Design
from rankgam.design.rows.distribution import Distribution
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.rows.sums import Rows
from rankgam.design.terms.term import TermForm
from rankgam.engine.problem.units import ResponseUnits
from rankgam.engine.solvers.fit import get_structure
from rankgam.engine.solvers.quadratic import Quadratic
from rankgam.engine.variance.scale_model import compute_row_scales
from rankgam.inference.effects import freeze_auxiliary_terms
from rankgam.outcome import MethodOutcome
from rankgam.results import ErrorDistribution

MEAN_POWER_GRID = np.arange(1, 17) / 8
MEAN_POWER_Z_THRESHOLD = 2.0  # the power stays 1 unless its score has this many standard errors
MEAN_SCORING_STEPS = 4
MAX_LOG_MEAN_STEP = 1.0  # as a root mean square over the rows
# f is clipped to its range over the rows, without this fraction at each end.
MEAN_CORRECTION_CLIP_FRACTION = 0.01
# Implied means are raised to this fraction of their average, which keeps their logs finite.
MIN_RELATIVE_MEAN = 0.01


def add_mean_correction(
    errors: ErrorDistribution, outcome: MethodOutcome, rows: Rows, units: ResponseUnits
) -> ErrorDistribution:
    """Return `errors` with the mean correction, or unchanged if the mean needs none.

    The intercept of f makes the corrected means sum to the observed total over all `rows`.
    """
    link, fit = units.link, outcome.fit
    if link.has_additive_errors or (link.floor is None and link.name == "identity"):
        return errors

    def compute_excesses(chunk: Chunk) -> Floats:
        """Return the response's excess over its origin and the implied mean, as (2, rows)."""
        fitted = units.to_link_scale(fit.predictor.compute_values(chunk) + chunk.get_offsets())
        row_scales = compute_row_scales(chunk, outcome.scale_model)
        means = np.maximum(errors.compute_mean_excess(link, fitted, row_scales), 0)
        return np.stack([units.recover_response(chunk) - link.mean_origin, means])

    observed, expected = compute_excesses(rows.sample)
    if not rows.sample.weights.dot(expected) > 0 or fit.ranking.is_exact_fit(rows.effective_count):
        return errors
    power = _estimate_power(observed, expected, rows.sample.weights)
    correction, (lower, upper) = _fit_log_correction(outcome, rows, observed, expected**power)

    def sum_observed_and_corrected(chunk: Chunk) -> Floats:
        excesses = compute_excesses(chunk)
        factors = np.exp(np.clip(correction.compute_values(chunk), lower, upper))
        excesses[1] = excesses[1] ** power * factors
        return excesses.dot(chunk.weights)  # type: ignore[no-any-return]

    observed_sum, corrected_sum = rows.sum_chunks(sum_observed_and_corrected)
    shift = math.log(observed_sum / corrected_sum)
    return replace(
        errors,
        mean_power=power,
        log_mean=float(correction.coefficients[0]) + shift,
        mean_parts=freeze_auxiliary_terms(correction, outcome.problem.term_set.terms),
        mean_bounds=(lower + shift, upper + shift),
    )


def _estimate_power(observed: Floats, expected: Floats, weights: Floats) -> float:
    """Return the quasi-Poisson estimate of the power in `mean(observed) = c expected^power`.

    The score equation is solved by interpolation on `MEAN_POWER_GRID`. The result is 1 unless a
    score test rejects that.
    """
    median = Distribution.from_unsorted(expected, weights).median
    logs = np.log(np.maximum(expected, MIN_RELATIVE_MEAN * median + 1e-300))
    fractions = softmax(MEAN_POWER_GRID[:, None] * logs + np.log(weights + 1e-300), axis=1)
    residuals = weights * observed - fractions * weights.dot(observed)
    row_scores = residuals * (logs - fractions.dot(logs)[:, None])
    scores, standard_errors = row_scores.sum(axis=1), np.linalg.norm(row_scores, axis=1)
    # The standard error is that at the best power: at 1, an extreme expected value inflates it.
    standard_error = standard_errors[np.abs(scores).argmin()]
    if abs(scores[MEAN_POWER_GRID == 1]) <= MEAN_POWER_Z_THRESHOLD * standard_error:
        return 1.0
    return float(np.interp(0, -scores, MEAN_POWER_GRID))


def _fit_log_correction(
    outcome: MethodOutcome, rows: Rows, observed: Floats, expected: Floats
) -> tuple[LinearPredictor, tuple[float, float]]:
    """Return f in `mean(observed) = c expected exp(f)`, and the limits to which it is clipped.

    It is fitted to `rows.sample` by Fisher scoring, and its terms are selected at each step.
    """
    assert outcome.select_terms is not None
    sample, sample_size = rows.sample, rows.get_sample_size()
    weights = sample.weights * (sample_size / rows.effective_count)
    observed = observed / np.average(observed, weights=sample.weights)
    expected = np.maximum(expected / np.average(expected, weights=weights), MIN_RELATIVE_MEAN)

    main_effects = outcome.problem.term_set.main_effects
    spans = main_effects.full_design.spans
    scores = main_effects.full_design.compute_cross_product(sample, weights * (observed - expected))
    ranked_ids = sorted(main_effects.terms, key=lambda term_id: -abs(scores[spans[term_id].start]))
    term_set = build_coarse_terms(main_effects, ranked_ids, None)
    design = term_set.full_design

    forms: dict[int, TermForm] = {}
    correction = no_correction = LinearPredictor(Design({}), np.zeros(1))
    for _ in range(MEAN_SCORING_STEPS):
        means = expected * np.exp(np.clip(correction.compute_values(sample), -30, 30))
        shift = math.log(sample_size / weights.dot(means))
        means *= math.exp(shift)
        start = correction.with_shift(shift).to_design(design)
        gram = design.compute_gram(sample, weights * means)
        residuals = weights * (observed - means)
        gradient = design.compute_cross_product(sample, residuals)
        deviation = max(math.sqrt(residuals.dot(residuals) / sample_size), MIN_RELATIVE_MEAN)
        quadratic = Quadratic.from_gradient(
            start, gram, gradient, sample_size, sample_size, deviation
        )
        if rows.cluster_count and sample.cluster_indices is not None:
            sums = design.compute_group_cross_products(
                sample, residuals / deviation, sample.cluster_indices, rows.cluster_count
            )
            score_variance = sums.T.dot(sums)
        else:
            score_variance = design.compute_gram(sample, (residuals / deviation) ** 2)
        forms, target = outcome.select_terms(quadratic, term_set, forms, score_variance)
        if not forms:
            return no_correction, (0.0, 0.0)
        step = target.to_design(design).coefficients - start.coefficients
        step *= min(MAX_LOG_MEAN_STEP / (np.linalg.norm(step) + 1e-300), 1)
        selected_design = term_set.build_design(get_structure(forms))
        correction = LinearPredictor(design, start.coefficients + step).to_design(selected_design)
    values = Distribution.from_unsorted(correction.compute_values(sample), weights)
    levels = [MEAN_CORRECTION_CLIP_FRACTION, 1 - MEAN_CORRECTION_CLIP_FRACTION]
    lower, upper = values.compute_quantiles(levels).tolist()
    return correction, (lower, upper)
