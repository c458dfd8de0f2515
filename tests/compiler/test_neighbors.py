"""`radius`, `nearest` and `displacement` against ASE and exhaustive search."""

from itertools import product

import numpy as np
import pytest
import torch

from gnnspec.errors import InputError
from tests.support.backends import compile_text, make_runner

BACKENDS = ("library", "onnx-cpu")


def compile_search(directory, edges, size=3):
    return compile_text(
        directory,
        f"""
        graph {{
          node v {{ x: float[{size}], row: float }}
          global {{ cell: float[{size}, {size}] }}
        }}
        model M {{
          e = {edges}
          output edges = concat(v.row[e.dst], v.row[e.src], displacement(e))
        }}
        """,
    )


@pytest.fixture(scope="module")
def get_search(tmp_path_factory):
    """Returns a function from positions, graph ids and cells to rows `[dst, src, displacement]`."""
    runners = {}

    def get_runner(edges, backend, size=3):
        if (key := (edges, backend, size)) not in runners:
            directory = tmp_path_factory.mktemp("search")
            model = compile_search(directory, edges, size)
            names = {input_spec.name for input_spec in model.interface.inputs}
            runners[key] = names, make_runner(model, backend, directory)
        names, run = runners[key]

        def search(x, graph=None, cell=None):
            graph = np.zeros(len(x), np.int64) if graph is None else graph
            feed = {
                "v.x": np.float32(x),
                "v.row": np.arange(len(x), dtype=np.float32)[:, None],
                "v.batch": graph,
                "global.cell": np.float32(cell if cell is not None else 0),
                "global.count": np.array(graph.max(initial=0) + 1 if cell is None else len(cell)),
            }
            return run({name: feed[name] for name in names & feed.keys()})["edges"]

        return search

    return get_runner


def find_neighbors_brute_force(x, graph, cutoff, cells, max_cell_shift):
    x, rows = np.float32(x).astype(np.float64), []
    for number, cell in enumerate(np.float32(cells).astype(np.float64)):
        members = np.flatnonzero(graph == number)
        ranges = [range(-max_cell_shift, max_cell_shift + 1) if row.any() else [0] for row in cell]
        for shift in product(*ranges):
            vectors = x[members, None] - x[members] - np.array(shift) @ cell
            for i, j in zip(*np.nonzero((vectors**2).sum(2) < cutoff**2), strict=True):
                if i != j or any(shift):
                    rows.append([members[i], members[j], *shift, *vectors[i, j]])
    size = x.shape[1]
    rows = np.array(sorted(rows)).reshape(-1, 2 + 2 * size)
    return np.delete(rows, range(2, 2 + size), axis=1)


