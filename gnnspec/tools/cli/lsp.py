"""The `lsp` command."""

from importlib.util import find_spec
from typing import Annotated

import typer

from gnnspec.errors import GnnspecError


def lsp(
    stdio: Annotated[bool, typer.Option("--stdio", hidden=True)] = True,
) -> None:
    """Run the language server over standard input and output."""
    # Many editors pass --stdio, which is the only transport.
    if find_spec("pygls") is None:
        raise GnnspecError("the language server requires pygls\nhelp: pip install 'pygls>=2'")
    from gnnspec.tools.lsp.server import run_server

    run_server()
