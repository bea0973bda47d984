"""The host's side of one request: its size class, its compiled programs and its `PromptCache`."""

import numpy

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.compiled import problems
from stackwise.base.compiled.attributes import checksum
from stackwise.base.compiled.cache import compiled, fixed_by_compiling
from stackwise.decoding import loop
from stackwise.decoding.loop import Options, Progress, Request
from stackwise.decoding.prompt_cache import Entry, PromptCache
from stackwise.decoding.size_classes import capacity_for
from stackwise.distributed import to_host
from stackwise.fastmath.types import Function, Tree


class Job:
    """Runs the functions of `loop` on one model and request."""

    def __init__(
        self, model: Layer, request: Request, top_k: int | None, cache: PromptCache | None
    ) -> None:
        self._view = model.with_mode("predict")
        self._arrays = self._view.weights, self._view.state, model.rng
        self._prompt = request.common_ids
        n_positions = self._prompt.shape[1] - 1 + request.later_ids.shape[1]
        capacity = capacity_for(self._view, len(self._prompt), n_positions)
        self._options = Options(top_k, capacity)
        self._request = _padded(request, capacity) if capacity else request
        self._cache = cache if capacity else None
        self._model = model
        self._warned: set[str] = set()

    def compile(self, function: Function) -> Function:
        """Returns a function of `loop` with only its last argument left, which a call uses up."""
        program = compiled(function, self._view, donated=(2,), options=self._options)
        return lambda last: program(self._arrays, self._request, last)

    def first_state(self) -> Tree:
        """Returns the state to start from, and tells the request how much of it can be reused."""
        if self._cache is None:
            return None
        setting = fixed_by_compiling(self._model), len(self._prompt), self._options.capacity
        arrays = fastmath.tree_leaves((self._model.weights, self._model.state))
        # NumPy's arrays can change without being replaced.
        checksums = [checksum(x) for x in arrays if isinstance(x, numpy.ndarray)]
        self._entry = Entry((*setting, *checksums), arrays, self._prompt[:, :-1], state=None)
        kept, self._cache._entry = self._cache._entry, None
        self._cache.n_reused = kept.n_in_common_with(self._entry) if kept else 0
        self._request = self._request._replace(n_known=numpy.int32(self._cache.n_reused))
        if kept and self._cache.n_reused:
            return kept.state
        # With None, the first turn would need a program of its own.
        empty_state = compiled(loop.empty_state, self._view, options=self._options)
        return empty_state(self._arrays, self._request)

    def report(self, now: Progress) -> Progress:
        """Returns the progress as NumPy's arrays, without its state, which goes to the cache."""
        result: Progress = fastmath.nested_map(numpy.array, to_host(now._replace(state=())))
        if result.has_failed:
            raise ValueError(
                f"The model gives NaN or infinite logits for new token {result.n_steps}. If its "
                "weights hold such values, train it again with a lower learning rate."
            )
        problems.warn(result.counts, self._warned)
        if self._cache is not None:
            ids = numpy.concatenate([self._prompt, result.later_ids[:, : result.n_steps]], axis=1)
            self._entry = self._cache._entry = self._entry._replace(
                ids=ids[:, :-1], state=now.state
            )
        return result

    def reclaimed(self, now: Progress) -> Progress:
        """Takes the state of `report` back from the cache, for the next step of a stream."""
        if self._cache is None:
            return now
        if self._cache._entry is not self._entry:
            raise ValueError(
                "Another call has used this stream's `PromptCache`, so the stream cannot go on. "
                "Finish one stream before the next, or give each a cache of its own."
            )
        self._cache._entry = None
        return now


def _padded(request: Request, capacity: int) -> Request:
    common, later = (
        numpy.pad(ids, [(0, 0), (0, capacity - ids.shape[1])])
        for ids in (request.common_ids, request.later_ids)
    )
    return request._replace(common_ids=common, later_ids=later)
