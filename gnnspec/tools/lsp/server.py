"""LSP handlers, which translate client requests into `Document` queries."""

import asyncio
import re
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types
from pygls import uris
from pygls.lsp.server import LanguageServer

from gnnspec.compiler.frontend.syntax.parser import get_lark_parser
from gnnspec.core.diagnostics import Diagnostic, Label, Source, Span
from gnnspec.errors import GnnspecError
from gnnspec.tools.formatter import format_source
from gnnspec.tools.lsp import completion, hover
from gnnspec.tools.lsp.document import Document

_DEBOUNCE_SECONDS = 0.01
"""Delay before checking a change, so that queued changes are coalesced into one check."""
_FULL_CHECK_DELAY_SECONDS = 0.4
"""Idle time after which the partial check of a deep model is replaced by the full check."""


class Server(LanguageServer):
    def __init__(self) -> None:
        super().__init__("gnnspec", version("gnnspec"), types.TextDocumentSyncKind.Full)
        self.documents: dict[str, Document] = {}
        self.timers: dict[str, asyncio.TimerHandle] = {}

    def get_document(self, uri: str) -> Document:
        if uri not in self.documents:
            # Line endings do not change a position, which is a line and a column.
            text = re.sub(r"\r\n?", "\n", self.workspace.get_text_document(uri).source)
            path = Path(uris.to_fs_path(uri) or "untitled.gnn")
            self.documents[uri] = Document(Source(path, text))
        return self.documents[uri]

    def invalidate_document(self, uri: str) -> None:
        self.documents.pop(uri, None)
        if timer := self.timers.pop(uri, None):
            timer.cancel()

    def schedule_check(self, uri: str) -> None:
        self.invalidate_document(uri)
        self.timers[uri] = asyncio.get_running_loop().call_later(
            _DEBOUNCE_SECONDS, self._publish_diagnostics, uri
        )

    def _publish_diagnostics(self, uri: str) -> None:
        document = self.get_document(uri)
        diagnostics = [
            self._convert_diagnostic(d, document, uri) for d in document.analysis.diagnostics
        ]
        document_version = self.workspace.get_text_document(uri).version
        self.text_document_publish_diagnostics(
            types.PublishDiagnosticsParams(uri, diagnostics, document_version)
        )
        if document.analysis.has_skipped_iterations:
            self.timers[uri] = asyncio.get_running_loop().call_later(
                _FULL_CHECK_DELAY_SECONDS, self._run_full_check, uri
            )

    def _run_full_check(self, uri: str) -> None:
        self.documents[uri] = Document(self.get_document(uri).source, may_skip_iterations=False)
        self._publish_diagnostics(uri)

    def _convert_diagnostic(
        self, diagnostic: Diagnostic, document: Document, uri: str
    ) -> types.Diagnostic:
        labels = [Label(diagnostic.span, diagnostic.label), *diagnostic.related]
        local_span = next((x.span for x in labels if x.span.source is document.source), None)
        lines = [
            diagnostic.message,
            diagnostic.label,
            diagnostic.help and f"help: {diagnostic.help}",
        ]
        if diagnostic.span is not local_span:
            lines[0] = f"in {diagnostic.span.source.path.name}: {diagnostic.message}"
        return types.Diagnostic(
            range=self.make_range(
                local_span or document.find_import_span(diagnostic.span.source.path)
            ),
            message="\n".join(filter(None, lines)),
            severity=types.DiagnosticSeverity.Error,
            code=diagnostic.code,
            source="gnnspec",
            related_information=[
                types.DiagnosticRelatedInformation(
                    self.make_location(x.span, uri), x.text or "here"
                )
                for x in labels
                if x.span is not local_span
            ],
        )

    def resolve_cursor(self, uri: str, position: types.Position) -> tuple[Document, int]:
        document = self.get_document(uri)
        lines = [f"{line}\n" for line in document.source.lines]
        server_position = self.workspace.position_codec.position_from_client_units(lines, position)
        column = min(server_position.character, len(lines[server_position.line]) - 1)
        return document, sum(map(len, lines[: server_position.line])) + column

    def make_range(self, span: Span) -> types.Range:
        def make_position(offset: int) -> types.Position:
            line, column = span.source.get_position(offset)
            line_prefix = span.source.lines[line - 1][: column - 1]
            return types.Position(
                line - 1, self.workspace.position_codec.client_num_units(line_prefix)
            )

        return types.Range(make_position(span.start), make_position(span.end))

    def make_location(self, span: Span, request_uri: str) -> types.Location:
        is_same_file = span.source.path == self.get_document(request_uri).source.path
        uri = request_uri if is_same_file else span.source.path.absolute().as_uri()
        return types.Location(uri, self.make_range(span))


