"""Extends each id embedding table of a trained model with a row for out-of-vocabulary nodes."""

from collections.abc import Iterator, Mapping
from itertools import chain, islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gnnspec.compiler.ir.program import Program
from gnnspec.data import Encoding
from gnnspec.inference.onnx_runner import load_embedded_program
from gnnspec.inference.weights import iter_embedding_tables
from gnnspec.nn import build_module
from gnnspec.nn.module import Model
from gnnspec.training.tasks import Batch
from gnnspec.training.trainer import Trainer

_MASKED_FRACTION = 0.1
_STEP_FRACTION = 0.1
"""The number of fitting steps, as a fraction of the training step count."""
_MAX_STEPS = 50
_RELATIVE_LR = 0.2
"""The learning rate of Adagrad, in standard deviations of the table."""
_EPSILON = 1e-20


def add_unseen_id_rows(trainer: Trainer) -> tuple[Model, Encoding]:
    """Return the model and the encoding to store. The outputs for known ids do not change.

    A set gets no row if its id count is declared, or also sizes another tensor, as in `one_hot`.
    """
    model, encoding, program = trainer.model, trainer.setup.encoding, trainer.setup.program
    weights = model.state_dict(keep_vars=True)
    table_sets: dict[str, str] = {}
    for name in encoding.ids:
        tables = {table for table, key in iter_embedding_tables(program) if key == f"{name}.id"}
        if not tables:
            continue
        candidate = encoding.model_copy(update={"unseen_id_sets": (*encoding.unseen_id_sets, name)})
        resized_program = _resize_program(program, candidate)
        resized_tables = {
            weight.name
            for weight in resized_program.weights.values()
            if weight.name not in weights or weight.shape != weights[weight.name].shape
        }
        has_same_outputs = resized_program.interface.outputs == program.interface.outputs
        if resized_tables == tables and has_same_outputs:
            program, encoding = resized_program, candidate
            table_sets |= dict.fromkeys(sorted(tables), name)
    if not table_sets:
        return model, encoding
    rows = _train_unseen_rows(trainer, {name: weights[name] for name in table_sets}, table_sets)
    extended_model = build_module(program)
    extended_model.load_state_dict(
        weights | {name: torch.cat([weights[name], row]) for name, row in rows.items()}
    )
    extended_model.trained = True
    return extended_model.eval(), encoding


def _resize_program(program: Program, encoding: Encoding) -> Program:
    """Type-check the source text used in training, since the spec file may have changed."""
    texts = {name: source.text for name, source in program.sources.items()}
    metadata = {"sources": texts, "overrides": program.overrides, "sizes": encoding.sizes}
    return load_embedded_program(Path(next(iter(texts))), metadata)


def _train_unseen_rows(
    trainer: Trainer, tables: Mapping[str, Tensor], table_sets: Mapping[str, str]
) -> dict[str, Tensor]:
    """Id dropout with all other weights frozen: each step, random nodes read the unseen row."""
    rng = np.random.default_rng([trainer.setup.seed, 0])
    step_count = int(len(trainer.epochs) * trainer.task.calls_per_epoch * _STEP_FRACTION)
    step_count = min(max(step_count, 1), _MAX_STEPS)
    rows = {name: table.detach().mean(0, keepdim=True) for name, table in tables.items()}
    squared_sums = {name: torch.full_like(row, _EPSILON) for name, row in rows.items()}
    learning_rates = {n: _RELATIVE_LR * x.detach().std(correction=0) for n, x in tables.items()}
    trainer.model.eval()
    for batch in islice(_iter_batches(trainer, rng, step_count), step_count):
        masked_ids = {
            name: torch.as_tensor(rng.permutation(len(ids))[: int(len(ids) * _MASKED_FRACTION) + 1])
            for name, ids in trainer.setup.encoding.ids.items()
        }
        indices = {name: masked_ids[table_sets[name]].to(trainer.device) for name in tables}
        trained_rows = {name: table.detach()[indices[name]] for name, table in tables.items()}
        for name, table in tables.items():
            table.detach()[indices[name]] = rows[name]
        gradients = torch.autograd.grad(
            trainer.step_runner.compute_loss(batch), list(tables.values()), materialize_grads=True
        )
        for (name, table), gradient in zip(tables.items(), gradients, strict=True):
            table.detach()[indices[name]] = trained_rows[name]
            row_gradient = gradient[indices[name]].sum(0).nan_to_num(0, 0, 0)
            squared_sums[name] += row_gradient.square()
            rows[name] -= learning_rates[name] * row_gradient * squared_sums[name].rsqrt()
    return rows


def _iter_batches(trainer: Trainer, rng: np.random.Generator, epoch_count: int) -> Iterator[Batch]:
    epochs = (trainer.task.iter_training_batches(rng) for _ in range(epoch_count))
    return (batch for batch in chain.from_iterable(epochs) if batch.has_labels)
