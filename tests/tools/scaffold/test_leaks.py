"""`init` excludes the columns that are derived from a target, and keeps strong features."""

import numpy as np
import pytest
import torch

import gnnspec
from gnnspec.data import DataError
from gnnspec.tools.scaffold import generate_spec
from gnnspec.training.splits import TEST, VAL
from gnnspec.training.trainer import open_trainer
from tests.tools.scaffold.projects import (
    CLASSES,
    DST,
    NODE_COUNT,
    NOISE,
    NUMBERS,
    SRC,
    build_setup,
    get_row_splits,
    list_input_columns,
    make_graph,
    write_spec,
)

ROWS = np.arange(NODE_COUNT)
LETTERS = np.array(list("abcdefghijkl"))
IS_SAMPLED = NOISE[:, 9] > 0.5
CLASS_COPIES = {
    "identical": CLASSES,
    "renamed": np.array(["x", "z", "y"])[CLASSES],
    "recoded": np.array([7.5, -2, 40])[CLASSES],
    "indicator": CLASSES == 1,
    "coarsened": np.array(["a", "b", "a"])[CLASSES],
    "jittered": CLASSES + NOISE[:, 1] / 100,
    "one mismatch": np.where(ROWS == 3, (CLASSES + 1) % 3, CLASSES),
    "10% mismatches": np.where(ROWS % 10 == 0, (CLASSES + 1) % 3, CLASSES),
    "noisy indicator": (CLASSES == 1) ^ (ROWS % 20 == 0),
    "partly empty": np.where(IS_SAMPLED, CLASSES, np.nan),
    "partly 0": np.where(IS_SAMPLED, CLASSES + 1, 0),
    "partly -1": np.where(IS_SAMPLED, CLASSES, -1),
    "partly unknown": np.where(IS_SAMPLED, np.array(["x", "z", "y"])[CLASSES], "unknown"),
}
NUMBER_COPIES = {
    "affine": 3 - 2 * NUMBERS,
    "exponential": np.exp(5 * NUMBERS),
    "reciprocal": 1 / (NUMBERS + 10),
    "squared": NUMBERS**2,
    "rank": NUMBERS.argsort().argsort() / NODE_COUNT,
    "rounded": NUMBERS.round(1),
    "sign": NUMBERS > 0,
    "named bins": np.array(["low", "mid", "high"])[np.digitize(NUMBERS, [-0.5, 0.5])],
    "10% mismatches": np.where(ROWS % 10 == 0, 50 * NOISE[:, 1], 2 * NUMBERS),
    "noisy sign": (NUMBERS > 0) ^ (ROWS % 20 == 0),
    "jittered": NUMBERS + NOISE[:, 1] / 1000,
    "partly empty": np.where(IS_SAMPLED, np.tanh(NUMBERS), np.nan),
}
COPIES = [
    pytest.param(labels, values, id=f"{kind} {name}")
    for kind, labels, copies in (
        ("class", CLASSES, CLASS_COPIES),
        ("float", NUMBERS, NUMBER_COPIES),
    )
    for name, values in copies.items()
]


@pytest.mark.parametrize(("labels", "values"), COPIES)
def test_excludes_label_copy_on_nodes_and_both_edge_endpoints(tmp_path, labels, values):
    data = make_graph({"a": values[SRC], "b": values[DST]}, y=labels, c=values)
    spec, notes = write_spec(tmp_path, data, "y")
    assert list_input_columns(spec) == {"nodes.noise"}
    assert "nodes: excluded `c` (a copy of `y`)" in notes
    assert "edges: excluded `a`, `b` (a copy of `y`)" in notes


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        pytest.param(CLASSES, CLASSES + NOISE[:, 1] / 8, id="separated classes"),
        pytest.param(NUMBERS > 0, NUMBERS, id="threshold"),
        pytest.param((NUMBERS > 0) ^ (ROWS % 20 == 0), np.exp(5 * NUMBERS), id="noisy threshold"),
        pytest.param(np.abs(NUMBERS) > 1, NUMBERS, id="two thresholds"),
        pytest.param(ROWS % 12 % 3, np.array(list("abcdefghijkl"))[ROWS % 12], id="lookup"),
        pytest.param(ROWS % 29 % 3, ROWS % 29, id="integer lookup"),
        pytest.param(np.where(ROWS % 19, ROWS % 12 % 3, 0), LETTERS[ROWS % 12], id="noisy lookup"),
        pytest.param(IS_SAMPLED, np.where(IS_SAMPLED, LETTERS[CLASSES], None), id="presence"),
        pytest.param(CLASSES, np.where(CLASSES == 1, LETTERS[ROWS % 5], None), id="one class"),
        pytest.param(NUMBERS**2, NUMBERS, id="square root"),
        pytest.param(NUMBERS[ROWS % 12 % 6], LETTERS[ROWS % 12], id="number lookup"),
    ],
)
def test_excludes_determinant_column_unless_keep_is_set(tmp_path, labels, values):
    spec, notes = write_spec(
        tmp_path, make_graph(y=labels, x=values), "y:class" if labels.dtype != float else "y:float"
    )
    assert list_input_columns(spec) == {"nodes.noise"}
    assert "`x` (determines `y`)" in notes and "`--keep nodes.x`" in notes


