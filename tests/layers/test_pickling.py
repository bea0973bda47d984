import copy
import inspect
import pickle

import numpy as np

from stackwise import layers as tl


def test_every_built_in_layer_pickles():
    examples = {"name": "x", "spec": "a", "specification": "a->a", "indices": [0], "path": "x.npy"}
    examples |= {"candidate_transform": tl.Relu, "mode": "train", "shape1": [1], "shape2": [1]}
    examples |= {"initializer": tl.OrthogonalInitializer(), "grid": (1, 1), "size": (1, 1)}

    def argument(name):
        is_layer = name.endswith("layer") or name in ("cond", "true")
        return tl.Dense(1) if is_layer else examples.get(name, 1)

    special = {
        "Fn": lambda: tl.Fn("x", copy.copy),
        "PureLayer": lambda: tl.PureLayer(copy.copy),
        "Scan": lambda: tl.Scan(tl.Dense(1), n_carry=0),
        "SerialWithSideOutputs": lambda: tl.SerialWithSideOutputs([tl.Dup()]),
        "ScaledInitializer": tl.GlorotNormalInitializer,
        "Conv": lambda: tl.Conv(1, (2, 2)),
        "ConvTranspose": lambda: tl.ConvTranspose(1, (2, 2)),
        "EncDecAttention": lambda: tl.EncDecAttention(exact=True),
        "Parallel": lambda: tl.Parallel([], []),
        "Branch": lambda: tl.Branch([], []),
        "Ensemble": lambda: tl.Ensemble(lambda: tl.Dense(1), 2),
        "LoRA": lambda: tl.LoRA(tl.Dense(1)),
        "MemoryAttention": lambda: tl.MemoryAttention(1, np.ones((2, 1)), np.ones((2, 1)), 1),
        "MomentumEncoder": lambda: tl.MomentumEncoder(tl.Dense(1)),
        "TiedLogits": lambda: tl.TiedLogits(tl.Embedding(1, 1)),
    }
    names = {name for name in tl.__all__ if name[0].isupper() and not name.isupper()}
    for name in names - {"LayerError", "AtariConvInit"}:
        make = special.get(name, getattr(tl, name))
        parameters = inspect.signature(make).parameters.values()
        needed = [p for p in parameters if p.default is p.empty and p.kind is not p.VAR_POSITIONAL]
        layer = make(*(argument(p.name) for p in needed))
        assert str(pickle.loads(pickle.dumps(layer))) == str(layer)
