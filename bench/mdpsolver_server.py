"""Serves a `comparison.Worker` with mdpsolver, under the Python of the peers' environment.

Arguments: the file descriptors of the pipe and of the pickled model, and the options as JSON.
"""

import json
import mmap
import pickle
import sys
from math import sumprod
from multiprocessing.connection import Connection
from time import perf_counter

import mdpsolver


def load_model(descriptor):
    """A new model, since a solved one starts from its last solution; and the start distribution."""
    with mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ) as data:
        arguments, initial = pickle.loads(data)
    model = mdpsolver.model()
    model.mdp(**arguments)
    return model, initial


def serve_requests(pipe, model_descriptor, options):
    while True:
        pipe.recv()
        model, initial = load_model(model_descriptor)
        pipe.send("started")
        started = perf_counter()
        model.solve(**options)
        seconds = perf_counter() - started
        value = sumprod(initial, model.getValueVector())
        del model  # before the reply, after which another solver is timed
        pipe.send((seconds, value))


if __name__ == "__main__":
    serve_requests(Connection(int(sys.argv[1])), int(sys.argv[2]), json.loads(sys.argv[3]))
