"""The options that override the detection of a file's format."""

from dataclasses import dataclass

from rankgam.data.dates import DATE_ORDERS
from rankgam.data.names import quote_value
from rankgam.errors import InputError

_SEPARATOR_ALIASES = {"tab": "\t", "\\t": "\t", "space": " "}  # these are hard to type in a shell


@dataclass(frozen=True)
class ReadOptions:
    """The validated keywords of `read_table`. None means that the value is detected."""

    separator: str | None = None
    decimal: str | None = None
    header_row: int | None = None
    date_order: str | None = None
    sheet: str | int | None = None

    def __post_init__(self) -> None:
        if self.separator is not None:
            separator = _SEPARATOR_ALIASES.get(self.separator, str(self.separator))
            if len(separator) != 1 or not separator.isascii() or separator in '"\r\n\0':
                raise self._build_error("separator", "one ASCII character, 'tab' or 'space'")
            object.__setattr__(self, "separator", separator)
        if self.decimal not in (None, ".", ","):
            raise self._build_error("decimal", "'.' or ','")
        row = self.header_row
        if row is not None and not (isinstance(row, int) and row >= 1):
            raise self._build_error("header_row", "a line number, counted from 1")
        if self.date_order not in (None, *DATE_ORDERS):
            raise self._build_error("date_order", "one of " + ", ".join(DATE_ORDERS))

    def _build_error(self, option: str, expected: str) -> InputError:
        actual = quote_value(getattr(self, option))
        return InputError(f"{format_option_name(option)} must be {expected}, not {actual}.")


def format_option_name(option: str) -> str:
    """Return `option` for a message, as both a command-line flag and a Python keyword."""
    return f"--{option.replace('_', '-')} ({option}= of rankgam.read_table)"
