import numpy as np
import pytest

from gnnspec.inference import ranking
from gnnspec.training.held_out import HeldOutLinks
from gnnspec.training.splits import TEST, TRAIN, VAL
from gnnspec.training.trainer import open_trainer
from tests.training.projects import (
    Project,
    make_community_project,
    make_purchase_project,
    make_ring_project,
)

AUTOENCODER = """
graph { node v  edge e: v -- v }
model M {
  z = embed(v.id, 4)
  z += pass e { message z[src] aggregate mean }
  q = pairs(e)
  output score = dot(z[q.src], z[q.dst])
}
train { predict e from score  optimizer = adam(lr = 0.05)  epochs = 60 }
"""


def to_pair_set(index):
    return set(zip(*np.asarray(index).tolist(), strict=True))


def to_symmetric_pair_set(index):
    return to_pair_set(index) | to_pair_set(np.asarray(index)[::-1])


def get_query_pairs(batch, name, label):
    labels = batch.target_labels[0].labels[:, 0]
    return batch.feed[f"{name}.pairs.index"][:, : len(labels)][:, labels == label]


@pytest.mark.parametrize("seed", range(25))
def test_six_cycle_split_has_no_leakage(tmp_path, seed):
    project = Project(tmp_path)
    project.write_table("nodes", id=range(6))
    project.write_table("edges", src=range(6), dst=[1, 2, 3, 4, 5, 0])
    setup = project.write_spec(AUTOENCODER).build_setup(seed)
    cycle = to_symmetric_pair_set([range(6), [1, 2, 3, 4, 5, 0]])
    with open_trainer(setup) as trainer:
        [val], [test] = (
            trainer.task.iter_evaluation_batches(VAL),
            trainer.task.iter_evaluation_batches(TEST),
        )
        [step] = trainer.task.iter_training_batches(np.random.default_rng(seed))
    links = {
        "val": to_symmetric_pair_set(get_query_pairs(val, "e", 1)),
        "test": to_symmetric_pair_set(get_query_pairs(test, "e", 1)),
    }
    negatives = [to_symmetric_pair_set(get_query_pairs(batch, "e", 0)) for batch in (val, test)]
    supervision_links = to_symmetric_pair_set(get_query_pairs(step, "e", 1))

    assert all([*links.values(), *negatives, supervision_links])
    assert to_pair_set(test.feed["e.index"]) == cycle - links["test"]
    assert to_pair_set(val.feed["e.index"]) == cycle - links["test"] - links["val"]
    assert to_pair_set(step.feed["e.index"]) == to_pair_set(val.feed["e.index"]) - supervision_links
    assert supervision_links <= to_pair_set(val.feed["e.index"])
    assert not negatives[0] & negatives[1]
    assert not (negatives[0] | negatives[1]) & (cycle | {(n, n) for n in range(6)})


def test_duplicate_and_reverse_links_share_a_split(tmp_path):
    project = Project(tmp_path)
    src, dst = np.arange(30), (np.arange(30) + 1) % 30
    project.write_table("nodes", id=range(30))
    project.write_table("edges", src=[*src, *src, *dst], dst=[*dst, *dst, *src])
    with open_trainer(project.write_spec(AUTOENCODER.replace("--", "->")).build_setup()) as trainer:
        batches = [
            *trainer.task.iter_evaluation_batches(TEST),
            *trainer.task.iter_training_batches(np.random.default_rng(0)),
        ]
    for batch in batches:
        supervision_links = to_symmetric_pair_set(get_query_pairs(batch, "e", 1))
        assert supervision_links
        assert not supervision_links & to_pair_set(batch.feed["e.index"])


def add_second_edge_set(project, declaration):
    project.edit_spec(
        "edge bought: buyer -> item", f"edge bought: buyer -> item edge other: {declaration}"
    )
    edges = "other" if declaration.startswith("item") else "reverse(other)"
    return project.edit_spec("pass reverse(bought)", f"pass {edges}")


def test_reversed_copies_of_held_out_links_are_masked(tmp_path):
    project = add_second_edge_set(make_purchase_project(tmp_path), "item -> buyer")
    _, *rows = (line.split(",") for line in (project.data / "bought.csv").read_text().split())
    project.write_table("other", src=[row[1] for row in rows], dst=[row[0] for row in rows])
    with open_trainer(project.build_setup()) as trainer:
        [test] = trainer.task.iter_evaluation_batches(TEST)
    reversed_pairs = to_pair_set(test.feed["other.index"].flip(0))
    assert (
        len(reversed_pairs) == len(rows) - get_query_pairs(test, "bought", 1).shape[1] < len(rows)
    )
    assert not reversed_pairs & to_pair_set(get_query_pairs(test, "bought", 1))


