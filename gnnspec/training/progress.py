"""Progress on stderr: one line updated in place on a TTY, and rate-limited lines otherwise."""

import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

from gnnspec.core.settings import Settings
from gnnspec.inference.records import Epoch


class Progress:
    def __init__(self, *, quiet: bool = False, silent: bool = False) -> None:
        self._quiet, self._silent = quiet or silent, silent
        self._is_tty = sys.stderr.isatty()
        self._next_update_time = 0.0
        self._line_width = 0
        self._printed_lines: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._clear_line()

    def _clear_line(self) -> None:
        if self._line_width:
            _print_stderr(" " * self._line_width, end="\r")
            self._line_width = 0

    def print_note(self, text: str) -> None:
        """Print `text` once, even if `quiet` is set: notes report how the data was handled."""
        self.print_warning(f"note: {text}")

    def print_warning(self, text: str) -> None:
        if not self._silent:
            self._print_unique_line(text)

    def print_unique_note(self, text: str) -> None:
        if not self._quiet:
            self._print_unique_line(text)

    def _print_unique_line(self, text: str) -> None:
        if text not in self._printed_lines:
            self._printed_lines.add(text)
            self._clear_line()
            _print_stderr(text)

    def report_epoch(self, epochs: Sequence[Epoch], settings: Settings, metric: str) -> None:
        if self._should_update():
            line = f"epoch {len(epochs)}/{settings.epochs}  loss {epochs[-1].loss:.4f}"
            recent_metrics = (
                e.val for e in epochs[: -settings.validate_every - 1 : -1] if metric in e.val
            )
            if val := next(recent_metrics, None):
                line += f"  val loss {val.get('loss', float('inf')):.4f}"
                line += f"  val {metric} {val[metric]:.4f}"
            self._print_line(line)

    def report_status(self, line: str) -> None:
        if self._should_update():
            self._print_line(line)

    def _should_update(self) -> bool:
        return not self._quiet and time.monotonic() >= self._next_update_time

    def _print_line(self, line: str) -> None:
        self._next_update_time = time.monotonic() + (0.1 if self._is_tty else 5)
        if self._is_tty:
            self._line_width = shutil.get_terminal_size().columns - 1
            line = line[: self._line_width].ljust(self._line_width)
        _print_stderr(line, end="\r" if self._is_tty else "\n")


def _print_stderr(text: str, end: str = "\n") -> None:
    """Print `text` to stderr. A closed pipe or terminal must not abort training."""
    with suppress(OSError):
        print(text, end=end, file=sys.stderr, flush=True)
