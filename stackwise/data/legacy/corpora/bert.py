"""Examples for BERT: chunks of a corpus, sentences with their markers, and masked tokens."""

import functools
import math
from collections.abc import Iterator

import numpy as np

from stackwise.config import configurable
from stackwise.data.legacy.datasets import TFDS
from stackwise.data.stages.pipelines import Stage, as_tuple
from stackwise.data.streams.positions import (
    Example,
    StageState,
    Stream,
    flat_mapped,
    mapped,
    random_generator_for,
    run_stateful,
)

_MIN_WORDS_PER_CHUNK = 16
_MAX_WORDS_PER_DOCUMENT = 8192


@configurable("trax.data")
def CorpusToRandomChunks(dataset_name: str, num_tokens: int = 512, train: bool = True) -> Stage:
    """Returns an endless source of `(text,)`: runs of words from a data set's feature `text`.

    Each document is cut into runs of one length, which is drawn log-uniformly from 16 to
    `num_tokens` words. A long document is first cut into blocks of 8192 words, and only a random
    one is used. The texts are UTF-8 bytes, and NumPy's global generator makes the choices.

    Args:
        dataset_name: As for `TFDS`, whose gin bindings apply too: its `data_dir`, for instance.
        num_tokens: The most words in a run.
        train: False reads the split for evaluation. So does binding `TFDS.train = False`.
    """
    if num_tokens < 1:
        raise ValueError(f"num_tokens must be at least 1; got {num_tokens}.")
    shortest = min(_MIN_WORDS_PER_CHUNK, num_tokens)

    def chunks(document: Example) -> Stream:
        if blocks := _runs(document[0].split(), _MAX_WORDS_PER_DOCUMENT):
            words = blocks[np.random.randint(len(blocks))]
            length = math.floor(shortest * (num_tokens / shortest) ** np.random.uniform())
            yield from ((b" ".join(run),) for run in _runs(words, length))

    # Trax's configs choose the split by binding `TFDS.train`, which an argument would override.
    source = TFDS if train else functools.partial(TFDS, train=False)
    documents = source(dataset_name, keys=["text"])
    return lambda stream=None: flat_mapped(chunks, documents())


def _runs(words: list[bytes], length: int) -> list[list[bytes]]:
    return [words[start : start + length] for start in range(0, len(words), length)]


@configurable("trax.data")
def CreateBertInputs(
    double_sentence: bool = True, labeled: bool = True, cls_id: int = 101, sep_id: int = 102
) -> Stage:
    """The stage for `BertDoubleSentenceInputs`, or else for `BertSingleSentenceInputs`."""
    inputs = BertDoubleSentenceInputs if double_sentence else BertSingleSentenceInputs
    return lambda stream: inputs(stream, labeled, cls_id, sep_id)


def BertSingleSentenceInputs(
    batch: Stream, labeled: bool = True, cls_id: int = 101, sep_id: int = 102
) -> Iterator[Example]:
    """Like `BertDoubleSentenceInputs`, for examples `(sentence, label)`. All segment ids are 0."""
    return _with_markers(batch, 1, labeled, cls_id, sep_id)


def BertDoubleSentenceInputs(
    batch: Stream, labeled: bool = True, cls_id: int = 101, sep_id: int = 102
) -> Iterator[Example]:
    """Turns `(first, second, label)` into `(ids, segments, segments, label, 1)`.

    The ids are `cls first sep second sep`, and the segments are 1 on `second sep`. Their copy fills
    the input that `BERT` ignores. Unless `labeled`, there is no label, nor its weight of 1.

    >>> next(BertDoubleSentenceInputs([([7, 8], [9])], labeled=False))[:2]
    (array([101,   7,   8, 102,   9, 102]), array([0, 0, 0, 0, 1, 1], dtype=int32))
    """
    return _with_markers(batch, 2, labeled, cls_id, sep_id)


def _with_markers(
    stream: Stream, n_sentences: int, labeled: bool, cls_id: int, sep_id: int
) -> Iterator[Example]:
    def marked(example: Example) -> Example:
        items = as_tuple(example)
        if len(items) != n_sentences + labeled:
            raise ValueError(
                f"Expected examples of {n_sentences} sentence(s) and {'a' if labeled else 'no'} "
                f"label; got {len(items)} item(s). Set double_sentence and labeled to match."
            )
        parts = [[*_checked_ids(sentence), sep_id] for sentence in items[:n_sentences]]
        parts[0].insert(0, cls_id)
        segments = np.repeat(np.arange(n_sentences, dtype=np.int32), [len(x) for x in parts])
        inputs = np.concatenate(parts), segments, segments
        return (*inputs, items[-1], np.int32(1)) if labeled else inputs

    return mapped(marked, stream)


@configurable("trax.data")
def mask_random_tokens(
    batch: Stream,
    explicit_vocab_size: int = 30522,
    masking_prob: float = 0.15,
    cls_id: int = 101,
    sep_id: int = 102,
    mask_id: int = 103,
    vocab_start_id: int = 999,
) -> Iterator[Example]:
    """A stage that turns `(ids, ...)` into `(masked ids, ..., ids, weights)`, for BERT to restore.

    Of the n ids that are not 0, `cls_id` or `sep_id`, it picks `k = round(masking_prob * n)` at
    random, and gives them the weight 1/k. Each becomes `mask_id` with probability 0.8, and a random
    id with 0.1, or else stays. Examples with `k = 0` are dropped.

    Args:
        batch: A stream of single examples, whose first item is ids `[length]`.
        explicit_vocab_size: Random ids are below this.
        masking_prob: The share of the ids to pick.
        cls_id: The id that starts an example.
        sep_id: The id that ends a sentence.
        mask_id: The id that hides another.
        vocab_start_id: The lowest random id.
    """
    if not 0 < masking_prob <= 1:
        raise ValueError(f"masking_prob must be above 0 and at most 1; got {masking_prob}.")
    if vocab_start_id >= explicit_vocab_size:
        raise ValueError(
            f"Random ids start at vocab_start_id={vocab_start_id}, which must be below "
            f"explicit_vocab_size={explicit_vocab_size}. Set it to your vocabulary's first word."
        )

    def run(source: Iterator[Example], state: StageState) -> Iterator[Example]:
        generator = state["generator"]
        for first, *rest in map(as_tuple, source):
            ids = _checked_ids(first)
            candidates = np.flatnonzero(~np.isin(ids, [0, cls_id, sep_id]))
            if not (k := round(masking_prob * len(candidates))):
                continue
            places = generator.choice(candidates, k, replace=False)
            draws = generator.uniform(size=k)
            random_ids = generator.randint(vocab_start_id, explicit_vocab_size, k)
            masked, weights = ids.copy(), np.zeros(len(ids))
            masked[places] = np.select(
                [draws < 0.8, draws < 0.9], [mask_id, random_ids], ids[places]
            )
            weights[places] = 1 / k
            yield masked, *rest, ids, weights

    source = iter(batch)
    state = {"generator": random_generator_for(source)}
    return run_stateful(run, source, kind="masked tokens", state=state)


def _checked_ids(sentence: object) -> np.ndarray:
    ids = np.asarray(sentence)
    if ids.ndim != 1 or not np.issubdtype(ids.dtype, np.number):
        raise ValueError(
            f"Expected the ids of one example, `[length]`; got {ids.dtype}{list(ids.shape)}. Put "
            "this stage after `Tokenize` and before `Batch`."
        )
    return ids
