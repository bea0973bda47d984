"""Self-attention for long sequences, within chunks."""

from typing import NamedTuple

from stackwise import fastmath, shapes
from stackwise.base.modes import Mode
from stackwise.base.stack import as_items
from stackwise.base.traits import Traits
from stackwise.config import configurable
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath.types import Array, Function, Key, Tree
from stackwise.layers.attention.efficient import HeadwiseAttention
from stackwise.layers.attention.efficient.overrides import built_in, overridden
from stackwise.layers.attention.limits import enforce_limit, require_sequences
from stackwise.layers.attention.memory import Memory
from stackwise.layers.attention.projections import Heads
from stackwise.validation import require_size

DEFAULT_MEMORY_SIZE = 2048


class Window(NamedTuple):
    """What a query sees: its own chunk, and some on either side."""

    chunk_len: int | None
    n_chunks_before: int
    n_chunks_after: int

    def checked(self) -> "Window":
        """Refuses invalid sizes. Returns the window, with no neighbours if it has no chunks."""
        if min(self.n_chunks_before, self.n_chunks_after) < 0:
            raise ArgumentError(f"A number of chunks cannot be negative; got {self}.")
        if self.chunk_len is None:
            return Window(None, 0, 0)
        require_size("chunk_len", self.chunk_len)
        return self

    def options(self, length: int) -> dict[str, int]:
        """Returns the arguments of `attend` for a sequence of the given length."""
        if self.chunk_len is None or length <= self.chunk_len:
            return {"q_chunk_len": length}
        return {
            "q_chunk_len": self.chunk_len,
            "n_chunks_before": self.n_chunks_before,
            "n_chunks_after": self.n_chunks_after,
        }


