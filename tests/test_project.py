"""Project-wide invariants: import layering, startup imports and documentation."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions
from importlib.util import resolve_name
from itertools import chain
from pathlib import Path

import networkx as nx
import pytest

from gnnspec.compiler.frontend.checker import analyze_source
from gnnspec.compiler.frontend.checker.builtins.registry import PREDEFINED
from gnnspec.compiler.frontend.checker.values import Builtin
from gnnspec.compiler.frontend.syntax.parser import read_source

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("errors", "core", "runtime", "compiler", "kernels", "nn", "data", "inference", "api"),
    *("training", "tools", "__main__", "__init__"),
]
"""Each layer may import only the layers listed before it."""


def get_module_name(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def iter_imported_names(path):
    """Yield the dotted name of each import, including function-level and type-only imports."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def find_imported_packages(*paths):
    return {name.split(".")[0] for path in paths for name in iter_imported_names(path)}


@pytest.fixture(scope="module")
def import_graph():
    """A directed graph of gnnspec's modules, with an edge from importer to imported."""
    paths = {get_module_name(path): path for path in ROOT.glob("gnnspec/**/*.py")}
    graph = nx.DiGraph()
    for importer, path in paths.items():
        for name in iter_imported_names(path):
            if (imported := name if name in paths else name.rpartition(".")[0]) in paths:
                graph.add_edge(importer, imported)
    assert graph.has_edge("gnnspec.__main__", "gnnspec.tools.cli")
    return graph


def get_layer_index(module):
    return LAYERS.index(f"{module}.__init__".split(".")[1])


def test_imports_follow_layer_order(import_graph):
    assert not [
        f"{importer} imports {imported}"
        for importer, imported in import_graph.edges
        if get_layer_index(imported) > get_layer_index(importer)
    ]


def test_modules_have_no_import_cycles(import_graph):
    assert not [
        nx.find_cycle(import_graph.subgraph(component))
        for component in nx.strongly_connected_components(import_graph)
        if len(component) > 1
    ]


def normalize_requirement_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


@pytest.mark.parametrize(("directory", "excluded_extra"), [("gnnspec", "dev"), ("tests", None)])
def test_imported_packages_are_declared(directory, excluded_extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    extras = [x for name, x in project["optional-dependencies"].items() if name != excluded_extra]
    declared = set(map(normalize_requirement_name, chain(project["dependencies"], *extras)))
    packages = find_imported_packages(*ROOT.glob(f"{directory}/**/*.py")) - sys.stdlib_module_names
    # torch pins the triton version, so it is not declared separately.
    packages -= {"benchmarks", "examples", "gnnspec", "tests", "triton"}
    distributions = packages_distributions()
    assert not {
        package
        for package in packages
        if declared.isdisjoint(
            map(normalize_requirement_name, distributions.get(package, [package]))
        )
    }


def test_gnnspec_does_not_import_pyg():
    assert "torch_geometric" not in find_imported_packages(*ROOT.glob("gnnspec/**/*.py"))


def test_pyg_importers_use_the_compatibility_module():
    assert [
        get_module_name(path)
        for path in (*ROOT.glob("tests/**/*.py"), *ROOT.glob("benchmarks/*.py"))
        if "torch_geometric" in find_imported_packages(path)
        and not any("pyg_compatibility" in name for name in iter_imported_names(path))
    ] == ["benchmarks.pyg_compatibility"]


@pytest.mark.parametrize("command", [["check"], ["fmt", "--check"]], ids=str)
def test_check_and_fmt_do_not_import_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "gnnspec", *command, "specs/gat.gnn"]
    result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)$", result.stderr, re.MULTILINE))
    assert "lark" in imported
    assert imported.isdisjoint({"torch", "numba", "onnx", "pyarrow"})


PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_docs_have_valid_code_blocks_and_links(tmp_path, page):
    for text in extract_code_blocks(page, "gnn"):
        (tmp_path / "block.gnn").write_text(text, encoding="utf-8")
        assert not analyze_source(read_source(tmp_path / "block.gnn")).diagnostics, text
    for text in extract_code_blocks(page, "python"):
        ast.parse(text)
    for link in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text("utf-8")):
        assert (page.parent / link).exists(), link


def test_language_reference_lists_every_builtin():
    documented = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs/language.md").read_text("utf-8")))
    assert {name for name, x in PREDEFINED.items() if isinstance(x, Builtin)} <= documented


def test_tutorial_runs_verbatim(tmp_path):
    page = ROOT / "docs/tutorial.md"
    for text in (*extract_code_blocks(page, "gnn"), *extract_code_blocks(page, "python")):
        (tmp_path / text.split()[1]).write_text(text, encoding="utf-8")
    _install, *steps = extract_code_blocks(page, "sh")
    result = subprocess.run(
        ["bash", "-ec", "".join(steps)],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.endswith("['design', 'design', 'design']\n")
    for run in ("starter", "run"):
        assert json.loads((tmp_path / run / "metrics.json").read_text())["test"]["accuracy"] > 0.9


def test_training_modules_do_not_import_dynamo_or_triton():
    """Importing Dynamo or Triton takes longer than a small training job."""
    script = "import sys, gnnspec.training.run, gnnspec.inference.export; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "gnnspec.nn" in modules
    assert {"torch._dynamo", "triton"}.isdisjoint(modules)
