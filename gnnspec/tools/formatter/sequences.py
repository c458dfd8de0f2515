"""Lays out sequences of syntax nodes and reinserts the comments between them."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeVar

from gnnspec.compiler.frontend.syntax.comments import find_comments, mask_comments_and_strings
from gnnspec.compiler.frontend.syntax.tree import Syntax
from gnnspec.core.diagnostics import Source
from gnnspec.tools.formatter.layout import (
    LINE,
    SOFT_LINE,
    Block,
    Comment,
    Group,
    IfBreak,
    Indented,
    Layout,
)

Item = TypeVar("Item", bound=Syntax)


class SequencePrinter:
    """Items must be formatted in source order, because comments are consumed from a queue."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.code = mask_comments_and_strings(source.text)
        self._comments = deque(find_comments(source))

    def _starts_line(self, offset: int) -> bool:
        line, column = self.source.get_position(offset)
        return not self.source.lines[line - 1][: column - 1].strip()

    def _follows_blank_line(self, offset: int) -> bool:
        line = self.source.get_position(offset)[0]
        return line > 1 and not self.source.lines[line - 2].strip() and self._starts_line(offset)

    def _has_comment_before(self, offset: int) -> bool:
        return bool(self._comments) and self._comments[0].start < offset

    def take_trailing_comment(self, before: int) -> Layout:
        """Consume the trailing comment of the line just formatted, if any."""
        if self._has_comment_before(before) and not self._starts_line(self._comments[0].start):
            return Comment(f"  {self._comments.popleft().text.rstrip()}")
        return ""

    def take_standalone_comments(self, before: int) -> list[Layout]:
        lines: list[Layout] = []
        while self._has_comment_before(before):
            lines += SOFT_LINE, Comment(self._comments.popleft().text.rstrip())
        return lines

    def find_closing_bracket(self, bracket: str, items: Sequence[Syntax], header_end: int) -> int:
        return self.code.index(bracket, items[-1].span.end if items else header_end)

    def format_lines(
        self,
        items: Sequence[Item],
        format_item: Callable[[Item], Layout],
        end: int,
        needs_blank_line: Callable[[Item, Item], bool] = lambda before, after: False,
        separator: Layout = "",
    ) -> list[Layout]:
        """Break before each item. Preserve single blank lines; add one if `needs_blank_line`."""
        layouts: list[Layout] = []

        def append_line_break(offset: int, force_blank: bool) -> None:
            is_blank = layouts and (force_blank or self._follows_blank_line(offset))
            layouts.extend([SOFT_LINE, LINE] if is_blank else [LINE])

        starts = [*(item.span.start for item in items), end]
        for index, start in enumerate(starts):
            force_blank = 0 < index < len(items) and needs_blank_line(
                items[index - 1], items[index]
            )
            while self._has_comment_before(start):
                comment = self._comments.popleft()
                append_line_break(comment.start, force_blank)
                layouts.append(Comment(comment.text.rstrip()))
                force_blank = False
            if index < len(items):
                append_line_break(start, force_blank)
                layouts.append(format_item(items[index]))
                layouts.append(separator if index + 1 < len(items) else "")
                layouts.append(self.take_trailing_comment(starts[index + 1]))
        return layouts

    def format_braces(
        self,
        items: Sequence[Item],
        format_item: Callable[[Item], Layout],
        header_end: int,
        separator: Layout = "",
    ) -> Layout:
        end = self.find_closing_bracket("}", items, header_end)
        opening = self.take_trailing_comment(items[0].span.start if items else end)
        contents = self.format_lines(items, format_item, end, separator=separator)
        return ["{", opening, Indented(contents), LINE if contents or opening else "", "}"]

    def format_block(
        self, items: Sequence[Item], format_item: Callable[[Item], Layout], header_end: int
    ) -> Layout:
        return Block(self.format_braces(items, format_item, header_end))

    def format_bracketed_list(
        self,
        brackets: str,
        items: Sequence[Item],
        format_item: Callable[[Item], Layout],
        header_end: int,
        comma: str = ",",
    ) -> Layout:
        """Place `items` inline, on the next line, or one per line (forced by a trailing comma)."""
        end = self.find_closing_bracket(brackets[1], items, header_end)
        if not items:
            return brackets
        opening = [
            self.take_trailing_comment(items[0].span.start),
            self.take_standalone_comments(items[0].span.start),
        ]
        contents: list[Layout] = []
        for item, next_item in zip(items, [*items[1:], None], strict=True):
            limit = next_item.span.start if next_item else end
            contents += format_item(item), comma if next_item else IfBreak(broken=comma)
            contents += (
                self.take_trailing_comment(limit),
                self.take_standalone_comments(limit),
                LINE if next_item else "",
            )
        force_break = "," in self.code[items[-1].span.end : end]
        body = Indented([*opening, SOFT_LINE, Group(contents, force_break)])
        return Group([brackets[0], body, SOFT_LINE, brackets[1]])
