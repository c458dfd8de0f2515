// Tokenizes standard input with VS Code's TextMate engine. Usage: scopes.mjs EXTENSION_DIRECTORY
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";

const extensionDirectory = process.argv[2];
const require = createRequire(join(extensionDirectory, "any.js"));
const [textmate, oniguruma] = [require("vscode-textmate"), require("vscode-oniguruma")];
await oniguruma.loadWASM(readFileSync(require.resolve("vscode-oniguruma/release/onig.wasm")));

const [{ scopeName, path }] = require("./package.json").contributes.grammars;
const registry = new textmate.Registry({ onigLib: oniguruma, loadGrammar: () => require(`./${path}`) });
const grammar = await registry.loadGrammar(scopeName);
const tokens = readFileSync(0, "utf8").split("\n").flatMap((line) =>
  grammar.tokenizeLine(line, textmate.INITIAL).tokens.map(({ startIndex, endIndex, scopes }) => [
    scopes.at(-1),
    line.slice(startIndex, endIndex),
  ]),
);
console.log(JSON.stringify(tokens));
