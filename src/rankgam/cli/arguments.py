"""The argument parser of the command, with its help."""

import argparse

from rankgam import __version__
from rankgam.options import OPTION_SPECS

COMMAND_EXAMPLES = {
    "fit": """\
  rankgam fit cars.csv --response mpg
  rankgam fit cars.csv --response mpg --save model.json --report report.html
  rankgam fit wages.xlsx --response "log(wage) ~ . + s(age) - race" --json
  rankgam fit visits.csv --response score --cluster patient --force dose
""",
    "predict": """\
  rankgam predict model.json new.csv --interval 0.9 --keep id --output predictions.csv
""",
    "export": """\
  rankgam export model.json --format sql
""",
    "summary": """\
  rankgam summary model.json
""",
}
TABLE_HELP = "CSV, TSV, Parquet (a file or a directory), Excel, Stata or SPSS; - is standard input"


def build_parser() -> argparse.ArgumentParser:
    """Return the parser of all subcommands. It stores the subcommand's name as `command`."""
    parser = argparse.ArgumentParser(
        prog="rankgam",
        description="Label each column's effect as zero, linear or nonlinear, and predict.",
        epilog="examples:\n" + "".join(COMMAND_EXAMPLES.values()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"rankgam {__version__}")
    subparsers = parser.add_subparsers(dest="command", required=True)
    for name, description, add_arguments in (
        ("fit", "fit a model to a table, and print its summary", _add_fit_arguments),
        ("predict", "predict new rows from a saved model, as CSV", _add_predict_arguments),
        (
            "export",
            "write a saved model as a formula, as SQL or for a spreadsheet",
            _add_export_arguments,
        ),
        ("summary", "print the summary of a saved model", _add_summary_arguments),
    ):
        subparser = subparsers.add_parser(
            name,
            help=description,
            description=description,
            epilog="examples:\n" + COMMAND_EXAMPLES[name],
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        add_arguments(subparser)
    return parser


def _add_fit_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("table", metavar="TABLE", help=TABLE_HELP)
    parser.add_argument(
        "-r", "--response", required=True, metavar="COL", help="a column, or a formula"
    )
    _add_display_arguments(parser)
    parser.add_argument("--save", metavar="MODEL", help="write the model to this JSON file")
    group = parser.add_argument_group("options (lists are separated by spaces or commas)")
    for name, spec in OPTION_SPECS.items():
        settings = dict(spec.flag_settings)
        if spec.choices:
            settings["choices"] = spec.choices
        if spec.type == "bool":
            settings["action"] = argparse.BooleanOptionalAction
        default = "" if spec.default is None else f" The default is {spec.default}."
        group.add_argument(format_flag(name), help=spec.help + default, **settings)
    group.add_argument(
        "--no-interactions",
        dest="interactions",
        action="store_const",
        const=["false"],
        help="fit an additive model",
    )
    group.add_argument(
        "--scheduler", metavar="ADDRESS", help="fit Parquet files on this Dask cluster"
    )
    _add_reader_arguments(parser)


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_argument(parser)
    parser.add_argument("table", metavar="TABLE", help=TABLE_HELP)
    parser.add_argument(
        "--interval",
        type=float,
        metavar="LEVEL",
        help="add a prediction interval at this level, such as 0.9",
    )
    parser.add_argument(
        "--quantiles",
        nargs="+",
        action="extend",
        metavar="Q",
        help="add these quantiles, such as 0.1,0.9",
    )
    parser.add_argument(
        "--center", choices=("median", "mean"), default="median", help="default: median"
    )
    parser.add_argument(
        "--unseen",
        choices=OPTION_SPECS["unseen"].choices,
        help="how to treat an unseen factor level; default: as in the fit",
    )
    parser.add_argument(
        "--keep",
        nargs="+",
        action="extend",
        default=[],
        metavar="COL",
        help="copy these columns, such as an id",
    )
    _add_output_argument(parser)
    _add_reader_arguments(parser)


def _add_export_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_argument(parser)
    parser.add_argument(
        "--format", choices=("text", "sql", "spreadsheet"), default="text", help="default: text"
    )
    _add_output_argument(parser)


def _add_summary_arguments(parser: argparse.ArgumentParser) -> None:
    _add_model_argument(parser)
    _add_display_arguments(parser)


def _add_model_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a file written by fit --save")


def _add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o", "--output", metavar="FILE", help="write here instead of to standard output"
    )


def _add_display_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object instead of text")
    parser.add_argument("--report", metavar="HTML", help="write a self-contained page to this file")


def _add_reader_arguments(parser: argparse.ArgumentParser) -> None:
    """Add a flag for each field of `ReadOptions`."""
    group = parser.add_argument_group("reading the table (detected from the file unless given)")
    group.add_argument(
        "--separator", metavar="CHAR", help="the field separator: a character, or tab or space"
    )
    group.add_argument("--decimal", metavar="CHAR", help="the decimal mark: . or ,")
    group.add_argument(
        "--header-row", type=int, metavar="N", help="the line with the column names, from 1"
    )
    group.add_argument(
        "--date-order", choices=("dmy", "mdy", "ymd"), help="for dates such as 01/02/03"
    )
    group.add_argument("--sheet", help="a workbook's sheet: its name, or its number from 1")


def format_flag(option: str) -> str:
    """Return the flag of `option`, such as --n-knots for n_knots."""
    return f"--{option.replace('_', '-')}"
