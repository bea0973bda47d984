"""The training step: a pure function from one `TrainState` and one batch to the next state."""

import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple, Self

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.compiled import problems
from stackwise.base.stack import as_items, inputs_from_stack, outputs_onto_stack
from stackwise.base.variables import Variable
from stackwise.distributed.layout import Layout, Placement
from stackwise.errors import OptimizationWarning
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.backends.jax.sharding import stacked_sharding
from stackwise.fastmath.settings import Precision
from stackwise.fastmath.trees import leaves_with_positions, ordered_like
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.metrics.auxiliary import auxiliary_losses, without_auxiliary_losses
from stackwise.optimizers.arrays import WeightArrays
from stackwise.optimizers.base import Optimizer, Params
from stackwise.optimizers.objective import Objective, with_objective
from stackwise.optimizers.trainer.problem_log import NO_GRADIENTS
from stackwise.optimizers.trainer.trainable import TrainableMask
from stackwise.rewriting import Rewritten, Slices, sliced, unsliced

# Numbers by name. Under `PROBLEMS` are the step's `problems.Counts`.
Metrics = dict[str, Tree]
PROBLEMS = "problems"
_USUAL_METRICS = ("gradients_l2", "loss", PROBLEMS, "weights_l2")
_CANNOT_CHUNK = (
    "loss_chunk_size has no effect, so the logits exist all at once. It needs a cross-entropy "
    "loss, a `Serial` model that ends in a `Dense` or a `Dense` and a `LogSoftmax`, and "
    "optimizations that are on."
)


class TrainState(NamedTuple):
    """What a step changes. The arrays of scanned blocks are stacked."""

    weights: Tree
    state: Tree
    slots: Tree


class StepInputs(NamedTuple):
    """What differs from step to step. For several steps, each leaf has a first axis of steps."""

    batch: Tree
    step: Array
    learning_rate: Tree


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """What a compiled step fixes. `model` maps a batch to its loss."""

    model: Layer
    optimizer: Optimizer
    trainable: TrainableMask
    layout: Layout
    precision: Precision
    skips_non_finite: bool
    on_trace: Callable[[Tree], None]  # Gets the batch whenever the step is traced.
    augmentation: Layer | None = None
    loss_chunk_size: int = 0

    def rules(self) -> list[str | None]:
        """Names, for each array of weights in flat order, what makes its slots; None if frozen."""
        trained = self.trainable.select(fastmath.tree_leaves(self.model.weights))
        return [x or None for x in self.trainable.expand(self.optimizer.rules_for(trained))]


