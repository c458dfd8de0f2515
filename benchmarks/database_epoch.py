"""Times a training epoch on the retail database against PyG's temporal `NeighborLoader`.

python -m benchmarks.database_epoch DATA_DIRECTORY [PYTHON_WITH_PYG_LIB]
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.database_peers import BATCH_SIZE, FANOUTS, WIDTH
from benchmarks.sampling_peers import measure_min_seconds
from gnnspec.data.task_files import attach_task
from gnnspec.tools.scaffold import generate_spec
from gnnspec.training.setup import build_training_setup, check_trainable, load_training_data
from gnnspec.training.trainer import open_trainer

SPEC = f"""
use std.conv (SAGE)
graph {{
  node customers from "customer_id" at none {{ country: class }}
  node invoices from "invoice_no" at "invoice_date" {{ cancelled: float }}
  edge buyer: invoices -> customers from "customer_id"
  node invoice_lines at invoice {{ x: float[2] from ["quantity", "unit_price"] }}
  edge invoice: invoice_lines -> invoices from "invoice_no"
  node task at "time" {{ buys: bool }}
  edge subject: task -> customers from "customer_id"
}}
model GraphSage(width = {WIDTH}) {{
  lines = relu(linear(standardize(invoice_lines.x), width))
  x = relu(linear(concat(standardize(invoices.cancelled), log(1 + age(invoices))), width))
  x = relu(SAGE(lines, invoice, width, root = x))
  h = relu(SAGE(x, buyer, width, root = embed(customers.country, width)))
  output score = linear(pool(h[subject.dst], sum, to = src), 1)
}}
train {{
  predict task.buys from score
  sampler = neighbors([all, {FANOUTS[0]}, {FANOUTS[1]}], batch = {BATCH_SIZE}, recent = true)
}}
"""


def measure_epoch(text: str, source: object) -> float:
    with tempfile.TemporaryDirectory() as directory:
        (spec := Path(directory, "spec.gnn")).write_text(text, encoding="utf-8")
        program = check_trainable(spec, {})
        setup = build_training_setup(program, load_training_data(program, source), 0)
    with open_trainer(setup) as trainer:
        return measure_min_seconds(partial(trainer.train_epoch, 1, 1.0), repeats=3)


def main(directory: str, peer_python: str | None = None) -> None:
    source = attach_task(
        Path(directory, "retail_database"), Path(directory, "retail_tasks/buys.csv")
    )
    print(f"GraphSAGE: {measure_epoch(SPEC, source):.3f} s", flush=True)
    print(f"generated spec: {measure_epoch(generate_spec(source, ['buys']).text, source):.3f} s")
    if peer_python:
        command = [peer_python, "-m", "benchmarks.database_peers", directory]
        print(f"PyG: {float(subprocess.check_output(command)):.3f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
