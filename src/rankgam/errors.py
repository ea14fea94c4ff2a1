"""The exception and the warnings that rankgam raises."""


class InputError(ValueError):
    """A table, an option or a file is invalid. The message names the cause and the remedy.

    Examples
    --------
    >>> rankgam.fit(cars, "mpg", unseen="skip")
    Traceback (most recent call last):
    rankgam.errors.InputError: unseen is 'skip'. Choose one of: error, average.
    """


class RankGAMWarning(UserWarning):
    """The base class of every warning that rankgam issues.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="ignore", category=rankgam.RankGAMWarning):
    ...     predictions = model.predict(cars.assign(weight=9000))
    """


class ConvergenceWarning(RankGAMWarning):
    """A solver stopped at its iteration limit, and `Model.converged` is false.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(action="error", category=rankgam.ConvergenceWarning):
    ...     model = rankgam.fit(cars, "mpg")
    """


class ExtrapolationWarning(RankGAMWarning):
    """New rows lie outside the training range.

    Parameters
    ----------
    count, total : int
        The number of rows outside the range, and the number of all rows.
    names : tuple of str
        The columns that have values outside the range.

    Examples
    --------
    >>> import warnings
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     predictions = model.predict(cars.assign(weight=9000))
    >>> caught[0].message.names
    ('weight',)
    """

    def __init__(self, count: int, total: int, names: tuple[str, ...]) -> None:
        super().__init__(count, total, names)
        self.count, self.total, self.names = count, total, names

    def __str__(self) -> str:
        return (
            f"{self.count:,} of {self.total:,} rows lie outside the training range of "
            f"{', '.join(map(repr, self.names))}. Effects there are extrapolated."
        )