class CompiledStep:
    """The step for a rewritten model, or with `plainly` for the original.

    Attributes:
        run_one: `_step`, compiled. It maps `(train_state, inputs, opt_params, rng)` to the new
            state and the metrics.
        run_in_place: The same, but it uses up the old state, whose memory the new one gets.
        run_queue: `_queued_steps`, compiled, which also takes their number.
    """

    def __init__(self, options: StepOptions, *, plainly: bool = False) -> None:
        self.options = options
        chunk_size = options.loss_chunk_size
        rewritten = functools.partial(
            Rewritten, options.model, plainly=plainly, loss_chunk_size=chunk_size
        )
        self._model = rewritten(may_scan=options.optimizer.traits.is_per_array)
        if self._model.has_scans and _mixes_rules(self._model, options):
            self._model = rewritten(may_scan=False)
        if chunk_size and not self._model.has_fused_loss:
            warnings.warn(_CANNOT_CHUNK, OptimizationWarning, stacklevel=2)
        # For each array, its index among the original's; for a stacked one, a vector of those.
        self._origins = self._model.weight_origins()
        flags = options.trainable.flags
        self._trainable = TrainableMask([flags[origin.flat[0]] for origin in self._origins])
        self._optimizer = options.optimizer
        if self._model.has_scans:  # The first slice of each stack stands for all.
            firsts = self._trainable.select([origin.flat[0] for origin in self._origins])
            self._optimizer = options.optimizer.bound_to(WeightArrays(options.model).at(firsts))
        self._placements: list[Placement] = []
        # Slots follow the order of the leaves, and `jit` would sort the dicts among them.
        self._leaf_order: Tree = None
        self._calls_the_host: bool | None = None
        self.run_one = fastmath.jit(self._step)
        self.run_in_place = fastmath.jit(functools.partial(self.run_one), donate_argnums=0)
        self.run_queue = fastmath.jit(self._queued_steps)

    # The step itself

    def _step(
        self, old: TrainState, inputs: StepInputs, params: Params, rng: Key
    ) -> tuple[TrainState, Metrics]:
        options = self.options
        options.on_trace(inputs.batch)
        key = fastmath.random.fold_in(rng, inputs.step)
        all_weights = ordered_like(self._leaf_order, old.weights)
        trained = self._trainable.without_frozen(all_weights)

        def gradients_at(trained: Tree) -> Tree:
            variables = self._trainable.with_frozen(trained, all_weights), old.state
            with fastmath.use_precision(options.precision):
                return options.layout.call(self._gradients, variables, inputs.batch, key)

        (loss, (state, reported)), grads = gradients_at(trained)
        params = {**params, "learning_rate": inputs.learning_rate}
        objective = Objective.of(loss, trained, gradients_at)
        params = with_objective(options.optimizer, params, objective)
        update = problems.counted(self._update)
        (weights, slots, norms), counts = update(old, grads, inputs.step, params)

        new, metrics = TrainState(weights, state, slots), {**reported, **norms, "loss": loss}
        metrics[PROBLEMS] = {**reported.get(PROBLEMS, {}), **counts}
        if "gradients_l2" in norms:  # A user's `tree_update` may not report it.
            metrics[PROBLEMS][NO_GRADIENTS] = np.asarray(norms["gradients_l2"] == 0, np.float32)
        if options.skips_non_finite:
            new = _either(np.isfinite(loss) & np.isfinite(norms["gradients_l2"]), new, old)
        return (new, metrics) if options.layout.mesh is None else self._sharded(new, metrics)

    def _gradients(self, weights_and_state: tuple[Tree, Tree], batch: Tree, key: Key) -> Tree:
        """Returns `(loss, (new state, metrics)), gradients`. Frozen weights get None."""
        all_weights = ordered_like(self._leaf_order, weights_and_state[0])
        if (augmentation := self.options.augmentation) is not None:
            key, own_key = fastmath.random.split(key)
            batch = _augmented(batch, augmentation, own_key)

        def objective(trained: Tree, state: Tree, batch: Tree, key: Key) -> tuple[Array, Tree]:
            weights = self._trainable.with_frozen(trained, all_weights)
            state = without_auxiliary_losses(state)
            (loss, state), counts = problems.counted(self._model.pure_fn)(
                batch, weights, state, key
            )
            terms = auxiliary_losses(state)
            return sum(terms.values(), _require_scalar(loss)), (state, {**terms, PROBLEMS: counts})

        trained, optimizer = self._trainable.without_frozen(all_weights), self.options.optimizer
        return optimizer.compute_gradients(objective, trained, weights_and_state[1], batch, key)

    def _update(
        self, old: TrainState, grads: Tree, step: Array, params: Params
    ) -> tuple[Tree, Tree, Metrics]:
        """Returns the new weights, the new slots, and the optimizer's metrics."""
        optimizer, trainable = self._optimizer, self._trainable
        all_weights = ordered_like(self._leaf_order, old.weights)
        weights, slots = trainable.without_frozen(all_weights), trainable.select(old.slots)
        if self.is_rewritten and optimizer.traits.is_per_array:
            are_stacked = trainable.select([origin.ndim > 0 for origin in self._origins])
            update = optimizer.update_arrays(step, grads, weights, slots, params, are_stacked)
        else:
            update = optimizer.tree_update(
                step, grads, weights, slots, params, False
            )  # Stores nothing.
        weights, slots, metrics = update
        return trainable.with_frozen(weights, all_weights), trainable.expand(slots), metrics

    def _sharded(self, new: TrainState, metrics: Metrics) -> tuple[TrainState, Metrics]:
        """Keeps the results sharded as the arguments were; XLA would choose for itself."""
        layout = self.options.layout
        like_weights = functools.partial(layout.placed_like, self._placements)
        leaves = list(like_weights(fastmath.tree_leaves(new.weights)))
        weights, _ = fastmath.tree_unflatten(leaves, new.weights, [None])
        new = TrainState(weights, layout.replicated(new.state), like_weights(new.slots))
        return new, layout.replicated(metrics)

    # Several steps in one dispatch

    def _queued_steps(
        self, first: TrainState, queued: StepInputs, n_steps: Array, params: Params, rng: Key
    ) -> tuple[TrainState, Metrics]:
        """Takes the first `n_steps` steps. That number is traced, so one program serves for all."""

        def run(old: TrainState, i: Array) -> Tree:
            return self.run_one(old, fastmath.nested_map(lambda x: x[i], queued), params, rng)

        def take_step(i: Array, carry: Tree) -> Tree:
            old, rows = carry
            new, metrics = run(old, i)
            return ordered_like(old, new), fastmath.nested_map_multiarg(
                lambda row, x: fastmath.index_update(row, i, x.astype(np.float32)), rows, metrics
            )

        _, metrics = fastmath.abstract_eval(run)(first, n_steps)
        rows = fastmath.nested_map(lambda _: np.zeros(len(queued.step), np.float32), metrics)
        result: tuple[TrainState, Metrics] = fastmath.fori_loop(
            0, n_steps, take_step, (first, rows)
        )
        return result

    def may_run_in_place(self, old: TrainState, *arguments: Tree) -> bool:
        """Tells whether no callback could fail after the old state has been used up."""
        if self._calls_the_host is None:
            self._calls_the_host = active().calls_the_host(self.run_one, old, *arguments)
        return not self._calls_the_host

    def gains_from_a_queue(self, old: TrainState, *arguments: Tree) -> bool:
        """Tells whether `run_queue` would work and pay, given the arguments of `run_one`."""
        (after, metrics), is_brief = active().trace_for_loop(self.run_one, old, *arguments)
        before = fastmath.abstract_eval(lambda x: x)(old)
        keeps_its_shapes = dict(leaves_with_positions(after)) == dict(leaves_with_positions(before))
        return is_brief and keeps_its_shapes and sorted(metrics) == list(_USUAL_METRICS)

    # Between the model's variables and a `TrainState`

    def packed(self, slots: Tree) -> TrainState:
        """Returns the model's weights and state, and `slots`, as `Rewritten.packed` does."""
        layout, original = self.options.layout, self._model.original
        if layout.mesh is not None:
            layout.place_model(original)
            slots = layout.placed_like(layout.placements_of(original.weights), slots)
        weights, state = self._model.packed()
        if layout.mesh is not None:
            self._placements = [_placement(w) for w in fastmath.tree_leaves(weights)]
        if self._leaf_order is None:
            self._leaf_order = fastmath.nested_map(lambda _: 0, weights)
        if self._model.has_scans:
            slots = tuple(
                sliced([slots[i] for i in origin]) if origin.ndim else slots[origin]
                for origin in self._origins
            )
        return TrainState(weights, state, slots)

    def unpacked(self, train_state: TrainState) -> tuple[dict[Variable, Tree], Tree]:
        """Undoes `packed`: returns the values for the model's variables, and the slots."""
        weights, state, slots = train_state
        if self._model.has_scans:
            by_index: dict[int, Tree] = {}
            for origin, tree in zip(self._origins, slots, strict=True):
                trees = unsliced(tree, len(origin)) if origin.ndim else [tree]
                by_index.update(zip(origin.flat, trees, strict=True))
            slots = tuple(by_index[i] for i in range(len(by_index)))
        return self._model.unpacked(ordered_like(self._leaf_order, weights), state), slots

    @property
    def has_scans(self) -> bool:
        return self._model.has_scans

    # For `with_fallback`

    @property
    def is_rewritten(self) -> bool:
        return self._model.is_rewritten

    def plain(self) -> Self:
        """Returns the step for the original model."""
        return type(self)(self.options, plainly=True)


