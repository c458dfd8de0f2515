"""Saves and restores tensors as safetensors files with a checksum."""

import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

import safetensors
import safetensors.numpy
import torch
from torch import Tensor

from gnnspec.compiler.ir.node import sort_topologically
from gnnspec.compiler.ir.program import Program
from gnnspec.core.filesystem import write_atomically
from gnnspec.data.dataset import Array
from gnnspec.data.encoding import Encoding
from gnnspec.inference.records import RunError
from gnnspec.nn.module import Model


def save_tensors(path: Path, tensors: Mapping[str, Tensor], note: str = "") -> None:
    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in tensors.items()}
    metadata = {"gnnspec": f"{_compute_checksum(arrays, note)} {note}"}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.numpy.save(arrays, metadata))


def restore_tensors(
    path: Path, tensors: Mapping[str, Tensor], optional_prefixes: tuple[str, ...] = ()
) -> str:
    """Copy the values stored at `path` into `tensors`, and return the stored `note`.

    A tensor whose name has one of `optional_prefixes` keeps its value if it is not stored.
    """
    try:
        with safetensors.safe_open(path, framework="numpy") as weights_file:
            names, metadata = weights_file.keys(), weights_file.metadata() or {}
            arrays = {name: weights_file.get_tensor(name) for name in names}
    except FileNotFoundError:
        raise RunError(f"{path}: the file is missing") from None
    except (safetensors.SafetensorError, TypeError) as error:
        raise RunError(f"{path}: the file is corrupt ({error})") from None
    checksum, _, note = metadata.get("gnnspec", "").partition(" ")
    if checksum and checksum != _compute_checksum(arrays, note):
        raise RunError(f"{path}: the file is corrupt (checksum mismatch)")
    tensors = {
        name: tensor
        for name, tensor in tensors.items()
        if name in arrays or not name.startswith(optional_prefixes)
    }
    expected = {(name, tuple(tensor.shape)) for name, tensor in tensors.items()}
    if mismatches := expected ^ {(name, array.shape) for name, array in arrays.items()}:
        name = min(mismatches)[0]
        expected_shape = list(tensors[name].shape) if name in tensors else "no such weight"
        actual_shape = list(arrays[name].shape) if name in arrays else "no such weight"
        raise RunError(
            f"{path}: the weights do not match the spec, at `{name}`: "
            f"expected {expected_shape}, got {actual_shape}"
        )
    with torch.no_grad():
        for name, tensor in tensors.items():
            tensor.copy_(torch.from_numpy(arrays[name]))
    return str(note)


def zero_unseen_embeddings(model: Model, encoding: Encoding) -> None:
    """Zero the embedding of each unseen code, which has no gradient and would remain random."""
    for table, tensor in iter_embedding_tables(model.program):
        vocabulary = encoding.vocabularies.get(tensor)
        if vocabulary and vocabulary.unseen is not None:
            model.state_dict()[table][vocabulary.unseen] = 0


def iter_embedding_tables(program: Program) -> Iterator[tuple[str, str]]:
    """Yield the name of each weight that `embed` indexes by an input, and that of the input."""
    for node in sort_topologically(program.roots):
        if node.op != "embed" or node.args[0].op != "weight":
            continue
        table, classes = node.args
        while classes.op in ("gather", "broadcast", "relabel"):
            classes = classes.args[0]
        if classes.op == "input":
            yield program.weights[table.attrs.number].name, classes.attrs.name


def _compute_checksum(arrays: Mapping[str, Array], note: str) -> str:
    checksum = zlib.crc32(note.encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].data, checksum)
    return f"{checksum:08x}"
