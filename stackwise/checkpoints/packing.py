"""Plain data with many small arrays, such as a shuffle's queue, as one string of bytes.

That is a line of JSON, followed by the bytes of each array in the order of their mention.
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
        return {"scalar" if isinstance(x, np.generic) else "array": [array.shape, str(array.dtype)]}

    return b"".join([json.dumps(outline(value)).encode(), b"\n", *chunks])


def unpack(content: bytes) -> Any:
    """Undoes `pack`. It runs no code, and makes nothing much larger than `content`."""
    file = io.BytesIO(content)

    def filled(node: Any) -> Any:
        if isinstance(node, list):
            return [filled(item) for item in node]
        if not isinstance(node, dict):
            return node
        ((kind, details),) = node.items()
        if kind in ("tuple", "dict"):
            return (tuple if kind == "tuple" else dict)(filled(details))
        if kind == "bytes":
            return file.read(details)
        shape, rest = details
        if kind == "objects":
            return np.fromiter(filled(rest), object).reshape(shape)
        dtype = np.dtype(rest)
        array = np.frombuffer(file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        return array[()] if kind == "scalar" else array.copy()

    return filled(json.loads(file.readline()))
