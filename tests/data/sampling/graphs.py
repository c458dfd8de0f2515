"""Runs a spec on in-memory tables, on the full graph and on samples."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import torch

from gnnspec.compiler.frontend.checker import check_file
from gnnspec.compiler.passes.sampling.sampled import build_sampled_program
from gnnspec.compiler.passes.sampling.stages import split_into_stages
from gnnspec.core.schema import Target
from gnnspec.core.settings import Neighbors
from gnnspec.data import Tensors, fit_encoding, read_dataset
from gnnspec.data.event_times import TimeRequest
from gnnspec.data.sampling.graph import Graph
from gnnspec.data.sampling.sample import Sample
from gnnspec.data.sampling.samplers import create_hop_sampler
from gnnspec.data.sampling.seeds import create_seeds
from gnnspec.inference.layerwise import LayerwiseInference
from gnnspec.nn import build_module
from gnnspec.training.torch_runner import TorchRunner

ALL_NEIGHBORS = Neighbors(sizes=("all",) * 40)


def create_table(**columns):
    """Build an Arrow table; a 2-D array becomes a list column."""
    return pa.table({k: x.tolist() if np.ndim(x) > 1 else x for k, x in columns.items()})


class SamplingCase:
    def __init__(self, directory, text, tables, causal=False, **overrides):
        (path := directory / "model.gnn").write_text(text, encoding="utf-8")
        self.program = program = check_file(path, overrides)
        times = TimeRequest(("v",) if causal else ())
        self.dataset = read_dataset(tables, program.schema, program.interface, times=times)
        encoding = fit_encoding(self.dataset, program.schema, program.interface)
        self.tensors = Tensors(self.dataset, program.interface, encoding)
        torch.manual_seed(0)
        self.model = build_module(program, optimize=False).eval()
        self.runner, self.graph = TorchRunner(self.model, self.tensors), Graph(self.dataset)
        self._causal = causal

    def run_full_graph(self):
        return self.model(self.tensors.build_feed())

    def create_layerwise_inference(self, program=None, runner=None):
        stages = split_into_stages(program or self.program)
        return LayerwiseInference(stages, self.graph, self.tensors, runner or self.runner)

    def create_query(self, output, rows):
        name = self.program.outputs[output].domain.attrs[0]
        return {name: create_seeds(self.dataset, name, np.asarray(rows), self._causal)}

    def create_sampler(self, output, options=ALL_NEIGHBORS, in_place=False):
        """Return a function that samples the given rows of `output` with a given seed."""
        target = Target(set="any", attribute=None, output=output)
        sampled_program = build_sampled_program(
            replace(self.program, targets=(target,)), options, timed_sets=self.dataset.timed_sets
        )
        full_graph = self.create_layerwise_inference(
            sampled_program.full_graph_program
        ).bind_precomputed_outputs(sampled_program.fixed_aggregations)
        blocks = (
            self.runner.specialize_blocks(sampled_program.blocks)
            if in_place
            else sampled_program.blocks
        )

        def sample_rows(rows, seed=0, sampler=None):
            query = self.create_query(output, rows)
            return Sample(blocks, full_graph, query, sampler or create_hop_sampler(options), seed)

        return sample_rows

    def run_sample(self, sample):
        [output] = self.runner(self.runner.prepare_sample(sample)).values()
        return output


def generate_tables(seed, graph_count=1):
    """Tables for `tests.compiler.programs`, with self-loops, duplicate edges and isolated nodes."""
    rng = np.random.default_rng(seed)
    v, w = np.arange(14 * graph_count), np.arange(5 * graph_count)
    graph_ids = np.arange(graph_count).repeat(30)

    def generate_features(count, width):
        return rng.normal(size=(count, width))

    def generate_endpoints(limit, size):
        return graph_ids * size + rng.integers(limit, size=len(graph_ids))

    return {
        "v": create_table(
            id=v,
            graph=v // 14,
            x=generate_features(len(v), 5),
            k=v % 3,
            far=np.sin(np.outer(v + 1, np.arange(1, 8))),
        ),
        "w": create_table(id=w, graph=w // 5, x=generate_features(len(w), 3)),
        "e": create_table(
            src=generate_endpoints(13, 14),
            dst=generate_endpoints(11, 14),
            x=generate_features(len(graph_ids), 2),
        ),
        "b": create_table(src=generate_endpoints(4, 5)[::3], dst=generate_endpoints(12, 14)[::3]),
        "graphs": create_table(id=np.arange(graph_count), x=generate_features(graph_count, 2)),
    }
