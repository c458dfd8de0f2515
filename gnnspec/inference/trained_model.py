"""An opened run or ONNX file, with the preprocessing that it stores."""

import json
from collections.abc import Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gnnspec.core.schema import GLOBAL, Schema, Target
from gnnspec.core.settings import Settings
from gnnspec.data import Dataset
from gnnspec.data.encoding import build_identity_encoding
from gnnspec.data.event_times import build_serving_time_request
from gnnspec.data.mapped import read_mapped_dataset
from gnnspec.inference.records import ServingConfig, parse_record
from gnnspec.inference.run_directory import ONNX, read_run
from gnnspec.runtime import Predictor
from gnnspec.runtime.binding import Binding

if TYPE_CHECKING:
    from gnnspec.compiler.ir.program import Program
    from gnnspec.inference.onnx_runner import OnnxRunner


class TrainedModel:
    def __init__(self, path: Path, threads: int | None = None) -> None:
        """`path` is a run directory or an ONNX file. `threads` limits the threads of one call."""
        self.run_directory = None
        if path.suffix.lower() != ".onnx" or path.is_dir():
            read_run(path, ONNX)
            self.run_directory, path = path, path / ONNX
        self.path, self._threads = path, threads
        self.predictor = Predictor(path, threads=threads)
        metadata, self.interface = self.predictor.metadata, self.predictor.interface
        self.schema = parse_record(Schema, json.dumps(metadata["schema"]), path)
        self.targets = tuple(
            parse_record(Target, json.dumps(target_record), path)
            for target_record in metadata["targets"]
        )
        defaults = {name: Settings.model_fields[name].default for name in ("window", "top_k")}
        stored_config = {
            k: value for k, value in metadata["extra"].items() if k in ServingConfig.model_fields
        }
        self.serving = parse_record(ServingConfig, json.dumps(defaults | stored_config), path)
        self.encoding = self.serving.encoding or build_identity_encoding(
            self.schema, self.interface
        )

    @cached_property
    def program(self) -> "Program":
        """The embedded spec. The compiler is imported lazily, since few predictions need it."""
        from gnnspec.inference.onnx_runner import load_embedded_program

        return load_embedded_program(self.path, self.predictor.metadata)

    @cached_property
    def runner(self) -> "OnnxRunner":
        from gnnspec.inference.onnx_runner import OnnxRunner

        return OnnxRunner(self.path, self._threads)

    @property
    def is_forecast(self) -> bool:
        return any(target.horizon for target in self.targets)

    @property
    def primary_set(self) -> str:
        """The set whose rows `ids` select: that of the first target, or a link's source set."""
        if self.targets and self.targets[0].attribute:
            return self.targets[0].set
        if self.targets:
            return next(
                edge_set.source
                for edge_set in self.schema.edges
                if edge_set.name == self.targets[0].set
            )
        keyed_sets = {GLOBAL, *(nodes.name for nodes in self.schema.nodes)}
        sets = [output.set for output in self.interface.outputs]
        return next((name for name in sets if name in keyed_sets), sets[0])

    def create_binding(self) -> Binding:
        binding = Binding()
        binding.merge_decisions(self.encoding.binding)
        return binding

    def read_dataset(
        self, source: object, targets: Sequence[Target] = (), **options: Any
    ) -> Dataset:
        """Read the model's inputs as in training, and the labels of `targets`."""
        serving = self.serving
        times = build_serving_time_request(
            self.targets, serving.time_columns, serving.causal, serving.seed_time
        )
        return read_mapped_dataset(
            source,
            self.schema,
            self.interface,
            targets,
            times=times,
            binding=self.create_binding(),
            **options,
        )

    def copy_with_embeddings(self) -> "TrainedModel":
        """Return a copy that also outputs the embeddings of its targets' sets."""
        from gnnspec.inference.embeddings import add_embedding_outputs

        model = copy(self)
        model.program = add_embedding_outputs(self.program)
        model.predictor = self.runner.create_predictor(model.program)
        model.interface = model.predictor.interface
        return model
