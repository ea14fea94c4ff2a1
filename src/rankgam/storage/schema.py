"""The schema of the `model` object in a model file, as docs/model-file.md describes it.

Each struct mirrors the dataclass of the same name, whose docstring explains the fields. A change to
a field here changes the file format and needs a migration. The dataclasses may change without one.
"""

from typing import Literal

from msgspec import Struct

from rankgam.options import Options

Label = Literal["zero", "linear", "nonlinear", "factor", "aliased", "ignored"]
FloatPair = tuple[float, float]
Vector = list[float]
Matrix = list[Vector]


class Variable(Struct):
    name: str
    source: str
    transform: str | None
    zone: str | None = None


class Column(Struct):
    variable: Variable
    kind: Literal["number", "date", "clock", "factor", "ignored"]
    request: Literal["free", "force", "linear", "nonlinear", "interaction", "random"]
    levels: list[str]
    period: float | None
    sign: Literal[-1, 0, 1]


class SplineBasis(Struct, tag_field="kind", tag="spline"):
    edges: Vector
    pieces: Matrix


class CyclicBasis(SplineBasis, tag="cycle"):
    pass


class FactorBasis(Struct, tag_field="kind", tag="factor"):
    pieces: Matrix
    edges: None = None


class FittedTerm(Struct):
    column: int
    term: SplineBasis | CyclicBasis | FactorBasis
    coefficients: Vector


class Effect(Struct):
    column: Column
    label: Label
    part: FittedTerm | None
    extent: FloatPair | None
    repeats: list[str]
    edf: float
    effect_size: float
    curve_size: float
    p_effect: float | None
    p_nonlinear: float | None
    concurvity: float | None
    probability: float | None
    borderline: bool
    borderline_effect: bool
    borderline_curve: bool
    put_back: Vector | None
    rivals: list[str]
    confounds: list[str]
    freedom: float | None
    is_contradicted: bool
    gap_shift: float
    values: Vector | None
    counts: Vector | None


class InteractionBasis(Struct, tag_field="kind", tag="pair"):
    parents: tuple[int, int]
    margins: tuple[SplineBasis | CyclicBasis | FactorBasis, SplineBasis | CyclicBasis | FactorBasis]
    directions: tuple[list[int], list[int]]
    means: Vector


class InteractionEffect(Struct):
    term: InteractionBasis
    coefficients: Vector
    form: Literal[
        "product", "varying slope", "surface", "slope by level", "curve by level", "cells"
    ]
    edf: float
    effect_size: float
    p_value: float
    borderline: bool
    grids: tuple[Vector, Vector]
    support: Matrix
    usual: tuple[Vector, Vector]
    bounds: FloatPair


class InteractionScores(Struct):
    column: int
    margin: SplineBasis | CyclicBasis | FactorBasis
    terms: list[list[int]]
    scores: Vector
    information: Matrix
    loadings: Matrix
    score_covariance: Matrix | None
    cross_covariance: Matrix | None
    term_df: Vector
    residual_df: float


class GroupEffects(Struct):
    columns: list[int]
    strides: Vector
    keys: Vector
    slopes: list[tuple[int, float, float]]
    origin: Literal["named", "cells", "factor", "id", "batch"]
    in_model: bool
    effects: Matrix
    variances: Matrix
    loadings: Matrix
    covariance: Matrix
    edf: float
    p_value: float


class SeriesEffects(Struct):
    time: Column
    within: int | None
    range: float
    prior_variance: float
    groups: Vector
    times: Vector
    effects: Vector
    covariances: Matrix
    loading_columns: list[int]
    loadings: Matrix
    edf: float


class TailVariance(Struct):
    column: int
    ends: FloatPair
    length: float
    variances: FloatPair
    power: Literal[1, 3]


class SerialCorrelation(Struct):
    time: str
    within: str | None
    is_date: bool
    step: float
    correlation: float
    memory: float
    spread: float


class ErrorDistribution(Struct):
    log_spread: float
    parts: list[FittedTerm]
    bounds: FloatPair
    centres: Vector
    shares: Vector
    quantiles: Matrix
    mean: float
    scale: float
    fit_variance: float | None
    usual_weight: float | None
    within_scale: float | None
    mean_power: float
    log_mean: float
    mean_parts: list[FittedTerm]
    mean_bounds: FloatPair


class Facts(Struct):
    rows: int
    rows_used: int
    rows_weightless: int
    rows_duplicated: int
    missing: list[tuple[str, int]]
    set_aside: list[tuple[int, str]]
    rows_set_aside: int
    clusters: int
    loss: str
    tie_width: float
    tau: float
    edf: float
    freedom: float
    r_squared: float
    efficiency: float
    converged: bool
    lambdas: FloatPair | None
    n_knots: int | None
    groups_apart: list[tuple[str, float, float, float]]
    series: list[SerialCorrelation]
    clustered_by: str | None
    order_correlation: float | None
    telling_gaps: list[tuple[str, float]]
    better_link: str | None


class PathStep(Struct):
    lambdas: FloatPair | None
    criterion: float
    terms: list[tuple[str, Label, float]]


class RunnerUp(Struct):
    margin: float
    changes: list[tuple[str, Label]]


class StageRecord(Struct):
    name: str
    rounds: int
    settled: bool


class CensoringLimit(Struct):
    limit: float
    share: float


class Link(Struct):
    name: Literal["identity", "sqrt", "log"] = "identity"
    floor: float | None = None
    cap: float | None = None
    below: CensoringLimit | None = None
    above: CensoringLimit | None = None


class Model(Struct):
    """The stored form of `Results`. An option that the file lacks takes its default."""

    options: Options
    response: Variable
    effects: list[Effect]
    intercept: float
    covariance: Matrix
    hat: Matrix
    noise: ErrorDistribution
    facts: Facts
    path: list[PathStep]
    runners_up: list[RunnerUp]
    stages: list[StageRecord]
    pairs: list[InteractionEffect]
    groups: list[GroupEffects]
    link: Link
    moments: Matrix | None
    series: list[SeriesEffects]
    tails: list[TailVariance]
    gap_covariance: Matrix | None = None
    interaction_scores: list[InteractionScores] | None = None
