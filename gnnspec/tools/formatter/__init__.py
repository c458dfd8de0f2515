"""The canonical formatter for specs."""

from gnnspec.tools.formatter.formatter import format_source

__all__ = ["format_source"]