@pytest.mark.parametrize("non_link_ratio", [0, 3])
def test_duplicates_of_held_out_links_are_masked(tmp_path, non_link_ratio):
    project = add_second_edge_set(make_purchase_project(tmp_path), "buyer -> item")
    _, *rows = (line.split(",") for line in (project.data / "bought.csv").read_text().split())
    bought = {(row[0], row[1]) for row in rows}
    non_links = sorted({(a, b) for a, _ in bought for _, b in bought} - bought)
    duplicates = sorted(bought)[::8]
    other_edges = duplicates + non_links[: 1 + non_link_ratio * len(duplicates)]
    project.write_table("other", src=[a for a, _ in other_edges], dst=[b for _, b in other_edges])
    with open_trainer(project.build_setup()) as trainer:
        [test] = trainer.task.iter_evaluation_batches(TEST)
    message_edges = to_pair_set(test.feed["other.index"])
    assert not message_edges & to_pair_set(get_query_pairs(test, "bought", 1))
    links = to_pair_set(trainer.setup.dataset.edges["bought"].index)
    assert len(message_edges - links) == len(other_edges) - len(duplicates)


def test_later_edges_of_other_sets_are_masked(tmp_path):
    project = add_second_edge_set(make_purchase_project(tmp_path), "buyer -> item")
    project.write_table("other", src=[0, 1, 2], dst=["i0"] * 3, time=[10, 450, 550])
    with open_trainer(project.build_setup(split="time(val = 400, test = 500)")) as trainer:
        message_edges = [
            next(iter(trainer.task.iter_evaluation_batches(split))).feed["other.index"]
            for split in (VAL, TEST)
        ]
    assert [index[0].tolist() for index in message_edges] == [[0], [0, 1]]


def test_time_split_supervises_only_links_after_message_edges(tmp_path):
    setup = make_purchase_project(tmp_path).build_setup()
    links, times = HeldOutLinks(setup, "bought"), setup.dataset.edges["bought"].time
    timestamp_by_pair = dict(zip(map(tuple, links.edges.index.T.tolist()), times, strict=True))
    for seed in range(5):
        message_mask, supervision_links = links.sample_supervision_links(
            0.3, np.random.default_rng(seed)
        )
        timestamps = [timestamp_by_pair[pair] for pair in to_pair_set(supervision_links)]
        assert (
            times[message_mask].max()
            < min(timestamps)
            <= max(timestamps)
            < times[links.split_ids == VAL].min()
        )


def test_recall_selects_best_epoch(tmp_path):
    with open_trainer(
        make_purchase_project(tmp_path).build_setup(select="recall", epochs="9")
    ) as trainer:
        trainer.fit()
    recalls = [epoch.val["recall@8"] for epoch in trainer.epochs]
    assert recalls[trainer.best_epoch - 1] == max(recalls) > min(recalls)


def test_recall_matches_expected_value(tmp_path):
    # In the training split, items a, b, c and d have degrees 3, 2, 1 and 0.
    project = make_purchase_project(tmp_path)
    project.write_table("buyer", id=range(5))
    project.write_table("item", id="abcd")
    split_names = ["train"] * 6 + ["test"] * 5
    project.write_table("bought", src="00011223344", dst="abcababaddc", split=split_names)
    with open_trainer(project.build_setup(top_k="1")) as trainer:
        recall = trainer.compute_metrics(baseline=True)["test"]["recall@1"]
    # The top item is b for buyer 2 (1 of 1 test links), and a for buyers 3 (1 of 2) and 4 (0 of 1).
    assert recall == pytest.approx((1 + 1 / 2 + 0) / 3)


def test_node_and_link_targets_train_jointly(tmp_path):
    project = (
        make_community_project(tmp_path)
        .write_spec(AUTOENCODER)
        .edit_spec("node v ", "node v { label: class } ")
    )
    project.edit_spec("  q =", "  output side = linear(z, 3) q =")
    scores = project.edit_spec("epochs", "predict v.label from side epochs").train().metrics["test"]
    assert scores["auc"] > 0.7
    assert scores["accuracy"] > 0.8
    assert len(project.predict("v")["label"]) == 120


def test_negatives_are_sampled_within_each_graph(tmp_path):
    setup = make_ring_project(tmp_path).write_spec(AUTOENCODER).build_setup()
    links = HeldOutLinks(setup, "e")
    training_negatives, _ = links.sample_training_negatives(
        links.positives[TRAIN], np.random.default_rng(0)
    )
    graph = setup.dataset.nodes["v"].graph
    for negatives in (training_negatives, links.negatives[TEST]):
        assert negatives.size
        assert np.array_equal(graph[negatives[0]], graph[negatives[1]])


