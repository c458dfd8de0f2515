"""`gnnspec init` generates a spec that matches the data and trains successfully."""

import csv
import json

import networkx as nx
import numpy as np
import pyarrow as pa
import pytest

import gnnspec
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.data import DataError, read_dataset
from gnnspec.inference.predict import Predictions
from gnnspec.tools.cli import run_cli
from gnnspec.tools.scaffold import generate_spec

ROW_COUNT = 60
RING_EDGES = {"src": range(ROW_COUNT), "dst": [(n + 1) % ROW_COUNT for n in range(ROW_COUNT)]}
NOISE = np.random.default_rng(0).normal(size=(ROW_COUNT, 12))
LABELS = np.random.default_rng(1).integers(0, 3, ROW_COUNT)


@pytest.fixture
def spec_generator(tmp_path):
    """Generates a spec, verifies that the data loads, and returns the program and the notes."""

    def generate_and_check(data, *predict):
        scaffold = generate_spec(data, predict)
        (tmp_path / "draft.gnn").write_text(scaffold.text, encoding="utf-8")
        program = check_file(tmp_path / "draft.gnn")
        read_dataset(data, program.schema, program.interface, program.targets)
        return program, "\n".join(scaffold.notes)

    return generate_and_check


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit:
        run_cli([str(argument) for argument in arguments])
    return exit.value.code


def make_ring_graph(**columns):
    return {"nodes": {"id": range(ROW_COUNT), **columns}, "edges": RING_EDGES}


def get_input_columns(program):
    inputs = {input_spec.name for input_spec in program.interface.inputs}
    column_groups = (
        a.columns for tensor, a in program.schema.attributes.items() if tensor in inputs
    )
    return {column for columns in column_groups for column in columns} - {"id"}


def has_id_embeddings(program):
    return any(input_spec.name.endswith(".id") for input_spec in program.interface.inputs)