@pytest.mark.parametrize("backend", BACKENDS)
def test_radius_matches_ase_on_silicon(get_search, shared_data, backend):
    from ase.io import read
    from ase.neighborlist import neighbor_list

    frames = read(shared_data / "silicon" / "test.xyz", "::2")
    expected, start = [], 0
    for atoms in frames:
        atoms.positions, atoms.cell = np.float32(atoms.positions), np.float32(atoms.cell[:])
        dst, src, shift, vectors = neighbor_list("ijSD", atoms, 5.0)
        rows = np.column_stack([dst + start, src + start, -vectors])
        expected.append(rows[np.lexsort([*shift.T[::-1], src, dst])])
        start += len(atoms)
    actual = get_search("radius(v.x, 5, global.cell)", backend)(
        np.concatenate([atoms.positions for atoms in frames]),
        np.repeat(np.arange(len(frames)), [len(atoms) for atoms in frames]),
        np.stack([atoms.cell.array for atoms in frames]),
    )
    np.testing.assert_allclose(actual, np.concatenate(expected), rtol=0, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("size", [2, 3])
def test_periodic_radius_on_small_skewed_and_open_cells(get_search, backend, size):
    rng = np.random.default_rng(0)
    cells = np.eye(size) * rng.uniform(1, 3, (7, 1, size)) + rng.uniform(-0.4, 0.4, (7, size, size))
    cells[0] = np.eye(size) * 0.9
    cells[1, 0] = cells[2, 1:] = cells[3] = 0
    graph = rng.integers(0, 6, 30)
    x = rng.uniform(-1.5, 1.5, (30, size))
    actual = get_search("radius(v.x, 2, global.cell)", backend, size)(x, graph, cells)
    np.testing.assert_allclose(actual, find_neighbors_brute_force(x, graph, 2, cells, 7), atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("count", "size"), [(0, 3), (20, 3), (400, 3), (200, 1), (200, 5)])
def test_radius_on_a_grid_excludes_the_cutoff(get_search, backend, count, size):
    rng = np.random.default_rng(1)
    x, graph = rng.integers(-3, 3, (count, size)) * 1.0, rng.integers(0, 2, count)
    x[:3] += 1e9  # Distant outliers must not increase memory usage.
    expected = find_neighbors_brute_force(x, graph, 2, np.zeros((2, size, size)), 0)
    np.testing.assert_array_equal(get_search("radius(v.x, 2)", backend, size)(x, graph), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("count", "size"), [(0, 3), (8, 3), (700, 3), (700, 8)])
def test_nearest_breaks_ties_by_row(get_search, backend, count, size):
    rng = np.random.default_rng(2)
    x, graph = rng.integers(0, 5, (count, size)) * 1.0, rng.integers(0, 3, count)
    expected = []
    for i in range(count):
        others = np.flatnonzero((graph == graph[i]) & (np.arange(count) != i))
        order = np.argsort(((x[others] - x[i]) ** 2).sum(1), kind="stable")
        expected += [[i, j, *(x[i] - x[j])] for j in others[order[:4]]]
    actual = get_search("nearest(v.x, 4)", backend, size)(x, graph)
    np.testing.assert_array_equal(actual, np.reshape(expected, (-1, 2 + size)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("position", "cell", "message"),
    [
        (np.nan, np.eye(3), "finite"),
        (0, np.ones((3, 3)), "linearly independent"),
        (0, np.eye(3) * 1e-4, "may span"),
        (0, np.eye(3) * 0.02, "would test more than"),
    ],
)
def test_radius_rejects_invalid_geometry(get_search, backend, position, cell, message):
    search = get_search("radius(v.x, 2, global.cell)", backend)
    with pytest.raises(InputError, match=message):
        search(np.full((100, 3), position), None, cell[None])


def test_displacement_supports_derived_edge_sets(get_search):
    x, cell = np.array([[0.1, 0, 0], [2.6, 0, 0], [1.0, 0, 0]]), np.eye(3)[None] * 3
    near = "radius(v.x, 1, global.cell)"
    edges = f"self_loops(reverse(select({near}, displacement({near})[0] > 0)))"
    expected = [[1, 0, -0.5], [0, 2, -0.9], [0, 0, 0], [1, 1, 0], [2, 2, 0]]
    actual = get_search(edges, "library")(x, None, cell)
    np.testing.assert_allclose(actual[:, :3], expected, atol=1e-6)


def test_neighbor_search_is_cached_for_unchanged_positions(tmp_path, monkeypatch):
    from gnnspec.nn import neighbors

    calls, build_edges = [], neighbors.NeighborEdges
    monkeypatch.setattr(neighbors, "NeighborEdges", lambda *a: calls.append(a) or build_edges(*a))
    model = compile_search(tmp_path, "radius(v.x, 2)")
    structure = {"v.batch": torch.zeros(3).long(), "global.count": 1}
    feed = model.prepare({"v.x": torch.eye(3), "v.row": torch.zeros(3, 1), **structure})
    assert len(model(feed)["edges"]) == len(model(feed)["edges"]) == 6
    assert len(calls) == 1
    feed["v.x"].numpy()[0] += 9
    assert len(model(feed)["edges"]) == 2
