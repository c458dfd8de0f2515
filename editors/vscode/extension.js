// Starts `gnnspec lsp`, and restarts it when the `gnnspec.path` setting changes.
const { window, workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

async function startClient() {
  const command = workspace.getConfiguration("gnnspec").get("path");
  const options = { documentSelector: [{ language: "gnn" }] };
  client = new LanguageClient("gnnspec", "gnnspec", { command, args: ["lsp"] }, options);
  try {
    await client.start();
  } catch {
    window.showErrorMessage(`\`${command} lsp\` failed to start. Check the gnnspec.path setting.`);
  }
}

async function stopClient() {
  if (client?.isRunning()) await client.stop();
}

exports.activate = (context) => {
  const restartClient = (change) =>
    change.affectsConfiguration("gnnspec.path") && stopClient().then(startClient);
  context.subscriptions.push(workspace.onDidChangeConfiguration(restartClient));
  return startClient();
};
exports.deactivate = stopClient;