@pytest.mark.parametrize("name", ["x", "nodes.x", "nodes"])
def test_keep_exempts_column(tmp_path, name):
    data = make_graph({"a": CLASSES[SRC]}, y=CLASSES, x=CLASSES + ROWS / NODE_COUNT)
    spec, _ = write_spec(tmp_path, data, "y", keep=[name])
    assert list_input_columns(spec) == {"nodes.noise", "nodes.x"}
    with pytest.raises(DataError, match=r"no column or set `edges\.x`"):
        generate_spec(data, ["y"], keep=["edges.x"])


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        pytest.param(CLASSES, CLASSES + NOISE[:, 1] / 3, id="overlapping classes"),
        pytest.param(NUMBERS + NOISE[:, 1] / 5 > 0, NUMBERS, id="94% by a threshold"),
        pytest.param(CLASSES, np.where(ROWS % 3 == 0, (CLASSES + 1) % 3, CLASSES), id="67%"),
        pytest.param(3 * IS_SAMPLED + NUMBERS, IS_SAMPLED, id="large effect"),
        pytest.param(NUMBERS + NOISE[:, 1] / 20, NUMBERS, id="correlation 0.999"),
        pytest.param(10 * CLASSES + NUMBERS, np.array(list("abc"))[CLASSES], id="cluster"),
    ],
)
def test_retains_highly_predictive_feature(tmp_path, labels, values):
    spec, _ = write_spec(tmp_path, make_graph(y=labels, x=values), "y")
    assert list_input_columns(spec) == {"nodes.noise", "nodes.x"}


@pytest.mark.parametrize(
    ("labels", "values"),
    [
        pytest.param(CLASSES, CLASSES[SRC] == CLASSES[DST], id="same class"),
        pytest.param(CLASSES, CLASSES[SRC] + CLASSES[DST], id="sum"),
        pytest.param(
            CLASSES, np.array(list("abcdefghi"))[3 * CLASSES[SRC] + CLASSES[DST]], id="pair"
        ),
        pytest.param(NUMBERS, np.abs(NUMBERS[SRC] - NUMBERS[DST]), id="distance"),
        pytest.param(NUMBERS, (NUMBERS[SRC] + NUMBERS[DST]) / 2, id="mean"),
    ],
)
def test_excludes_edge_column_that_combines_both_labels(tmp_path, labels, values):
    _, notes = write_spec(tmp_path, make_graph({"a": values}, y=labels), "y")
    assert "edges: excluded `a` (a copy of `y`)" in notes


def test_excludes_identical_column_with_few_training_labels(tmp_path):
    data = make_graph(label=ROWS % 2, c=ROWS % 2, split=np.where(ROWS < 6, "train", "test"))
    assert list_input_columns(write_spec(tmp_path, data)[0]) == {"nodes.noise"}


def test_excludes_noisy_copy_of_rare_class(tmp_path):
    labels = ROWS % 15 == 1
    spec, _ = write_spec(tmp_path, make_graph(y=labels, x=labels ^ (NOISE[:, 1] > 1.6)), "y")
    assert list_input_columns(spec) == {"nodes.noise"}


