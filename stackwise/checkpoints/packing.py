"""Serialises plain data with many small arrays, such as a shuffle's queue, as one byte string.

The string is a line of JSON that outlines the data, followed by the bytes of each array, in the
order in which the outline lists them.
"""

import io
import json
import math
from typing import Any

import ml_dtypes  # noqa: F401  (Teaches NumPy the name "bfloat16".)
import numpy as np


def pack(value: Any) -> bytes:
    """Packs numbers, strings, bytes, None and arrays, in tuples, lists and dicts."""
    chunks: list[bytes] = []

    def outline(x: Any) -> Any:
        if x is None or type(x) in (bool, int, float, str):
            return x
        if type(x) is list:
            return [outline(item) for item in x]
        if type(x) is tuple:
            return {"tuple": outline(list(x))}
        if isinstance(x, dict):
            return {"dict": outline([list(item) for item in x.items()])}
        if isinstance(x, bytes):
            chunks.append(x)
            return {"bytes": len(x)}
        if not hasattr(x, "__array__"):
            raise TypeError(f"a {type(x).__name__} cannot be saved")
        array = np.asarray(x)
        if array.dtype == object:
            return {"objects": [array.shape, outline(array.ravel().tolist())]}
        chunks.append(array.tobytes())
        kind = "scalar" if isinstance(x, np.generic) else "array"
        dtype = np.lib.format.dtype_to_descr(array.dtype) if array.dtype.names else str(array.dtype)
        return {kind: [array.shape, dtype]}

    return b"".join([json.dumps(outline(value)).encode(), b"\n", *chunks])


def unpack(content: bytes) -> Any:
    """Undoes `pack`. It runs no code, and makes nothing much larger than `content`."""
    file = io.BytesIO(content)

    def restore(node: Any) -> Any:
        if isinstance(node, list):
            return [restore(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, details),) = node.items()
        if kind == "tuple":
            return tuple(restore(details))
        if kind == "dict":
            return dict(restore(details))
        if kind == "bytes":
            return file.read(details)
        if kind == "objects":
            shape, items = details
            return np.fromiter(restore(items), object).reshape(shape)
        shape, dtype = details[0], np.lib.format.descr_to_dtype(details[1])
        array = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        return array[()] if kind == "scalar" else array.copy()

    return restore(json.loads(file.readline()))
