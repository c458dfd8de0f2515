import pytest

from tests.training.projects import Project


@pytest.fixture(scope="session")
def molecule_project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("molecules")).write_spec(
        """graph {
          node atom { features: float[44] }
          edge bond: atom -- atom { features: float[10] }
          global { descriptors: float[12], y: float }
        }
        model M {
          h = pass bond {
            message tanh(linear(concat(atom.features[src], bond.features), 4))
            aggregate sum
          }
          output p = linear(concat(pool(h, sum), standardize(global.descriptors)), 1)
        }
        train { predict global.y from p  epochs = 1 }"""
    )
    project.write_table("m", smiles=["C" * size + "O" for size in range(12)], y=range(12))
    project.train()
    return project