class SparseSelfAttention(HeadwiseAttention):
    """Self-attention in which a query sees only some keys; subclasses say which.

    In predict mode the state is `(number of filled positions, remembered inputs, extra state)`.
    """

    traits = Traits(state="cache", has_sized_cache=True)

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        self._check_shapes(*as_items(input_signature))
        super().init_weights_and_state(input_signature)

    def _set_pattern(self, causal: bool, window: Window, memory: Memory) -> None:
        """Sets what a position sees, and what predict mode remembers."""
        self._causal, self._window = causal, window
        self._chunk_len, self._n_chunks_before, self._n_chunks_after = window
        self._set_memory(memory)

    def _set_memory(self, memory: Memory) -> None:
        self._memory = memory
        self._predict_mem_len, self._predict_drop_len = memory.size, memory.n_to_drop

    def _drawn_weights(self, inputs: Tree, rng: Key) -> Tree:
        depth = inputs[0].shape[-1]
        return self._heads.draw_weights(depth, depth, rng)

    def _blank_state(self, inputs: Tree) -> Tree:
        return self._empty_memory(inputs) if self._is_incremental else ()

    def _check_shapes(self, *inputs: Array) -> None:
        """Raises a `ValueError` if the shapes of the inputs are wrong."""
        require_sequences(*inputs)

    def _projected(self, x: Array, source: Array, *mask: Array) -> Tree:
        """Returns the queries for `x`, and the keys, values and positions for the other inputs."""
        positions = self._heads.key_positions(source, *mask)
        return *self._heads.project(self.weights, x, source), positions

    def _attend_to_sequence(
        self, queries: Array, keys: Array, values: Array, positions: Array
    ) -> Array:
        """Returns the results of the heads, outside predict mode."""
        raise NotImplementedError

    def _visibility_fn(self, keys: Array) -> Function:
        """Returns a function that says which of the remembered keys a new query sees.

        It maps the query's position, and the keys' positions `[rows, memory size]`, to booleans of
        that shape.
        """
        raise NotImplementedError

    def _extra_state(self, batch_size: int, n_filled: Array, keys: Array = None) -> Tree:
        """Returns the last item of the state in predict mode, given the remembered keys."""
        return ()

    def fit_cache_to(self, n_positions: int) -> None:
        """Sizes the next cache for a sequence of that length."""
        # A memory that would drop positions keeps its size, on which the results depend.
        if self._memory.n_to_drop is None or n_positions <= self._memory.size or self._starts_over:
            self._set_memory(Memory(n_positions, None))

    @property
    def _is_incremental(self) -> bool:
        return self.mode == "predict" and self._causal  # An encoder gets whole sequences anyway.

    def _in_heads(self, *inputs: Array) -> Array:
        self._check_shapes(*inputs)
        if self._is_incremental:
            return self._continue_sequence(*inputs)
        return self._attend_to_sequence(*self._projected(inputs[0], *inputs))

    def _continue_sequence(self, x: Array, *others: Array) -> Array:
        """Appends the inputs to the memory, and attends from each of them to what it holds."""
        memory, inputs = self._memory, (x, *others)
        has_memory = len(self.state) == 3  # A new predict view has the state of another mode.
        n_filled, remembered, _ = self.state if has_memory else self._empty_memory(inputs)
        if remembered[0].shape[0] != x.shape[0]:  # An unused memory can serve any batch size.
            problem = "The batch size changed within a sequence. Call `init` to start a new one."
            x = enforce_limit(n_filled, 0, x, problem)
            _, remembered, _ = self._empty_memory(inputs)
        x = memory.if_room_for(x, n_filled)
        history = [
            memory.extended(old, n_filled, new) for old, new in zip(remembered, inputs, strict=True)
        ]
        queries, keys, values, positions = self._projected(x, *history)
        is_visible = self._visibility_fn(keys)
        results = self._attend_one_by_one(n_filled, is_visible, queries, keys, values, positions)

        last = n_filled + x.shape[1] - 1
        n_filled = last + 1 - memory.oldest_at(last)
        extra_state = self._extra_state(x.shape[0], n_filled, memory.content_at(last, keys))
        self.state = (
            n_filled,
            tuple(memory.content_at(last, item) for item in history),
            extra_state,
        )
        return results

    def _attend_one_by_one(
        self, start: Array, is_visible: Function, queries: Array, keys: Array, *others: Array
    ) -> Array:
        """Attends from each query to the memory as it was when that query's position arrived.

        A prompt of many positions then gives the same results as one call for each. The `others`
        are the values and the positions of the keys.
        """
        attend, arrays = self._attend_fn(causal=True), (self._heads.as_keys(keys), *others)

        def result_of(step: Tree) -> Array:
            position, query = step
            k, v, positions = (self._memory.content_at(position, array) for array in arrays)
            positions = np.where(is_visible(position, positions), positions, -1)
            results, _ = attend(query[:, None], k, v, q_info=position[None], kv_info=positions)
            return results[:, 0]

        positions = start + np.arange(queries.shape[1], dtype=np.int32)
        if queries.shape[1] == 1:  # A loop would be compiled anew for each uncompiled call.
            return result_of((positions[0], queries[:, 0]))[:, None]
        return np.swapaxes(fastmath.map(result_of, (positions, np.swapaxes(queries, 0, 1))), 0, 1)

    def _empty_memory(self, inputs: Tree) -> Tree:
        n_filled = np.zeros((), np.int32)
        remembered = tuple(self._memory.empty(x) for x in inputs)
        return n_filled, remembered, self._extra_state(inputs[0].shape[0], n_filled)

    # Predict mode, one head at a time

    @property
    def _starts_over(self) -> bool:
        """Whether only `forward_unbatched` knows a head, so that it must get the whole sequence."""
        methods = overridden(self, "forward_unbatched", "_incremental_forward_unbatched")
        return methods == ["forward_unbatched"]

    def _memory_of_heads(self) -> Memory:
        if self._starts_over and self._memory.n_to_drop:  # An override may look back any distance.
            return Memory(max(self._memory.size, DEFAULT_MEMORY_SIZE), None)
        return self._memory

    def _continue_heads(
        self, inputs: Tree, weights: Tree, state: Tree, rng: Key, update_state: bool
    ) -> tuple[Array, Tree]:
        """Adds one position at a time, if a later one could push out what an earlier one sees."""
        advance = super()._continue_heads
        if inputs[0].shape[1] == 1 or self._memory_of_heads().n_to_drop is None:
            return advance(inputs, weights, state, rng, update_state)

        def step(state: Tree, position: Tree) -> Tree:
            y, state = advance([x[:, None] for x in position], weights, state, rng, update_state)
            return state, y[:, 0]

        state, outputs = fastmath.scan(step, state, [np.swapaxes(x, 0, 1) for x in inputs])
        return np.swapaxes(outputs, 0, 1), state

    def _continue_head(self, *memories: Array, **arguments: Tree) -> tuple[Array, Tree]:
        if not self._starts_over:
            return super()._continue_head(*memories, **arguments)
        start, length = arguments.pop("q_start"), arguments.pop("q_len")
        if fastmath.tree_leaves(arguments["state"]):
            raise NotImplementedError(
                f"{type(self).__name__} overrides `forward_unbatched` and its heads have state, so "
                "predict mode needs an override of `_incremental_forward_unbatched` too."
            )
        outputs, state = self.forward_unbatched(*memories, **arguments)
        return fastmath.dynamic_slice_in_dim(outputs, start, length, 0), state

    def _continue_one_head(
        self,
        x: Array,
        mask: Array,
        q_start: Array,
        q_len: int,
        weights: Tree,
        rng: Key,
        visibility_fn: Function,
    ) -> Array:
        """Returns the output of the library's own `_incremental_forward_unbatched`."""
        if x.shape[0] != self._memory.size:
            raise ValueError(
                f"Pass the whole memory, {self._memory.size} positions; got {x.shape}."
            )
        new = fastmath.dynamic_slice_in_dim(x, q_start, q_len, 0)
        with self._one_head(weights, rng, new, x, mask) as (arrays, output_of):
            return output_of(self._attend_one_by_one(q_start, visibility_fn(arrays[1]), *arrays))