def test_excludes_one_hot_columns_of_finer_classes(tmp_path):
    data = make_graph(label=ROWS % 12 % 3, x=np.eye(12)[ROWS % 12])
    assert list_input_columns(write_spec(tmp_path, data)[0]) == {"nodes.noise"}


def test_excludes_functions_of_several_targets(tmp_path):
    a, b, c = (NOISE[:, 1:4] > 0).T.astype(int)
    data = make_graph(a=a, b=b, c=c, total=a + b + c, either=a | b, code=LETTERS[a + 2 * b + 4 * c])
    assert list_input_columns(write_spec(tmp_path, data, *"abc")[0]) == {"nodes.noise"}
    y = NOISE[:, 1:4]
    data = make_graph({"speed": np.linalg.norm(y, axis=1)[SRC]}, y=y, mix=y @ [1, -2, 0.7])
    assert list_input_columns(write_spec(tmp_path, data, "y")[0]) == {"nodes.noise"}


def test_excludes_aggregates_of_adjacent_labels(tmp_path):
    shops, degrees = ROWS // 3, np.bincount(DST, minlength=NODE_COUNT)
    rates = np.bincount(DST, IS_SAMPLED[SRC], NODE_COUNT) / np.maximum(degrees, 1)
    data = make_graph(label=IS_SAMPLED, rate=rates.round(2), degree=degrees) | {
        "shop": {
            "id": ROWS[:100] + 1000,
            "cases": np.bincount(shops, IS_SAMPLED),
            "area": NUMBERS[:100],
        },
        "visits": {"src": ROWS, "dst": shops + 1000},
    }
    expected = {"nodes.noise", "nodes.degree", "shop.area"}
    assert list_input_columns(write_spec(tmp_path, data)[0]) == expected


def test_excludes_one_hot_columns_of_rare_classes(tmp_path):
    labels = np.minimum(np.random.default_rng(0).geometric(0.15, NODE_COUNT), 30)
    one_hot = {f"is_{value}": labels == value for value in np.unique(labels)}
    split = np.where(ROWS < 280, "train", "test")
    spec, _ = write_spec(tmp_path, make_graph(label=labels, split=split, **one_hot))
    setup = build_setup(spec, make_graph(label=labels, split=split, **one_hot))
    seen = {f"nodes.is_{value}" for value in labels[get_row_splits(setup, "nodes") == 0]}
    assert not list_input_columns(spec) & seen


def test_excludes_copy_inside_numbered_group(tmp_path):
    group = {f"f{index}": NOISE[:, index] for index in range(9)}
    spec, notes = write_spec(tmp_path, make_graph(label=CLASSES, **group, f9=CLASSES))
    assert list_input_columns(spec) == {"nodes.noise", *(f"nodes.{name}" for name in group)}
    assert "`f9` (a copy of `label`)" in notes


def test_model_ignores_copy_inside_vector(tmp_path):
    vectors = np.column_stack([NOISE[:, 1:4], np.eye(3)[CLASSES], NOISE[:, 4]])
    data = make_graph(label=CLASSES, x=vectors, encoded=np.eye(3)[CLASSES])
    spec, notes = write_spec(tmp_path, data)
    assert "`x[3]`, `x[4]`, `x[5]` (a copy of `label`)" in notes
    assert list_input_columns(spec) == {"nodes.noise", "nodes.x"}
    assert "standardize(nodes.x)[0:3], standardize(nodes.x)[6:7]" in spec.read_text()


@pytest.mark.parametrize("has_local_ids", [False, True])
def test_excludes_graph_label_on_nodes_and_edges(tmp_path, has_local_ids):
    graph, labels = ROWS // 5, CLASSES[:60]
    ids = ROWS % 5 if has_local_ids else ROWS
    edges = {"graph": graph[::5], "src": ids[::5], "dst": ids[1::5], "w": labels * 0.5}
    data = {
        "graphs": {"id": range(60), "label": labels},
        "nodes": {"graph": graph, "id": ids, "a": labels[graph], "noise": NUMBERS},
        "edges": edges,
    }
    assert list_input_columns(write_spec(tmp_path, data)[0]) == {"nodes.noise"}


