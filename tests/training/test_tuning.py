"""`tune(...)` ranges, and the search over them."""

import pytest

from gnnspec import SpecError
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.errors import GnnspecError
from gnnspec.inference.records import Epoch
from gnnspec.training.evaluation import Evaluator
from gnnspec.training.progress import Progress
from gnnspec.training.search_space import SearchSpace
from gnnspec.training.splits import VAL
from gnnspec.training.tuning import smooth_selected_score, tune_spec
from tests.training.projects import Project, make_community_project

GRAPH = "graph { node n { x: float, y: float } }\n"


def check_text(tmp_path, text, **overrides):
    return check_file(Project(tmp_path).write_spec(GRAPH + text).spec, overrides)


def test_tune_evaluates_to_its_default(tmp_path):
    text = """
const SCALE = tune(2, low = 1, high = 4)
model M(width = tune(3, [3, 5]), mode = tune("a", ["a", "b"])) {
  output wide = linear(n.x, where(mode == "a", width * SCALE, 1))
  output z = linear(wide, 1)
}
train {
  predict n.y from z
  loss = tune(mae, [mae, mse])
  optimizer = sgd(lr = tune(0.5, low = 1e-4, high = 1, log = true))
}"""
    program = check_text(tmp_path, text)
    assert program.outputs["wide"].shape == (6,)
    assert (program.settings.loss, program.settings.optimizer.lr) == ("mae", 0.5)
    assert check_text(tmp_path, text, mode="b").outputs["wide"].shape == (1,)


def test_user_definition_shadows_tune(tmp_path):
    text = "layer tune(x) { return linear(x, 7) }\nmodel M { output z = tune(n.x) }"
    assert check_text(tmp_path, text).outputs["z"].shape == (7,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("tune(1)", "either `choices`"),
        ("tune(1, [])", "non-empty list"),
        ("tune(9, low = 1, high = 4)", "not in the range"),
        ("tune(1, low = 0, high = 4, log = true)", "`low` > 0"),
        ("tune(1, [tune(1, [1])])", "nested"),
    ],
)
def test_invalid_range_is_rejected(tmp_path, call, message):
    with pytest.raises(SpecError, match=message):
        check_text(tmp_path, f"model M(k = {call}) {{ output z = n.x * k }}")


@pytest.mark.parametrize("line", ["", "optimizer = sgd", "optimizer = sgd(0.5, momentum = 0.9)"])
def test_default_ranges_preserve_settings(tmp_path, line):
    text = "model M(width = 1) { output z = linear(n.x, width) }\ntrain { predict n.y from z\n"
    program = check_text(tmp_path, text + line + " }")
    space = SearchSpace.from_program(program)
    assert list(space.ranges) == ["width", "optimizer.1", "optimizer.2"]
    marked = check_text(tmp_path, space.source.text.removeprefix(GRAPH))
    assert marked.settings.optimizer == program.settings.optimizer


@pytest.mark.parametrize(("max_rounds", "expected"), [(12, [3, 4, 12]), (6, [3, 4]), (3, [3])])
def test_initial_trials_lie_within_the_ranges(tmp_path, max_rounds, expected):
    text = f"""model M(
  rounds = tune(3, low = 1, high = {max_rounds}),
  drop = tune(0.5, [0.2]),
  deep_gcn = tune(false, [true]),
  residual = tune(true, [true, false]),
  normalization = tune(batch_norm, [batch_norm, layer_norm]),
) {{ output z = n.x }}"""
    trials = SearchSpace.from_program(check_text(tmp_path, text)).list_initial_trials()
    assert [trial["rounds"] for trial in trials] == expected


def test_score_averages_the_validated_epochs_around_the_selected_one():
    scores = {0: 0.9, 2: 0.6, 4: 0.3}
    epochs = [
        Epoch(loss=1, lr_scale=1, val={"auc": scores[index]} if index in scores else {})
        for index in range(40)
    ]
    assert smooth_selected_score(epochs, 1, "auc") == pytest.approx(0.75)
    assert smooth_selected_score(epochs, 3, "auc") == pytest.approx(0.6)
    assert smooth_selected_score(epochs[:19], 1, "auc") == 0.9
    assert smooth_selected_score(epochs, 0, "auc") is None


def test_search_resumes_and_rewrites_only_the_defaults(tmp_path, monkeypatch):
    project = make_community_project(tmp_path)
    project.edit_spec("lr = 0.05)", "lr   = tune(1e-9, [1e-9, 0.05, -1]))  # Too low.")
    project.edit_spec("epochs = 40", "epochs = 15")
    original, splits = project.spec.read_text(), set()
    evaluate_split = Evaluator.evaluate_split

    def record_split(evaluator, split, **options):
        splits.add(split)
        return evaluate_split(evaluator, split, **options)

    def run_search(output=project.spec, **options):
        return tune_spec(project.spec, project.data, output, 5, Progress(quiet=True), **options)

    monkeypatch.setattr(Evaluator, "evaluate_split", record_split)
    [first] = run_search(max_trials=1).study.trials
    trials = run_search(max_trials=3).study.trials
    assert trials[0].seconds == first.seconds
    assert sorted(trial.state for trial in trials) == ["complete", "complete", "failed"]
    assert project.spec.read_text() == original.replace("tune(1e-9", "tune(0.05")
    assert splits == {VAL}
    with pytest.raises(GnnspecError, match="--overwrite"):
        run_search(project.data / "nodes.csv")


def test_underperforming_trials_are_pruned(tmp_path):
    project = Project(tmp_path)
    project.write_table("nodes", id=range(50), x=range(50), y=range(50))
    project.write_spec(
        GRAPH
        + """
model M { output z = linear(standardize(n.x), 1, init = zeros) }
train {
  predict n.y from z
  optimizer = sgd(lr = tune(0.1, low = 1e-4, high = 0.1, log = true))
  epochs = 10
}"""
    )
    result = tune_spec(
        project.spec, project.data, project.spec, 5, Progress(quiet=True), max_trials=8
    )
    pruned = [trial for trial in result.study.trials if trial.state == "pruned"]
    assert any(max(trial.curve) < 10 for trial in pruned)
    assert check_file(project.spec).settings.optimizer.lr == result.best.parameters["optimizer"]