@configurable("trax.layers", denylist=["mode"])
class SelfAttention(SparseSelfAttention):
    """Self-attention from `x` or `(x, mask)` to `[batch, length, depth]`, optionally in chunks.

    `layers.attention.efficient` describes the weights and the other arguments. If a subclass
    overrides `forward_unbatched` but not `_incremental_forward_unbatched`, predict mode runs the
    former on the whole memory at each call, which is slow. That memory forgets nothing.

    Args:
        share_qk: Whether the keys are the queries, `length_normalized`. A position then sees
            itself only if it may see nothing else.
        causal: Whether later positions are hidden. Only then does predict mode remember.
        chunk_len: If given, a position sees only its own chunk and some neighbouring ones, so time
            and memory are linear in the length. The length need not be a multiple of it.
        n_chunks_before: How many earlier chunks it sees. Unless causal, they wrap around.
        n_chunks_after: How many later chunks it sees, likewise.
        bias: Whether the queries, keys and values have biases.
        predict_mem_len: The number of positions that predict mode remembers; by default all that
            a chunk can see, or 2048 without chunks.
        predict_drop_len: How many of the oldest it forgets when full, in whole chunks; by default
            one chunk. Without chunks the default is an error, or NaN under `jit`.
    """

    def __init__(
        self,
        n_heads: int = 2,
        d_qk: int = 64,
        d_v: int = 64,
        share_qk: bool = False,
        causal: bool = False,
        masked: bool = False,
        chunk_len: int | None = None,
        n_chunks_before: int = 0,
        n_chunks_after: int = 0,
        bias: bool = False,
        mode: Mode = "train",
        predict_mem_len: int | None = None,
        predict_drop_len: int | None = None,
        attention_dropout: float = 0.0,
        output_dropout: float = 0.0,
        n_parallel_heads: int | None = None,
        use_python_loop: bool = False,
        use_reference_code: bool = False,
    ) -> None:
        heads = Heads(n_heads, d_qk, d_v, n_parallel_heads, share_qk, bias)
        dropouts, loops = (attention_dropout, output_dropout), (use_python_loop, use_reference_code)
        super().__init__(1, heads, masked, *dropouts, mode, *loops)
        window = Window(chunk_len, n_chunks_before, n_chunks_after).checked()
        if chunk_len is None:
            size = predict_mem_len or DEFAULT_MEMORY_SIZE
            is_too_long = mode != "predict" and (predict_drop_len or 0) > size  # But unused.
            memory = Memory(size, size if is_too_long else predict_drop_len)
        else:
            size = max(chunk_len, predict_mem_len or chunk_len * (1 + n_chunks_before))
            # Dropping whole chunks keeps their borders where the full pass has them.
            n_chunks_to_drop = max(1, min(predict_drop_len or 0, size) // chunk_len)
            memory = Memory(size, n_chunks_to_drop * chunk_len)
        self._set_pattern(causal, window, memory)

    @built_in
    def forward_unbatched(  # type: ignore[override]
        self,
        x: Array,
        mask: Array = None,
        *,
        weights: Tree,
        state: Tree,
        rng: Key,
        update_state: bool,
    ) -> tuple[Array, Tree]:
        """Returns one head's output for one example, `[length, depth]`, and `state`."""
        with self._one_head(weights, rng, x, x, mask) as (arrays, output_of):
            return output_of(self._attend_to_sequence(*arrays)), state

    @built_in
    def _incremental_forward_unbatched(  # type: ignore[override]
        self,
        x: Array,
        mask: Array = None,
        *,
        q_start: Array,
        q_len: int,
        weights: Tree,
        state: Tree,
        rng: Key,
        update_state: bool,
    ) -> tuple[Array, Tree]:
        y = self._continue_one_head(x, mask, q_start, q_len, weights, rng, self._visibility_fn)
        return y, state

    def _attend_to_sequence(
        self, queries: Array, keys: Array, values: Array, positions: Array
    ) -> Array:
        length, window = queries.shape[1], self._window
        if self._causal and window.chunk_len:
            # Wrapping around to earlier chunks would make results depend on the total length.
            n_earlier = (length - 1) // window.chunk_len
            window = Window(window.chunk_len, min(window.n_chunks_before, n_earlier), 0)
        attend, options = self._attend_fn(self._causal), window.options(length)

        def attend_in_heads(q: Array, k: Array, v: Array, positions: Array) -> Array:
            return attend(q, k, v, kv_info=positions, **options)[0]

        return self._in_groups(
            attend_in_heads, queries, self._heads.as_keys(keys), values, positions
        )

    def _visibility_fn(self, keys: Array) -> Function:
        chunk_len, n_before, _ = self._window

        def is_in_window(position: Array, positions: Array) -> Array:
            window_start = (position // chunk_len - n_before) * chunk_len if chunk_len else 0
            return positions >= window_start

        return is_in_window
