"""Predictions of pretrained models that give logits for each token."""

import itertools
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import scipy.special

from stackwise.data.fields import CategoryField, Prediction, PretrainedTextField
from stackwise.data.scores import Scores
from stackwise.trained.predictors import Predictor

_MASK_TOKENS = ("[MASK]", "<mask>")


class _TokenPredictor(Predictor):
    def scores(self) -> Scores:
        """Has none, since a row has no label for each token."""
        return {}

    def _rows(self) -> Iterator[tuple[str, Any, np.ndarray]]:
        """Yields each row's text, its encoding, and the logits `[n_tokens, n]`."""
        field = cast(PretrainedTextField, self.examples.batcher.inputs[0])
        if len(field.columns) > 1:
            raise ValueError("This model reads one text. Name one --input-column.")
        all_logits = itertools.chain.from_iterable(self.outputs())
        for ((texts, *_), _), logits in zip(self.examples.others, all_logits, strict=True):
            encoding = field.encoding(texts)
            yield texts[0], encoding, np.asarray(logits[: len(encoding)], np.float64)


class MaskFiller(_TokenPredictor):
    """For a masked language model."""

    def predictions(self) -> Iterator[Prediction]:
        """Each lists the likeliest token for each mask, and its probability."""
        tokenizer = cast(Any, self.examples.tokenizer)
        masks = {tokenizer.token_to_id(x): x for x in _MASK_TOKENS}
        masks.pop(None, None)
        for i, (_, encoding, logits) in enumerate(self._rows()):
            chances = scipy.special.softmax(logits[np.isin(encoding.ids, list(masks))], axis=-1)
            if not len(chances):
                raise ValueError(
                    f"Text {i + 1} has no {' or '.join(masks.values())} for the model to fill in. "
                    "Add one; or for a vector of the text, use `stackwise embed`."
                )
            tokens = [tokenizer.decode([x]).strip() for x in chances.argmax(axis=-1).tolist()]
            yield {"prediction": tokens, "probability": chances.max(axis=-1).tolist()}


class Tagger(_TokenPredictor):
    """For a classifier of tokens, such as one that finds names."""

    def predictions(self) -> Iterator[Prediction]:
        """Each lists the spans whose label is not `O`, their labels and their mean probabilities.

        A word has its first token's label. One labelled `I-x` joins a span of `x` just before it.
        """
        names = cast(CategoryField, self.target).names
        for text, encoding, logits in self._rows():
            chances = scipy.special.softmax(logits, axis=-1)
            spans: list[tuple[str, int, int, list[float]]] = []
            for word in dict.fromkeys(x for x in encoding.word_ids if x is not None):
                first, (start, end) = encoding.word_to_tokens(word)[0], encoding.word_to_chars(word)
                name, own = names[chances[first].argmax()], [float(chances[first].max())]
                label = name[2:] if name[:2] in ("B-", "I-") else name
                if name.startswith("I-") and spans and spans[-1][0] == label:
                    _, start, _, earlier = spans.pop()
                    own = earlier + own
                spans.append((label, start, end, own))
            spans = [span for span in spans if span[0] != "O"]
            yield {
                "prediction": [label for label, *_ in spans],
                "words": [text[start:end].strip() for _, start, end, _ in spans],
                "probability": [float(np.mean(own)) for *_, own in spans],
            }
