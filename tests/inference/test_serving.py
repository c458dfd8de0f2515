"""`gnnspec serve`, in process and as a subprocess on 127.0.0.1."""

import asyncio
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pytest
from fastapi.testclient import TestClient
from pyarrow import csv

import gnnspec
from gnnspec.inference.serving.app import create_app
from gnnspec.inference.serving.handlers import MoleculeRequest, RequestHandlers
from gnnspec.inference.serving.protocol import Limits, PredictRequest
from gnnspec.inference.serving.service import PredictionService
from gnnspec.inference.serving.workers import BatchQueue
from gnnspec.tools.cli import run_cli
from tests.training.projects import Project, make_purchase_project

NODE_COUNT = 300
SPEC = """use std.conv (GCN)
graph {
  node n { x: float, kind: class, y: float }
  edge e: n -- n { w: float }
  edge f: n -> n
}
model M {
  h = GCN(tanh(GCN(concat(n.x, embed(n.kind, 2), known(n.y)), e, 4)), e, 4)
  out = pass reverse(f) { message h[src] aggregate max }
  output p = linear(concat(h, out, pool(e.w, sum, to = dst)), 1)
}
train { predict n.y from p  epochs = 1 }"""


def assert_same_rows(actual, expected):
    assert len(actual) == len(expected)
    for actual_row, expected_row in zip(actual, expected, strict=True):
        assert actual_row == pytest.approx(expected_row, abs=2e-5)


def convert_to_columns(tables):
    return {name: {k: [row[k] for row in rows] for k in rows[0]} for name, rows in tables.items()}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project, rng = Project(tmp_path_factory.mktemp("served")), np.random.default_rng(0)
    ids = np.arange(NODE_COUNT)
    x, y = rng.normal(size=(2, NODE_COUNT))
    project.write_table("n", id=ids, x=x, kind=rng.choice(["a", "b"], NODE_COUNT), y=y)
    chords = rng.permutation(NODE_COUNT)[:80].reshape(2, -1)
    src, dst = np.hstack([[ids, np.roll(ids, 1)], chords])
    project.write_table("e", src=src, dst=dst, w=rng.random(len(src)))
    project.write_table("f", src=ids, dst=rng.permutation(ids))
    project.write_spec(SPEC).train()
    return project


@pytest.fixture(scope="module")
def service(project):
    return PredictionService(
        gnnspec.RunPredictor(project.run, project.data), Limits(20_000, 50), 1, on_demand=True
    )


@pytest.fixture(scope="module")
def client(service):
    with TestClient(create_app(service), base_url="http://127.0.0.1") as client:
        yield client


def post_predict(client, **body):
    response = client.post("/predict", json=body)
    assert response.status_code == 200, response.text
    return response.json()["predictions"]


def test_prediction_by_id_matches_full_graph(project, client):
    expected = gnnspec.predict(project.run, project.data).take([17, 3, 17]).to_pylist()
    assert_same_rows(post_predict(client, ids=[17, "3", 17]), expected)
    assert post_predict(client, ids=[]) == []
    precomputed = PredictionService(
        gnnspec.RunPredictor(project.run, project.data), Limits(99, 9), 1
    )
    with TestClient(create_app(precomputed), base_url="http://127.0.0.1") as other:
        assert post_predict(other, ids=[17, "3", 17]) == expected
        assert post_predict(other, ids=[3]) == expected[1:2]


def test_request_tables_define_independent_graph(project, client):
    tables = {
        "n": [{"id": "u", "x": 0.5, "kind": "a"}, {"id": "v", "x": -1, "kind": "b"}],
        "e": [{"src": "u", "dst": "v", "w": 2}],
        "f": [{"src": "v", "dst": "u"}],
    }
    expected = gnnspec.predict(project.run, convert_to_columns(tables)).to_pylist()
    assert_same_rows(post_predict(client, tables=tables), expected)
    assert len(post_predict(client, tables=tables | {"e": [], "f": []})) == 2


@pytest.mark.filterwarnings("ignore:.*unseen in training")
@pytest.mark.parametrize("new_id", [1000, "new"])
def test_attached_rows_equal_the_merged_graph_and_do_not_persist(project, client, new_id):
    added = {
        "n": [{"id": new_id, "x": 3, "kind": "c", "y": None}],
        "e": [{"src": new_id, "dst": 5, "w": 1}, {"src": 7, "dst": 200, "w": 2}],
        "f": [{"src": new_id, "dst": 90}],
    }
    merged = {n: csv.read_csv(project.data / f"{n}.csv").to_pylist() + x for n, x in added.items()}
    expected = gnnspec.predict(project.run, convert_to_columns(merged))
    before = post_predict(client, ids=[5])
    for row in (*range(12), 90, 199):
        actual = post_predict(client, ids=[row, new_id], tables=added)
        assert_same_rows(actual, expected.take([row, NODE_COUNT]).to_pylist())
    actual = post_predict(client, tables=added, attach=True)
    assert_same_rows(actual, expected[NODE_COUNT:].to_pylist())
    assert post_predict(client, ids=[5]) == before
    assert post_predict(client, ids=[7], tables={"e": added["e"][1:]})[0]["id"] == 7


