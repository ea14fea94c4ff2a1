"""The least-squares regression of one covariate on the others, with its terms selected by J."""

import math
from dataclasses import replace

import numpy as np

from rankgam.arrays import Floats
from rankgam.engine.components.main_effects import build_initial_form
from rankgam.engine.prior import Prior
from rankgam.engine.problem.term_set import TermSet
from rankgam.engine.solvers.quadratic import Quadratic, SweptQuadratic
from rankgam.engine.working_model import WorkingModel

# A covariate with less than this fraction of its variance left is determined by the others.
MIN_RESIDUAL_VARIANCE = 1e-5


def regress_covariate(
    term_set: TermSet,
    gram: Floats,
    cross_product: Floats,
    prior: Prior,
    design_effects: Floats | None = None,
    degrees_of_freedom: float = math.inf,
) -> WorkingModel:
    """Return the working model that minimises J, with `tau` the standard deviation of its errors.

    `gram` and `cross_product` are means over the rows, for the full design of `term_set` and a
    target whose mean square is 1. They count as `term_set.row_count` rows. Each term's evidence has
    `degrees_of_freedom`.
    """
    n, design = term_set.row_count, term_set.full_design
    forms = {
        term_id: build_initial_form(term, term.required_components, n)
        for term_id, term in term_set.terms.items()
        if term.required_components
    }
    quadratic = Quadratic(design, n * gram, n * cross_product, n, n, 1.0)
    for _ in range(2):  # the first selection estimates `tau`, which the score tests need
        swept = SweptQuadratic(quadratic, term_set.terms, forms)
        model = WorkingModel(
            swept, term_set, design_effects, np.full(design.size, degrees_of_freedom)
        )
        model.select_components(prior)
        variance = quadratic.compute_rss(model.swept.build_predictor().coefficients) / n
        quadratic = replace(quadratic, tau=math.sqrt(max(variance, MIN_RESIDUAL_VARIANCE)))
        forms = model.forms
    return model
