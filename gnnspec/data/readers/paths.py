"""Detects the format of a file or directory, and opens it."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gnnspec.data.dataset import DataError
from gnnspec.data.readers import spreadsheets
from gnnspec.data.readers.benchmark_layouts import open_citations, open_ogb
from gnnspec.data.readers.databases import is_database_file, open_database
from gnnspec.data.readers.files import (
    READERS,
    describe_unsupported_format,
    get_extension,
    get_stem,
    list_visible_files,
    read_table,
)
from gnnspec.data.readers.graph_formats import GRAPH_READERS
from gnnspec.data.readers.json_formats import is_json_table
from gnnspec.data.readers.molecules import MoleculeOptions, list_smiles_columns, open_molecules
from gnnspec.data.readers.neo4j import find_id_space
from gnnspec.data.readers.records import open_text
from gnnspec.data.readers.source import Source
from gnnspec.data.readers.split_tables import merge_split_tables
from gnnspec.data.readers.structures import EXTENSIONS as STRUCTURE_EXTENSIONS
from gnnspec.data.readers.structures import open_structure_files
from gnnspec.data.readers.tu import open_tu
from gnnspec.data.table import Table, format_list, normalize_name

_Opener = Callable[[], Table]
# Extensions of documentation, code, images and models. Any other file may hold data.
_NON_DATA_FILE = re.compile(
    r"(readme|licen[cs]e|copying|citation|changelog|notice|makefile)(\..*)?"
    r"|.*\.(md|rst|pdf|docx?|html?|bib|gnn|py|r|sh|ipynb|toml|ya?ml|cfg|ini|log|lock"
    r"|png|jpe?g|svg|gif|onnx|safetensors)|thumbs\.db",
    re.IGNORECASE,
)


def open_path(path: Path, molecules: MoleculeOptions) -> Source:
    if not path.exists():
        raise DataError(f"{path}: no such file or directory")
    if path.is_dir():
        return _open_directory(path, molecules)
    if get_extension(path) in STRUCTURE_EXTENSIONS:
        return open_structure_files(path, [path], {})
    if path.is_file() and is_database_file(path):
        return open_database(path)
    if _is_graph_file(path):
        return GRAPH_READERS[get_extension(path)](path)
    if get_extension(path) == ".content":
        return open_citations(path, path.with_name(path.name.replace(".content", ".cites")))
    if len(sheets := _list_sheet_openers(path)) > 1:
        return Source(str(path), sheets)
    return open_single_table(read_table(path), molecules)


def open_single_table(table: Table, molecules: MoleculeOptions) -> Source:
    if molecules.smiles_column or (list_smiles_columns(table) and not table.find_column("src")):
        return open_molecules(table, molecules)
    return Source.from_tables(table.file, {"edges": table})


def _open_directory(directory: Path, molecules: MoleculeOptions) -> Source:
    all_files = list_visible_files(directory)
    files = [file for file in all_files if not _NON_DATA_FILE.fullmatch(file.name)]
    stems = {get_stem(file): file for file in files}
    if "num-node-list" in stems or "num-node-dict" in stems:
        return open_ogb(directory, stems)
    if any((directory / "raw").glob("num-node-*")):
        return _open_directory(directory / "raw", molecules)
    for file in files:
        prefix = file.name[: -len("A.txt")]
        if file.name.lower().endswith("_a.txt") and f"{prefix}graph_indicator" in stems:
            pattern = re.escape(prefix) + r"(A|graph_indicator|\w+_(labels|attributes))\.txt"
            others = [f for f in files if not re.fullmatch(pattern, f.name, re.IGNORECASE)]
            reason = f"it is not part of the TU dataset `{prefix[:-1]}`"
            return replace(open_tu(file), unread_files={other.name: reason for other in others})

    structure_files = [file for file in files if get_extension(file) in STRUCTURE_EXTENSIONS]
    if structure_files and not any(
        get_extension(f) in READERS and _defines_graph(f) for f in files
    ):
        names = [file.name for file in files if file not in structure_files]
        reason = "the directory is read as extended XYZ"
        return open_structure_files(directory, structure_files, dict.fromkeys(names, reason))

    graph_files = [file for file in files if _is_graph_file(file) and not _is_metadata(file)]
    graph_files += [file for file in files if get_extension(file) == ".content"]
    table_files = [f for f in files if get_extension(f) in READERS and not _is_graph_file(f)]
    unread_files = _list_table_subdirectories(directory) | {
        file.name: "it is a separate graph file; pass its path to read it"
        if file in graph_files
        else "it is not an array of objects"
        if get_extension(file) == ".json"
        else describe_unsupported_format(file)
        for file in files
        if file not in table_files
    }
    if len(graph_files) == 1 and not any(map(_defines_graph, table_files)):
        # Tables in the directory of a graph file add columns to its nodes.
        graph = open_path(graph_files[0], molecules)
        del unread_files[graph_files[0].name]
        side_tables = _list_openers([f for f in table_files if get_extension(f) != ".cites"])
        return replace(graph, openers={**side_tables, **graph.openers}, unread_files=unread_files)

    source = Source(str(directory), _list_openers(table_files), unread_files=unread_files)
    if not source.openers:
        contents = "".join(f"\n`{name}`: {reason}" for name, reason in unread_files.items())
        file_summary = (
            f"; it contains {format_list(f.name for f in all_files)}" if all_files else ""
        )
        raise DataError(f"{directory}: the directory has no table{contents or file_summary}")
    source = merge_split_tables(source)
    if len(source.openers) == 1:
        table = source[next(iter(source.openers))]
        if molecules.smiles_column or list_smiles_columns(table):
            return open_single_table(table, molecules)
        if table.find_endpoint_columns():
            return replace(open_single_table(table, molecules), unread_files=unread_files)
    return source


def _is_graph_file(path: Path) -> bool:
    extension = get_extension(path)
    return extension in GRAPH_READERS and not (extension == ".json" and is_json_table(path))


def _is_metadata(path: Path) -> bool:
    """Whether `path` is a JSON document without a `nodes` array."""
    if get_extension(path) != ".json":
        return False
    with open_text(path) as file:
        return not re.search(r'"(nodes|links|edges)"\s*:\s*\[\s*\{', file.read(1 << 20))


def _defines_graph(path: Path) -> bool:
    """Whether the table file at `path` defines nodes or edges."""
    if normalize_name(get_stem(path)) in ("nodes", "edges"):
        return True
    with suppress(DataError):
        is_text = get_extension(path) in (".txt", ".cites")
        return not is_text and read_table(path).find_endpoint_columns() is not None
    return False


def _list_table_subdirectories(directory: Path) -> dict[str, str]:
    return {
        f"{path.name}/": "it is a subdirectory; move each table to one file in the parent directory"
        for path in sorted(directory.iterdir())
        if path.is_dir() and path.name[0] != "." and not (path / "run.json").exists()
        if any(get_extension(file) in READERS for file in path.glob("*"))
    }


def _list_sheet_openers(path: Path) -> dict[str, _Opener]:
    sheets = (
        spreadsheets.list_sheets(path) if get_extension(path) in spreadsheets.EXTENSIONS else ()
    )
    return {sheet: partial(spreadsheets.read_sheet, path, sheet) for sheet in sheets}


def _list_openers(files: list[Path]) -> dict[str, _Opener]:
    """Name each table after its file, its sheet in a workbook with several, or its Neo4j type."""
    candidates: dict[str, dict[str, _Opener]] = defaultdict(dict)
    for path in files:
        openers: dict[str, _Opener] = {get_stem(path): partial(read_table, path)}
        # An unreadable file is reported when its table is opened.
        with suppress(DataError, OSError, UnicodeDecodeError):
            if len(sheets := _list_sheet_openers(path)) > 1:
                openers = sheets
            elif get_extension(path) in (".csv", ".tsv"):
                with open_text(path) as file:
                    if id_space := find_id_space(file.readline()):
                        openers = {id_space: partial(read_table, path)}
        for name, opener in openers.items():
            candidates[name][path.name] = opener
    return {
        name: partial(_open_unique_table, files[0].parent, file_openers)
        for name, file_openers in candidates.items()
    }


def _open_unique_table(directory: Path, openers: Mapping[str, _Opener]) -> Table:
    if len(openers) > 1:
        raise DataError(
            f"{directory}: {format_list(openers)} share a table name\nhelp: keep only one file"
        )
    return next(iter(openers.values()))()
