"""The graph on which `evaluate` scores held-out links."""

import numpy as np

from gnnspec.inference.link_evaluation import _hide_links
from gnnspec.inference.ranking import LinkCandidates
from gnnspec.training.setup import check_trainable, load_training_data
from tests.training.projects import Project

SPEC = """graph { node v { x: float } edge e: v -> v }
model M {
  h = linear(v.x, 2)
  candidates = pairs(e)
  output score = dot(h[candidates.src], h[candidates.dst])
}
train { predict e from score }"""


def test_reverse_of_held_out_directed_link_is_not_masked(tmp_path):
    project = Project(tmp_path).write_spec(SPEC)
    project.write_table("v", id=range(3), x=range(3))
    project.write_table("e", src=[0, 1, 1], dst=[1, 0, 2])
    dataset = load_training_data(check_trainable(project.spec, {}), project.data)
    hidden_keys = LinkCandidates(dataset, "e").encode_pairs(np.array([[0], [1]]))
    visible = _hide_links(dataset, "e", hidden_keys, np.inf)
    assert visible.edges["e"].index.T.tolist() == [[1, 0], [1, 2]]
