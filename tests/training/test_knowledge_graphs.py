"""Typed pairs: the factorized score, the loss over all candidates, and filtered ranking."""

from unittest.mock import Mock

import numpy as np
import pytest
import torch
from scipy.stats import rankdata

import gnnspec
from gnnspec.compiler.passes.bilinear import build_factor_program
from gnnspec.core.diagnostics import SpecError
from gnnspec.errors import GnnspecError
from gnnspec.inference import link_scorers
from gnnspec.inference.ranking import LinkCandidates
from gnnspec.nn.loading import build_replica
from gnnspec.tools.scaffold import generate_spec
from gnnspec.training.splits import TEST
from gnnspec.training.trainer import open_trainer
from tests.support.backends import compile_text
from tests.training.projects import Project, make_community_project

ENTITY_COUNT, RELATION_COUNT = 24, 3
SPEC = """use std.knowledge (CompGCN, ComplEx, DistMult, Reciprocal)
graph {
  node entity
  edge fact: entity -> entity { relation: class }
}
model M {
  q = pairs(fact, by = fact.relation)
  x = embed(entity.id, 8)
  r = Reciprocal(q.relation, q.inverse, 8)
  output score = SCORE
}
train {
  predict fact from score
  epochs = 2
}"""
ENCODED = "CompGCN(x, fact, fact.relation, param([classes(fact.relation), 8]), 8)[0]"


