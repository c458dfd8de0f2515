"""Replays recorded calls with only numpy and onnxruntime installed: DIRECTORY RESULTS.npz"""

import importlib.metadata
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime

from gnnspec.runtime import Predictor

outputs = {}
for path in sorted(Path(sys.argv[1]).glob("*.onnx")):
    predictor = Predictor(path, threads=1)
    for recorded in sorted(path.parent.glob(f"{path.name.split('.')[0]}.*.npz")):
        print(path.name, recorded.name, file=sys.stderr, flush=True)
        feed = dict(np.load(recorded))
        for mode, inputs in (("raw", feed), ("prepared", predictor.prepare(feed))):
            for name, x in predictor(inputs).items():
                outputs[f"{path.stem} {recorded.stem} {mode} {name}"] = x
np.savez(sys.argv[2], **outputs)
packages = sorted(package.name for package in importlib.metadata.distributions())
print(json.dumps({"version": onnxruntime.__version__, "packages": packages}))
