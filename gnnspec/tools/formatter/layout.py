"""Lays out nested text within a width, after Wadler's "A prettier printer"."""

from dataclasses import dataclass
from itertools import chain

MAX_LINE_WIDTH = 100
_INDENT = "  "


@dataclass(frozen=True)
class Break:
    """A line break if its group is broken, and otherwise `flat`."""

    flat: str


@dataclass(frozen=True)
class IfBreak:
    """Text that is selected by whether the enclosing `Group` is broken across lines."""

    flat: str = ""
    broken: str = ""


@dataclass(frozen=True)
class Comment:
    """Has zero width when fitting a line, and must be followed by a line break."""

    text: str


@dataclass(frozen=True)
class Indented:
    """Adds one indentation level if its group is broken."""

    inner: "Layout"


@dataclass(frozen=True)
class Block:
    """A layout that is always multi-line, and does not force enclosing groups to break."""

    inner: "Layout"


class Group:
    """Rendered flat if it fits on the line, and otherwise broken at each direct `Break`."""

    def __init__(self, contents: "Layout", broken: bool = False) -> None:
        self.inner = contents
        self.broken: bool = broken or _must_break(contents)


type Layout = str | Break | IfBreak | Comment | Indented | Block | Group | list["Layout"]
LINE, SOFT_LINE = Break(" "), Break("")

# A layout, its indentation depth, and whether its group is broken.
type _StackEntry = tuple[Layout, int, bool]


def _must_break(layout: Layout) -> bool:
    if isinstance(layout, list):
        return any(map(_must_break, layout))
    if isinstance(layout, Indented):
        return _must_break(layout.inner)
    return isinstance(layout, Comment) or (isinstance(layout, Group) and layout.broken)


def render_layout(layout: Layout) -> str:
    lines, line = [], ""
    stack: list[_StackEntry] = [(layout, 0, True)]
    while stack:
        item, depth, is_broken = stack.pop()
        match item:
            case str():
                line += item
            case list():
                stack += ((child, depth, is_broken) for child in reversed(item))
            case Break() if is_broken:
                lines.append(line.rstrip())
                line = _INDENT * depth
            case Break():
                line += item.flat
            case IfBreak():
                line += item.broken if is_broken else item.flat
            case Comment():
                line += item.text
            case Indented():
                stack.append((item.inner, depth + is_broken, is_broken))
            case Block():
                stack.append((item.inner, depth, True))
            case Group():
                should_break = is_broken and (
                    item.broken or not _fits_on_line(item, stack, MAX_LINE_WIDTH - len(line))
                )
                stack.append((item.inner, depth, should_break))
    return "\n".join([*lines, line])


def _fits_on_line(group: Group, following: list[_StackEntry], remaining_width: int) -> bool:
    """Whether `group` and `following`, up to the next line break, fit in `remaining_width`."""
    for start, _, start_broken in chain([(group, 0, False)], reversed(following)):
        stack: list[tuple[Layout, bool]] = [(start, start_broken)]
        while stack:
            item, is_broken = stack.pop()
            match item:
                case str():
                    remaining_width -= len(item)
                case list():
                    stack += ((child, is_broken) for child in reversed(item))
                case Break() if is_broken:
                    return True
                case Break():
                    remaining_width -= len(item.flat)
                case IfBreak():
                    remaining_width -= len(item.broken if is_broken else item.flat)
                case Indented() | Group() | Block():
                    stack.append((item.inner, is_broken or isinstance(item, Block)))
            if remaining_width < 0:
                return False
    return True
