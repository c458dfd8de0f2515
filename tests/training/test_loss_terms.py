"""`minimize`: the loss value, training without `predict`, and rejected configurations."""

import numpy as np
import pytest
import torch

import gnnspec
from gnnspec.core.diagnostics import SpecError
from gnnspec.training.padding import BatchPadder
from gnnspec.training.splits import TEST, VAL
from gnnspec.training.trainer import open_trainer
from tests.training.projects import Project, make_community_project

SPEC = """graph {
  node v { x: float[2], label: float }
  edge e: v -- v
}
model M(beta = 4) {
  output y = linear(v.x, 1)
  output a = batch_norm(linear(v.x + noise(v.x), 3)) ** 2
  output b = pool(linear(v.x, 2)[e.src], sum)
}
train {
  STATEMENTS
}"""


def make_project(root, statements, graph_count=1):
    rng, project, nodes = np.random.default_rng(0), Project(root), np.arange(48)
    x, label = rng.normal(size=(48, 2)), rng.normal(size=48)
    graph = {"graph": nodes // 2 % graph_count} if graph_count > 1 else {}
    project.write_table("nodes", id=nodes, x_0=x[:, 0], x_1=x[:, 1], label=label, **graph)
    project.write_table("edges", src=nodes[::2], dst=nodes[1::2])
    return project.write_spec(SPEC.replace("STATEMENTS", statements))


def compute_first_loss(project):
    with open_trainer(project.build_setup()) as trainer:
        [batch] = trainer.task.iter_training_batches(np.random.default_rng(0))
        trainer.set_seed(1)
        loss = trainer.step_runner.compute_loss(batch).item()
        trainer.set_seed(1)
        return loss, trainer.task.compute_outputs(batch)


def test_the_means_of_the_outputs_are_added_to_the_loss(tmp_path):
    supervised_loss, _ = compute_first_loss(make_project(tmp_path, "predict v.label from y"))
    statements = "predict v.label from y\nminimize 0.1 * (a - b / 2) + b * beta\nminimize -a"
    loss, outputs = compute_first_loss(make_project(tmp_path, statements))
    expected = supervised_loss - 0.9 * outputs["a"].mean() + 3.95 * outputs["b"].mean()
    assert loss == pytest.approx(expected.item(), rel=1e-5)


def test_validation_is_deterministic_and_preserves_statistics(tmp_path):
    with open_trainer(make_project(tmp_path, "minimize 2 * a", 12).build_setup()) as trainer:
        weights = {name: x.clone() for name, x in trainer.model.state_dict().items()}
        scores = [trainer.evaluator.evaluate_split(split) for split in (VAL, TEST, VAL)]
        torch.testing.assert_close(trainer.model.state_dict(), weights, rtol=0, atol=0)
    assert scores[0] == scores[2] != scores[1]
    assert scores[0]["loss"] == pytest.approx(2 * scores[0]["a"])


def test_a_batch_with_loss_terms_is_not_padded(tmp_path):
    is_padded = []
    for statement in ("", "minimize b"):
        statements = f"predict v.label from y\nbatch = 4\n{statement}"
        setup = make_project(tmp_path, statements, 12).build_setup()
        with open_trainer(setup) as trainer:
            batch = next(iter(trainer.task.iter_training_batches(np.random.default_rng(0))))
        is_padded.append(BatchPadder(setup.program, setup.dataset).pad_batch(batch) is not None)
    assert is_padded == [True, False]


def test_a_contrastive_model_learns_embeddings_without_labels(tmp_path):
    project = make_community_project(tmp_path).write_spec("""
graph { node person { hint: float } edge knows: person -- person }
layer Encode(x) { return pass knows { message linear(x, 1)[src] aggregate mean } }
model M {
  x = standardize(person.hint)
  output z = Encode(x)
  output contrast = softplus(-z * x) + softplus(z * shuffle(x))
}
train { minimize contrast  epochs = 30  optimizer = adam(lr = 0.1) }""")
    run = project.train()
    losses = [epoch.val["loss"] for epoch in run.history.epochs]
    assert run.metrics["val"]["loss"] == min(losses) < 2 * np.log(2) - 0.1
    assert np.corrcoef(project.predict("person")["z"], np.arange(120) % 3)[0, 1] > 0.8


@pytest.mark.parametrize(
    ("statements", "message"),
    [
        ("minimize a * b", "a sum of outputs"),
        ("minimize a + 1", "a sum of outputs"),
        ("minimize mean(a)", "a sum of outputs"),
        ("minimize a / 0", "division by zero"),
        ("minimize 2 * c", "has no output `c`"),
        ("minimize a\nsampler = neighbors([2])", "only the rows that are predicted"),
        ("minimize a\nloss_terms = 1", "unknown setting `loss_terms`"),
    ],
)
def test_invalid_statements_are_rejected(tmp_path, statements, message):
    with pytest.raises(SpecError, match=message):
        gnnspec.compile(make_project(tmp_path, statements).spec)


def test_loss_terms_with_timestamped_labels_use_snapshots(tmp_path):
    project = make_project(tmp_path, "predict v.label from y\nminimize b")
    x = np.arange(48) / 48
    project.write_table("nodes", id=range(48), x_0=x, x_1=x, label=x, time=np.arange(48) // 8)
    with open_trainer(project.edit_spec("node v", 'node v at "time"').build_setup()) as trainer:
        [batch] = trainer.task.iter_training_batches(np.random.default_rng(0))
        assert len(trainer.task.compute_outputs(batch)["b"]) == 4
        assert batch.feed["v.x"].max() < 32 / 48


def test_noise_is_resampled_for_each_sample(tmp_path):
    project = make_project(tmp_path, "predict v.label from y\nsampler = neighbors([all])")
    project.edit_spec("linear(v.x, 1)", "linear(pool((v.x + noise(v.x))[e.src], sum, to = dst), 1)")
    with open_trainer(project.build_setup()) as trainer:
        [batch] = trainer.task.iter_training_batches(np.random.default_rng(0))
        first, second = (trainer.task.compute_outputs(batch)["y"] for _ in range(2))
        assert (first != second).all()
        assert trainer.evaluator.evaluate_split(VAL) == trainer.evaluator.evaluate_split(VAL)