def test_excludes_label_copy_at_two_hops(tmp_path):
    data = {
        "customer": {"id": ROWS, "label": CLASSES},
        "invoice": {"id": ROWS + 1000, "total": NUMBERS},
        "parcel": {"id": ROWS + 2000, "flag": CLASSES[::-1] * 2.5},
        "paid": {"src": ROWS + 1000, "dst": ROWS},
        "shipped": {"src": ROWS + 1000, "dst": ROWS[::-1] + 2000},
    }
    assert list_input_columns(write_spec(tmp_path, data)[0]) == {"invoice.total"}


def test_excludes_edge_label_on_parallel_edge_set(tmp_path):
    ratings = np.random.default_rng(1).normal(size=len(SRC))
    data = make_graph({"rating": ratings}) | {"reviews": {"src": DST, "dst": SRC, "s": ratings * 2}}
    assert list_input_columns(write_spec(tmp_path, data, "rating")[0]) == {"nodes.noise"}


def test_excludes_edge_set_that_lists_the_classes(tmp_path):
    data = make_graph(label=CLASSES) | {
        "topic": {"id": list("abc")},
        "about": {"src": ROWS, "dst": np.array(list("abc"))[CLASSES]},
    }
    spec, notes = write_spec(tmp_path, data)
    assert [edges.name for edges in build_setup(spec, data).program.schema.edges] == ["edges"]
    assert "`about` (its edges are a copy of `label`;" in notes
    assert "edge about" in generate_spec(data, keep=["about"]).text


def test_excludes_only_the_copy_on_a_shared_neighbor(tmp_path):
    shops = ROWS % 30
    data = {
        "customer": {"id": ROWS, "label": CLASSES[shops]},
        "shop": {
            "id": ROWS[:30] + 1000,
            "region": np.array(list("abc"))[CLASSES[:30]],
            "area": NUMBERS[:30],
        },
        "visits": {"src": ROWS, "dst": shops + 1000},
    }
    assert list_input_columns(write_spec(tmp_path, data)[0]) == {"shop.area"}


def test_sparse_features_cause_no_false_positive_exclusions():
    words = (np.random.default_rng(0).random((NODE_COUNT, 3000)) < 0.005).astype(np.uint8)
    scaffold = generate_spec(make_graph(label=ROWS % 40, words=words))
    assert not [note for note in scaffold.notes if "copy" in note]


def test_random_labels_score_at_random_baseline(tmp_path):
    group = {f"f{index}": NOISE[:, index] for index in range(9)} | {"f9": CLASSES}
    data = make_graph(
        {"src_label": CLASSES[SRC], "dst_label": CLASSES[DST]},
        label=CLASSES,
        set=np.where(ROWS % 2, "train", "test"),
        x=np.column_stack([NOISE[:, 9], -CLASSES]),
        **group,
        **{f"is_{name}": index == CLASSES for index, name in enumerate("abc")},
    )
    run = gnnspec.train(
        write_spec(tmp_path, data)[0], data, tmp_path / "run", quiet=True, epochs=40
    )
    # Random-guess accuracy is 1/3, with a standard deviation of 0.04 on 150 test rows.
    assert run.metrics["test"]["accuracy"] < 0.48


def make_random_dataset(rng, split_kind, is_class):
    """Include a weak feature for the linear probe, and a label copy for the leak search."""
    labels = rng.integers(3, size=NODE_COUNT) if is_class else rng.normal(size=NODE_COUNT)
    parts = rng.choice(["train", "val", "test"], NODE_COUNT, p=[0.4, 0.2, 0.4])
    split_columns = {
        "random": {},
        "set": {"set": parts},
        "masks": {f"{part}_mask": parts == part for part in ("train", "val", "test")},
        "time": {"created_at": 1.6e9 + 1e4 * rng.permutation(NODE_COUNT)},
    }[split_kind]
    return make_graph(y=labels, other=labels * 2, hint=labels + 3 * NOISE[:, 1], **split_columns)


