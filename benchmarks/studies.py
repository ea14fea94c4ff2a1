"""The command line of every study: it runs trials in parallel and writes tables into the docs.

A section is a function that takes the `Settings` and returns the rows of one table. A trial is a
function that fits one simulated table and returns a dict of measurements.
"""

import argparse
import functools
import multiprocessing
import os
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd

import rankgam

DOCS_DIRECTORY = Path(__file__).parent.parent / "docs"
EXAMPLES_DIRECTORY = DOCS_DIRECTORY.parent / "examples"
FIRST_REPORTED_SEED = 1000  # the library's defaults were tuned on smaller seeds


@dataclass(frozen=True)
class Settings:
    """The command-line options that sections depend on."""

    data_directory: Path
    draw_fraction: float
    first_seed: int
    case_names: list[str]
    is_writing: bool

    def get_seeds(self, draw_count):
        """Return seeds for `draw_fraction` of `draw_count` draws, and for at least two."""
        seed_count = max(round(draw_count * self.draw_fraction), 2)
        return range(self.first_seed, self.first_seed + seed_count)


def run_study(description, page_name, sections, case_names=()):
    """Run the `sections` that the command line names, or all of them, and print their tables.

    With `--write`, each table replaces the text between `<!-- name -->` and `<!-- end -->` in
    docs/`page_name`, where `name` is the section's key in `sections`. A study with `case_names`
    also takes `--cases`, which limits `Settings.case_names` and cannot be combined with `--write`.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(sections)}")
    parser.add_argument(
        "--data",
        type=Path,
        default=EXAMPLES_DIRECTORY,
        metavar="DIRECTORY",
        help="a directory of real tables, as NAME.csv with the response last",
    )
    parser.add_argument(
        "--fraction", type=float, default=1.0, help="the fraction of the draws to run"
    )
    parser.add_argument(
        "--first-seed", type=int, default=FIRST_REPORTED_SEED, help="the seed of the first draw"
    )
    exclusive = parser.add_mutually_exclusive_group()
    exclusive.add_argument("--write", action="store_true", help=f"update docs/{page_name}")
    if case_names:
        exclusive.add_argument(
            "--cases",
            nargs="+",
            choices=case_names,
            metavar="NAME",
            help="run only these, of: %(choices)s",
        )
    parser.set_defaults(cases=list(case_names))
    arguments = parser.parse_args()
    settings = Settings(
        arguments.data, arguments.fraction, arguments.first_seed, arguments.cases, arguments.write
    )
    _ignore_extrapolation_warnings()
    for name in arguments.sections or sections:
        if not (rows := sections[name](settings)):
            continue
        text = format_markdown(rows)
        print(f"\n## {name}\n\n{text}", flush=True)
        if arguments.write:
            page = DOCS_DIRECTORY / page_name
            block = re.compile(rf"(?<=<!-- {name} -->\n).*?(?=<!-- end -->)", re.DOTALL)
            page.write_text(block.sub(text, page.read_text(), count=1))


def _ignore_extrapolation_warnings():
    warnings.simplefilter("ignore", rankgam.ExtrapolationWarning)


@functools.cache
def _get_process_pool():
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    return ProcessPoolExecutor(
        mp_context=multiprocessing.get_context("spawn"), initializer=_ignore_extrapolation_warnings
    )


def run_trials(trial, seeds, *arguments):
    """Return a frame with one row, `trial(*arguments, seed)`, for each of `seeds`."""
    chunk_size = max(len(seeds) // 16, 1)
    job = functools.partial(trial, *arguments)
    return pd.DataFrame(_get_process_pool().map(job, seeds, chunksize=chunk_size))


def format_percent(fractions):
    """Format the mean of independent `fractions`, NaN excluded, and its Monte Carlo error."""
    fractions = np.asarray(fractions, dtype=float)
    fractions = fractions[~np.isnan(fractions)]
    standard_error = 100 * fractions.std(ddof=1) / len(fractions) ** 0.5
    return f"{100 * fractions.mean():.1f} ± {standard_error:.1f}"


def compute_geometric_mean(values):
    return float(np.exp(np.mean(np.log(list(values)))))


def format_markdown(rows):
    """Format `rows`, which are dicts by heading, as a Markdown table. Absent entries are empty."""
    table = pd.DataFrame(rows).fillna("")
    lines = [table.columns, ["---"] * table.shape[1], *table.to_numpy()]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)
