import numpy as np
import pytest

from gnnspec import GnnspecError
from gnnspec.core.settings import FoldSplit, RandomSplit, TimeSplit
from gnnspec.training import splits
from gnnspec.training.splits import NO_SPLIT, TEST, TRAIN, VAL
from tests.training.projects import (
    Project,
    make_community_project,
    make_forecast_project,
    make_purchase_project,
    make_ring_project,
)


@pytest.mark.parametrize("seed", range(10))
def test_a_random_split_is_stratified_and_trains_on_every_class(seed):
    strata = np.repeat(np.arange(5), [600, 300, 97, 2, 1])
    split_ids = splits.assign_random_splits(
        strata, RandomSplit(val=0.2), np.random.default_rng(seed)
    )
    assert np.bincount(split_ids).tolist() == [700, 200, 100]
    assert set(strata[split_ids == TRAIN]) == set(range(5))
    for split_id, fraction in ((VAL, 0.2), (TEST, 0.1)):
        actual_counts = np.bincount(strata[split_ids == split_id], minlength=5)
        assert np.abs(actual_counts - fraction * np.bincount(strata)).max() <= 2


def test_singleton_classes_are_assigned_to_training():
    split_ids = splits.assign_random_splits(np.arange(2), RandomSplit(), np.random.default_rng(0))
    assert split_ids.tolist() == [TRAIN, TRAIN]


def test_ten_seeds_test_and_validate_each_row_once():
    strata = np.repeat([0, 1], [125, 63])
    folds = np.array([splits.assign_fold_splits(strata, FoldSplit(), seed) for seed in range(10)])
    assert ((folds == TEST).sum(axis=0) == 1).all()
    assert ((folds == VAL).sum(axis=0) == 1).all()
    assert set((folds[:, 125:] == TEST).sum(axis=1)) == {6, 7}


@pytest.mark.parametrize("seed", range(5))
def test_group_split_preserves_groups_and_trains_on_largest(seed):
    rng = np.random.default_rng(seed)
    groups = np.append(np.zeros(300, int), rng.integers(1, 200, 700))
    split_ids = splits.assign_group_splits(groups, RandomSplit(kind="scaffold"), rng)
    assert all(len(set(split_ids[groups == group])) == 1 for group in set(groups))
    assert split_ids[0] == TRAIN
    assert np.abs(np.bincount(split_ids) - [800, 100, 100]).max() < 15


@pytest.mark.parametrize(
    ("split", "expected"),
    [
        (TimeSplit(val=0.2, test=0.2), [0, 0, 0, 0, 0, 1, 1, 2, 2, 2]),
        (TimeSplit(val=2003.0, test=2008.0), [0, 0, 1, 1, 1, 1, 1, 2, 2, 2]),
        (TimeSplit(val=0.1, test=2009.0), [0, 0, 0, 0, 0, 0, 0, 1, 1, 2]),
        (TimeSplit(val=0.0, test=0.0), [0] * 10),
    ],
)
def test_equal_timestamps_share_a_split(split, expected):
    years = 2000.0 + np.array([1, 2, 3, 4, 5, 6, 7, 8, 8, 9])
    assert splits.assign_temporal_splits(years, split).tolist() == expected


def test_split_seed_overrides_run_seed(tmp_path):
    project = make_community_project(tmp_path)

    def get_split_ids(seed, **overrides):
        return project.build_setup(seed, **overrides).partition.sets["person"].tolist()

    assert get_split_ids(1) == get_split_ids(1) != get_split_ids(2)
    assert get_split_ids(1, split="random(seed = 7)") == get_split_ids(2, split="random(seed = 7)")


def test_unlabelled_rows_are_unassigned(tmp_path):
    project = make_community_project(tmp_path, label=["a", "b", ""] * 40)
    split_ids = project.build_setup().partition.sets["person"]
    assert (split_ids[2::3] == NO_SPLIT).all()
    assert np.bincount(split_ids[split_ids != NO_SPLIT]).tolist() == [64, 8, 8]


