"""An LSP test client: pygls's client, connected to a `gnnspec lsp` subprocess over stdio."""

import asyncio
import sys
from collections import defaultdict

from lsprotocol import types
from pygls.lsp.client import LanguageClient

CURSOR = "‸"


class EditorClient:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._client = client = LanguageClient("tests", "1")
        self._published = defaultdict(asyncio.Queue)
        self._versions = {}
        self.server_messages = []

        @client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
        def handle_diagnostics(params):
            self._published[params.uri].put_nowait(params)

        @client.feature(types.WINDOW_SHOW_MESSAGE)
        def handle_message(params):
            self.server_messages.append(params.message)

        self._run_with_timeout(client.start_io(sys.executable, "-m", "gnnspec", "lsp", "--stdio"))
        self.send_request("initialize", types.InitializeParams(types.ClientCapabilities()))
        self._send_notification("initialized", types.InitializedParams())

    def _run_with_timeout(self, awaitable):
        return self._loop.run_until_complete(asyncio.wait_for(awaitable, 60))

    def _send_notification(self, method, params):
        async def send_message():
            getattr(self._client, method)(params)

        self._run_with_timeout(send_message())

    def send_request(self, method, params):
        return self._run_with_timeout(getattr(self._client, f"{method}_async")(params))

    def stop_server(self):
        self.send_request("shutdown", None)
        self._send_notification("exit", None)
        self._run_with_timeout(self._client.stop())
        self._loop.close()

    def set_text(self, uri, text):
        version = self._versions[uri] = self._versions.get(uri, 0) + 1
        if version == 1:
            item = types.TextDocumentItem(uri, "gnn", version, text)
            self._send_notification("text_document_did_open", types.DidOpenTextDocumentParams(item))
        else:
            document = types.VersionedTextDocumentIdentifier(version, uri)
            change = types.TextDocumentContentChangeWholeDocument(text)
            params = types.DidChangeTextDocumentParams(document, [change])
            self._send_notification("text_document_did_change", params)

    def save_document(self, uri):
        params = types.DidSaveTextDocumentParams(types.TextDocumentIdentifier(uri))
        self._send_notification("text_document_did_save", params)

    def close_document(self, uri):
        params = types.DidCloseTextDocumentParams(types.TextDocumentIdentifier(uri))
        self._send_notification("text_document_did_close", params)
        del self._versions[uri]

    def wait_for_diagnostics(self, uri):
        """Return the next diagnostics published for the current version of `uri`."""
        while True:
            published = self._run_with_timeout(self._published[uri].get())
            if published.version == self._versions.get(uri):
                return list(published.diagnostics)

    def request_at_cursor(self, request, uri, text):
        """Set the document to `text` and send `request` at the position of its `CURSOR` marker."""
        self.set_text(uri, text.replace(CURSOR, ""))
        lines = text[: text.index(CURSOR)].split("\n")
        position = types.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)
        params = getattr(types, f"{request.title().replace('_', '')}Params")
        return self.send_request(
            f"text_document_{request}", params(types.TextDocumentIdentifier(uri), position)
        )

    def format_document(self, uri, text):
        self.set_text(uri, text)
        options = types.FormattingOptions(tab_size=8, insert_spaces=False)
        params = types.DocumentFormattingParams(types.TextDocumentIdentifier(uri), options)
        return self.send_request("text_document_formatting", params)
