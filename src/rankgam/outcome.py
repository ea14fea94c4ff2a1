"""The output of a fitting method, from which inference builds the `Results`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from rankgam.arrays import Floats
from rankgam.auxiliary.scale import TermSelector
from rankgam.design.rows.leverage_screen import ExcludedRows
from rankgam.design.rows.linear_predictor import LinearPredictor
from rankgam.design.terms.term import Components, Structure
from rankgam.engine.problem.problem import Problem
from rankgam.engine.solvers.fit import Fit
from rankgam.engine.variance.scale_model import ScaleModel
from rankgam.results import StageRecord


@dataclass(frozen=True, eq=False)
class PathPoint:
    """A model on the selection path. Only the published method has finite `lambdas`."""

    lambdas: tuple[float, float]
    predictor: LinearPredictor
    structure: Structure
    residual_sum_of_squares: float = 0.0
    converged: bool = True


@dataclass(frozen=True, eq=False)
class MethodOutcome:
    """A final `fit` of `problem`, and what the method found on the way to it.

    Attributes:
        scale_model: The model of the error scale, or None if the errors are homoscedastic.
        path: Each point of the selection path, after its criterion, of which less is better.
        runners_up: Each alternative's margin in the criterion, and the terms in which it differs.
        cluster_columns: The columns from which the method derived clusters, if any.
        contradicted_ids: The monotone terms whose required sign the data contradict.
        missing_shifts: By term id, the mean shift of the rows that lack its covariate.
        estimate_residual_shifts: The method's rule for the shifts that follow the covariance.
        select_terms: The method's rule for selecting the terms of an auxiliary regression.
        better_link: The name of a link that fits better, if any.
        id_codes: By column index, the values of each numeric column that is an identifier.
        probabilities: By term id, the posterior probability of each set of components. The
            published method has none.
    """

    problem: Problem
    fit: Fit
    scale_model: ScaleModel | None
    path: list[tuple[float, PathPoint]]
    runners_up: list[tuple[float, Structure]]
    stages: tuple[StageRecord, ...]
    excluded_rows: ExcludedRows = field(default_factory=ExcludedRows)
    lambdas: tuple[float, float] | None = None
    knot_count: int | None = None
    cluster_columns: tuple[int, ...] = ()
    contradicted_ids: frozenset[int] = frozenset()
    missing_shifts: dict[int, float] = field(default_factory=dict)
    estimate_residual_shifts: Callable[[Problem, Fit], tuple[dict[int, float], Floats]] | None = (
        None
    )
    select_terms: TermSelector | None = None
    better_link: str | None = None
    id_codes: dict[int, Floats] = field(default_factory=dict)
    probabilities: dict[int, dict[Components, float]] = field(default_factory=dict)
