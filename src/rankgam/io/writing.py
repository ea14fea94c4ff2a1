"""Atomic writing of files, and escaping of text that a spreadsheet would evaluate."""

import os
import re
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from rankgam.data.names import quote_value
from rankgam.errors import InputError

STANDARD_OUTPUT = "-"
# These paths name open file descriptors, which may be redirected to a regular file such as a log.
FILE_DESCRIPTOR_PREFIXES = ("/dev/std", "/dev/fd/", "/proc/self/fd/")
# This matches the empty string at the start of a cell that a spreadsheet evaluates as a formula:
# one that begins with -, =, +, @, a tab or a carriage return, and is not a number.
SPREADSHEET_FORMULA_PATTERN = r"^(?![-+]?[\d.,]+(?:[eE][-+]?\d+)?$)(?=\s*[-=+@]|[\t\r])"


def escape_spreadsheet_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return re.sub(SPREADSHEET_FORMULA_PATTERN, "'", text)


def to_local_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with "~" expanded. Raise `InputError` if it contains a null character."""
    if "\0" in os.fspath(path):
        raise InputError(f"The path {quote_value(path)} holds a null character. Remove it.")
    return Path(os.path.expanduser(path))


@contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a temporary file beside `path`, which replaces `path` if no exception is raised.

    "-" is standard output. A pipe, a device or an open file descriptor must not be replaced, so it
    is appended to directly.
    """
    if os.fspath(path) == STANDARD_OUTPUT:
        yield sys.stdout.buffer
        return
    local_path = to_local_path(path)
    target_path = Path(os.path.realpath(local_path))
    temporary_path = target_path.parent / f".{uuid.uuid4().hex}.part"
    try:
        is_special_file = local_path.exists() and not local_path.is_file()
        if is_special_file or os.path.abspath(local_path).startswith(FILE_DESCRIPTOR_PREFIXES):
            with local_path.open("ab") as file:
                yield file
            return
        with temporary_path.open("xb") as file:
            if target_path.exists():
                shutil.copymode(target_path, temporary_path)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target_path)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(
            f"Cannot write {quote_value(local_path)}: {error.strerror}. Check the directory, its "
            "permissions and the free space."
        ) from error
    finally:
        if os.path.exists(temporary_path):
            temporary_path.unlink()
