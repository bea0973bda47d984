"""The base class of attention that is written for one head on one example."""

from functools import partial

from stackwise import fastmath, shapes
from stackwise.base.modes import has_own_caches, mode_of
from stackwise.base.stack import as_items
from stackwise.base.traits import declare
from stackwise.errors import ArgumentError
from stackwise.fastmath import numpy as np
from stackwise.fastmath import random
from stackwise.fastmath.types import Array, Function, Key, Tree
from stackwise.layers.attention.efficient.gradients import outputs_and_gradients
from stackwise.layers.attention.efficient.overrides import built_in, overridden
from stackwise.layers.attention.efficient.rows import as_rows, in_groups, one_by_one
from stackwise.layers.attention.limits import enforce_limit
from stackwise.layers.attention.memory import Memory
from stackwise.layers.reversible.choices import ChoosingLayer, keeping_state_shapes
from stackwise.validation import require_size


class EfficientAttentionBase(ChoosingLayer):
    """Attention whose subclass describes one head on one example; the output is the heads' sum.

    It maps `n_in` inputs to the shape of the first, `[batch, length, depth]`. Subclasses write
    `create_weights_unbatched` and `forward_unbatched`, and `create_state_unbatched` if they need
    state. The weights have the heads on their first axis, and the state has head `h` of example `b`
    in row `b * n_heads + h`. The state keeps the shapes that `init` gave it: a batch of another
    size starts from a new state, and a state of other shapes is not kept.

    >>> class RunningMean(EfficientAttentionBase):
    ...     def create_weights_unbatched(self, input_signature, rng):
    ...         return (np.eye(input_signature[0].shape[-1]),)
    ...     def forward_unbatched(self, x, *, weights, state, rng, update_state):
    ...         return np.cumsum(x @ weights[0], 0) / np.arange(1, len(x) + 1)[:, None], state
    >>> layer, x = RunningMean(n_heads=2), np.array([[[1.0], [3.0]]])
    >>> weights, state = layer.init(shapes.signature(x))
    >>> layer(x).tolist()
    [[[2.0], [4.0]]]

    Args:
        n_heads: The number of heads.
        n_in: The number of inputs.
        n_parallel_heads: How many of the `batch * n_heads` heads run at once; None for all. It
            divides `n_heads` or is a multiple of it. Fewer take less memory.
        incremental: Whether each call continues the sequence, by `_incremental_forward_unbatched`.
            The state is then `(number of filled positions, remembered inputs, the heads' state)`.
        predict_mem_len: The number of positions that it then remembers.
        predict_drop_len: How many of the oldest it forgets when full. Only the first call may have
            more positions than this.
        use_python_loop: Whether a Python loop runs the heads, so that they can print their arrays.
        use_reference_code: The same.
    """

    def __init__(
        self,
        n_heads: int,
        n_in: int = 1,
        n_parallel_heads: int | None = None,
        incremental: bool = False,
        predict_mem_len: int | None = None,
        predict_drop_len: int | None = None,
        use_python_loop: bool = False,
        use_reference_code: bool = False,
    ) -> None:
        super().__init__(n_in)
        self._n_heads = require_size("n_heads", n_heads)
        n_at_once = require_size("n_parallel_heads", n_parallel_heads or 1)
        if n_at_once % n_heads and n_heads % n_at_once:
            raise ArgumentError(
                f"n_parallel_heads ({n_at_once}) must divide n_heads ({n_heads}), or be a multiple."
            )
        self._n_parallel_heads = n_parallel_heads
        self._incremental = incremental
        self._predict_mem_len, self._predict_drop_len = predict_mem_len, predict_drop_len
        self._use_python_loop, self._use_reference_code = use_python_loop, use_reference_code
        if incremental:
            self._memory_of_heads()  # Checks its sizes.
            declare(self, state="cache")

    # What subclasses write. A signature is a tuple with an item per input, without the batch axis.

    @built_in
    def create_weights_unbatched(self, input_signature: shapes.Signature, rng: Key) -> Tree:
        """Returns a tuple with the weights of one head."""
        raise NotImplementedError(f"{type(self).__name__} must define `create_weights_unbatched`.")

    @built_in
    def create_state_unbatched(self, input_signature: shapes.Signature, rng: Key) -> Tree:
        """Returns the first state of one head on one example."""
        return ()

    @built_in
    def forward_unbatched(
        self, *inputs: Array, weights: Tree, state: Tree, rng: Key, update_state: bool
    ) -> tuple[Array, Tree]:
        """Returns one head's output for one example, `[length, depth]`, and its new state.

        All heads and examples get the same `rng`. For gradients each runs again, on its *new* state
        and without `update_state`, and must then give the same output. So it can store its random
        choices in the first pass, and read them in the second.
        """
        raise NotImplementedError(f"{type(self).__name__} must define `forward_unbatched`.")

    @built_in
    def _incremental_forward_unbatched(
        self,
        *memories: Array,
        q_start: Array,
        q_len: int,
        weights: Tree,
        state: Tree,
        rng: Key,
        update_state: bool,
    ) -> tuple[Array, Tree]:
        """Returns `[q_len, depth]` for the positions from `q_start` on, and the new state.

        The memories hold the inputs up to and including those positions, and then zeros.
        """
        raise NotImplementedError(
            f"To be incremental, {type(self).__name__} must define "
            "`_incremental_forward_unbatched`."
        )

    # What they get

    @built_in
    def forward_and_or_backward(
        self,
        inputs: Tree,
        weights: Tree,
        state: Tree,
        rng: Key | None,
        output_grad: Array = None,
        compute_output: bool = True,
        update_state: bool = True,
    ) -> tuple[Array, Tree, Tree, Tree]:
        """Returns the output, the new state, and the gradients of the inputs and of the weights.

        What was not asked for is None; the gradients need `output_grad`. The layer stays as it is.
        To repeat a call, pass its key and its new state, and `update_state=False`.
        """
        rng = self.rng if rng is None else rng
        apply = partial(self._output_and_state, state=state, rng=rng, update_state=update_state)
        return outputs_and_gradients(
            apply, inputs, weights, output_grad, compute_output, update_state
        )

    def init_weights_and_state(self, input_signature: shapes.Signature) -> None:
        inputs = as_items(input_signature)
        self.weights = self._weights_of_heads(inputs)
        self.state = self._state_of_heads(inputs, random.fold_in(self.rng, 2**29))

    def __call__(
        self, x: Tree, weights: Tree = None, state: Tree = None, rng: Key | None = None
    ) -> Tree:
        if not self._has_custom_forward:
            return super().__call__(x, weights, state, rng)
        with keeping_state_shapes(self):
            return super().__call__(x, weights, state, rng)

    @built_in
    def forward(self, inputs: Tree) -> Array:
        output, self.state, _, _ = self.forward_and_or_backward(
            inputs, self.weights, self.state, self.rng, compute_output=True, update_state=True
        )
        return output

    @property
    def has_backward(self) -> bool:
        if self._is_incremental:
            return False
        if overridden(self, "backward", "forward_and_or_backward"):
            return True
        # `backward` would leave out what a subclass has added to `forward`.
        return self._has_custom_forward and not overridden(self, "forward")

    @built_in
    def backward(
        self,
        inputs: Tree,
        output: Tree,
        grad: Tree,
        weights: Tree,
        state: Tree,
        new_state: Tree,
        rng: Key,
    ) -> tuple[Tree, Tree]:
        return self.forward_and_or_backward(
            inputs, weights, new_state, rng, grad, compute_output=False, update_state=False
        )[2:]

    @property
    def repeats_itself(self) -> bool:
        """Whether a reverse pass is to call `forward_and_or_backward`, in place of the layer."""
        return self.has_backward and not overridden(self, "forward", "backward")

    # Weights and state

    @property
    def _has_custom_forward(self) -> bool:
        """Whether a call has to go through `forward_and_or_backward`."""
        return True

    @property
    def _is_incremental(self) -> bool:
        if has_own_caches(self) and mode_of(self):  # A view, whose mode the constructor never saw.
            # Attention with several inputs may be to a source, and then needs no memory.
            can_continue = bool(overridden(self, "_incremental_forward_unbatched"))
            return mode_of(self) == "predict" and (can_continue or self.n_in == 1)
        return self._incremental

    @property
    def _state_is_a_record(self) -> bool:
        return not self._is_incremental and bool(fastmath.tree_leaves(self.state))

    def _memory_of_heads(self) -> Memory:
        if self._predict_mem_len is None or self._predict_drop_len is None:
            raise ArgumentError(
                "To continue a sequence, pass predict_mem_len and predict_drop_len, and define "
                "`_incremental_forward_unbatched`."
            )
        return Memory(self._predict_mem_len, self._predict_drop_len)

    def _weights_of_heads(self, inputs: Tree) -> Tree:
        create = partial(self.create_weights_unbatched, _of_one_example(inputs))
        return as_rows([create(key) for key in random.split(self.rng, self._n_heads)])

    def _state_of_heads(self, inputs: Tree, rng: Key) -> Tree:
        create = partial(self.create_state_unbatched, _of_one_example(inputs))
        keys = random.split(rng, inputs[0].shape[0] * self._n_heads)
        state = create(keys[0])
        if fastmath.tree_leaves(state):
            state = as_rows([state, *map(create, keys[1:])])
        if not self._is_incremental:
            return state
        return np.zeros((), np.int32), tuple(map(self._memory_of_heads().empty, inputs)), state

    def _state_for(self, inputs: Tree, state: Tree, rng: Key) -> Tree:
        """Returns `state`, unless it is of another mode or batch size, or there is none yet."""
        batch_size = inputs[0].shape[0]
        sizes = [tuple(np.shape(x)[:1]) for x in fastmath.tree_leaves(state)]
        if self._is_incremental:
            fits = sizes[:2] == [(), (batch_size,)]
        else:
            fits = set(sizes) == {(batch_size * self._n_heads,)}
        return state if fits else self._state_of_heads(inputs, rng)

    # Running the heads

    def _output_and_state(
        self, inputs: Tree, weights: Tree, state: Tree, rng: Key, update_state: bool
    ) -> tuple[Array, Tree]:
        """Returns the output and the new state."""
        inputs, given_state = as_items(inputs), state
        state = self._state_for(inputs, state, rng)
        if not self._is_incremental:
            head = partial(self.forward_unbatched, rng=rng, update_state=update_state)
            return self._sum_of_heads(head, inputs[0], inputs, weights, state)
        output, new_state = self._continue_heads(inputs, weights, state, rng, update_state)
        leaves = fastmath.tree_leaves(given_state)
        if state is not given_state and leaves and not np.shape(leaves[0]):
            problem = "The batch size changed within a sequence. Call `init` to start a new one."
            output = enforce_limit(leaves[0], 0, output, problem)
        return output, new_state

    def _continue_heads(
        self, inputs: Tree, weights: Tree, state: Tree, rng: Key, update_state: bool
    ) -> tuple[Array, Tree]:
        """Appends the inputs to the memories, and runs the heads on the new positions."""
        memory, (n_filled, memories, head_state) = self._memory_of_heads(), state
        x, length = inputs[0], inputs[0].shape[1]
        if memory.takes_at_once(length):
            memory.if_room_for(x, n_filled)  # Raises, if it can, before anything else does.
            start, memories = memory.appended(memories, n_filled, inputs)
            seen, check = memories, partial(memory.if_room_for, n_filled=n_filled)
        else:
            start, seen, memories = np.zeros((), np.int32), inputs, tuple(map(memory.last, inputs))
            problem = (
                f"Only the first call may have as many as {length} positions. Raise "
                "predict_drop_len and predict_mem_len, or call `init` to start a new sequence."
            )
            check = partial(enforce_limit, n_filled, 0, problem=problem)
        n_after = np.minimum(start + length, memory.size)
        head = partial(
            self._continue_head, q_start=start, q_len=length, rng=rng, update_state=update_state
        )
        output, head_state = self._sum_of_heads(head, x, seen, weights, head_state)
        return check(output), (n_after, memories, head_state)

    def _continue_head(self, *memories: Array, **arguments: Tree) -> tuple[Array, Tree]:
        return self._incremental_forward_unbatched(*memories, **arguments)

    def _sum_of_heads(
        self, head: Function, like: Array, inputs: Tree, weights: Tree, state: Tree
    ) -> tuple[Array, Tree]:
        """Runs `head` for each example and head; returns an output like `like`, and the state."""
        batch_size, n_heads = like.shape[0], self._n_heads
        n_heads_at_once = self._n_parallel_heads or batch_size * n_heads

        def of_example(inputs: Tree, states: Tree) -> Tree:
            def of_head(index: Array, weights: Tree, state: Tree) -> Tree:
                return _checked(head(*inputs, weights=weights, state=state), like.shape[1:])

            indices = np.arange(n_heads)  # Heads may have neither weights nor state to count.
            outputs, states = self._map_rows(of_head, n_heads_at_once, indices, weights, states)
            return np.sum(outputs, axis=0), states

        state = fastmath.nested_map(lambda x: np.reshape(x, (-1, n_heads, *x.shape[1:])), state)
        output, state = self._map_rows(
            of_example, max(1, n_heads_at_once // n_heads), inputs, state
        )
        state = fastmath.nested_map(lambda x: np.reshape(x, (-1, *x.shape[2:])), state)
        return output.astype(np.result_type(like.dtype)), state

    def _map_rows(self, function: Function, n_at_once: int | None, *trees: Tree) -> Tree:
        """Calls `function` on each row of the trees, and stacks the results."""
        if self._use_python_loop or self._use_reference_code:
            return one_by_one(function, *trees)
        return in_groups(fastmath.vmap(function), n_at_once, *trees)


def _of_one_example(inputs: Tree) -> tuple[shapes.ShapeDtype, ...]:
    return tuple(shapes.ShapeDtype(x.shape[1:], x.dtype) for x in inputs)


def _checked(result: Tree, shape: tuple[int, ...]) -> tuple[Array, Tree]:
    """Returns a head's `(output, new state)`, if that is what it is."""
    items = as_items(result)
    if len(items) != 2 or tuple(np.shape(items[0])) != tuple(shape):
        raise ArgumentError(
            f"A head must return an output of shape {tuple(shape)}, and its new state; got "
            f"{shapes.describe(result)}."
        )
    return items[0], items[1]
