"""The command-line interface. Results go to standard output, and messages to standard error."""

import io
import os
import sys
import warnings
from collections.abc import Sequence

from rankgam.cli.arguments import build_parser
from rankgam.errors import InputError

EXIT_BAD_INPUT = 2  # as in argparse
EXIT_INTERRUPTED = 130  # 128 + SIGINT, as shells report it
EXIT_BROKEN_PIPE = 141  # 128 + SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line `arguments`, by default `sys.argv[1:]`, and return the exit status."""
    args = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        # Imported after parsing, so that --help does not wait for pandas to load.
        from rankgam.cli import commands

        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: commands.print_message(str(message))
            commands.COMMAND_HANDLERS[args.command](args)
        sys.stdout.flush()
    except InputError as error:
        print(f"rankgam: error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    except KeyboardInterrupt:
        print("rankgam: interrupted", file=sys.stderr)
        return EXIT_INTERRUPTED
    except OSError as error:
        # Python flushes standard output once more on exit, which must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return EXIT_BROKEN_PIPE
        print(f"rankgam: error: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    return 0
