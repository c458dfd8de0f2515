"""Runs samples on per-program replicas of a model, which share its weights."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gnnspec.compiler.passes.rules.projections import WIDE_INPUT_MIN_WIDTH
from gnnspec.compiler.passes.sampling.blocks import Blocks, Hop, Leaf
from gnnspec.compiler.passes.sampling.in_place import enable_in_place_reads
from gnnspec.core.diagnostics import Span
from gnnspec.data import Tensors, disk
from gnnspec.data.dataset import Array, Indices
from gnnspec.data.sampling.adjacency import Adjacency, compute_offsets
from gnnspec.data.sampling.sample import Sample, get_domain_name, is_zero_copy
from gnnspec.kernels.index import Index
from gnnspec.nn.feed import TrustedFeed
from gnnspec.nn.loading import build_replica
from gnnspec.nn.module import Model
from gnnspec.nn.sets import Edges, InputGraph
from gnnspec.nn.sparse import MAX_SPARSE_DENSITY, SparseRows
from gnnspec.training.device import copy_to_device

_SPARSITY_SAMPLE_ROWS = 256


@dataclass(frozen=True)
class PreparedSample(TrustedFeed):
    """A sample converted to tensors. Its source data is validated, so validation is skipped."""

    sample: Sample


class _Inputs(dict[str, Any]):
    """Model inputs. A sparse input is densified only when it is accessed as a dense tensor."""

    def __missing__(self, name: str) -> Tensor:
        dense: Tensor = self[f"sparse {name}"].to_dense()
        return dense


class TorchRunner:
    def __init__(self, model: Model, tensors: Tensors) -> None:
        self._model, self._tensors = model, tensors
        self._device = model.get_buffer("_anchor").device
        self._replicas: dict[Blocks, Model] = {}
        self._specialized_blocks: dict[Blocks, Blocks] = {}
        self._original_blocks: dict[Blocks, Blocks] = {}
        self._csr_attributes: dict[str, tuple[Adjacency, Array]] = {}
        wide_inputs = [
            input_spec
            for input_spec in model.interface.inputs
            if input_spec.role == "attribute" and input_spec.shape[:1] >= (WIDE_INPUT_MIN_WIDTH,)
        ]
        self.dense_attributes = {
            input_spec.name
            for input_spec in wide_inputs
            if not self._is_sparse(input_spec.name, input_spec.set)
        }
        """Names of the high-dimensional attributes that are stored dense."""

    def specialize_blocks(self, blocks: Blocks) -> Blocks:
        if blocks not in self._specialized_blocks:
            is_cpu = self._device.type == "cpu"
            specialized = enable_in_place_reads(
                blocks, lambda x: is_cpu and is_zero_copy(self._tensors, x)
            )
            self._specialized_blocks[blocks], self._original_blocks[specialized] = (
                specialized,
                blocks,
            )
            self.get_replica(specialized)
        return self._specialized_blocks[blocks]

    def get_replica(self, blocks: Blocks) -> Model:
        if blocks not in self._replicas:
            self._replicas[blocks] = build_replica(blocks.program, self._model)
        return self._replicas[blocks]

    def prepare_sample(self, sample: Sample) -> PreparedSample:
        """Convert `sample` to tensors. Thread-safe once its replica has been built."""
        replica, leaves = self.get_replica(sample.blocks), sample.blocks.leaves
        inputs, counts, edges = _Inputs(), {}, {}
        for name, leaf in leaves.items():
            if leaf.kind == "count":
                counts[name.removesuffix(".count")] = sample.count_rows(leaf)
            elif name in replica.sparse_inputs:
                x = inputs[f"sparse {name}"] = self._load_wide_input(sample, leaf)
                inputs |= {name: x} if isinstance(x, Tensor) else {}
            elif leaf.kind != "index":
                inputs[name] = self._convert_to_tensor(sample.build_input(leaf))
        for input_spec in replica.interface.inputs:
            if (
                isinstance(hop := leaves[input_spec.name].placement, Hop)
                and input_spec.role == "index"
            ):
                source, target = (
                    Index(self._convert_to_tensor(positions), counts[endpoint], torch.float32)
                    for positions, endpoint in zip(
                        sample.endpoints[hop], input_spec.ends, strict=True
                    )
                )
                if hop in sample.sampled_edges:
                    offsets = self._convert_to_tensor(sample.sampled_edges[hop].offsets)
                    target = Index.from_csr(target.positions, offsets, torch.float32)
                edges[input_spec.set] = Edges(source, target)
        return PreparedSample(
            inputs, InputGraph(inputs, counts, edges, self._device, torch.float32), sample
        )

    def __call__(self, prepared: PreparedSample) -> dict[str, Tensor]:
        replica = self.get_replica(prepared.sample.blocks)
        _set_training_mode(replica, self._model.training)
        outputs: dict[str, Tensor] = replica(prepared)
        return outputs

    @torch.no_grad()
    def run_inference(self, sample: Sample) -> dict[str, Array]:
        replica = self.get_replica(sample.blocks)
        _set_training_mode(replica, False)
        return {name: x.cpu().numpy() for name, x in replica(self.prepare_sample(sample)).items()}

    def find_non_finite(self, sample: Sample) -> Span | None:
        sample = sample.resample_blocks(self._original_blocks.get(sample.blocks, sample.blocks))
        replica = self.get_replica(sample.blocks)
        _set_training_mode(replica, self._model.training)
        return replica.find_non_finite(sample.build_feed())

    def _convert_to_tensor(self, array: Array) -> Tensor:
        if not array.flags.writeable:
            # Suppress PyTorch's warning about read-only memory maps: models never mutate inputs.
            layout = array.__array_interface__ | {"data": (array.ctypes.data, False)}
            array = np.asarray(SimpleNamespace(__array_interface__=layout, owner=array))
        return copy_to_device(torch.from_numpy(array), self._device)

    def _is_sparse(self, name: str, set_name: str) -> bool:
        row_count = self._tensors.dataset.sets[set_name].count
        sampled_rows = self._tensors.gather_attribute(
            name, np.arange(0, row_count, row_count // _SPARSITY_SAMPLE_ROWS + 1)
        )
        return (
            self._device.type == "cpu"
            and int(np.count_nonzero(sampled_rows)) < MAX_SPARSE_DENSITY * sampled_rows.size
        )

    def _load_wide_input(self, sample: Sample, leaf: Leaf) -> Tensor | SparseRows:
        node, level = leaf.node, leaf.placement
        is_attribute = node.op == "input" and self._tensors.has_attribute(node.attrs.name)
        if (
            not is_attribute
            or not isinstance(level, int)
            or node.attrs.name in self.dense_attributes
        ):
            return self._convert_to_tensor(sample.build_input(leaf))
        if (name := node.attrs.name) not in self._csr_attributes:
            self._csr_attributes[name] = self._build_csr(name, get_domain_name(node), node.shape[0])
        columns, values = self._csr_attributes[name]
        entries = columns.get_incoming_edges(sample.get_nodes(get_domain_name(node), level)[0])
        return SparseRows(
            self._convert_to_tensor(values.take(entries.positions)),
            Index.from_csr(
                self._convert_to_tensor(entries.targets),
                self._convert_to_tensor(entries.offsets),
                torch.float32,
            ),
            Index(self._convert_to_tensor(entries.sources), columns.source_count, torch.float32),
        )

    def _build_csr(self, name: str, set_name: str, width: int) -> tuple[Adjacency, Array]:
        sizes: list[Indices] = []
        columns, values = disk.ArrayBuilder(), disk.ArrayBuilder()
        row_count = self._tensors.dataset.sets[set_name].count
        for row_slice in disk.iterate_slices(row_count, max(1, disk.CHUNK_ROWS // width)):
            chunk = self._tensors.gather_attribute(name, np.arange(row_slice.start, row_slice.stop))
            nonzero_indices = np.flatnonzero(chunk != 0)
            sizes.append(np.bincount(nonzero_indices // width, minlength=len(chunk)))
            columns.append_chunk((nonzero_indices % width).astype(np.int32))
            values.append_chunk(chunk.take(nonzero_indices))
        offsets = compute_offsets(np.concatenate(sizes))
        return Adjacency(offsets, columns.build_array(), width), values.build_array()


def _set_training_mode(replica: Model, is_training: bool) -> None:
    if replica.training != is_training:
        replica.train(is_training)
