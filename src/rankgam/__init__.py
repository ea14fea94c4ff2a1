"""Robust additive models that label each effect as absent, linear or curved."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from rankgam.errors import ConvergenceWarning, ExtrapolationWarning, InputError, RankGAMWarning

if TYPE_CHECKING:
    from rankgam.api import fit
    from rankgam.estimator import RankGAMRegressor as RankGAMRegressor
    from rankgam.io.files import read_table
    from rankgam.model import Model, load

__version__ = "0.2.0"
# RankGAMRegressor needs an extra, so `import *` leaves it out.
__all__ = [
    "ConvergenceWarning",
    "ExtrapolationWarning",
    "InputError",
    "Model",
    "RankGAMWarning",
    "fit",
    "load",
    "read_table",
]

# The module of each name that is imported on first use. The command's help needs none of them, and
# a saved model does not need Numba.
_LAZY_MODULES = {
    "fit": "api",
    "load": "model",
    "Model": "model",
    "read_table": "io.files",
    "RankGAMRegressor": "estimator",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module 'rankgam' has no attribute {name!r}")
    return getattr(import_module(f"rankgam.{_LAZY_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*__all__, *_LAZY_MODULES, "__version__"})
