"""The cache of large tables stores and applies the same decisions as the direct reader."""

import pytest

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.data import DataError, mapped, read_dataset
from gnnspec.runtime.binding import Binding

NODES = "id,a,b,born\n0,1,2,01/02/1950\n1,3,4,13/02/1950\n"


@pytest.fixture
def read_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("GNNSPEC_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(mapped, "LARGE_BYTES", 0)

    def read_data(data, column, binding=None, reader=mapped.read_mapped_dataset):
        attributes = [f'x: float from "{column}"', "born: float"][:: 1 if column == "a" else -1]
        (spec := tmp_path / "model.gnn").write_text(
            f"graph {{ node n {{ {', '.join(attributes)} }} }}\n"
            "model M { output y = n.x + n.born }"
        )
        program = check_file(spec)
        return reader(data, program.schema, program.interface, binding=binding)

    return read_data


def test_specs_share_cache_entries_but_not_bindings(read_nodes, data_directory_factory):
    data = data_directory_factory(nodes_csv=NODES)
    for column, expected in (("a", [[1], [3]]), ("b", [[2], [4]]), ("a", [[1], [3]])):
        dataset = read_nodes(data, column)
        assert dataset.get_column("n.x").tolist() == expected
        assert dataset.binding == read_nodes(data, column, reader=read_dataset).binding


def test_inference_applies_stored_binding(read_nodes, data_directory_factory, tmp_path):
    data = data_directory_factory(nodes_csv=NODES)
    trained = read_nodes(data, "a")
    entries = set(tmp_path.rglob("item.json"))
    read_nodes(data, "a", Binding(trained.binding.copy_decisions()))
    assert set(tmp_path.rglob("item.json")) == entries
    ambiguous = data_directory_factory(nodes_csv=NODES.partition("1,3")[0])
    dataset = read_nodes(ambiguous, "a", Binding(trained.binding.copy_decisions()))
    assert dataset.get_column("n.born")[0] == trained.get_column("n.born")[0]
    with pytest.raises(DataError, match="could be day-first"):
        read_nodes(ambiguous, "a")
