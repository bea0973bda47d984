"""What Trax has and Stackwise lacks, so that using it gives a clear error."""

import functools
from typing import Any, NoReturn

# Importing one of these, or anything in it, fails. Some come with what to use instead.
MODULES = {
    "data.text_encoder_build_subword": "Call `SubwordTextEncoder.build_from_generator`.",
    "fastmath.jax": "Call the functions of `fastmath` itself.",
    "fastmath.tf": "Call the functions of `fastmath` itself.",
    "jaxboard": "`Loop` writes TensorBoard's files itself; for your own, use tensorboardX.",
    "models.research.predict_terraformer": "Use `decoding.generate`.",
    "predict_drop": "",
    "rl": "",
    "rl_trainer": "",
    "supervised.pretrain_finetune": "",
    "tf_numpy": "Use `tf.experimental.numpy`, or fastmath's 'tensorflow-numpy' backend.",
    "trainer": "`stackwise train` takes its flags.",
    "trainer_flags": "`stackwise train` takes these flags.",
}

# Other packages that Trax's gin files import, and that a run may do without.
OTHER_PACKAGES = ("t5", "tensor2tensor")

_BACKEND_TABLES = "JAX_BACKEND NUMPY_BACKEND TF_BACKEND"

# Our module: the names that Trax has there. These can be imported, and fail when they are used.
NAMES = {
    "base": "shard unshard unshard_in_pmap",
    "compat.trax2keras": "read_values tensor_shapes_to_shape_dtypes to_arrays to_tensors",
    "data": """
        BertGlueEvalStream BertGlueTrainStream BertNextSentencePredictionInputs
        CreateAnnotatedDropInputs CreateAquaInputs CreateDropInputs CreateMathQAInputs
        T5GlueEvalStream T5GlueEvalStreamsParallel T5GlueEvalTasks T5GlueTrainStream
        T5GlueTrainStreamsParallel bair_robot_pushing_hparams bair_robot_pushing_preprocess
        c4_bare_preprocess_fn compute_nums compute_ops compute_program compute_result
        compute_single_result convert_float_to_mathqa convert_to_subtract
        execute_mathqa_dsl_program execute_mathqa_program is_number process_single_mathqa_example
        single_op_to_python_command t2t_problems t5_data
        """,
    "data.text_encoder": "ImageEncoder",
    "fastmath": _BACKEND_TABLES,
    "fastmath.numpy": """
        NUMPY_BACKEND np_abstract_eval random_bernoulli random_normal random_randint random_uniform
        """,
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

# What gin files can name besides: from the missing modules, and from `t5.data.preprocessors`.
GIN_NAMES = """
    A2C A2CJoint AWR AWRJoint BoxSpaceSerializer Categorical DQN ExpertIteration Gaussian
    LayerNormSquash LoopAWR Normalize PPO PPOJoint PolicyGradient RLTask SamplingAWR SequenceDataEnv
    TimeSeriesModel _jit_compute_loss_fn _jit_predict_fn _jit_update_fn bert_tokenizer copy_stream
    every gae glue_inputs monte_carlo sharpened_network_policy td_k td_lambda tf_init_tpu
    tfds_inputs train_rl

    denoise noise_span_to_unique_sentinel nonnoise_span_to_unique_sentinel random_spans_helper
    random_spans_noise_mask random_spans_tokens_length reduce_concat_tokens select_random_chunk
    split_tokens unsupervised
    """

# The private members of Trax's `Loop` with which programs have written a `run` of their own.
LOOP_MEMBERS = """
    _at_highest _at_lowest _checkpoint_at _checkpoint_high_metric _checkpoint_low_metric _log_step
    _log_training_progress _n_devices _open_summary_writers _output_dir _permanent_checkpoint_at
    _run_one_step _step _use_memory_efficient_trainer
    """

REMEDIES = {
    "ReversibleSerialTrainer": "`Loop` and `Trainer` keep no activations of reversible layers.",
    "c4_bare_preprocess_fn": "`data.MLM` corrupts spans.",
}


def is_listed(name: str) -> bool:
    """Tells whether some module of Trax has `name`, and Stackwise does not."""
    return any(name in names.split() for names in NAMES.values())


def message(name: str, remedy: str = "") -> str:
    """Says that `name` is not supported."""
    remedy = remedy or REMEDIES.get(name) or "docs/migrating-from-trax.md lists what is missing."
    return f"Trax's {name} is not supported in Stackwise. {remedy}"


@functools.cache  # So that it is the same object each time.
def stand_in(name: str) -> type:
    """Returns a class that can be imported and passed around, and that fails when it is called."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(message(name))

    return type(name, (), {"__new__": refuse, "__doc__": message(name)})


class MissingMember:
    """A class's attribute that says that it is missing, unless an instance has one of its own."""

    def __init__(self, problem: str) -> None:
        self._problem = problem

    def __get__(self, instance: object, owner: type) -> "MissingMember":
        if instance is None:
            return self
        raise AttributeError(self._problem)
