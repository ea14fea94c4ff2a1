"""The model file: `Results` as checksummed, versioned JSON."""

from rankgam.limits import MAX_MODEL_BYTES
from rankgam.storage.model_file import load, save

__all__ = ["MAX_MODEL_BYTES", "load", "save"]
