"""Imports of optional dependencies, which the package's extras install."""

from importlib import import_module
from types import ModuleType

from rankgam.errors import InputError


class MissingExtraError(InputError, ImportError):
    """An optional dependency is missing. The message gives the command that installs it."""


def require_extra(module: str, extra: str) -> ModuleType:
    """Import and return `module`, or raise `MissingExtraError` with the name of its `extra`."""
    try:
        return import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"This needs the package {module.partition('.')[0]}, which could not be imported. "
            f'In a checkout of rankgam, run: pip install ".[{extra}]"'
        ) from error