server = Server()


def run_server() -> None:
    get_lark_parser()
    server.start_io()


def _make_markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)


@server.feature(types.TEXT_DOCUMENT_DID_OPEN)
def _handle_open(params: types.DidOpenTextDocumentParams) -> None:
    server.schedule_check(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_CHANGE)
def _handle_change(params: types.DidChangeTextDocumentParams) -> None:
    server.schedule_check(params.text_document.uri)


@server.feature(types.TEXT_DOCUMENT_DID_SAVE)
def _handle_save(params: types.DidSaveTextDocumentParams) -> None:
    # Imports are read from disk, so a save can change the diagnostics of any open spec.
    for uri in list(server.timers):
        server.schedule_check(uri)


@server.feature(types.TEXT_DOCUMENT_DID_CLOSE)
def _handle_close(params: types.DidCloseTextDocumentParams) -> None:
    uri = params.text_document.uri
    server.invalidate_document(uri)
    server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))


@server.feature(types.TEXT_DOCUMENT_HOVER)
def _handle_hover(params: types.HoverParams) -> types.Hover | None:
    document, offset = server.resolve_cursor(params.text_document.uri, params.position)
    word = document.get_word_at(offset)
    symbol = document.get_symbol_index().resolve_symbol(word) if word.text else None
    text = hover.render_hover(word.text, symbol) if symbol else None
    return types.Hover(_make_markdown(text), server.make_range(word)) if text else None


@server.feature(types.TEXT_DOCUMENT_DEFINITION)
def _handle_definition(params: types.DefinitionParams) -> types.Location | None:
    uri = params.text_document.uri
    document, offset = server.resolve_cursor(uri, params.position)
    if path := document.find_module_at(offset):
        return server.make_location(Span(Source(path, ""), 0, 0), uri)
    word = document.get_word_at(offset)
    symbol = document.get_symbol_index().resolve_symbol(word) if word.text else None
    return server.make_location(symbol.defined_at, uri) if symbol and symbol.defined_at else None


@server.feature(types.TEXT_DOCUMENT_COMPLETION, types.CompletionOptions(trigger_characters=["."]))
def _handle_completion(params: types.CompletionParams) -> list[types.CompletionItem]:
    document, offset = server.resolve_cursor(params.text_document.uri, params.position)
    import_range = server.make_range(document.find_import_insertion_span())
    return [
        types.CompletionItem(
            label=suggestion.label,
            kind=types.CompletionItemKind[suggestion.kind],
            detail=suggestion.detail or None,
            documentation=_make_markdown(suggestion.documentation)
            if suggestion.documentation
            else None,
            additional_text_edits=[types.TextEdit(import_range, f"{suggestion.imports}\n")]
            if suggestion.imports
            else None,
        )
        for suggestion in completion.list_suggestions(document, offset)
    ]


@server.feature(types.TEXT_DOCUMENT_SIGNATURE_HELP, types.SignatureHelpOptions(["(", ","]))
def _handle_signature_help(params: types.SignatureHelpParams) -> types.SignatureHelp | None:
    document, offset = server.resolve_cursor(params.text_document.uri, params.position)
    call = completion.find_enclosing_call(document, document.get_symbol_index(offset), offset)
    if call is None:
        return None
    label, parameters = hover.format_call_signature(call.callee) or "", []
    for name in call.parameters:
        match = re.search(rf"(?:\(|, )({name})(?=,|\)| =)", label)
        parameters.append(types.ParameterInformation(match.span(1) if match else name))
    text = _make_markdown(hover.get_documentation(call.callee))
    return types.SignatureHelp(
        [types.SignatureInformation(label, text, parameters)], 0, call.active_parameter
    )


@server.feature(types.TEXT_DOCUMENT_FORMATTING)
def _handle_formatting(params: types.DocumentFormattingParams) -> list[types.TextEdit] | None:
    source = server.get_document(params.text_document.uri).source
    try:
        text = format_source(source)
    except GnnspecError:
        return None
    document_range = server.make_range(Span(source, 0, len(source.text)))
    return [] if text == source.text else [types.TextEdit(document_range, text)]
