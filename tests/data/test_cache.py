"""The cached reader matches the in-memory reader, and source changes invalidate the cache."""

import os

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import csv, parquet

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.data import Categories, DataError, mapped, read_dataset
from gnnspec.data.readers import files
from gnnspec.data.sampling.graph import Graph
from tests.data.sampling.graphs import create_table

pytestmark = pytest.mark.usefixtures("cache_directory", "low_size_thresholds")

SPEC = """graph {
  node v { x: float[3], label: class }
  edge e: v ARROW v { w: float, kind: class[3] }
}
model M {
  m = pass e { message concat(v.x[src] * e.w, embed(e.kind, 2)) aggregate sum }
  output y = linear(m, 2)
}
train { predict v.label from y }"""


class DataDirectory:
    def __init__(self, root, arrow="--", file_format="csv", timed=False):
        self.path, self.kind = root / "data", file_format
        self.path.mkdir()
        (root / "model.gnn").write_text(SPEC.replace("ARROW", arrow))
        self.program = check_file(root / "model.gnn")
        rng = np.random.default_rng(0)
        ids = np.array([f"n{n}" for n in rng.permutation(70)])
        # Small integers come first, so the chunks have different dtypes.
        x = np.concatenate([rng.integers(9, size=(40, 3)), rng.normal(size=(30, 3))])
        self.nodes = {"id": ids, "label": rng.choice(["a", "b"], 70)}
        self.nodes |= (
            {"x": x} if file_format == "parquet" else {f"x_{n}": x[:, n] for n in range(3)}
        )
        src, dst = rng.integers(25, size=(2, 400))
        self.edges = {
            "src": ids[src],
            "dst": ids[dst],
            "w": np.sin(src + dst),
            "kind": src * dst % 3,
        }
        if timed:  # Only the last rows disambiguate the day-first format.
            days = np.sort(rng.integers(1, 15, 400))
            self.edges["time"] = [f"{day:02}/0{1 + day % 3}/2020" for day in days]
        self.write_tables()

    def write_tables(self):
        for name, columns in (("v", self.nodes), ("e", self.edges)):
            write = parquet.write_table if self.kind == "parquet" else csv.write_csv
            write(create_table(**columns), self.path / f"{name}.{self.kind}")

    def load_dataset(self, reader=mapped.read_mapped_dataset, targets=True):
        program = self.program
        return reader(self.path, program.schema, program.interface, program.targets * targets)


def decode_column(column):
    return np.array(column.names)[column.codes] if isinstance(column, Categories) else column


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("arrow", ["--", "->"])
def test_matches_in_memory_reader(arrow, timed, kind, tmp_path):
    directory = DataDirectory(tmp_path, arrow, kind, timed)
    actual, expected = directory.load_dataset(), directory.load_dataset(read_dataset)
    assert not actual.nodes["v"].columns["x"].flags.owndata
    for name in ("x", "label"):
        assert np.array_equal(
            *(decode_column(d.nodes["v"].columns[name]) for d in (actual, expected))
        )

    def summarize_edges(dataset):
        """Return edge values by destination, in input order and reversed, and the keys."""
        edges = dataset.edges["e"]
        order = np.argsort(edges.index[1], kind="stable")
        rows = np.concatenate(
            [
                order,
                edges.original_order,
                order if edges.reverse_edge_index is None else edges.reverse_edge_index[order],
            ]
        )
        arrays = [*edges.index, *map(decode_column, edges.columns.values()), *[edges.time] * timed]
        return [array[rows].tolist() for array in arrays], [
            k.to_pylist() for k in edges.keys.values()
        ]

    assert summarize_edges(actual) == summarize_edges(expected)


def test_cache_hit_opens_no_table(tmp_path, monkeypatch):
    directory = DataDirectory(tmp_path)
    [edges] = (x for x in directory.program.list_nodes() if x.op == "edges")
    first = Graph(directory.load_dataset()).get_adjacency(edges)
    monkeypatch.setattr(files, "read_table", None)
    monkeypatch.setattr("gnnspec.data.sampling.graph.sort_values_by_group", None)
    dataset = directory.load_dataset()
    assert np.array_equal(Graph(dataset).get_adjacency(edges).sources, first.sources)
    assert str(directory.path / "e.csv") in dataset.files


