import numpy as np
import pandas as pd
import pytest

import gnnspec
from gnnspec.data.task_files import attach_task

SPEC = """graph {
  node user at none
  node event at "time" { value: float }
  edge actor: event -> user from "user_id"
  node task at "time" { label: float }
  edge subject: task -> user from "user_id"
}
model Probe {
  newest = pool(age(event)[actor.src], min, to = dst)
  third = pool(event.value[actor.src] * float(recency(actor) == 2), max, to = dst)
  average = pool(event.value[actor.src], mean, to = dst)
  pause = pool(gap(actor) * float(recency(actor) == 0), max, to = dst)
  output probe = pool(concat(newest, third, average, pause)[subject.dst], sum, to = src) EXTRA
  output score = linear(probe, 1)
}
train {
  predict task.label from score
  epochs = 1
  SAMPLER
}
"""


@pytest.mark.parametrize(
    ("sampler", "extra", "length"),
    [
        ("sampler = neighbors([all, 4], recent = true)", "", 4),
        ("", "+ 0 * pool(event.value, max)", 1000),
    ],
    ids=["recent", "snapshots"],
)
def test_ages_recency_and_baseline_match_pandas(tmp_path, sampler, extra, length):
    rng, start = np.random.default_rng(0), pd.Timestamp("2024-01-01 08:00")
    events = pd.DataFrame(
        {
            "user_id": rng.integers(5, size=200),
            "time": start + pd.to_timedelta(rng.permutation(200) * 3, "s"),
            "value": rng.random(200),
        }
    )
    task = pd.DataFrame(
        {
            "user_id": np.tile(range(5), 14),
            "time": start + pd.to_timedelta(np.arange(14).repeat(5) * 30 + 150, "s"),
            "label": rng.random(70),
            "split": np.repeat(["train", "val", "test"], [60, 5, 5]),
        }
    )
    spec, data = tmp_path / "probe.gnn", {"event": events}
    spec.write_text(SPEC.replace("SAMPLER", sampler).replace("EXTRA", extra))
    run = gnnspec.train(spec, attach_task(data, task), tmp_path / "run", quiet=True)

    def compute_probe(user, time):
        past = events[(events.user_id == user) & (events.time <= time)].sort_values("time")
        days = (time - past.time.iloc[-1]).total_seconds() / 86400
        pause = past.time.diff().iloc[-1].total_seconds() / 86400
        return days, past.value.iloc[-3], past.value.iloc[-length:].mean(), pause

    for questions, row_count in ((task[["user_id", "time"]], 70), (None, 5)):
        actual = gnnspec.predict(tmp_path / "run", data, task=questions).to_pandas()
        expected = list(map(compute_probe, actual.user_id, actual.time))
        assert len(actual) == row_count
        np.testing.assert_allclose(actual.filter(like="probe"), expected, rtol=1e-5)
    assert set(actual.time) == {events.time.max()}
    history = task.groupby("user_id").label.transform(lambda x: x.rolling(10).mean().shift())
    assert run.baseline["test"]["mae"] == pytest.approx((history - task.label)[65:].abs().mean())
