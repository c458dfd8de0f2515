"""Runs a model on any backend with no input validation, so that inputs may be non-finite."""

import numpy as np
import onnxruntime

from tests.support.backends import ONNX_BACKENDS, make_runner


def make_bare_runner(model, backend, directory):
    """As `make_runner`, but an ONNX file runs in ONNX Runtime itself and not in `Predictor`."""
    runner = make_runner(model, backend, directory)
    return load_bare_runner(directory / f"{backend}.onnx") if backend in ONNX_BACKENDS else runner


def load_bare_runner(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(path, options)
    output_names = [output.name for output in session.get_outputs()]

    def run_session(feed):
        outputs = session.run(
            None, {x.name: np.asarray(feed[x.name]) for x in session.get_inputs()}
        )
        return dict(zip(output_names, outputs, strict=True))

    return run_session
