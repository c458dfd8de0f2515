import json
import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import onnx
import pandas as pd
import pytest

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.core.diagnostics import SpecError
from gnnspec.data import Categories, DataError, Tensors, fit_encoding
from gnnspec.data.readers import open_source
from gnnspec.data.task_files import attach_task
from gnnspec.data.text import TextEncoding
from gnnspec.training.setup import load_training_data

GRAPH = """graph {
  node customer from "no" at none { note: text[3] }
  edge referrer: customer -> customer from "referredBy"
  node invoice at "issued" { status: class }
  edge buyer: invoice -> customer from "customerNo"
  node clerk
  edge seller: invoice -> clerk from "clerkId"
  node line LINE_TIME { quantity: float }
  edge line_invoice: line -> invoice from "invoiceId"
  node task at "time" { label: LABEL }
  edge subject: task -> customer from "no"
}
model Shop {
  lines = pool(standardize(line.quantity)[line_invoice.src], sum, to = dst)
  invoices = lines + age(invoice) + degree(reverse(seller))
  customers = pool(invoices[buyer.src], sum, to = dst) + degree(referrer) + linear(customer.note, 1)
  output score = linear(pool(customers[subject.dst], sum, to = src), 1)
}
train { predict task.label from score }
"""
FILES = {
    "customer": "no,referredBy,note\n7,\\N,Red car\n5,7,red BUS\n9,5,\n",
    "invoice": "invoiceId,customerNo,clerkId,issued,status\n"
    "b,5.0,1,2024-01-02,paid\na,7.0,2,2024-01-01,void\nc,,2,2024-01-03,paid\nd,4.0,,2024-01-04,paid\n",
    "line": "invoiceId,quantity\nb,2\na,1\nb,3\n,4\n",
}
TASK = pd.DataFrame({"no": [5, 7], "time": ["2024-01-05", "2024-01-06"], "label": [1, 0]})


def write_program(directory, label="bool", line_time="at line_invoice"):
    path = directory / "shop.gnn"
    path.write_text(GRAPH.replace("LABEL", label).replace("LINE_TIME", line_time))
    return check_file(path)


def write_tables(directory, files=FILES):
    directory.mkdir()
    for name, text in files.items():
        (directory / f"{name}.csv").write_text(text)
    return directory


def list_edges(dataset, name):
    edges = dataset.edges[name]
    sources, targets = (dataset.nodes[x].ids.to_pylist() for x in (edges.source, edges.target))
    return [(sources[a], targets[b]) for a, b in edges.index.T]


@pytest.mark.parametrize("line_time", ["at line_invoice", ""])
def test_foreign_keys_become_edges_and_line_items_inherit_invoice_timestamp(tmp_path, line_time):
    program = write_program(tmp_path, line_time=line_time)
    dataset = load_training_data(program, attach_task(write_tables(tmp_path / "data"), TASK))
    assert list_edges(dataset, "referrer") == [(5, 7), (9, 5)]
    assert list_edges(dataset, "buyer") == [("a", 7), ("b", 5)]
    assert list_edges(dataset, "seller") == [("a", 2), ("b", 1), ("c", 2)]
    assert any("column `customerNo`: `4.0` is not a key" in note for note in dataset.notes)
    lines = dataset.nodes["line"]
    days = (lines.time[lines.original_order] - pd.Timestamp("2024-01-01").timestamp()) / 86400
    np.testing.assert_array_equal(days, [1, 0, 1, np.nan])
    assert "line" in dataset.timed_sets
    assert list(dataset.nodes["task"].keys) == ["no", "time"]


def test_keyless_rows_do_not_depend_on_file_order(tmp_path):
    program, results = write_program(tmp_path), []
    for step in (1, -1):
        files = {
            name: "\n".join([lines[0], *lines[1:][::step]])
            for name, lines in ((name, text.splitlines()) for name, text in FILES.items())
        }
        source = attach_task(write_tables(tmp_path / str(step), files), TASK[::step])
        dataset = load_training_data(program, source)
        results.append((list_edges(dataset, "line_invoice"), dataset.get_column("line.quantity")))
    assert results[0][0] == results[1][0]
    np.testing.assert_array_equal(results[0][1], results[1][1])


def test_rejects_dangling_foreign_key(tmp_path):
    source = attach_task(write_tables(tmp_path / "data"), TASK.assign(no=[1, 2]))
    with pytest.raises(DataError, match="column `no`: `1` is not a key of"):
        load_training_data(write_program(tmp_path), source)


def test_text_is_a_bag_of_the_most_frequent_tokens(tmp_path):
    program = write_program(tmp_path)
    dataset = load_training_data(program, attach_task(write_tables(tmp_path / "data"), TASK))
    encoding = fit_encoding(dataset, program.schema, program.interface, program.targets)
    text = encoding.texts["customer.note"]
    assert text.tokens == ("red", "bus", "car")
    features = Tensors(dataset, program.interface, encoding).gather_attribute("customer.note")
    assert features.tolist() == [[1, 1, 0], [1, 0, 1], [0, 0, 0]]
    assert text.encode_column(Categories(np.array([0]), ("blue car!",))).tolist() == [[0, 0, 1]]


