"""Compares the metric values that `inference.metrics` computes."""

from gnnspec.inference.records import Run

_MINIMIZED_METRICS = ("loss", "rmse", "mae")


def compute_minimization_score(metric: str, value: float) -> float:
    """Return `value`, negated if higher is better for `metric`, so that lower is better."""
    return value if metric.rpartition(".")[2] in _MINIMIZED_METRICS else -value


def describe_metrics_below_baseline(run: Run) -> str | None:
    """List each metric on which the model is worse than the baseline, on the last held-out split.

    The loss is excluded, since it is only a surrogate for the task metrics.
    """
    split = "test" if run.metrics["test"] else "val"
    baseline = run.baseline[split]
    shortfalls = [
        f"{name} {value:.4f} against {baseline[name]:.4f}"
        for name, value in run.metrics[split].items()
        if name != "loss"
        and name in baseline
        and compute_minimization_score(name, value)
        > compute_minimization_score(name, baseline[name])
    ]
    if not shortfalls:
        return None
    details = ", ".join(shortfalls)
    return f"the model is worse than the trivial baseline on the {split} split: {details}"