def make_triples():
    """Each relation links a group of four entities to another group."""
    head, relation, tail = np.mgrid[:ENTITY_COUNT, :RELATION_COUNT, :ENTITY_COUNT].reshape(3, -1)
    triples = np.stack([head, relation, tail])[:, (head // 4 + relation) % 6 == tail // 4]
    splits = np.random.default_rng(0).choice(3, triples.shape[1], p=[0.8, 0.1, 0.1])
    return triples.T, splits


def make_triple_project(root, score="ComplEx(x, q, r)"):
    project, (triples, splits) = Project(root), make_triples()
    project.data.mkdir(parents=True)
    for split, name in enumerate(("train", "valid", "test")):
        lines = (f"e{h:02}\tr{r}\te{t:02}\n" for h, r, t in triples[splits == split])
        (project.data / f"{name}.txt").write_text("".join(lines), encoding="utf-8")
    return project.write_spec(SPEC.replace("SCORE", score))


def score_all_triples(model, is_inverse, visible_triples):
    """Return `[head, relation, tail]` logits, from the spec's own score of each triple."""
    grid = np.mgrid[:ENTITY_COUNT, :RELATION_COUNT, :ENTITY_COUNT]
    head, relation, tail = grid.reshape(3, -1)
    feed = {
        "entity.id": np.arange(ENTITY_COUNT),
        "fact.index": visible_triples.T[[0, 2]],
        "fact.relation": visible_triples[:, 1].copy(),
        "fact.pairs.index": np.stack([head, tail]),
        "fact.pairs.relation": relation,
        "fact.pairs.inverse": np.full((len(head), 1), is_inverse),
    }
    # `init` names the sets after their tables.
    names = {
        x.name: x.name.replace("nodes", "entity").replace("edges", "fact")
        for x in model.interface.inputs
    }
    with torch.no_grad():
        scores = model({name: feed[key] for name, key in names.items()})["score"]
    return scores.numpy().reshape(grid.shape[1:])


@pytest.mark.parametrize(
    "score",
    [
        "ComplEx(x, q, r)",
        f"DistMult({ENCODED}, q, r)",
        "dot(sign(x[q.src][:3] * r[:3]), sign(x[q.dst][:3]))",  # Produces many tied scores.
        "-norm(x[q.src] + r - x[q.dst], 1)",  # Cannot be factorized.
    ],
)
def test_metrics_equal_a_brute_force_ranking(tmp_path, score):
    triples, splits = make_triples()
    is_true = np.zeros((ENTITY_COUNT, RELATION_COUNT, ENTITY_COUNT), bool)
    is_true[*triples.T] = True
    with open_trainer(make_triple_project(tmp_path, score).build_setup()) as trainer:
        trainer.train_epoch(1, 1.0)
        actual = trainer.evaluator.evaluate_split(TEST, final=True)
    ranks, model = [], trainer.model.eval()
    tail_scores, head_scores = (
        score_all_triples(model, is_inverse, triples[splits < TEST]) for is_inverse in (False, True)
    )
    for h, r, t in triples[splits == TEST]:
        for scores, is_answer, answer in (
            (tail_scores[h, r], is_true[h, r], t),
            (head_scores[:, r, t], is_true[:, r, t], h),
        ):
            ranks.append(rankdata(-np.append(scores[answer], scores[~is_answer]))[0])
    assert actual["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))
    for cutoff in (1, 3, 10):
        assert actual[f"hits@{cutoff}"] == pytest.approx(np.mean(np.array(ranks) <= cutoff))


def test_the_loss_is_a_softmax_over_all_candidates(tmp_path):
    triples, splits = make_triples()
    with open_trainer(make_triple_project(tmp_path).build_setup()) as trainer:
        [batch] = trainer.task.iter_training_batches(np.random.default_rng(0))
        actual = trainer.step_runner.compute_loss(batch).item()
    tail_losses, head_losses = (
        -torch.tensor(score_all_triples(trainer.model, is_inverse, triples)).log_softmax(axis)
        for is_inverse, axis in ((False, 2), (True, 0))
    )
    expected = (tail_losses + head_losses)[*triples[splits == 0].T].mean() / 2
    assert actual == pytest.approx(expected.item(), rel=1e-5)


def test_scored_triples_are_excluded_from_message_passing(tmp_path):
    setup = make_triple_project(tmp_path, f"DistMult({ENCODED}, q, r)").build_setup()
    with open_trainer(setup) as trainer:
        [batch] = trainer.task.iter_training_batches(np.random.default_rng(0))
    visible, scored = (
        set(map(tuple, batch.feed[name].T.tolist())) for name in ("fact.index", "fact.pairs.index")
    )
    triples, splits = make_triples()
    assert visible and scored and not visible & scored
    assert visible | scored == set(map(tuple, triples[splits == 0][:, [0, 2]].tolist()))


@pytest.mark.parametrize(
    ("score", "is_bilinear"),
    [
        ("dot(x[q.src], x[q.dst]) / 3 + linear(x[q.dst], 1) + linear(x[q.src], 1)", True),
        ("linear(tanh(x[q.src]) * relu(linear(x[q.dst], 4)), 1)", True),
        ("dot(x[q.src] @ param([4, 4]), normalize(x[q.dst]))", True),
        ("linear(concat(x[q.src], x[q.dst], x[q.src] * x[q.dst]), 1)", True),
        ("mlp(x[q.src] * x[q.dst], [4, 1])", False),
        ("dot(x[q.src] + x[q.dst], x[q.dst])", False),
        ("sum(x[q.src] / x[q.dst])", False),
        ("max(x[q.src] * x[q.dst])", False),
        ("dot(on(x[reverse(q).src], q), x[q.dst])", False),
    ],
)
def test_a_factorized_score_differs_by_a_constant_per_query(tmp_path, score, is_bilinear):
    model = compile_text(
        tmp_path,
        f"""graph {{ node v {{ x: float[4] }} edge e: v -> v }}
        model M {{ x = v.x  q = pairs(e)  output score = {score} }}
        train {{ predict e from score }}""",
    ).eval()
    program = build_factor_program(model.program, model.program.targets[0], has_src=True)
    assert (program is not None) == is_bilinear
    if program is None:
        return
    feed = {"v.x": torch.randn(5, 4, generator=torch.Generator().manual_seed(0))}
    expected = model(feed | {"e.pairs.index": np.mgrid[:5, :5].reshape(2, -1)})["score"].view(5, 5)
    factors = build_replica(program, model)(feed | {"e.pairs.index": np.tile(np.arange(5), (2, 1))})
    for name, scores in (("dst", expected), ("src", expected.T)):
        difference = factors[f"{name}.query"] @ factors[f"{name}.candidates"].T - scores
        torch.testing.assert_close(difference, difference[:, :1].expand(5, 5))


@pytest.fixture(scope="module")
def trained_project(tmp_path_factory):
    project = make_triple_project(tmp_path_factory.mktemp("triples"))
    project.write_spec(generate_spec(project.data).text)
    return project, project.train(size=16, epochs=30)


def test_init_writes_a_model_that_completes_the_graph(trained_project):
    _, run = trained_project
    assert run.metrics["test"]["mrr"] > 0.9 > 0.3 > run.baseline["test"]["mrr"]


def test_sampled_negatives_train_the_same_model(trained_project):
    project, _ = trained_project
    run = project.train(project.root / "sampled", size=16, epochs=30, negatives=8)
    assert run.metrics["test"]["mrr"] > 0.8


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("by = fact.relation", "by = entity.id", "a class attribute of `fact`"),
        ("ComplEx(x, q, r)", "dot(x[q.src], x[q.dst])", "does not depend on the relation"),
        ("epochs = 2", "sampler = neighbors([2])", "which a `sampler` omits"),
    ],
)
def test_invalid_typed_pairs_are_rejected(tmp_path, old, new, message):
    with pytest.raises(SpecError, match=message):
        gnnspec.compile(make_triple_project(tmp_path).edit_spec(old, new).spec)


def test_evaluate_reproduces_training_metrics(tmp_path):
    project = make_triple_project(tmp_path, f"DistMult({ENCODED}, q, r)")
    expected = project.train().metrics["test"]
    actual = gnnspec.evaluate(project.run, project.data)
    assert {name: actual[name] for name in ("mrr", "hits@10")} == pytest.approx(
        {name: expected[name] for name in ("mrr", "hits@10")}
    )


def test_predict_completes_and_scores_queries(trained_project):
    project, _ = trained_project
    triples, _ = make_triples()
    model, queries = gnnspec.load(project.run), project.root / "queries.csv"
    logits = {side: score_all_triples(model, side == "src", triples) for side in ("src", "dst")}
    for side, text, scores, is_known in (
        ("dst", "head,relation\ne01,r2", logits["dst"][1, 2], np.arange(24) // 4 == 2),
        ("src", "relation,tail\nr2,e09", logits["src"][:, 2, 9], np.arange(24) // 4 == 0),
    ):
        queries.write_text(text, encoding="utf-8")
        weights = np.exp(scores) * ~is_known
        best = np.argsort(-weights)[:3]
        for runs in (project.run, [project.run] * 2):
            table = gnnspec.predict(runs, project.data, pairs=queries, top=3).to_pydict()
            assert table[side] == [f"e{node:02}" for node in best]
            assert (table["relation"], table["rank"]) == (["r2"] * 3, [1, 2, 3])
            np.testing.assert_allclose(table["probability"], weights[best] / weights.sum(), 1e-3)
    queries.write_text("head,relation,tail\ne01,r2,e09\ne01,r2,e20", encoding="utf-8")
    true_rank, false_rank = gnnspec.predict(project.run, project.data, pairs=queries)["rank"]
    assert true_rank.as_py() == 1 < false_rank.as_py()
    assert gnnspec.predict(project.run, project.data, top=2).num_rows == 24 * 3 * 2
    assert gnnspec.predict(project.run, project.data, ids=["e05"], top=2).num_rows == 3 * 2
    queries.write_text("head,relation\ne01,r7", encoding="utf-8")
    with pytest.raises(GnnspecError, match="`r7` is not a relation"):
        gnnspec.predict(project.run, project.data, pairs=queries)


@pytest.mark.parametrize("arrow", ["--", "->"])
def test_factorized_score_preserves_ranking_of_untyped_links(tmp_path, monkeypatch, arrow):
    project = make_community_project(tmp_path).write_spec(f"""
graph {{ node person edge knows: person {arrow} person }}
model M {{
  x = embed(person.id, 4)
  q = pairs(knows)
  output score = dot(x[q.src], linear(x[q.dst], 4)) + linear(x[q.src], 1)
}}
train {{ predict knows from score  epochs = 1 }}""")
    project.train()
    expected = project.predict("knows", top_k=5)
    monkeypatch.setattr(link_scorers, "MIN_FACTORIZED_PAIRS", 0)
    score_pairs = Mock(side_effect=LinkCandidates.score_pairs)
    monkeypatch.setattr(LinkCandidates, "score_pairs", lambda *arguments: score_pairs(*arguments))
    actual = project.predict("knows", top_k=5)
    assert actual.pop("probability") == pytest.approx(expected.pop("probability"))
    assert actual == expected
    assert [call.args[2].shape[1] for call in score_pairs.call_args_list] == [120 * 5]
