"""`init` declares the sets that each file format implies."""

import pytest

from gnnspec.data import DataError
from gnnspec.tools.scaffold import generate_spec

RATINGS = "".join(f"{n % 7 + 1} {n % 5 + 1} {n % 3 + 1} {900_000_000 + n}\n" for n in range(35))


def test_requires_header_for_rating_log(tmp_path):
    (tmp_path / "g.txt").write_text(RATINGS.replace("\n1 ", "\n9 ").replace("\n2 ", "\n8 "))
    with pytest.raises(DataError, match="user_id item_id rating time"):
        generate_spec(tmp_path / "g.txt", ["edges"])


@pytest.mark.parametrize(
    "header", ["user_id item_id rating time", "user item rating time", "% bip"]
)
def test_declares_two_node_sets(tmp_path, header):
    (tmp_path / "g.txt").write_text(f"{header}\n{RATINGS}")
    assert "user -> item" in generate_spec(tmp_path / "g.txt", ["edges"]).text


def test_resolves_neo4j_id_spaces(data_directory_factory):
    data = data_directory_factory(
        people_csv=":ID(Person)\n1\n2\n3\n",
        films_csv=":ID(Movie)\n1\n2\n3\n",
        roles_csv=":START_ID(Person),:END_ID(Movie)\n2,1\n",
        knows_csv=":START_ID(Person),:END_ID(Person)\n1,2\n",
    )
    text = generate_spec(data).text.replace("--", "->")
    assert "roles: person -> movie" in text and "knows: person -> person" in text