def _mixes_rules(model: Rewritten, options: StepOptions) -> bool:
    """Tells whether the optimizer has different rules for arrays that a scan would stack."""
    rules = options.rules()
    return any(len({rules[i] for i in origin.flat}) > 1 for origin in model.weight_origins())


def _augmented(batch: Tree, augmentation: Layer, key: Key) -> Tree:
    """Applies a layer to the first items of a batch. It must keep their shapes."""
    if (n_items := len(as_items(batch))) < augmentation.n_in:
        raise ValueError(
            f"The augmentation {augmentation.name} takes {augmentation.n_in} inputs, but the batch "
            f"has {n_items}. For `MixUp` and `CutMix`, pass `n_in={n_items}`."
        )
    inputs = inputs_from_stack(batch, augmentation.n_in)
    weights, state = augmentation.init(shapes.signature(inputs))
    if fastmath.tree_leaves((weights, state)):
        raise ValueError(
            f"The augmentation {augmentation.name} has weights or state, which would be neither "
            "trained nor saved. Put such layers in the model."
        )
    outputs, _ = augmentation.pure_fn(inputs, weights, state, key)
    before, after = ([np.shape(x) for x in fastmath.tree_leaves(xs)] for xs in (inputs, outputs))
    if before != after:
        raise ValueError(
            f"The augmentation {augmentation.name} turns the shapes {before} into {after}, but "
            "evaluation will go without it. Put layers that change shapes in the model."
        )
    return outputs_onto_stack(outputs, batch, augmentation.n_in)


def _placement(w: Array | Slices) -> Placement:
    """Returns the shape and the sharding that a weight has in the step."""
    if isinstance(w, Slices):
        return (len(w.arrays), *w.arrays[0].shape), stacked_sharding(w.arrays[0].sharding)
    return w.shape, w.sharding


def _either(takes_new: Array, new: TrainState, old: TrainState) -> TrainState:
    """Chooses leaf by leaf. State that has no counterpart of its shape yet is the new one."""
    before = dict(leaves_with_positions(old))
    old_shapes = {at: np.shape(x) for at, x in before.items() if x is not None}
    leaves = [
        np.where(takes_new, x, before[at]) if old_shapes.get(at) == np.shape(x) else x
        for at, x in leaves_with_positions(new)
        if x is not None
    ]
    chosen: TrainState = fastmath.tree_unflatten(leaves, new, [None])[0]
    return chosen


def _require_scalar(loss: Tree) -> Array:
    if isinstance(loss, (tuple, list)):
        raise ValueError(
            f"The loss layer must leave only the loss on the stack, but it leaves "
            f"{shapes.describe(loss)}. The batch has items that nothing takes: use a loss that "
            "takes them (for loss weights, a weighted one), or leave them out of the batch."
        )
    if np.size(loss) != 1:
        raise ValueError(f"The loss must be one number; got {shapes.describe(loss)}. Average it.")
    return np.reshape(loss, ())
