"""Reading of Stata and SPSS files, with their date formats and value labels."""

import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from rankgam.arrays import Floats
from rankgam.data.dates import SECONDS_PER_DAY, to_datetimes, to_epoch_days
from rankgam.data.levels import to_level_label
from rankgam.data.names import quote_value
from rankgam.errors import RankGAMWarning
from rankgam.extras import require_extra
from rankgam.io.conversion import TableSource

READSTAT_READERS = {".dta": "read_dta", ".sav": "read_sav", ".zsav": "read_sav"}
# Both programs store a date as a count from their epoch, in the unit of its display format.
STATA_EPOCH_DAYS = -3653  # 1960-01-01, in days since 1970-01-01
SPSS_EPOCH_DAYS = -141_428  # 1582-10-14
STATA_MONTHS_PER_UNIT = {"m": 1, "q": 3, "h": 6}  # month, quarter and half-year
SPSS_DATE_FORMAT_PATTERN = "[AEJS]?DATE|DATETIME|YMDHMS|QYR|MOYR|WKYR"


def open_labelled_source(path: Path) -> TableSource:
    """Read the Stata or SPSS file at `path` into memory.

    A column becomes a categorical only if each of its values has a label. If the values are
    numbers and their labels are distinct, the numbers are kept in `label_codes`.
    """
    pyreadstat = require_extra("pyreadstat", "files")
    try:
        read_file = getattr(pyreadstat, READSTAT_READERS[path.suffix.lower()])
        frame, metadata = read_file(str(path), disable_datetime_conversion=True)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(f"it is not a Stata or SPSS file, or is damaged ({error})") from error
    for name, display_format in metadata.original_variable_types.items():
        frame[name] = _convert_temporal_column(frame[name], display_format or "")
    label_codes = {}
    for name, labels in metadata.variable_value_labels.items():
        values = sorted(frame[name].dropna().unique())
        labelled_values = [value for value in values if value in labels]
        if labelled_values and len(labelled_values) == len(values):
            levels = list(dict.fromkeys(labels[value] for value in values))
            if len(levels) == len(values) and not isinstance(values[0], str):
                label_codes[name] = dict(zip(levels, map(float, values), strict=True))
            frame[name] = pd.Categorical(frame[name].map(labels), levels)
        elif labelled_values:
            example = labelled_values[-1]
            warnings.warn(
                f"Column {quote_value(name)} has labels for only some values, such as "
                f"{quote_value(labels[example])} for {to_level_label(example)}. It keeps its "
                "values; recode any that mean missing.",
                RankGAMWarning,
                stacklevel=2,
            )
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return TableSource(lambda: iter([table]), label_codes=label_codes)


def _convert_temporal_column(column: pd.Series, display_format: str) -> pd.Series:
    """Convert `column` to dates, times of day or durations in days, as `display_format` says.

    A column with any other format is returned unchanged.
    """
    if re.match("[DM]?TIME", display_format):  # SPSS, in seconds
        days = column.astype(float) / SECONDS_PER_DAY
        if display_format.startswith("TIME") and days.dropna().between(0, 1, "left").all():
            times: pd.Series = pd.Series(to_datetimes(days.to_numpy())).dt.time
            return times.where(days.notna())
        return days
    if re.match(SPSS_DATE_FORMAT_PATTERN, display_format):
        return pd.Series(to_datetimes(SPSS_EPOCH_DAYS + column.to_numpy(float) / SECONDS_PER_DAY))
    if match := re.match("%-?(?:t([cCdwmqh])|(d))", display_format):
        unit = match[1] or match[2]
        return pd.Series(to_datetimes(_convert_stata_dates(column.to_numpy(float), unit)))
    return column


def _convert_stata_dates(values: Floats, unit: str) -> Floats:
    """Return days since 1970-01-01 for `values` in the Stata format %t<unit>."""
    if unit == "d":
        return STATA_EPOCH_DAYS + values
    if unit in "cC":  # milliseconds
        return STATA_EPOCH_DAYS + values / (1000 * SECONDS_PER_DAY)
    if unit == "w":  # every year has 52 weeks, of which the last has eight or nine days
        months = values // 52 * 12
        weeks = values % 52
    else:
        months = values * STATA_MONTHS_PER_UNIT[unit]
        weeks = 0 * values  # propagates NaN
    month_starts = np.datetime64("1960-01") + np.nan_to_num(months).astype("m8[M]")
    return to_epoch_days(month_starts) + 7 * weeks
