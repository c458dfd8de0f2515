import pytest

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.compiler.frontend.checker.untrained import find_untrained_weights
from gnnspec.tools import cli
from tests.training.projects import make_community_project


def run_command(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        cli.run_cli(list(map(str, arguments)))
    assert exit_info.value.code == 0
    return capsys.readouterr().err


def add_statement(project, statement):
    project.edit_spec("graph {", "use std.conv (GCN)\ngraph {")
    return project.edit_spec("  output side", f"  {statement}\n  output side")


@pytest.mark.parametrize(
    ("statement", "is_untrained"),
    [
        ("output kl = linear(h, 1)", True),
        ("output kl = GCN(h, knows, 1)", True),
        ("h = h + detach(linear(h, 1))", True),
        ("h = h * (linear(h, 1) > 0)", True),
        ("output hidden = h", False),
        ("h = batch_norm(h)", False),
    ],
)
def test_weight_without_gradient_is_reported_at_its_line(tmp_path, statement, is_untrained):
    project = add_statement(make_community_project(tmp_path), statement)
    spans = [warning.span for warning in find_untrained_weights(check_file(project.spec))]
    assert [span.source.lines[span.line - 1].strip() for span in spans] == [
        statement
    ] * is_untrained


def test_check_and_train_print_untrained_weights(tmp_path, capsys):
    project = add_statement(make_community_project(tmp_path), "output kl = linear(h, 1)")
    for command in (["check", project.spec], project.build_train_command("--quiet")):
        stderr = run_command(capsys, *command)
        assert "warning[untrained-weight]: no loss reaches `kl_linear.weight`" in stderr
        assert "model.gnn:11:" in stderr
    assert "baseline" not in stderr
    assert "Warning" not in (project.run / "report.html").read_text(encoding="utf-8")


def test_model_below_baseline_is_reported_first(tmp_path, capsys):
    project = make_community_project(tmp_path, names=("red",) * 5 + ("blue",))
    # The bias makes the model predict the minority class for every node.
    project.edit_spec("classes(person.label))", "2) + 100 * concat(x * 0 + 1, x * 0)")
    stderr = run_command(capsys, *project.build_train_command("--quiet", "--set", "epochs=1"))
    message = "the model is worse than the trivial baseline on the test split: accuracy 0.1"
    assert f"warning: {message}" in stderr
    report = (project.run / "report.html").read_text(encoding="utf-8")
    assert report.index(message) < report.index("<h2>")
