"""Reading and writing a model file: its header, checksum and size limit."""

import hashlib
import json
import os
from typing import Any

import msgspec

from rankgam import __version__
from rankgam.data.names import quote_value
from rankgam.errors import InputError
from rankgam.io.writing import open_atomic, to_local_path
from rankgam.limits import MAX_MODEL_BYTES
from rankgam.prediction.redaction import remove_unused_identifiers
from rankgam.results import Results
from rankgam.storage.migrations import MODEL_FORMAT_VERSION, migrate_model
from rankgam.storage.serialisation import deserialise_results, serialise_results
from rankgam.storage.validation import validate_shapes

MODEL_FORMAT_NAME = "rankgam-model"


def save(results: Results, path: str | os.PathLike[str]) -> None:
    """Write `results` to `path` atomically, without the identifiers that no prediction uses."""
    model_json = _to_canonical_json(serialise_results(remove_unused_identifiers(results)))
    header = {
        "format": MODEL_FORMAT_NAME,
        "version": MODEL_FORMAT_VERSION,
        "written_by": __version__,
        "sha256": _compute_checksum(model_json),
    }
    # The model is spliced in as text, so that it is encoded only once.
    text = json.dumps(header).removesuffix("}") + f', "model": {model_json}}}\n'
    if len(text) > MAX_MODEL_BYTES:
        raise InputError(
            f"The model needs {len(text):,} bytes; the limit is {MAX_MODEL_BYTES:,}. "
            "Merge rare levels of its largest factors."
        )
    with open_atomic(path) as file:
        file.write(text.encode())


def load(path: str | os.PathLike[str]) -> Results:
    """Read the results at `path`. Raise `InputError` for an unreadable, damaged or newer file."""
    name = quote_value(os.fspath(path))
    content = _read_bytes(path, name)
    try:
        document = json.loads(content)
        if document["format"] != MODEL_FORMAT_NAME or document["version"] < 1:
            raise ValueError("it is not a model file")
        if document["version"] <= MODEL_FORMAT_VERSION:
            return _decode_document(document)
    except (
        ValueError,
        TypeError,
        LookupError,
        RecursionError,
        OverflowError,
        msgspec.ValidationError,
    ) as error:
        raise InputError(
            f"{name} is damaged, or is not a rankgam model ({quote_value(error)}). Restore it "
            "from a copy, or fit and save the model again."
        ) from error
    raise InputError(
        f"{name} has model format version {quote_value(document['version'])}, which is newer than "
        f"the {MODEL_FORMAT_VERSION} that rankgam {__version__} reads. Upgrade rankgam."
    )


def _read_bytes(path: str | os.PathLike[str], name: str) -> bytes:
    """Return the content of `path`, within `MAX_MODEL_BYTES`. Errors call the file `name`."""
    try:
        with to_local_path(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size <= MAX_MODEL_BYTES:
                return file.read(MAX_MODEL_BYTES)
    except OSError as error:
        raise InputError(
            f"Cannot read the model {name}: {error.strerror}. Check the path."
        ) from error
    raise InputError(f"{name} is larger than the limit of {MAX_MODEL_BYTES:,} bytes for a model.")


def _decode_document(document: dict[str, Any]) -> Results:
    """Verify the checksum of the parsed file `document`, and return its validated results."""
    if document["sha256"] != _compute_checksum(_to_canonical_json(document["model"])):
        raise ValueError("its checksum does not match")
    results = deserialise_results(migrate_model(document["model"], document["version"]))
    validate_shapes(results)
    return results


def _to_canonical_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)


def _compute_checksum(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