@pytest.mark.parametrize(
    ("body", "status", "field", "message"),
    [
        ({"ids": [1, 999]}, 422, "ids", "index 1, column `id`: `999` is not a node"),
        ({"ids": [1, 2**70]}, 422, "ids", "index 1"),
        ({"ids": [1, None]}, 422, "ids[1]", "an integer or a string"),
        ({"ids": "nodes.csv"}, 422, "ids", "array"),
        ({"id": [1]}, 422, "id", "not permitted"),
        ({}, 422, "body", "`ids`, `tables` or `smiles`"),
        ({"ids": [1], "top": 3}, 422, "top", "links"),
        ({"ids": [1] * 51}, 413, "ids", "50 rows"),
        ({"ids": ["x" * 20_000]}, 413, "body", "20,000 bytes"),
        ({"tables": {"n": "data/n.csv"}}, 422, "tables.n", "array"),
        ({"tables": {"n": [{"id": 1}], "e": [], "f": []}}, 422, "tables", "no column `x`"),
        (
            {"tables": {"n": [{"id": 900, "x": "high", "kind": "a"}]}, "ids": []},
            422,
            "tables",
            "`x`",
        ),
        (
            {"tables": {"n": [{"id": 900, "x": {"a": 1}, "kind": "a"}]}, "ids": []},
            422,
            "tables",
            "`x`",
        ),
        (
            {"tables": {"n": [{"id": 1, "x": 1, "kind": "a"}]}, "attach": True},
            422,
            "tables",
            "has the id",
        ),
        ({"tables": {"f": [{"src": 1, "dst": 900}]}, "ids": [1]}, 422, "tables", "`dst`: `900`"),
        ({"tables": {"g": [{"src": 1, "dst": 2}]}, "ids": [1]}, 422, "tables", "no set reads `g`"),
        ({"smiles": ["CC"]}, 422, "smiles", "molecules"),
    ],
)
def test_request_error_reports_invalid_field(client, body, status, field, message):
    response = client.post("/predict", json=body)
    assert (response.status_code, response.json()["field"]) == (status, field), response.text
    assert message in response.json()["detail"]


def test_limits_body_size_without_content_length_and_rejects_invalid_json(client):
    assert client.post("/predict", content=iter([b" " * 15_000] * 2)).status_code == 413
    assert client.post("/predict", content=b'{"ids": [').status_code == 400


def test_concurrent_requests_are_batched_with_isolated_errors(project, client, service):
    async def submit_requests():
        bodies = [b'{"ids": [%d, 0]}' % row for row in (4, 999, 8, 9)]
        return await asyncio.gather(*map(service.handle_request, bodies))

    batch_count = client.get("/metrics").json()["batch_count"]
    replies = client.portal.call(submit_requests)
    assert client.get("/metrics").json()["batch_count"] == batch_count + 1
    assert [reply.status for reply in replies] == [200, 422, 200, 200]
    assert replies[3].body == client.post("/predict", json={"ids": [9, 0]}).content


def test_accepts_a_byte_order_mark_and_an_empty_graph(client):
    assert client.post("/predict", content='{"ids": [1]}'.encode("utf-8-sig")).status_code == 200
    assert post_predict(client, tables={"n": [], "e": [], "f": []}) == []


def test_a_molecule_does_not_change_the_keys_of_its_batch(molecule_project):
    handlers = RequestHandlers(gnnspec.RunPredictor(molecule_project.run), Limits(1000, 100))
    ids = [5, 2**70, {"a": 1}, {"b": 2}]
    replies = handlers.handle_molecule_requests(
        [MoleculeRequest("smiles", [{"smiles": "C" * n, "id": x}]) for n, x in enumerate(ids, 1)]
    )
    actual = [json.loads(reply.body)["predictions"][0]["id"] for reply in replies]
    assert actual == [5, str(2**70), *ids[2:]]


def test_server_returns_interface_metadata(client):
    assert client.get("/health").json()["limits"]["max_rows"] == 50
    operation = client.get("/openapi.json").json()["paths"]["/predict"]["post"]
    assert (
        "smiles" in operation["requestBody"]["content"]["application/json"]["schema"]["properties"]
    )
    assert client.get("/docs").status_code == 200


