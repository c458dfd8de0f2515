"""Template for generated HTML pages, which load no external resources and run no scripts."""

from html import escape
from pathlib import Path


def render_html_page(title: str, stylesheet_path: Path, body: str) -> str:
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{escape(title)}</title>
<style>{stylesheet_path.read_text(encoding="utf-8")}</style>
</head>
<body>
{body}
</body>
</html>
"""