@pytest.mark.parametrize("make_project", [make_community_project, make_ring_project])
def test_ranking_matches_brute_force_sort(tmp_path, monkeypatch, make_project):
    monkeypatch.setattr(ranking, "_PAIRS_PER_CALL", 500)
    dataset = make_project(tmp_path).write_spec(AUTOENCODER).build_setup().dataset
    nodes, existing_pairs = dataset.nodes["v"], dataset.edges["e"].index
    table = np.random.default_rng(0).integers(0, 9, (nodes.count, nodes.count)).astype(np.float32)
    graph = np.zeros(nodes.count) if nodes.graph is None else nodes.graph
    sources, linked = np.arange(0, nodes.count, 3), to_pair_set(existing_pairs)

    top, logits = ranking.LinkCandidates(dataset, "e").find_top_pairs(
        lambda p: table[*p], sources, existing_pairs, 2
    )

    expected = []
    for a in sources:
        others = [b for b in np.flatnonzero(graph == graph[a]) if b != a and (a, b) not in linked]
        expected += [[a, b] for b in sorted(others, key=lambda b: -table[a, b] - table[b, a])[:2]]
    assert top.T.tolist() == expected
    assert np.array_equal(logits, (table + table.T)[*top] / 2)


def test_recommendations_are_ranked_new_links_in_expected_group(tmp_path):
    project = make_purchase_project(tmp_path)
    run = project.train()
    assert run.metrics["test"]["auc"] > 0.8
    assert run.metrics["test"]["recall@8"] > 0.9 > 0.6 > run.baseline["test"]["recall@8"]

    top = project.predict("bought", top_k=2)
    bought = {
        tuple(line.split(",")[:2]) for line in (project.data / "bought.csv").read_text().split()
    }
    pairs = list(zip(top["src"], top["dst"], strict=True))
    assert top["rank"] == [1, 2] * 60
    assert not bought & {(str(buyer), item) for buyer, item in pairs}
    assert np.mean([buyer % 2 == int(item[1:]) % 2 for buyer, item in pairs]) > 0.9

    project.write_table("asked", src=top["src"][:3], dst=top["dst"][:3])
    pair_predictions = project.predict("bought", pairs=project.data / "asked.csv")
    assert pair_predictions["probability"] == pytest.approx(top["probability"][:3], abs=1e-6)


@pytest.mark.parametrize("settings", [{"hide": 0}, {"batch": 50, "negatives": 3, "epochs": 15}])
def test_undirected_links_are_learned(tmp_path, settings):
    run = make_community_project(tmp_path).write_spec(AUTOENCODER).train(**settings)
    assert run.metrics["test"]["auc"] > 0.7 > run.baseline["test"]["auc"]


def test_recall_does_not_rank_nodes_that_are_later_than_the_link(tmp_path):
    project = Project(tmp_path).write_spec("""
    graph { node user  node item { rank: float }  edge bought: user -> item }
    model M { output score = item.rank[pairs(bought).dst] + param([1]) }
    train { predict bought from score  top_k = 1  epochs = 1 }""")
    project.write_table("user", id=range(3))
    project.write_table("item", id="abcd", rank=[1, 0, 2, 3], time=[0, 0, 5, 9])
    splits = ["train", "test", "test"]
    project.write_table("bought", src=range(3), dst="aac", time=[1, 2, 6], split=splits)
    assert project.train().metrics["test"]["recall@1"] == 1


def test_dense_second_edge_set_does_not_inflate_recall(tmp_path):
    # Every pair is viewed, so the pairs without a visible row would be the held-out links.
    pairs = np.stack(np.divmod(np.random.default_rng(0).permutation(100 * 30), 30))
    project = Project(tmp_path).write_spec("""
    graph { node user  node item  edge bought: user -> item  edge viewed: user -> item }
    model M {
      codes = one_hot(item.id)
      history = pool(codes[viewed.dst], sum, to = src)
      output score = -dot(history[pairs(bought).src], codes[pairs(bought).dst]) + param([1])
    }
    train { predict bought from score  split = random(0.1, 0.4)  top_k = 3  epochs = 1 }""")
    project.write_table("user", id=range(100))
    project.write_table("item", id=range(30))
    project.write_table("bought", src=pairs[0, :300], dst=pairs[1, :300])
    project.write_table("viewed", src=pairs[0], dst=pairs[1])
    assert project.train().metrics["test"]["recall@3"] == pytest.approx(3 / 29, abs=0.07)
