"""What Trax has and Stackwise lacks, so that using it gives a clear error."""

import functools
from typing import Any, NoReturn

# Importing one of these, or anything in it, fails. Some come with what to use instead.
MODULES = {
    "fastmath.jax": "Call the functions of `fastmath` itself.",
    "fastmath.tf": "Call the functions of `fastmath` itself.",
    "jaxboard": "`Loop` writes TensorBoard's files itself; for your own, use tensorboardX.",
    "rl": "",
    "rl_trainer": "",
    "tf_numpy": "Use `tf.experimental.numpy`, or fastmath's 'tensorflow-numpy' backend.",
    "trainer": "`stackwise train` takes its flags.",
    "trax2keras": "",
}

# Our module: the names that Trax has there. These can be imported, and fail when they are used.
NAMES = {
    "": "AsKeras",
    "base": "shard unshard unshard_in_pmap",
    "data": """
        BertNextSentencePredictionInputs bair_robot_pushing_hparams bair_robot_pushing_preprocess
        t2t_problems
        """,
    "data.text_encoder": "ImageEncoder",
    "layers": """
        InfinitePositionalEncoding LSHFF ReversibleRandomPermute ReversibleReshapePermute
        TimeBinPositionalEncoding shard threefry_2x32_prange threefry_2x32_prf unshard
        unshard_in_pmap
        """,
    "models": "AtariCnn AtariCnnBody FrameStackMLP Policy PolicyAndValue Quality Value",
    "optimizers": "ReversibleSerialTrainer",
    "optimizers.trainer": """
        ReversibleSerialTrainer extract_reversible_blocks init_reversible_blocks
        """,
    "supervised.callbacks": "SerializedModelEvaluation consume_sequence",
    "supervised.trainer_lib": "load_trainer_state make_trainer_state_dict trainer_state_from_dict",
}


def is_listed(name: str) -> bool:
    """Tells whether some module of Trax has `name`, and Stackwise does not."""
    return any(name in names.split() for names in NAMES.values())


def message(name: str, remedy: str = "") -> str:
    """Says that `name` is not supported."""
    remedy = remedy or "docs/migrating-from-trax.md lists what is missing."
    return f"Trax's {name} is not supported in Stackwise. {remedy}"


@functools.cache  # So that it is the same object each time.
def stand_in(name: str) -> type:
    """Returns a class that can be imported and passed around, and that fails when it is called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(message(name))

    return type(name, (), {"__new__": refuse, "__doc__": message(name)})
