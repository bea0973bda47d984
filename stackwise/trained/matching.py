"""Uses a Siamese model: compares two texts, or finds the nearest of many, by their cosine."""

from collections.abc import Iterator

import numpy as np

from stackwise.base import Layer
from stackwise.base.compiled.cache import compiled_call
from stackwise.combinators import Parallel
from stackwise.data.fields import Prediction
from stackwise.data.scores import Scores, area_under_roc
from stackwise.data.streams.digests import digest
from stackwise.data.streams.spooling import in_chunks
from stackwise.trained.predictors import Predictor, joined

_QUERIES_AT_ONCE, _CANDIDATES_AT_ONCE = 512, 8192


class Matcher(Predictor):
    """For a model that maps one batch of texts to vectors, or two with its two towers."""

    @property
    def has_pairs(self) -> bool:
        """Whether each row has two texts."""
        return len(self.examples.batcher.inputs[0].columns) == 2

    def vectors(self) -> Iterator[np.ndarray]:
        """Yields the model's vectors `[batch, depth]`; for two columns `[batch, 2, depth]`."""
        tower = one_tower(self.model)
        arrays = tower.weights, tower.state, tower.rng
        for batch in self.examples.input_batches:
            if tower.n_in == 1:
                sides = batch if self.has_pairs else batch[:1]
                vectors = [compiled_call(tower, ids, *arrays)[0] for ids in sides]
            else:
                vectors, _ = compiled_call(tower, batch, *arrays)
            yield np.stack(vectors, axis=1) if self.has_pairs else np.asarray(vectors[0])

    def predictions(self, among: "Matcher | None" = None) -> Iterator[Prediction]:
        """Yields each pair's similarity, or for single texts the nearest row of `among`.

        By default that is the nearest of the other rows.
        """
        vectors = self._unit_vectors()
        if self.has_pairs and among is None:
            yield from ({"similarity": float(first @ second)} for first, second in vectors)
            return
        if self.has_pairs or (among is not None and among.has_pairs):
            raise ValueError("A search needs one column of texts. Name it with --input-column.")
        if among is None and len(vectors) < 2:
            raise ValueError("There is no other text to find. Give those to search with --among.")
        rows, similarities = _nearest(vectors, None if among is None else among._unit_vectors())
        candidates = (among or self).examples
        (column,), cells = candidates.batcher.inputs[0].columns, candidates.cells
        for i, similarity in zip(map(int, rows), map(float, similarities), strict=True):
            others = {f"nearest_{name}": x for name, x in cells[i].items() if name != column}
            yield {"prediction": cells[i][column], "similarity": similarity, "row": i, **others}

    def scores(self) -> Scores:
        """Returns how often the nearest text is a match; and the AUC, if some pairs are none."""
        vectors = self._unit_vectors()
        labels = np.hstack([self.target.encode(x) for x in in_chunks(self.examples.targets)])
        if not self.has_pairs:
            _, groups, sizes = np.unique(labels, return_inverse=True, return_counts=True)
            are_right = (labels[_nearest(vectors, None)[0]] == labels)[sizes[groups] > 1]
            return {"nearest_accuracy": float(are_right.mean())} if len(are_right) else {}
        firsts, seconds = vectors[:, 0], vectors[:, 1]
        scores = {"nearest_accuracy": self._share_found(labels, _nearest(firsts, seconds)[0])}
        if not labels.all():
            scores["auc"] = area_under_roc(labels, np.einsum("ij,ij->i", firsts, seconds))
        return scores

    def _share_found(self, are_matches: np.ndarray, nearest: np.ndarray) -> float:
        """Counts a second text as right if any row says that it matches the first."""
        keys = (b"".join(map(digest, values[0])) for values, _ in self.examples.others)
        pairs = np.frombuffer(b"".join(keys), "<u8").reshape(-1, 2)
        found = np.stack([pairs[:, 0], pairs[nearest, 1]], axis=1)
        return float(np.isin(*(x[are_matches].view("V16") for x in (found, pairs))).mean())

    def _unit_vectors(self) -> np.ndarray:
        return joined(map(_unit, self.vectors()))


def one_tower(model: Layer) -> Layer:
    """Returns the tower that a Siamese model uses twice, and any other model as it is."""
    is_siamese = (
        isinstance(model, Parallel) and len({id(x.own_weights) for x in model.sublayers}) == 1
    )
    return model.sublayers[0] if is_siamese else model


def _unit(vectors: np.ndarray) -> np.ndarray:
    if not np.isfinite(vectors).all():
        raise ValueError("The model gives NaN. Train it again with a lower learning rate.")
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(lengths, 1e-12))


def _nearest(queries: np.ndarray, candidates: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Returns each query's best candidate and their product. None stands for the other queries."""
    searched = queries if candidates is None else candidates
    rows, best = np.zeros(len(queries), int), np.full(len(queries), -np.inf, np.float32)
    for i in range(0, len(queries), _QUERIES_AT_ONCE):
        own = np.arange(i, min(i + _QUERIES_AT_ONCE, len(queries)))
        for j in range(0, len(searched), _CANDIDATES_AT_ONCE):
            products = queries[own] @ searched[j : j + _CANDIDATES_AT_ONCE].T
            if candidates is None:
                products[own[:, None] == j + np.arange(products.shape[1])] = -np.inf
            greatest = products.max(axis=1)
            are_better = greatest > best[own]
            rows[own[are_better]] = j + products.argmax(axis=1)[are_better]
            best[own] = np.maximum(best[own], greatest)
    return rows, best