def test_reports_excluded_columns_with_reasons(spec_generator):
    reasons = {
        "person": ([f"name {n}" for n in range(ROW_COUNT)], "identifiers"),
        "row": (range(1, ROW_COUNT + 1), "row numbers"),
        "planet": (["Earth"] * ROW_COUNT, "constant"),
        "blank": ([None] * ROW_COUNT, "empty"),
        "account_id": (LABELS * 0 + np.arange(ROW_COUNT) // 2, "ids"),
        "born": ([f"2020-01-{n % 28 + 1:02}" for n in range(ROW_COUNT)], "dates"),
        "spelled": ([["x", "z", "y"][label] for label in LABELS], "a copy of `label`"),
        "other": (["train", "test"] * (ROW_COUNT // 2), "a split"),
        "dirty": ([*map(str, NOISE[1:, 1]), "oops"], "position 59, column `dirty`"),
    }
    included_columns = {"Height (m)": NOISE[:, 0], "colour": ["red", "blue"] * (ROW_COUNT // 2)}
    program, notes = spec_generator(
        make_ring_graph(
            label=LABELS,
            split=["train"] * ROW_COUNT,
            **included_columns,
            **{n: v for n, (v, _) in reasons.items()},
        )
    )
    assert get_input_columns(program) == set(included_columns)
    for name, (_, reason) in reasons.items():
        assert f"`{name}` ({reason}" in notes


@pytest.mark.parametrize(
    ("values", "kind", "shape"),
    [
        (LABELS, "class", ()),
        (LABELS == 1, "class", ()),
        ([["a", "b", None][label] for label in LABELS], "class", ()),
        (np.eye(3)[LABELS], "class", ()),
        (NOISE[:, 0], "float", (1,)),
        ((NOISE[:, 0] * 1000).round(), "float", (1,)),
        (NOISE[:, :2], "float", (2,)),
        (NOISE[:, :4] > 0, "bool", (4,)),
    ],
)
def test_infers_target_type_from_values(spec_generator, values, kind, shape):
    (target,) = spec_generator(make_ring_graph(x=NOISE[:, 5], y=values), "y")[0].targets
    assert (target.attribute.kind, target.attribute.shape) == (kind, shape)


def test_groups_binary_targets_and_numbered_columns(spec_generator):
    wide = {f"f{n}": NOISE[:, n] for n in range(3, 12)}
    data = make_ring_graph(a=NOISE[:, 0] > 0, b=NOISE[:, 1] > 0, c=NOISE[:, 2], **wide)
    program, _ = spec_generator(data, "a", "b", "c")
    assert [target.attribute.columns for target in program.targets] == [("a", "b"), ("c",)]
    assert program.schema.attributes["nodes.f"].shape == (9,)


@pytest.mark.parametrize(
    "name", ["count", "h", "class", "2 θ", 'a"b\\c', "x\n}\nmodel", "size", "from", "名前", "%"]
)
def test_sanitizes_table_and_column_names(spec_generator, name):
    columns = {
        "id": range(ROW_COUNT),
        name: NOISE[:, 0],
        "label": LABELS,
        f"{name} too": [1] * ROW_COUNT,
    }
    program, _ = spec_generator({"sum": columns, f"{name}": RING_EDGES})
    assert get_input_columns(program) <= {name} and len(program.schema.edges) == 1


@pytest.mark.parametrize(
    ("edges", "undirected"),
    [
        ({"src": [0, 1], "dst": [1, 2]}, True),
        ({"src": [0, 1, 2], "dst": [1, 0, 2], "weight": [1, 1, 2]}, True),
        ({"src": [0, 1, 2], "dst": [1, 0, 2], "weight": [1, 3, 2]}, False),
        ({"src": [0, 1, 1], "dst": [1, 0, 2]}, False),
    ],
)
def test_infers_edge_direction(spec_generator, edges, undirected):
    program, _ = spec_generator(make_ring_graph(x=NOISE[:, 0], label=LABELS) | {"edges": edges})
    assert program.schema.edges[0].undirected == undirected


def test_infers_endpoints_by_name_or_id(spec_generator):
    ids = {"id": range(ROW_COUNT)}
    data = {
        "user": ids | {"label": LABELS},
        "item": ids,
        "shop": {"id": range(5)},
        "user_likes_item": RING_EDGES,
        "sells": {"src": [0, 1, 2, 3, 4], "dst": [10, 20, 30, 40, 50]},
        "visits": {"shop_id": [1, 2], "user_id": [1, 1]},
    }
    program, notes = spec_generator(data)
    endpoints = {edges.name: (edges.source, edges.target) for edges in program.schema.edges}
    assert endpoints["user_likes_item"] == ("user", "item") and endpoints["visits"] == (
        "user",
        "shop",
    )
    assert endpoints["sells"][0] == "shop" and "sells: its ids match several node sets" in notes


def test_infers_node_sets_from_single_ratings_table(spec_generator, data_directory_factory):
    rows = "".join(f"{n % 7},{n % 11},{LABELS[n] + 1}\n" for n in range(ROW_COUNT))
    program, _ = spec_generator(
        data_directory_factory(r_csv="userId,movieId,rating\n" + rows) / "r.csv", "rating"
    )
    assert [nodes.name for nodes in program.schema.nodes] == ["user", "movie"]
    assert program.targets[0].attribute.kind == "float"


@pytest.mark.parametrize(
    ("target_name", "message"),
    [
        ("lable", "did you mean `label`"),
        ("id", "several tables|ids cannot be predicted"),
        ("same", "only one value"),
        ("who", "nearly all values are unique"),
    ],
)
def test_rejects_invalid_target(target_name, message):
    data = make_ring_graph(
        label=LABELS, same=[1] * ROW_COUNT, who=[f"n{n}" for n in range(ROW_COUNT)]
    )
    with pytest.raises(DataError, match=message):
        generate_spec(data, [target_name])


def test_unique_labels_generate_parameter_free_model(tmp_path):
    data, spec, onnx, out = (tmp_path / name for name in ("g.gml", "m.gnn", "m.onnx", "e.csv"))
    nx.write_gml(nx.relabel_nodes(nx.path_graph(5), dict(enumerate("abcde"))), data)
    assert run_command("init", data, "-o", spec) == 0
    assert run_command("compile", spec, "-o", onnx) == 0
    assert run_command("predict", onnx, "--data", data, "-o", out) == 0
    with out.open(newline="") as file:
        vectors = {row.pop("id"): list(map(float, row.values())) for row in csv.DictReader(file)}
    assert vectors["a"] == pytest.approx(vectors["e"]) and vectors["a"] != vectors["b"]
    assert vectors["a"][0] == pytest.approx(np.log(2))


def test_preserves_edited_spec_and_writes_nothing_for_invalid_data(
    data_directory_factory, tmp_path, capsys
):
    spec = tmp_path / "m.gnn"
    broken = data_directory_factory(nodes_csv="id\na\nb\n", edges_csv="src,dst\na,b\nb,c\n")
    assert run_command("init", broken, "-o", spec) == 1
    assert "row 3, column `dst`" in capsys.readouterr().err and not list(tmp_path.glob("*.gnn"))
    spec.write_text("# mine")
    data = data_directory_factory(edges_csv="src,dst\na,b\n")
    assert run_command("init", data, "-o", spec) == 1 and spec.read_text() == "# mine"
    assert run_command("init", data, "-o", spec, "--overwrite") == 0 and "model" in spec.read_text()


@pytest.mark.parametrize(
    ("name", "predict", "targets"),
    [
        ("chameleon", [], ["nodes"]),
        ("chickenpox", ["cases"], ["nodes"]),
        ("disease_pathways", [], ["subgraphs"]),
        ("karate", ["weight"], ["edges"]),
        ("los_loop", [], ["nodes"]),
        ("online_retail", [], []),
        ("online_retail", ["bought"], ["bought"]),
    ],
)
def test_generates_specs_for_public_datasets(spec_generator, shared_data, name, predict, targets):
    program, _ = spec_generator(shared_data / name, *predict)
    assert [target.set for target in program.targets] == targets


@pytest.mark.parametrize(
    ("name", "options", "epochs", "metric", "min_score", "max_score"),
    [
        ("cora", [], 100, "accuracy", 0.815, 1),
        ("acm", [], 30, "macro_f1", 0.84, 1),
        ("mutag", [], 30, "accuracy", 0.77, 1),
        ("esol", ["--predict", "measured log solubility in mols per litre"], 10, "rmse", 0, 0.8),
    ],
)
def test_generated_spec_trains_to_expected_score(
    shared_data, tmp_path, name, options, epochs, metric, min_score, max_score
):
    data, spec, run_directory = shared_data / name, tmp_path / "m.gnn", tmp_path / "run"
    assert run_command("init", data, "-o", spec, *options) == 0
    arguments = "--data", data, "-o", run_directory, "--quiet", "--set", f"epochs={epochs}"
    assert run_command("train", spec, *arguments) == 0
    assert (
        min_score
        <= json.loads((run_directory / "metrics.json").read_text())["test"][metric]
        <= max_score
    )


@pytest.mark.parametrize("main", ["nodes", "features"])
def test_joins_labels_and_split_from_side_table(spec_generator, data_directory_factory, main):
    data = data_directory_factory(
        **{f"{main}_csv": "id,x\n" + "".join(f"{n},{n * n}.5\n" for n in range(6))},
        edges_txt="0 1\n3 2\n4 5\n",
        labels_csv="id;y;label;split\n5;0,5;b;test\n1;1,250;a;train\n3;2,5;b;train\n",
        written_csv="id,label,label_p_a\n1,a,0.9\n3,b,0.2\n",
    )
    program, notes = spec_generator(data)
    assert "excluded the table `written`" in notes and "check that" not in notes
    assert get_input_columns(program) == {"x", "y"}
    rows = read_dataset(data, program.schema, program.interface, program.targets).nodes[main]
    assert rows.columns["label"].codes.tolist() == [-1, 0, -1, 1, -1, 1]
    assert rows.split.tolist() == [-1, 0, -1, 0, -1, 2]
    assert rows.columns["numbers"][1].tolist() == [1.5, 1.25]


@pytest.mark.parametrize("header", ["", "node label\n"])
def test_reads_edge_list_with_label_file(spec_generator, data_directory_factory, header):
    data = data_directory_factory(
        edges_txt="0 1\n2 3\n4 0\n", labels_txt=f"{header}0 7\n1 7\n2 9\n3 9\n4 9\n"
    )
    program, _ = spec_generator(data)
    assert [target.attribute.tensor for target in program.targets] == ["labels.label"]
    assert [edges.name for edges in program.schema.edges] == ["edges"]


def test_column_named_after_table_can_be_target(spec_generator, data_directory_factory):
    ratings = "".join(f"{n % 5},{n % 7},{n % 4}.5\n" for n in range(30))
    movies = "".join(f"{n},{'ab'[n % 2]}\n" for n in range(7))
    data = data_directory_factory(
        ratings_csv=f"userId,movieId,rating\n{ratings}", movies_csv=f"movieId,kind\n{movies}"
    )
    program, _ = spec_generator(data, "rating")
    assert [target.attribute.tensor for target in program.targets] == ["ratings.rating"]


def test_suggests_name_for_misspelt_molecule_column():
    with pytest.raises(
        DataError, match="available: `smiles`, `logS`, `edges`\nhelp: did you mean `logS`"
    ):
        generate_spec(pa.table({"smiles": ["C", "CC"], "logS": [1.5, 2.5]}), ["logZ"])


@pytest.mark.parametrize("id_column", ["id", "payment_id", "txn_id"])
def test_detects_edge_table_with_id_column(spec_generator, id_column):
    tables = {
        "accounts": {"account_id": range(ROW_COUNT), "age": NOISE[:, 0]},
        "shops": {"shop_id": ["a", "b", "c"], "size": [1.5, 2.5, 0.5]},
        "payments": {
            id_column: range(ROW_COUNT),
            "account_id": range(ROW_COUNT),
            "shop_id": ["a", "b", "c"] * (ROW_COUNT // 3),
            "fraud": LABELS % 2,
        },
    }
    [edges] = spec_generator(tables, "fraud")[0].schema.edges
    assert (edges.name, edges.source, edges.target) == ("payments", "accounts", "shops")


@pytest.mark.parametrize("endpoints", [("from_account", "to_account"), ("nameOrig", "nameDest")])
def test_accepts_alternative_id_and_endpoint_names(spec_generator, endpoints):
    tables = {
        "nodes": {"osmid": range(ROW_COUNT), "label": LABELS},
        "edges": {"from_date": [1] * ROW_COUNT, "to_date": [2] * ROW_COUNT}
        | dict(zip(endpoints, RING_EDGES.values(), strict=True)),
    }
    program, notes = spec_generator(tables)
    assert [edges.undirected for edges in program.schema.edges] == [True]
    assert "if direction matters" in notes


def test_rejects_target_in_excluded_table():
    with pytest.raises(DataError, match="has `price`, but is excluded: it has no unique id column"):
        generate_spec(
            make_ring_graph(label=LABELS) | {"sales": {"user_id": LABELS, "price": NOISE[:, 0]}},
            ["price"],
        )


def test_heavy_tailed_input_allows_missing_values(spec_generator):
    program, _ = spec_generator(make_ring_graph(label=LABELS, amount=np.exp(4 * NOISE[:, 0])))
    [amount] = [
        input_spec for input_spec in program.interface.inputs if input_spec.name == "nodes.amount"
    ]
    assert amount.gaps and "LongTailed" in next(iter(program.sources.values())).text


def test_infers_size_of_unused_class_attribute(tmp_path):
    (spec := tmp_path / "unused.gnn").write_text("""
    graph { node v { zone: class, kind: class, x: float, y: float } }
    model M {
      unused = embed(v.zone, 4) + embed(v.id, 4)
      output o = mlp(v.x, [classes(v.kind), 1])
    }
    train { predict v.y from o  epochs = 1 }""")
    nodes = {"id": range(ROW_COUNT), "x": NOISE[:, 0]}
    labelled = nodes | {"zone": LABELS, "kind": LABELS, "y": NOISE[:, 1]}
    gnnspec.train(spec, {"v": labelled}, tmp_path / "run", quiet=True)
    assert gnnspec.load(tmp_path / "run").state_dict()["o_mlp.weight_1"].shape == (3, 1)
    assert Predictions(tmp_path / "run", {"v": nodes}).build_tables()["v"].num_rows == ROW_COUNT


def test_never_overwrites_data_file(tmp_path):
    (edges := tmp_path / "edges.csv").write_text("src,dst\n1,2\n")
    assert run_command("init", tmp_path, "-o", edges, "--overwrite") == 1
    assert edges.read_text() == "src,dst\n1,2\n"


@pytest.mark.parametrize(
    ("hint", "expects_id_embeddings"),
    [
        (LABELS + NOISE[:, 0] / 3, False),
        (np.roll(LABELS, 1) + NOISE[:, 0] / 3, False),
        (NOISE[:, 0], True),
    ],
    ids=["node feature", "neighbour feature", "noise"],
)
def test_uses_id_embeddings_only_for_uninformative_features(
    spec_generator, hint, expects_id_embeddings
):
    program, _ = spec_generator(make_ring_graph(label=LABELS, hint=hint))
    assert (get_input_columns(program), has_id_embeddings(program)) == (
        {"hint"},
        expects_id_embeddings,
    )


def test_feature_probe_ignores_held_out_labels(spec_generator):
    held_out = np.arange(ROW_COUNT) >= ROW_COUNT // 2
    hint = np.where(held_out, 50 * (LABELS - 1), NOISE[:, 0])
    splits = {"id": range(ROW_COUNT), "split": np.where(held_out, "test", "train")}
    program, _ = spec_generator(make_ring_graph(label=LABELS, hint=hint) | {"splits": splits})
    assert has_id_embeddings(program)


def test_user_column_is_link_source_in_any_column_order(spec_generator):
    program, notes = spec_generator(
        {"saw": {"movie_id": LABELS, "user_id": range(ROW_COUNT)}}, "saw"
    )
    assert program.schema.edges[0].source == "user"
    assert "ranks `movie` for each of `user`" in notes


def test_detects_series_with_unnamed_index_column(spec_generator):
    days = [f"2020-01-{day:02}" for day in range(1, 31)]
    tables = {
        "speed": {"": days} | {str(700 + n): NOISE[:30, n] for n in range(3)},
        "roads": {"from": [700, 701], "to": [701, 702]},
        "places": {"index": range(3), "sensor_id": [700, 701, 702]},
    }
    assert spec_generator(tables)[0].targets[0].horizon == 1


def test_qualified_endpoint_names_select_their_node_set(spec_generator):
    tables = {
        "person": {"id": range(ROW_COUNT), "label": LABELS},
        "movie": {"id": range(3)},
        "knows": {"from_person_id": [0, 1], "to_person_id": [1, 2]},
    }
    [edges] = spec_generator(tables)[0].schema.edges
    assert (edges.source, edges.target) == ("person", "person")