def test_missing_validation_split_is_derived_from_training_rows(tmp_path):
    setup = make_community_project(tmp_path, split=["train"] * 100 + ["test"] * 20).build_setup()
    split_ids = setup.partition.sets["person"]
    assert np.bincount(split_ids[:100]).tolist() == [90, 10]
    assert (split_ids[100:] == TEST).all()
    assert "no `val` rows" in setup.notes[0]


def test_rows_are_split_by_a_column_of_dates(tmp_path):
    project = make_community_project(tmp_path, joined=np.datetime64("2024-01-01") + np.arange(120))
    split = 'time(val = "2024-03-01", test = "2024-04-01", column = "joined")'
    split_ids = project.build_setup(split=split).partition.sets["person"]
    assert split_ids.tolist() == [TRAIN] * 60 + [VAL] * 31 + [TEST] * 29


def test_nodes_inherit_split_of_their_graph(tmp_path):
    setup = (
        make_ring_project(tmp_path)
        .edit_spec("global.price from price", "bead.heavy from heavy")
        .build_setup()
    )
    split_ids = setup.partition.sets
    assert np.array_equal(split_ids["bead"], split_ids["global"][setup.dataset.nodes["bead"].graph])
    assert np.bincount(split_ids["global"]).tolist() == [64, 8, 8]


def test_timestamped_links_default_to_time_split(tmp_path):
    setup = make_purchase_project(tmp_path).build_setup()
    split_ids, times = setup.partition.sets["bought"], setup.dataset.edges["bought"].time
    assert times[split_ids == TRAIN].max() < times[split_ids == VAL].min()
    assert times[split_ids == VAL].max() < times[split_ids == TEST].min()


def test_molecules_with_same_scaffold_share_a_split(tmp_path):
    cores = [f"C1{'C' * size}1" for size in range(2, 22)]
    smiles = [tail + core for core in cores for tail in ("", "O", "N")]
    Project(tmp_path).write_table("molecules", smiles=smiles, y=range(len(smiles)))
    project = Project(tmp_path).write_spec("""
graph { node atom { mass: float } global { y: float } }
model M { output y = linear(pool(atom.mass, sum), 1) }
train { predict global.y from y  split = scaffold(0.2, 0.2) }
""")
    setup = project.build_setup()
    split_ids = setup.partition.sets["global"][setup.dataset.graphs.original_order].reshape(20, 3)
    assert (split_ids == split_ids[:, :1]).all()
    assert np.bincount(split_ids[:, 0]).tolist() == [12, 4, 4]


@pytest.mark.parametrize(
    ("make_project", "split", "expected_message"),
    [
        (make_community_project, "given", "no column `split`"),
        (make_community_project, "time", "no column `time`"),
        (make_community_project, "scaffold", "requires a table of SMILES"),
        (make_forecast_project, "random", "would leak future time steps"),
        (make_purchase_project, "time(val = 500, test = 400)", "`val` starts after `test`"),
    ],
)
def test_rejects_split_incompatible_with_data(tmp_path, make_project, split, expected_message):
    with pytest.raises(GnnspecError, match=expected_message):
        make_project(tmp_path).build_setup(split=split)


def test_labelled_edges_with_same_endpoints_share_a_split(tmp_path):
    project, src, dst = Project(tmp_path), [*range(50)], [*range(1, 51)]
    project.write_table("edges", src=src + dst[1:], dst=dst + src[1:], sign=[0, 1, 1] * 33)
    setup = project.write_spec("""
    graph { node v  edge e: v -> v { sign: bool } }
    model M { output y = linear(degree(e)[e.src], 1) }
    train { predict e.sign from y }""").build_setup()
    pairs, split_ids = setup.dataset.edges["e"].index.min(axis=0), setup.partition.sets["e"]
    assert set(split_ids) == {TRAIN, VAL, TEST}
    assert all(len(set(split_ids[pairs == pair])) == 1 for pair in pairs)


