"""Entry point for `python -m gnnspec`."""

from gnnspec.tools.cli import main

main()
