"""Model terms, their components, and the forms in which a term can enter a model."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from rankgam.arrays import Floats, Ints
from rankgam.design.terms.basis import Basis

# The ridge penalty on an unpenalised coefficient, in units of one row's information. It keeps
# matrices invertible, and shrinks an estimate by less than a millionth of its value.
NEGLIGIBLE_PENALTY = 1e-8

Label = Literal["zero", "linear", "nonlinear", "factor", "aliased", "ignored"]
Components = frozenset[str]  # the names of a term's components that are in a model
Structure = dict[int, Components]  # by term id; a term without components is omitted


@dataclass(frozen=True, eq=False)
class Component:
    """A `span` of a term's coefficients that enter or leave a model together.

    A main effect's `name` is "line" (linear), "curve" (smooth) or "levels" (factor). `penalties`
    stacks alternative penalty matrices, of which the first is diagonal; a linear component has
    none. `roughness` weights the coefficients in the second SCAD norm.
    """

    name: str
    span: slice
    roughness: Floats
    penalties: Floats = field(default_factory=lambda: np.empty((0, 0, 0)))

    @property
    def size(self) -> int:
        """The number of coefficients."""
        return len(self.roughness)

    @cached_property
    def log_determinants(self) -> Floats:
        """The log determinant of each of `penalties`."""
        return np.linalg.slogdet(self.penalties)[1]  # type: ignore[no-any-return]


LINEAR_COMPONENT = Component("line", slice(0, 1), np.zeros(1))


@dataclass(frozen=True, eq=False)
class TermForm:
    """The `components` of a term that are in a model, and the `penalty` on their coefficients.

    The penalty is `exp(log_lambda)` times the penalised component's matrix at index `penalty_kind`,
    which is -1 for an unpenalised form. A factor's `outlying_levels` are not shrunk. An
    interaction has `product_variances`: the prior variance of every product that it could have.
    """

    components: Components
    penalty: Floats
    penalty_kind: int = -1
    log_lambda: float = 0.0
    outlying_levels: tuple[int, ...] = ()
    product_variances: Floats = field(default_factory=lambda: np.empty((0, 0)))

    @cached_property
    def size(self) -> int:
        """The number of coefficients."""
        return len(self.penalty)


ABSENT_FORM = TermForm(frozenset(), np.empty((0, 0)))


@dataclass(frozen=True, eq=False)
class Term:
    """A function of some `columns`, in a `basis` that is centred and orthonormal on the data.

    `choices` are the sets of `components` that selection may choose, from smallest to largest. The
    first `unpenalised_count` coefficients are not shrunk in the final fit, and in selection too if
    they are a factor's. `sign` is 1 for an increasing effect, -1 for a decreasing one, and
    0 without a monotonicity constraint.
    """

    columns: tuple[int, ...]
    basis: Basis
    components: tuple[Component, ...]
    choices: tuple[Components, ...]
    unpenalised_count: int = field(default=0, kw_only=True)
    sign: int = field(default=0, kw_only=True)

    def get_label(self, components: Components) -> Label:
        """Return the label under which the term with `components` is reported."""
        raise NotImplementedError

    def count_tested_functions(self, max_smooth_count: int) -> int:
        """Return how many leading basis functions a score test of the term uses.

        That is at most `max_smooth_count` for a spline, and all contrasts for a factor.
        """
        raise NotImplementedError

    def truncate_basis(self, smooth_size: int) -> Self:
        """Return the term with at most `smooth_size` functions in its smooth component, if any."""
        return self

    @cached_property
    def has_linear(self) -> bool:
        """Whether the term has a linear component."""
        return LINEAR_COMPONENT in self.components

    @property
    def is_ordered(self) -> bool:
        """Whether the basis functions are in order of increasing roughness."""
        return self.has_linear

    @property
    def leading_size(self) -> int:
        """The number of basis functions that enter the leading block of an interaction."""
        return self.count_coefficients(self.leading_components)

    @cached_property
    def penalised_component(self) -> Component | None:
        """The smooth or factor component, if the term has one."""
        return next((component for component in self.components if len(component.penalties)), None)

    def is_shrunk(self, components: Components) -> bool:
        """Return whether any of `components` has a prior whose variance is estimated."""
        component = self.penalised_component
        if component is None or component.name not in components:
            return False
        return self.is_ordered or not self.unpenalised_count

    @property
    def required_unpenalised_count(self) -> int:
        """`unpenalised_count`, or 0 if the term may leave the model."""
        return self.unpenalised_count if self.required_components else 0

    @property
    def parents(self) -> tuple[int, ...]:
        """The ids of the terms that must be in any model that contains this one."""
        return ()

    @property
    def is_discrete(self) -> bool:
        """Whether the term has no smooth component, like a factor or a binary covariate."""
        return "curve" not in self.all_components

    @property
    def required_components(self) -> Components:
        """The smallest of `choices`."""
        return self.choices[0]

    @property
    def allowed_components(self) -> Components:
        """The largest of `choices`."""
        return self.choices[-1]

    @property
    def is_forced_linear(self) -> bool:
        """Whether the term has a smooth component that `choices` exclude."""
        return self.allowed_components != self.all_components

    @property
    def is_selectable(self) -> bool:
        """Whether selection has more than one choice for the term."""
        return len(self.choices) > 1

    @cached_property
    def all_components(self) -> Components:
        """The names of all `components`, whether or not `choices` allow them."""
        return frozenset(component.name for component in self.components)

    @cached_property
    def leading_components(self) -> Components:
        """The smallest non-empty set of components, such as the linear or the factor component."""
        return frozenset([self.components[0].name])

    def restrict_choices(self, required: Components, allowed: Components) -> Self:
        """Return the term with only the choices that contain `required` and lie in `allowed`."""
        choices = tuple(choice for choice in self.choices if required <= choice <= allowed)
        return replace(self, choices=choices)

    def find_nearest_choice(self, components: Components) -> Components:
        """Return the smallest choice that contains `components`, or else the largest choice."""
        supersets = (choice for choice in self.choices if components <= choice)
        return next(supersets, self.allowed_components)

    def get_coordinates(self, components: Components) -> Ints:
        """Return the indices of the basis functions of `components`. The array is cached."""
        if components not in self._coordinate_cache:
            indices = [
                index
                for component in self.components
                if component.name in components
                for index in range(self.basis.size)[component.span]
            ]
            self._coordinate_cache[components] = np.array(indices, dtype=np.int64)
        return self._coordinate_cache[components]

    @cached_property
    def _coordinate_cache(self) -> dict[Components, Ints]:
        return {}

    def count_coefficients(self, components: Components) -> int:
        return len(self.get_coordinates(components))

    def build_unpenalised_form(self, components: Components) -> TermForm:
        """Return the form of `components` with only `NEGLIGIBLE_PENALTY`."""
        size = self.count_coefficients(components)
        return TermForm(components, NEGLIGIBLE_PENALTY * np.eye(size))

    def build_penalised_form(
        self, penalty_kind: int, log_lambda: float, outlying_levels: tuple[int, ...] = ()
    ) -> TermForm:
        """Return the form of all components, with `exp(log_lambda)` times penalty `penalty_kind`.

        The effects of a factor's `outlying_levels` are not shrunk.
        """
        component = self.penalised_component
        assert component is not None
        penalty: Floats = NEGLIGIBLE_PENALTY * np.eye(self.basis.size)
        span = component.span
        penalty[span, span] = math.exp(log_lambda) * component.penalties[penalty_kind]
        if outlying_levels:
            penalty = _remove_penalty_along(penalty, self.basis.pieces[list(outlying_levels)].T)
        return TermForm(self.all_components, penalty, penalty_kind, log_lambda, outlying_levels)

    def build_final_form(self, form: TermForm) -> TermForm:
        """Return `form` without the penalty on the first `unpenalised_count` coefficients."""
        if self.unpenalised_count <= self.has_linear:
            return form
        penalty = form.penalty.copy()
        penalty[: self.unpenalised_count] = 0
        penalty[:, : self.unpenalised_count] = 0
        return replace(form, penalty=penalty + NEGLIGIBLE_PENALTY * np.eye(form.size))


def _remove_penalty_along(penalty: Floats, vectors: Floats) -> Floats:
    """Return `S - S V (V'S V)^+ V'S` for `penalty` S, which does not penalise the `vectors` V."""
    products = penalty.dot(vectors)
    inverse = np.linalg.pinv(vectors.T.dot(products), hermitian=True)
    correction: Floats = products.dot(inverse).dot(products.T)
    return penalty + NEGLIGIBLE_PENALTY * np.eye(len(penalty)) - correction


def build_nested_choices(*components: Component) -> tuple[Components, ...]:
    """Return the choices of a term in which each of `components` requires the preceding ones."""
    names = [component.name for component in components]
    return tuple(frozenset(names[:count]) for count in range(len(names) + 1))