def test_serves_mixtures_recovers_from_worker_crash_and_shuts_down(tmp_path):
    project, rng = Project(tmp_path), np.random.default_rng(0)
    solutes = [*("C" * size + "N" for size in range(1, 20)), "C1CC"] * 2
    solvents, temperatures = rng.choice(["O", "CCO", "c1ccccc1"], 40), rng.uniform(270, 350, 40)
    columns = {"solute_smiles": solutes, "solvent_smiles": solvents, "temperature": temperatures}
    project.write_table("m", **columns, y=rng.normal(size=40))
    with pytest.raises(SystemExit, match="0"):
        run_cli(["init", str(project.data), "-o", str(project.spec), "--predict", "y"])
    project.train(epochs=1, size=8, rounds=1)
    rows = csv.read_csv(project.data / "m.csv").drop_columns("y").to_pylist()[:20]
    rows += [rows[0] | {"temperature": 400.0}, rows[0] | {"solvent_smiles": "ClCCl"}]
    with pytest.warns(UserWarning, match="`solute_smiles`: RDKit rejects"):
        expected = gnnspec.predict(project.run, pa.Table.from_pylist(rows)).to_pylist()
    assert len({expected[index]["y"] for index in (0, 20, 21)}) == 3

    command = [
        sys.executable,
        "-m",
        "gnnspec",
        "serve",
        project.run,
        "--port",
        "0",
        "--workers",
        "1",
    ]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, cwd=Path(gnnspec.__file__).parents[1]
    ) as server:
        try:
            url = server.stdout.readline().split()[2].rstrip(";")
            assert url.startswith("http://127.0.0.1:")
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                with ThreadPoolExecutor(8) as pool:
                    bodies = ({"smiles": [row]} for row in rows)
                    responses = list(pool.map(lambda x: client.post("/predict", json=x), bodies))
                error = responses.pop(19)
                assert error.status_code == 422 and "`solute_smiles`" in error.text
                actual = [response.json()["predictions"][0] for response in responses]
                assert_same_rows(actual, expected[:19] + expected[20:])
                assert client.post("/predict", json={"smiles": ["C" * 2001]}).status_code == 413
                [worker] = psutil.Process(server.pid).children()
                worker.kill()
                assert_same_rows(post_predict(client, tables={"m": rows[:2]}), expected[:2])
            server.send_signal(signal.SIGTERM)
            assert server.wait(timeout=60) == 0
        finally:
            server.kill()


def attach_rows(project, tables, **body):
    predictor = gnnspec.RunPredictor(project.run, project.data)
    request = PredictRequest(tables=tables, attach=True, **body)
    [reply] = RequestHandlers(predictor, Limits(10_000, 100)).handle_table_requests([request])
    assert reply.status == 200, reply.body
    merged = {
        path.stem: csv.read_csv(path).to_pylist() + tables.get(path.stem, [])
        for path in project.data.iterdir()
    }
    return json.loads(reply.body)["predictions"], convert_to_columns(merged)


def test_ranks_links_of_an_attached_node(tmp_path):
    project = make_purchase_project(tmp_path)
    project.train(epochs=1)
    tables = {"buyer": [{"id": 99}], "bought": [{"src": 99, "dst": "i3", "time": 5}]}
    actual, merged = attach_rows(project, tables, top=3)
    assert_same_rows(actual, gnnspec.predict(project.run, merged, top=3).to_pylist()[-3:])


def test_attached_edge_prediction_uses_only_earlier_edges(tmp_path):
    project, rng = Project(tmp_path), np.random.default_rng(0)
    src, dst = rng.integers(40, size=(2, 120))
    project.write_table("account", id=range(40), x=rng.normal(size=40))
    project.write_table("paid", src=src, dst=dst, time=range(120), y=rng.normal(size=120))
    project.write_spec("""graph {
      node account { x: float }
      edge paid: account -> account at "time" { y: float }
    }
    model M {
      h = pass paid { message account.x[src] aggregate sum }
      output p = linear(concat(h[paid.src], h[paid.dst]), 1)
    }
    train { predict paid.y from p  epochs = 1 }""").train()
    rows = [{"src": 3, "dst": 8, "time": time, "y": 0} for time in (500, 30)]
    actual, merged = attach_rows(project, {"paid": rows})
    assert_same_rows(actual, gnnspec.predict(project.run, merged).to_pylist()[-2:])
    assert actual[0]["y"] != actual[1]["y"]


def test_worker_batches_are_balanced_and_response_order_is_preserved():
    batches = []

    async def echo_requests(requests):
        batches.append(len(requests))
        await asyncio.sleep(0)
        return list(requests)

    async def submit_requests():
        queue = BatchQueue([echo_requests, echo_requests], max_batch_rows=20)
        return await asyncio.gather(*(queue.submit(index, 1) for index in range(32)))

    assert asyncio.run(submit_requests()) == list(range(32))
    assert batches == [16, 16]
