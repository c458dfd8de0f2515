import numpy as np
import pandas as pd
import pytest

import gnnspec
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.core.diagnostics import SpecError
from gnnspec.tools.scaffold import generate_spec
from gnnspec.training.setup import load_training_data

START = pd.Timestamp("2024-01-01")
TARGET = "future(list(orders.itemId, where = orders.quantity > 1), days = 10)"
SPEC = """graph {
  node users from "userId"
  node items from "itemId"
  node orders at "date" { quantity: float }
  edge buyer: orders -> users from "userId"
  edge item: orders -> items from "itemId"
  node task at "time"
  edge subject: task -> users from "userId"
  edge next: task -> items = future(list(orders.itemId), days = 10)
}
model Popularity {
  output score = linear(degree(item), 1)[pairs(next).dst]
}
train {
  predict next from score
}
"""


@pytest.fixture(scope="module")
def tables():
    """Each user buys from one of four groups of ten items."""
    rng = np.random.default_rng(0)
    users = rng.integers(24, size=1500)
    orders = {
        "userId": users,
        "itemId": [f"i{x}" for x in users % 4 * 10 + rng.integers(10, size=1500)],
        "date": START + pd.to_timedelta(rng.integers(80, size=1500), "D"),
        "quantity": rng.integers(1, 4, size=1500),
    }
    return {
        "users": pd.DataFrame({"userId": range(24)}),
        "items": pd.DataFrame({"itemId": [f"i{x}" for x in range(40)]}),
        "orders": pd.DataFrame(orders),
    }


def list_expected_links(orders, time):
    end = time + pd.Timedelta(days=10)
    rows = orders[(orders.date > time) & (orders.date <= end) & (orders.quantity > 1)]
    return set(zip(rows.userId, [time] * len(rows), rows.itemId, strict=True))


def test_declared_links_are_labelled_trained_and_ranked_using_earlier_edges(tmp_path, tables):
    spec, run_directory, orders = tmp_path / "spec.gnn", tmp_path / "run", tables["orders"]
    spec.write_text(generate_spec(tables, [TARGET], entity="users").text)
    links = load_training_data(check_file(spec), tables).edges["next_items"]
    times = [START + pd.Timedelta(days=days) for days in range(19, 70, 10)]
    actual = list(zip(*(column.to_pylist() for column in links.keys.values()), strict=True))
    assert sorted(actual) == sorted(x for t in times for x in list_expected_links(orders, t))

    last_pairs = links.index[:, -1:]
    user, time, item = actual[-1]
    is_repeat = (orders.userId == user) & (orders.itemId == item) & (orders.quantity > 1)
    dates = orders.date[is_repeat & (orders.date <= time)]
    expected_repeats = [len(dates), (time - dates.max()).days]
    assert links.events.summarize_repeats(last_pairs).tolist() == [expected_repeats]

    run = gnnspec.train(spec, tables, run_directory, quiet=True, epochs=8, top_k=10)
    questions = pd.DataFrame({"userId": range(23, -1, -1), "time": times[-1]})
    top = gnnspec.predict(run_directory, tables, task=questions).to_pandas()
    assert list(top) == ["userId", "time", "itemId", "rank", "probability"]
    assert top.userId.tolist() == questions.userId.repeat(10).tolist()
    expected = pd.DataFrame(list_expected_links(orders, times[-1]), columns=list(top)[:3])
    is_hit = expected.merge(top, how="left")["rank"].notna()
    recall = is_hit.groupby(expected.userId).mean().mean()
    assert run.metrics["test"]["recall@10"] == pytest.approx(recall)
    assert recall > 0.9
    with pytest.warns(UserWarning, match="each label sees only its past"):
        assert gnnspec.evaluate(run_directory, tables)["recall@10"] == pytest.approx(recall)

    past = tables | {"orders": orders[orders.date <= times[-1]]}
    actual = gnnspec.predict(run_directory, past, task=questions).to_pandas()
    pd.testing.assert_frame_equal(actual, top, rtol=1e-5)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("degree(item)", "degree(next)", "reads `next`, whose links are in the future"),
        ("orders.itemId", "orders.userId", "not a foreign key into `items`"),
        ("list(orders.itemId)", "count(orders)", "must be a `list`"),
        ("[pairs(next).dst]", "[pairs(next).dst] output y = repeats(item)", "`repeats` requires"),
        ("task -> items", "users -> items", "a label of the set `task`"),
        ("from score", "from score causal = false", "always scored on their past"),
    ],
)
def test_invalid_declared_links_are_rejected(tmp_path, old, new, message):
    (tmp_path / "spec.gnn").write_text(SPEC.replace(old, new))
    with pytest.raises(SpecError, match=message):
        check_file(tmp_path / "spec.gnn")
