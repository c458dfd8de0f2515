"""Emits an ONNX model to a temporary file, verifies it, then renames it atomically."""

import copy
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gnnspec.compiler.backends.onnx.model import emit_model
from gnnspec.core.filesystem import write_atomically
from gnnspec.errors import ExportError
from gnnspec.inference.export.external import ExternalWeights
from gnnspec.inference.export.verify import verify_export
from gnnspec.nn.module import Model


def export_onnx(model: Model, path: Path, target: str, extra_metadata: Mapping[str, Any]) -> None:
    cpu_model = copy.deepcopy(model).to("cpu", torch.float32).eval()
    weights = {name: x.contiguous().numpy() for name, x in cpu_model.state_dict().items()}
    for name, x in weights.items():
        if not np.isfinite(x).all():
            raise ExportError(f"the weight `{name}` contains NaN or infinity; nothing was written")
    external_weights = ExternalWeights(weights, path.resolve() if path.is_symlink() else path)
    metadata = {
        "trained": not model.is_untrained,
        "extra": dict(extra_metadata),
        "weights": external_weights.record,
    }
    emitted_model = emit_model(
        model.program, weights, target, model.optimized, metadata, external_weights.list_tensors()
    )
    with external_weights.write_data_file(), write_atomically(path) as temporary_path:
        temporary_path.write_bytes(emitted_model.content)
        verify_export(cpu_model, temporary_path, emitted_model.untiled_max_rows)
    if model.is_untrained:
        print(
            f"warning: {path} contains untrained weights, so its outputs are meaningless",
            file=sys.stderr,
        )
