import numpy as np
import pandas as pd
import pytest

import gnnspec
from gnnspec.data import DataError

SPEC = """graph {
  node item { label: float }
}
model Lookup {
  output score = SCORE
}
train {
  predict item.label from score
  optimizer = adam(lr = 0.1)
  select = last
  loss = mae
  epochs = 200
}
"""
# The median label minimizes the loss of an unknown item, and is far from the mean.
LABELS = np.where(np.arange(200) % 5 == 0, 10.0, 0.0)


def train_lookup(directory, score, **options):
    items = pd.DataFrame({"id": [f"p{x}" for x in range(200)], "label": LABELS, "split": "train"})
    (directory / "spec.gnn").write_text(SPEC.replace("SCORE", score))
    gnnspec.train(directory / "spec.gnn", {"item": items}, directory / "run", quiet=True, **options)
    return items[["id"]]


def test_unseen_id_uses_trained_embedding_and_preserves_other_predictions(tmp_path):
    items = train_lookup(tmp_path, "embed(item.id, 1, init = zeros)")
    expected = gnnspec.predict(tmp_path / "run", {"item": items})["label"].to_pylist()
    items = pd.concat([items, pd.DataFrame({"id": ["new"]})])
    with pytest.warns(UserWarning, match="ids unseen in training.*`new`"):
        *actual, unseen = gnnspec.predict(tmp_path / "run", {"item": items})["label"].to_pylist()
    assert actual == expected == pytest.approx(LABELS, abs=1)
    assert unseen == pytest.approx(np.median(LABELS), abs=0.5)
    assert [len(x) for x in gnnspec.load(tmp_path / "run").parameters()] == [201]


def test_id_used_as_weight_dimension_has_no_unseen_row(tmp_path):
    train_lookup(tmp_path, "embed(item.id, 1) + linear(one_hot(item.id), 1)", epochs=1)
    with pytest.raises(DataError, match="has no embedding for `new`"):
        gnnspec.predict(tmp_path / "run", {"item": pd.DataFrame({"id": ["p1", "new"]})})
