"""The grammar's keywords, for editor support. All are contextual, so also valid as identifiers."""

import re

from gnnspec.core.filesystem import GRAMMAR_PATH

KEYWORDS: tuple[str, ...] = tuple(
    re.findall(r'^\w+\.2: ["/]([a-z]+)', GRAMMAR_PATH.read_text(encoding="utf-8"), re.MULTILINE)
)
