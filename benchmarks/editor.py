"""Measures language server latency per keystroke on each model in specs/.

python -m benchmarks.editor
"""

import statistics
import time

from gnnspec.core.filesystem import SPECS_DIRECTORY
from tests.tools.lsp_client import CURSOR, EditorClient

KEYSTROKES = 5


def build_requests(editor: EditorClient, path):
    """Each request edits the document first, so that no response uses a cached analysis."""
    uri, text = path.as_uri(), path.read_text(encoding="utf-8")
    line_offset = text.rindex("\n  output ") + 1
    before, after = text[:line_offset], text[line_offset:]
    text_with_cursor = before + after.replace("output ", f"output {CURSOR}", 1)
    return {
        "diagnostics": lambda suffix: (
            editor.set_text(uri, text + suffix),
            editor.wait_for_diagnostics(uri),
        ),
        "hover": lambda suffix: editor.request_at_cursor("hover", uri, text_with_cursor + suffix),
        "completion, incomplete line": lambda suffix: editor.request_at_cursor(
            "completion", uri, f"{before}  k = relu({CURSOR}\n{after}{suffix}"
        ),
        "formatting": lambda suffix: editor.format_document(uri, text + suffix),
    }


def main():
    editor, medians = EditorClient(), {}
    for path in sorted(SPECS_DIRECTORY.glob("*.gnn")):
        for name, request in build_requests(editor, path).items():
            times = []
            for keystroke in range(KEYSTROKES):
                start_time = time.perf_counter()
                request(f"# {name} {keystroke}\n")
                times.append(1e3 * (time.perf_counter() - start_time))
            medians.setdefault(name, {})[path.name] = statistics.median(times)
        editor.close_document(path.as_uri())
    editor.stop_server()
    print("| Milliseconds | Median spec | Slowest spec |\n|---|---|---|")
    for name, by_spec in medians.items():
        slowest = max(by_spec, key=by_spec.get)
        median = statistics.median(by_spec.values())
        print(f"| {name} | {median:.0f} | {by_spec[slowest]:.0f} ({slowest}) |")


if __name__ == "__main__":
    main()