@pytest.mark.parametrize("is_class", [True, False])
@pytest.mark.parametrize(("seed", "split_kind"), [*enumerate(["random", "set", "masks", "time"])])
def test_held_out_labels_change_neither_spec_nor_weights(tmp_path, seed, split_kind, is_class):
    rng = np.random.default_rng(seed)
    data = make_random_dataset(rng, split_kind, is_class)
    spec, _ = write_spec(tmp_path, data, "y")
    split_ids = get_row_splits(build_setup(spec, data, seed), "nodes")
    assert (split_ids == TEST).any()

    def replace_labels(mask, labels):
        return data | {"nodes": data["nodes"] | {"y": np.where(mask, labels, data["nodes"]["y"])}}

    def train_weights(tables):
        with open_trainer(build_setup(spec, tables, seed, epochs="3")) as trainer:
            trainer.fit()
        return trainer.model.state_dict()

    # The new labels have new values, and the column `noise` predicts them exactly.
    labels = np.digitize(NOISE[:, 0], [-1, 0, 0.5, 1]) if is_class else 1e3 * NOISE[:, 0]
    assert generate_spec(replace_labels(split_ids >= VAL, labels), ["y"]).text == spec.read_text()
    expected = train_weights(data)
    actual = train_weights(replace_labels(split_ids == TEST, labels))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("marker", ["X", 1])
def test_flag_with_empty_cells_is_a_feature_unless_it_copies_the_target(tmp_path, marker):
    flags = {"vip": NOISE[:, 1] > 0, "first": CLASSES == 0}
    data = make_graph(label=CLASSES, **{n: np.where(x, marker, None) for n, x in flags.items()})
    spec, notes = write_spec(tmp_path, data)
    assert "`first` (a copy of `label`)" in notes
    assert len(np.unique(build_setup(spec, data).tensors.build_feed()["nodes.vip"])) == 2


def test_excludes_edge_set_incident_to_exactly_one_class(tmp_path):
    members = np.flatnonzero(CLASSES == 0)
    data = make_graph(label=CLASSES) | {"cancels": {"src": members, "dst": np.roll(members, 1)}}
    assert list(build_setup(write_spec(tmp_path, data)[0], data).dataset.edges) == ["edges"]
    del data["edges"]
    assert not build_setup(write_spec(tmp_path, data)[0], data).dataset.edges


def test_excludes_edge_set_that_repeats_the_positive_edges(tmp_path):
    is_fraud = np.random.default_rng(1).random(len(SRC)) < 0.3
    data = make_graph({"fraud": is_fraud}) | {
        "refunds": {"src": DST[is_fraud], "dst": SRC[is_fraud]}
    }
    assert list(build_setup(write_spec(tmp_path, data, "fraud")[0], data).dataset.edges) == [
        "edges"
    ]


def test_excludes_ratio_that_is_named_after_the_target(tmp_path):
    price, area = np.exp(NUMBERS), np.exp(NOISE[:, 1])
    data = make_graph(price=price, area=area, price_per_area=price / area)
    spec, _ = write_spec(tmp_path, data, "price")
    assert list_input_columns(spec) == {"nodes.noise", "nodes.area"}


@pytest.mark.parametrize("placeholder", [0, np.nan])
def test_excludes_numeric_column_specific_to_one_class(tmp_path, placeholder):
    refunds = np.where(IS_SAMPLED, np.exp(NUMBERS), placeholder)
    coupons = np.where(IS_SAMPLED ^ (ROWS % 4 == 0), np.exp(NUMBERS), placeholder)
    data = make_graph(churned=IS_SAMPLED, refund=refunds, coupon=coupons)
    spec, _ = write_spec(tmp_path, data, "churned")
    assert list_input_columns(spec) == {"nodes.noise", "nodes.coupon"}
    assert "`refund` (determines `churned`)" in spec.read_text()


@pytest.mark.parametrize(
    "values", [np.array(list("abcdefghijkl"))[CLASSES * 4 + ROWS % 4], CLASSES + ROWS / NODE_COUNT]
)
def test_excludes_exact_determinant_on_another_set(tmp_path, values):
    data = {
        "customer": {"id": ROWS, "label": CLASSES},
        "ticket": {"id": ROWS + 1000, "code": values, "length": NUMBERS},
        "filed": {"src": ROWS + 1000, "dst": ROWS},
    }
    assert list_input_columns(write_spec(tmp_path, data)[0]) == {"ticket.length"}
