"""Writes and edits safetensors files, as other tools and damage would."""

import json

import safetensors.numpy

from graph.engines.tensor import Spec
from graph.weights.tensor_file import CHECKSUMS, Source, write_file


def write_raw(path, tensors, metadata=None):
    """Each tensor is its dtype's code and an array with its bytes."""
    header, data = {"__metadata__": metadata} if metadata else {}, b""
    for name, (dtype, array) in tensors.items():
        span = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": span}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)


def metadata_of(path):
    with safetensors.safe_open(path, "np") as file:
        return file.metadata()


def header_of(path):
    return json.loads(metadata_of(path)["pinarena"])


def rewrite(path, arrays=(), header=None):
    """Changes tensors or the header's text, and gives the file sound checksums again. An array of
    None is left out."""
    metadata = metadata_of(path) | ({} if header is None else {"pinarena": header})
    del metadata[CHECKSUMS]
    arrays = safetensors.numpy.load_file(path) | dict(arrays)
    sources = {
        k: Source(Spec(x.shape, x.dtype), x.copy) for k, x in arrays.items() if x is not None
    }
    write_file(path, sources, metadata)
