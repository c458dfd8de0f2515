"""Wraps long lines of emitted code inside their widest bracket pair, or else at operators."""

import re
from itertools import pairwise

_MAX_LINE_LENGTH = 100
_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[()\[\]{},]| [-+*/] """)
_STATEMENT = re.compile(r"\s*(return|\w+(, \w+)* =) ")
_TARGETS = re.compile(r"\s*(\w+(, \w+)+) = ")


def wrap_source(source: str) -> str:
    return "\n".join(
        wrapped_line for line in source.split("\n") for wrapped_line in _wrap_line(line)
    )


def _wrap_line(line: str) -> list[str]:
    if len(line) <= _MAX_LINE_LENGTH:
        return [line]
    depth, groups, separators = 0, list[list[int]](), list[re.Match[str]]()
    for token in _TOKEN.finditer(line):
        if token[0] in "([{":
            depth += 1
            if depth == 1:
                groups.append([])
        if depth == 0:
            separators.append(token)
        if depth == 1 and token[0] in "()[]{},":
            groups[-1].append(token.start())
        if token[0] in ")]}":
            depth = max(0, depth - 1)
    break_offsets = max(groups, key=lambda group: group[-1] - group[0], default=[0, 0])
    indent = " " * (len(line) - len(line.lstrip()))
    if break_offsets[0] >= _MAX_LINE_LENGTH and (targets := _TARGETS.match(line)):
        names = [f"{indent}    {name}," for name in targets[1].split(", ")]
        return [f"{indent}(", *names, *_wrap_line(f"{indent}){line[targets.end(1) :]}")]
    prefer_separators = (
        break_offsets[-1] - break_offsets[0] < 20
        or break_offsets[0] >= _MAX_LINE_LENGTH
        or len(line) - break_offsets[-1] > 30
    )
    if prefer_separators and (lines := _break_at_separators(line, indent, separators)):
        return lines
    if break_offsets[-1] - break_offsets[0] < 20:
        return [line]
    inner_text = line[break_offsets[0] + 1 : break_offsets[-1]]
    if len(indent) + 4 + len(inner_text) <= _MAX_LINE_LENGTH or len(break_offsets) == 2:
        items = [inner_text]
    else:
        chunks = (line[a + 1 : b].strip() for a, b in pairwise(break_offsets))
        items = [f"{chunk}," for chunk in chunks if chunk]
    body = [wrapped_line for item in items for wrapped_line in _wrap_line(f"{indent}    {item}")]
    return [line[: break_offsets[0] + 1], *body, indent + line[break_offsets[-1] :]]


def _break_at_separators(line: str, indent: str, separators: list[re.Match[str]]) -> list[str]:
    """Break at commas or the lowest-precedence operators. Only statements need parentheses."""
    statement_prefix = _STATEMENT.match(line)
    start = statement_prefix.end() if statement_prefix else len(indent)
    for operators in ((",",), (" + ", " - "), (" * ", " / ")):
        break_offsets = [
            separator.start() + 1 for separator in separators if separator[0] in operators
        ]
        if break_offsets := [offset for offset in break_offsets if start < offset < len(line)]:
            body_indent = f"{indent}    " if statement_prefix else indent
            chunks = (line[a:b].strip() for a, b in pairwise([start, *break_offsets, len(line)]))
            body = [
                wrapped_line for chunk in chunks for wrapped_line in _wrap_line(body_indent + chunk)
            ]
            body[-1] += "," * (operators == (",",))
            return [f"{statement_prefix[0]}(", *body, f"{indent})"] if statement_prefix else body
    return []
