"""The process of a `MoleculeWorker`. It reads lines of JSON: its configuration, then batches."""

import gc
import json
import os
import signal
import sys


def run_worker() -> None:
    # A terminal signals the whole process group, but workers must run until the last reply.
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, signal.SIG_IGN)
    # Redirect stdout to stderr, so that library output cannot corrupt a reply.
    output = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    from gnnspec.inference.run_predictor import RunPredictor
    from gnnspec.inference.serving.handlers import MoleculeRequest, RequestHandlers
    from gnnspec.inference.serving.protocol import Limits

    runs, embeddings, limits = json.loads(sys.stdin.readline())
    predictor = RunPredictor(runs, embeddings=embeddings, threads=1)
    handlers = RequestHandlers(predictor, Limits(**limits))
    gc.freeze()
    for line in sys.stdin:
        requests = [MoleculeRequest(*request) for request in json.loads(line)]
        replies = handlers.handle_molecule_requests(requests)
        output.write(json.dumps([(status, body.decode()) for status, body in replies]) + "\n")
        output.flush()


if __name__ == "__main__":
    run_worker()