def test_prediction_reuses_training_cache_entries(tmp_path, monkeypatch):
    directory = DataDirectory(tmp_path)
    directory.load_dataset()
    monkeypatch.setattr(mapped, "_iterate_chunks", None)
    assert directory.load_dataset(targets=False).edges["e"].count


def test_detects_change_with_same_size_and_mtime(tmp_path, cache_directory):
    directory = DataDirectory(tmp_path)
    before, path = directory.load_dataset().nodes["v"].columns["x"].sum(), directory.path / "v.csv"
    old = path.stat()
    directory.nodes["x_0"][0] += 1
    directory.write_tables()
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    assert path.stat().st_size == old.st_size
    assert directory.load_dataset().nodes["v"].columns["x"].sum() == pytest.approx(before + 1)
    assert len(list(cache_directory.glob("*/*/"))) == 1


def test_rejects_source_modified_during_read(tmp_path, monkeypatch):
    directory, canonicalize = DataDirectory(tmp_path), mapped.canonicalize_edge_chunks
    monkeypatch.setattr(
        mapped,
        "canonicalize_edge_chunks",
        lambda *a: (canonicalize(*a), directory.write_tables())[0],
    )
    with pytest.raises(DataError, match="changed while it was being read"):
        directory.load_dataset()


@pytest.mark.parametrize("suffix", [b"", bytes(64)], ids=["truncated", "overwritten"])
def test_rebuilds_corrupt_entries(tmp_path, cache_directory, suffix):
    directory = DataDirectory(tmp_path)
    expected = directory.load_dataset().edges["e"].index.copy()
    for path in (*cache_directory.rglob("*.npy"), *cache_directory.rglob("*.arrow")):
        content = path.read_bytes()
        path.unlink()
        path.write_bytes(content[:-64] + suffix)
    assert np.array_equal(directory.load_dataset().edges["e"].index, expected)


def test_evicts_entries_of_deleted_sources(tmp_path, cache_directory):
    directory = DataDirectory(tmp_path)
    directory.load_dataset()
    directory.path = directory.path.rename(tmp_path / "moved")
    directory.load_dataset()
    assert [source_file.read_text() for source_file in cache_directory.glob("*/source.txt")] == [
        str(directory.path)
    ]


@pytest.mark.parametrize(
    ("name", "column", "cell", "message"),
    [
        ("edges", "dst", "nobody", r"e\.csv, row 67, column `dst`: `nobody` is not a node"),
        ("edges", "w", "heavy", r"e\.csv, row 67, column `w`: `heavy` is not a number"),
        ("edges", "w", "7", r"e\.csv, row \d+, column `w`: .* has a reverse edge at row"),
        ("nodes", "x_1", "", r"v\.csv, row 67, column `x_1`: the value is missing"),
    ],
)
def test_reports_error_location_in_later_chunk(
    name, column, cell, message, tmp_path, cache_directory
):
    directory = DataDirectory(tmp_path)
    columns, edges = getattr(directory, name), directory.edges
    for key in edges:  # Row 67 of the file gets exactly one reverse edge and no duplicate.
        edges[key][300] = edges[key][65]
    edges["src"][[65, 300]] = edges["dst"][[300, 65]] = directory.nodes["id"][[50, 60]]
    columns[column] = columns[column].astype("U30")
    columns[column][65] = cell
    directory.write_tables()
    with pytest.raises(DataError, match=message):
        directory.load_dataset()
    assert not list(cache_directory.rglob("*.partial"))


def test_reports_unwritable_cache(tmp_path):
    (tmp_path / "cache").write_text("a file")
    with pytest.raises(DataError, match="set GNNSPEC_CACHE"):
        DataDirectory(tmp_path).load_dataset()


def test_reads_empty_edge_table(tmp_path):
    directory = DataDirectory(tmp_path, file_format="parquet")
    directory.edges = {
        name: pa.array(column).slice(0, 0) for name, column in directory.edges.items()
    }
    directory.write_tables()
    assert directory.load_dataset().edges["e"].index.shape == (2, 0)
