"""The input of freezing: a final fit with its covariance and tests, and the data's description."""

from dataclasses import dataclass, replace

from rankgam.arrays import Floats
from rankgam.data.schema import Column
from rankgam.design.rows.chunk import Chunk
from rankgam.design.rows.sums import Rows
from rankgam.design.rows.table import Table
from rankgam.engine.problem.units import ResponseUnits
from rankgam.engine.solvers.fit import Fit
from rankgam.inference.covariance import Uncertainty
from rankgam.inference.group_tests import GroupTests
from rankgam.inference.random_effects import freeze_groups
from rankgam.inference.significance import TermTest
from rankgam.options import Options
from rankgam.outcome import MethodOutcome
from rankgam.results import GroupEffects


@dataclass(frozen=True, eq=False)
class FinalFit:
    """A method's `outcome` with its final coefficients, their `uncertainty` and their tests.

    `outcome.fit` has only the random effects that predictions include, and `conditional_fit` has
    all of them. `coefficient_edf` is each coefficient's effective degrees of freedom.
    `loo_leverages` turn the sample's residuals from `outcome.fit` into leave-one-out residuals.
    `shift_covariance` has a row for each of `outcome.missing_shifts`, in the order of the term ids:
    its covariance with the coefficients, and then with those shifts.
    """

    outcome: MethodOutcome
    conditional_fit: Fit
    uncertainty: Uncertainty
    coefficient_edf: Floats
    loo_leverages: Floats
    term_tests: dict[int, TermTest]
    group_tests: GroupTests | None
    shift_covariance: Floats


@dataclass(frozen=True, eq=False)
class FreezeContext:
    """A `final` fit, with everything that is needed to express it in the user's columns and units.

    `rows` have the user's weights, without the fit's own downweighting. `column_means` are the
    design's means over them: bases are centred on each covariate's bulk, but stored effects on all
    the rows used. In `columns`, a number that was found to be an identifier is a factor. `groups`
    are the stored random effects, by their index among the prior's components.
    """

    final: FinalFit
    table: Table
    units: ResponseUnits
    options: Options
    rows: Rows
    columns: tuple[Column, ...]
    column_means: Floats
    groups: dict[int, GroupEffects]

    @staticmethod
    def from_final_fit(
        final: FinalFit, table: Table, units: ResponseUnits, options: Options
    ) -> FreezeContext:
        outcome, rows = final.outcome, final.outcome.problem.rows
        if rows.sample.weight_multipliers is not None:
            rows = rows.map_chunks(Chunk.without_weight_multipliers)
        columns = list(table.schema.columns)
        for index, codes in outcome.id_codes.items():
            levels = tuple(str(int(code)) for code in codes)
            columns[index] = replace(columns[index], kind="factor", levels=levels)
        means = rows.compute_column_means(outcome.fit.predictor.design)
        groups = freeze_groups(outcome, final.group_tests, means, units.scale)
        return FreezeContext(final, table, units, options, rows, tuple(columns), means, groups)

    @property
    def outcome(self) -> MethodOutcome:
        return self.final.outcome

    @property
    def fit(self) -> Fit:
        return self.final.outcome.fit

    def get_term_column(self, term_id: int) -> Column:
        """Return the covariate of a main effect, or the first covariate of an interaction."""
        return self.columns[self.outcome.problem.term_set.terms[term_id].columns[0]]
