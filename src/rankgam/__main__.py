"""The entry point of `python -m rankgam`."""

from rankgam.cli import main

raise SystemExit(main())
