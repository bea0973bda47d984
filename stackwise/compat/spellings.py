"""Where Trax, in 1.4.1 or before, has something under another name.

These work under both names, `trax` and `stackwise`, which the paths here leave out.
"""

import math
from typing import Any

# Trax's module: ours. Where ours is a whole package, that has all the module's names.
MODULES = {
    "data.tf_inputs": "data.inputs",
    "history": "supervised.history",
    "layers.base": "base",
    "layers.cb": "combinators",
    "layers.combinators": "combinators",
    "layers.fastmath": "fastmath",
    "layers.init": "layers.initializers",
    "layers.layer_base": "base",
    "layers.research.efficient_attention": "layers",
    "layers.research.position_encodings": "layers",
    "layers.research.rel_attention": "layers",
    "layers.research.resampling": "layers",
    "layers.research.rotary_positional_embedding": "layers",
    "layers.research.sparsity": "layers",
    "layers.rotary_pe": "layers",
    "layers.shapes": "shapes",
    "layers.sp": "layers",
    "layers.sparsity": "layers",
    "layers.tl": "layers",
    "layers.trax": "",
    "lr": "supervised.lr_schedules",
    "math": "fastmath",
    "models.atari_cnn": "models",
    "models.bert": "models.research.bert",
    "models.hourglass": "models.research.hourglass",
    "models.reformer.reformer": "models.reformer",
    "models.research.configurable_transformer": "models.configurable_transformer",
    "models.research.layerdrop_transformer": "models.layerdrop_transformer",
    "models.research.rezero": "models.rezero",
    "models.rl": "models",
    "models.rse": "models.research.rse",
    "models.terraformer": "models.research.terraformer",
    "models.transformer2": "models.research.transformer2",
    "supervised.inputs": "data.inputs",
    "supervised.tf_inputs": "data.inputs",
    "trax2keras": "compat.trax2keras",
}

# Our module: the others whose public names Trax has in it too.
BORROWED_NAMES = {
    "data.inputs": [
        "data",
        "data.legacy.bucketing",
        "data.legacy.counting",
        "data.legacy.datasets",
        "data.legacy.preprocessing",
        "data.legacy.synthetic",
    ],
    "fastmath.ops": ["fastmath"],
    "layers.research": ["layers"],
    "models.research": ["models"],
}

# Our module: constants that Trax has there. Assigning to them changes nothing.
CONSTANTS: dict[str, dict[str, Any]] = {
    "base": {"N_WEIGHTS_SHARDS": 1},
    "fastmath.numpy": {"NINF": -math.inf, "PINF": math.inf},
    "layers": {"N_WEIGHTS_SHARDS": 1},
    "models.transformer": {
        "DROPOUT_RATE": 0.1,
        "DROPOUT_SHARED_AXES": None,
        "D_FF": 2048,
        "D_MODEL": 512,
        "MAX_SEQUENCE_LENGTH": 2048,
        "MODE": "train",
        "N_HEADS": 8,
        "N_LAYERS": 6,
    },
}

_TREE_FUNCTIONS = [
    "nested_map",
    "nested_map_multiarg",
    "nested_stack",
    "nested_zip",
    "tree_flatten",
    "tree_leaves",
    "tree_unflatten",
]
_IN_BASE = {
    "np_from_file": "checkpoints.array_streams.np_from_file",
    "np_to_file": "checkpoints.array_streams.np_to_file",
}

# Our module: {Trax's name in it: where that is}.
NAMES = {
    "": {"AsKeras": "interop.as_keras.AsKeras"},
    "base": _IN_BASE,
    "compat.trax2keras": {"AsKeras": "interop.as_keras.AsKeras"},
    "fastmath": {
        "NumpyBackend": "compat.old_functions.NumpyBackend",
        "RandomBackend": "compat.old_functions.RandomBackend",
        "device_count": "fastmath.local_device_count",
    },
    "fastmath.numpy": {
        **{name: f"fastmath.{name}" for name in _TREE_FUNCTIONS},
        "get_prng": "fastmath.random.get_prng",
        # JAX and NumPy have dropped these.
        "DeviceArray": "fastmath.numpy.ndarray",
        "alltrue": "fastmath.numpy.all",
        "cumproduct": "fastmath.numpy.cumprod",
        "in1d": "fastmath.numpy.isin",
        "product": "fastmath.numpy.prod",
        "round_": "fastmath.numpy.round",
        "row_stack": "fastmath.numpy.vstack",
        "sometrue": "fastmath.numpy.any",
        "trapz": "fastmath.numpy.trapezoid",
    },
    "layers": {
        **_IN_BASE,
        "ReversibleHalfResidualV2": "layers.ReversibleHalfResidual",
        "ShapeDtype": "shapes.ShapeDtype",
        "layer_configure": "compat.old_functions.layer_configure",
        "nested_map": "fastmath.nested_map",
        "signature": "shapes.signature",
        "tie_in": "compat.old_functions.tie_in",
    },
    "layers.reversible": {"ReversibleHalfResidualV2": "layers.ReversibleHalfResidual"},
    "models": {"model_configure": "compat.old_functions.model_configure"},
    "models.transformer": {
        "FF_ACTIVATION_TYPE": "layers.Relu",
        "_DecoderBlock": "compat.private_names.DecoderBlock",
        "_EncoderBlock": "compat.private_names.EncoderBlock",
        "_EncoderDecoderBlock": "compat.private_names.EncoderDecoderBlock",
        "_FeedForwardBlock": "layers.research.FeedForwardBlock",
    },
    "models.reformer": {
        "Reformer2": "models.Reformer2",
        "ReformerShortenLM": "models.ReformerShortenLM",
    },
    "optimizers": {"opt_configure": "compat.old_functions.opt_configure"},
    "supervised": {"Inputs": "data.Inputs"},
    "supervised.lr_schedules": {
        "_BodyAndTail": "supervised.lr_schedules.BodyAndTail",
        "_CosineSawtoothTail": "compat.private_names.CosineSawtoothTail",
    },
    "supervised.trainer_lib": {
        "init_random_number_generators": "compat.old_functions.init_random_number_generators",
        "log": "compat.old_functions.log",
    },
    "supervised.training": {
        "init_host_and_devices": "compat.old_functions.init_host_and_devices",
        "pickle_to_file": "compat.old_functions.pickle_to_file",
        "unpickle_from_file": "compat.old_functions.unpickle_from_file",
    },
}


# Functions of `fastmath.numpy`: the old names of their first parameters. Only the alias wraps them.
NUMPY_KEYWORDS = {"clip": ["a", "a_min", "a_max"], "reshape": ["a", "newshape"]}
