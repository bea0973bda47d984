"""What to use in place of the data sets that Trax has Tensor2Tensor fetch and tokenize."""

import textwrap


def _tokenized(dataset_name: str, key_map: dict[str, str], with_eos: list[str]) -> list[str]:
    return [
        f"data_streams.dataset_name = {dataset_name!r}",
        f"data_streams.input_name = {next(iter(key_map))!r}",
        "data_streams.target_name = 'targets'",
        "data_streams.bare_preprocess_fn = @data.generic_text_dataset_preprocess_fn",
        "generic_text_dataset_preprocess_fn.spm_path = 'pieces.model'  # Your SentencePiece model.",
        "generic_text_dataset_preprocess_fn.text_preprocess_fns = [@get_t5_preprocessor_by_name()]",
        "generic_text_dataset_preprocess_fn.token_preprocess_fns = [@add_eos_to_output_features]",
        "get_t5_preprocessor_by_name.name = 'rekey'",
        f"get_t5_preprocessor_by_name.fn_kwargs = { {'key_map': key_map} }",
        f"add_eos_to_output_features.output_features = {with_eos}",
    ]


def _pairs(dataset_name: str, inputs: str, targets: str) -> list[str]:
    return _tokenized(dataset_name, {"inputs": inputs, "targets": targets}, ["inputs", "targets"])


def _text_file(path: str, **options: int) -> list[str]:
    return [
        "train.inputs = @data.text_inputs",
        f"text_inputs.path = {path!r}  # Your copy: TensorFlow Datasets has none.",
        *(f"text_inputs.{name} = {value}" for name, value in options.items()),
    ]


# The data sets of Trax's own configs: the bindings that replace each.
REPLACEMENTS = {
    "t2t_enwik8_l2k": _text_file("enwik8", length=2049, batch_size=8),
    "t2t_enwik8_l65k": _text_file("enwik8", length=65536, batch_size=1),
    "t2t_image_imagenet224": [
        "data_streams.dataset_name = 'imagenet2012'",
        "data_streams.preprocess_fn = @data.imagenet_preprocess",
    ],
    "t2t_image_imagenet64_gen_flat_rev": [
        "data_streams.dataset_name = 'downsampled_imagenet/64x64'",
        "data_streams.input_name = 'image'",
        "data_streams.target_name = 'image'",
        "data_streams.bare_preprocess_fn = @data.downsampled_imagenet_flatten_bare_preprocess",
    ],
    "t2t_languagemodel_lm1b32k": _tokenized("lm1b", {"targets": "text"}, ["targets"]),
    "t2t_languagemodel_ptb10k": _text_file("ptb.train.txt", vocab_size=10000, batch_size=32),
    "t2t_sentiment_imdb": _tokenized(
        "imdb_reviews", {"inputs": "text", "targets": "label"}, ["inputs"]
    ),
    "t2t_summarize_cnn_dailymail32k": _pairs("cnn_dailymail", "article", "highlights"),
    "t2t_translate_ende_wmt32k": _pairs("wmt14_translate/de-en", "en", "de"),
}


def refuse_tensor2tensor(dataset_name: str) -> None:
    """Raises an error that says what to use instead, if a name starts with `t2t_`."""
    if not dataset_name.startswith("t2t_"):
        return
    if bindings := REPLACEMENTS.get(dataset_name):
        remedy = "Add these bindings to the config. Losses will not be comparable with Trax's."
    else:
        bindings = REPLACEMENTS["t2t_translate_ende_wmt32k"]
        remedy = "Name one of TensorFlow Datasets. For pairs of texts, adapt these bindings."
    raise ValueError(
        f"{dataset_name!r} is a data set of Tensor2Tensor, which Stackwise does not use. {remedy}"
        "\n\n" + textwrap.indent("\n".join(bindings), "    ")
    )