MOLECULE_SPEC = """
graph { node atom { mass: float } global { y: float } }
model M { output y = linear(pool(atom.mass, sum), 1) }
train { predict global.y from y }
"""


def split_molecules(directory, smiles, split, seed=0, **columns):
    project = Project(directory).write_spec(MOLECULE_SPEC)
    project.write_table("molecules", smiles=smiles, y=range(len(smiles)), **columns)
    setup = project.build_setup(seed, split=split)
    return setup.partition.sets["global"][setup.dataset.graphs.original_order]


@pytest.mark.parametrize("split", ["random()", "random(stratify = false)", "kfold(5)"])
def test_notations_of_one_molecule_share_a_split(tmp_path, split):
    chains = ["C" * length for length in range(1, 31)]
    smiles = [text for c in chains for text in (f"O{c}", f"{c}O", f"[OH:7]{c}")]
    split_ids = split_molecules(tmp_path, smiles, split).reshape(30, 3)
    assert (split_ids == split_ids[:, :1]).all()
    assert set(split_ids[:, 0]) == {TRAIN, VAL, TEST}


def test_time_split_does_not_score_a_repeated_molecule(tmp_path):
    smiles = [*("C" * length for length in range(1, 19)), "CO", "C"]
    split_ids = split_molecules(tmp_path, smiles, "time(0.1, 0.1)", time=range(20))
    assert split_ids[-4:].tolist() == [VAL, VAL, TEST, NO_SPLIT]


def test_scaffold_split_ignores_atom_maps(tmp_path):
    smiles = [
        f"[{ring}:{n}]1{rest}1"
        for ring, rest in (("cH", "ccccc"), ("CH2", "CC"))
        for n in range(1, 31)
    ]
    split_ids = split_molecules(tmp_path, smiles, "scaffold()").reshape(2, 30)
    assert (split_ids == split_ids[:, :1]).all()
    assert set(split_ids[:, 0]) == {TRAIN, TEST}


def test_scaffold_split_rejects_acyclic_molecules(tmp_path):
    with pytest.raises(GnnspecError, match="no held-out rows"):
        split_molecules(tmp_path, ["C" * length for length in range(1, 30)], "scaffold()")


@pytest.mark.parametrize("sizes", [[90, 5, 5], [34, 33, 33], [97, 1, 1, 1], [25] * 4])
def test_group_split_produces_no_empty_split(sizes):
    groups = np.arange(len(sizes)).repeat(sizes)
    split_ids = splits.assign_group_splits(groups, RandomSplit(), np.random.default_rng(0))
    assert set(split_ids) == {TRAIN, VAL, TEST}
    assert all(len(set(split_ids[groups == group])) == 1 for group in set(groups))