def test_an_encoder_averages_the_unpadded_tokens_and_is_cached(tmp_path, monkeypatch):
    monkeypatch.setenv("GNNSPEC_CACHE", str(tmp_path / "cache"))
    (tmp_path / "onnx").mkdir()
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18]>
        encoder (int64[batch, length] input_ids) => (float[batch, length, 2] states)
        <float[3, 2] table = {9, 9, 3, 0, 0, 4}> { states = Gather(table, input_ids) }""")
    onnx.save(model, tmp_path / "onnx" / "model.onnx")
    vocabulary = {"type": "WordLevel", "vocab": {"?": 0, "red": 1, "car": 2}, "unk_token": "?"}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": vocabulary}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    text = TextEncoding(width=2, encoder=str(tmp_path))
    column = Categories(np.array([1, 0, -1]), ("car", "red car"))
    expected = [[0.6, 0.8], [0, 1], [0, 0]]
    np.testing.assert_allclose(text.encode_column(column), expected, rtol=1e-6)
    monkeypatch.delattr("onnxruntime.InferenceSession")
    np.testing.assert_allclose(text.encode_column(column), expected, rtol=1e-6)


def test_rare_categories_map_to_unseen_category_code(tmp_path):
    path = tmp_path / "tags.gnn"
    path.write_text("graph { node item { tag: class } } model M { output y = embed(item.tag, 2) }")
    program, tags = check_file(path), [f"t{i}" for i in range(300)] * 3 + ["rare", "rarer"]
    dataset = load_training_data(program, {"item": pd.DataFrame({"id": range(902), "tag": tags})})
    encoding = fit_encoding(dataset, program.schema, program.interface)
    codes = encoding.encode_inputs("item.tag", dataset.get_column("item.tag"))
    assert len(set(codes[:900])) == 300
    assert set(codes[900:]) == {encoding.vocabularies["item.tag"].unseen}


@pytest.mark.parametrize(
    ("definition", "query"),
    [
        (
            'bool = future(count(invoice, where = invoice.status != "void") > 1',
            "count(DISTINCT invoiceId) FILTER (status != 'void') > 1",
        ),
        (
            "float = future(sum(2 * line.quantity, where = line.quantity > 3)",
            "coalesce(sum(2 * quantity) FILTER (quantity > 3), 0)",
        ),
        (
            "float = future(mean(line.quantity) - min(line.quantity)",
            "avg(quantity) - min(quantity)",
        ),
        ("float = future(distinct(invoice.status)", "count(DISTINCT status)"),
    ],
)
def test_declared_labels_match_sql(tmp_path, definition, query):
    rng = np.random.default_rng(0)
    customer = pd.DataFrame({"no": range(20), "referredBy": 0, "note": "a"})
    invoice = pd.DataFrame(
        {
            "invoiceId": range(150),
            "customerNo": rng.integers(18, size=150),
            "clerkId": 1,
            "issued": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(150) // 2, "D"),
            "status": rng.choice(["paid", "void", None], 150),
        }
    )
    line = pd.DataFrame({"invoiceId": np.arange(400) % 150, "quantity": rng.integers(9, size=400)})
    program = write_program(tmp_path, f"{definition}, days = 10)")
    tables = {"customer": customer, "invoice": invoice, "line": line}
    task = load_training_data(program, tables).nodes["task"]
    expected = duckdb.sql(
        f"""SELECT ({query})::DOUBLE AS label, no, time FROM customer
        CROSS JOIN (SELECT DATE '2024-03-05' - INTERVAL (10 * i) DAY AS time FROM range(6) t(i))
        LEFT JOIN (FROM invoice JOIN line USING (invoiceId))
          ON no = customerNo AND issued > time AND issued <= time + INTERVAL 10 DAY
        WHERE no IN (SELECT customerNo FROM invoice WHERE issued <= time)
        GROUP BY no, time ORDER BY time, no"""
    ).df()
    assert task.keys["no"].to_pylist() == expected.no.tolist()
    assert task.keys["time"].to_pylist() == expected.time.tolist()
    np.testing.assert_allclose(task.columns["label"][task.original_order, 0], expected.label)
    splits = (expected.time >= "2024-02-24").astype(int) + (expected.time >= "2024-03-05")
    assert task.split[task.original_order].tolist() == splits.tolist()


@pytest.mark.parametrize(
    ("label", "line_time", "message"),
    [
        ("bool", "at buyer", "is a foreign key of `invoice`"),
        ("float = future(count(line) > 0, days = 3)", "", "must have the type `bool`"),
        ("float = future(count(clerk), days = 3)", "", "no chain of foreign keys"),
        ("float = future(sum(invoice.status), days = 3)", "", "is not a number"),
        ("float = future(count(line), days = 0)", "", "must be positive"),
        ("float = future(line.quantity, days = 1)", "", "must be inside an aggregate"),
    ],
)
def test_rejects_invalid_declarations(tmp_path, label, line_time, message):
    with pytest.raises(SpecError, match=message):
        write_program(tmp_path, label, line_time)


@pytest.mark.parametrize("connect", [sqlite3.connect, duckdb.connect])
def test_database_reader_preserves_names_as_text_and_does_not_modify_file(tmp_path, connect):
    path, name = tmp_path / "shop #1.db", '"a""; DROP TABLE child; --"'
    with closing(connect(str(path))) as database:
        database.execute(f'CREATE TABLE {name} ("the ""key""" INTEGER PRIMARY KEY)')
        database.execute(f"CREATE TABLE child (x TEXT, y INTEGER REFERENCES {name})")
        database.execute(f"INSERT INTO {name} VALUES (1), (2)")
        database.execute("INSERT INTO child VALUES ('b', 2), ('a', NULL)")
        database.commit()
    content, source = path.read_bytes(), open_source(path)
    parent = 'a"; DROP TABLE child; --'
    assert source.primary_keys == {parent: 'the "key"'}
    assert [key[:3] for key in source.foreign_keys] == [("child", "y", parent)]
    assert source[parent]['the "key"'].to_pylist() == [1, 2]
    assert source["child"]["y"].to_pylist() == [2, None]
    assert path.read_bytes() == content
