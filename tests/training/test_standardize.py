"""`standardize` keeps the variation of values with a large offset."""

import numpy as np
import pytest

import gnnspec
from tests.training.projects import Project

SPEC = """graph {
  node v { stamp: KIND, position: float[2] from ["east", "north"], size: float, y: float }
}
model M {
  output scaled = concat(standardize(v.stamp), standardize(v.position), standardize(v.size))
  output y = linear(scaled, 1)
}
train { predict v.y from y  epochs = 1  SETTING }"""


@pytest.mark.parametrize(("kind", "setting"), [("float", ""), ("int", "sampler = neighbors([])")])
def test_large_offset_is_subtracted_before_rounding(tmp_path, kind, setting):
    rng, project = np.random.default_rng(0), Project(tmp_path)
    values = [1_700_000_050, 5e5, 5.4e6, 3] + rng.normal(size=(50, 4)) * [10, 0.01, 0.01, 1]
    values[:, 0], values[7, 1] = values[:, 0].round(), np.nan
    columns = dict(zip(("stamp", "east", "north", "size"), values.T, strict=True))
    project.write_table("v", id=range(50), y=rng.normal(size=50), **columns)
    project.write_spec(SPEC.replace("KIND", kind).replace("SETTING", setting)).train()
    setup = project.build_setup()
    assert setup.encoding.residuals.keys() == {"v.stamp.residual", "v.position.residual"}
    training = values[setup.training_masks["v"]]
    expected = np.nan_to_num((values - np.nanmean(training, 0)) / np.nanstd(training, 0))
    outputs = gnnspec.load(project.run)(setup.tensors.build_feed())
    np.testing.assert_allclose(outputs["scaled"].detach(), expected, atol=1e-5)
    np.testing.assert_allclose(project.predict("v")["y"], outputs["y"].detach()[:, 0], atol=1e-5)
