import pytest

from gnnspec import SpecError
from gnnspec.compiler.frontend.checker import check_file
from gnnspec.core.settings import Adam, FoldSplit, WeightGroup
from tests.training.projects import make_community_project


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return make_community_project(tmp_path_factory.mktemp("settings")).spec


def test_settings_accept_positional_keyword_and_bare_forms(spec):
    overrides = {"optimizer": "adamw(1, eps = 0.5)", "split": "kfold", "groups": 'weights("h*", 2)'}
    settings = check_file(spec, overrides).settings
    assert settings.optimizer == Adam(kind="adamw", lr=1.0, eps=0.5)
    assert settings.split == FoldSplit()
    assert settings.groups == (WeightGroup(pattern="h*", weight_decay=2.0),)


@pytest.mark.parametrize(
    ("name", "value", "expected_message"),
    [
        ("epochs", "0", "`epochs` must be an integer from 1"),
        ("epochs", "true", "not `true`"),
        ("epochs", "adam(1)", "not `adam(...)`"),
        ("optimizer", "adma()", "did you mean `adam`?"),
        ("optimizer", "none", "must be `adam(...)`, `adamw(...)`, `soap(...)` or `sgd(...)`"),
        ("optimizer", "adam(momentum = 0.9)", "`adam` has no argument `momentum`"),
        ("optimizer", "adam(0.1, lr = 0.1)", "duplicate argument `lr`"),
        ("optimizer", "sgd(1, 0, 0, 0)", "too many arguments"),
        ("optimizer", "adam(lr = -1)", "`lr` must be a positive number"),
        ("lr_schedule", "step", "`step` requires argument `every`"),
        ("split", "random(0.5, 0.5)", "`val` + `test` must be less than 1"),
        ("split", "kfold(5, fold = 5)", "`fold` must be from 0 to 4 with 5 folds, not 5"),
        ("class_weights", "[1, -1]", "a list with one weight per class"),
        ("target_weights", "[1, 2]", "must have length 1, one per `predict` statement"),
        ("window", "4", "`window` has no effect: it requires a forecast target"),
        ("negatives", "2", "it requires link prediction"),
        ("loss", "mae", "it requires a `float` or `int` target"),
    ],
)
def test_invalid_settings_report_errors(spec, name, value, expected_message):
    with pytest.raises(SpecError) as raised:
        check_file(spec, {name: value})
    assert expected_message in str(raised.value)


def test_reports_multiple_errors_at_once(tmp_path):
    project = make_community_project(tmp_path).edit_spec(
        "epochs = 40", "epoch = 40 lr = 0.1 clip = 0"
    )
    with pytest.raises(SpecError) as raised:
        check_file(project.spec)
    assert len(raised.value.diagnostics) == 3
    assert "did you mean `epochs`?" in str(raised.value)
    assert "optimizer = adam(lr = 0.1)" in str(raised.value)