def test_isomorphic_graphs_share_a_split(tmp_path):
    # Graphs 2k and 2k + 1 are one path, with its nodes in opposite orders.
    values = np.random.default_rng(0).normal(size=(40, 3))
    project, graph = Project(tmp_path), np.arange(80)
    masses = np.stack([values, values[:, ::-1]], axis=1).ravel()
    project.write_table("graphs", id=graph, y=graph // 2)
    project.write_table("nodes", graph=graph.repeat(3), id=[0, 1, 2] * 80, mass=masses)
    project.write_table("edges", graph=graph.repeat(2), src=[0, 1] * 80, dst=[1, 2] * 80)
    project.write_spec(MOLECULE_SPEC).edit_spec("global {", "edge bond: atom -- atom global {")
    project.edit_spec("atom.mass, sum", "atom.mass * degree(bond), sum")
    split_ids = project.build_setup().partition.sets["global"].reshape(40, 2)
    assert (split_ids[:, 0] == split_ids[:, 1]).all()
    assert np.bincount(split_ids[:, 0]).tolist() == [32, 4, 4]


@pytest.mark.parametrize(
    "columns",
    [
        {"set": ["train"] * 100 + ["test"] * 20},
        {"train_mask": [True] * 100 + [False] * 20, "test_mask": [False] * 100 + [True] * 20},
        {"is_train": [1] * 100 + [0] * 20},
        {"fold": [0] * 100 + [1] * 20},
    ],
    ids="-".join,
)
def test_split_under_a_conventional_name_is_the_default(tmp_path, columns):
    split_ids = make_community_project(tmp_path, **columns).build_setup().partition.sets["person"]
    assert (split_ids == TEST).tolist() == [False] * 100 + [True] * 20


def test_rejects_overlapping_masks(tmp_path):
    project = make_community_project(tmp_path, train_mask=[1] * 120, test_mask=[0] * 119 + [1])
    with pytest.raises(GnnspecError, match="column `test_mask`: the row is also in the split"):
        project.build_setup()


def test_nodes_inherit_predefined_graph_split(tmp_path):
    project = Project(tmp_path).write_spec("""
    graph { node v { x: float, y: float } }
    model M { output y = linear(v.x, 1) }
    train { predict v.y from y }""")
    project.write_table("graphs", id=range(3), split=["test", "train", "val"])
    project.write_table("nodes", graph=[0, 0, 1, 1, 2, 2], id=range(6), x=range(6), y=range(6))
    assert project.build_setup().partition.sets["v"].tolist() == [2, 2, 0, 0, 1, 1]


def test_timed_labels_default_to_time_split_of_labelled_rows(tmp_path):
    project = make_community_project(tmp_path, time=range(120), label=["a", "b"] * 50 + [""] * 20)
    split_ids = project.build_setup().partition.sets["person"]
    assert split_ids[:100].tolist() == [TRAIN] * 80 + [VAL] * 10 + [TEST] * 10


def test_time_split_always_trains_on_the_earliest_time():
    times = np.array([1.0] * 19 + [2.0])
    assert splits.assign_temporal_splits(times, TimeSplit()).tolist() == [TRAIN] * 19 + [TEST]


def test_second_edge_set_does_not_leak_held_out_links(tmp_path):
    # The links are random, and a third of the rows of `viewed` repeat them.
    pairs = np.stack(np.divmod(np.random.default_rng(0).permutation(400 * 400)[:2400], 400))
    project = Project(tmp_path).write_spec("""
    graph { node user  node item  edge bought: user -> item  edge viewed: user -> item }
    model M {
      codes = embed(item.id, 64)
      history = pool(codes[viewed.dst], sum, to = src)
      output score = dot(history[pairs(bought).src], codes[pairs(bought).dst]) / 64
    }
    train { predict bought from score  split = random(0.1, 0.4)  epochs = 1 }""")
    project.write_table("user", id=range(400))
    project.write_table("item", id=range(400))
    project.write_table("bought", src=pairs[0, :800], dst=pairs[1, :800])
    project.write_table("viewed", src=pairs[0], dst=pairs[1])
    assert abs(project.train().metrics["test"]["auc"] - 0.5) < 0.08


def test_unmasked_rows_of_second_edge_set_do_not_leak_negatives(tmp_path):
    pairs = np.stack(np.divmod(np.random.default_rng(0).permutation(200 * 30)[:2400], 30))
    project = Project(tmp_path).write_spec("""
    graph { node user  node item  edge bought: user -> item  edge viewed: user -> item }
    model M {
      codes = one_hot(item.id)
      history = pool(codes[viewed.dst], sum, to = src)
      output score = -dot(history[pairs(bought).src], codes[pairs(bought).dst]) + param([1])
    }
    train { predict bought from score  split = random(0.1, 0.4)  epochs = 1 }""")
    project.write_table("user", id=range(200))
    project.write_table("item", id=range(30))
    project.write_table("bought", src=pairs[0, :600], dst=pairs[1, :600])
    project.write_table("viewed", src=pairs[0], dst=pairs[1])
    assert project.train().metrics["test"]["auc"] == 0.5
