"""The training step, as pure functions of a rewritten model's weights, state and slots."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from stackwise import fastmath, shapes
from stackwise.base import Layer
from stackwise.base.binding import Slot
from stackwise.distributed.layout import Form, Layout
from stackwise.fastmath import numpy as np
from stackwise.fastmath.backends import active
from stackwise.fastmath.settings import Precision
from stackwise.fastmath.trees import leaves_with_positions, ordered_like
from stackwise.fastmath.types import Array, Key, Tree
from stackwise.layers.metrics.auxiliary import auxiliary_losses, without_auxiliary_losses
from stackwise.optimizers.base import Optimizer, Params
from stackwise.optimizers.trainable import Trainable
from stackwise.rewriting import Rewritten, stacked, unstacked

Metrics = dict[str, Array]
_METRICS = ("gradients_l2", "loss", "weights_l2")


class Variables(NamedTuple):
    """What a step changes."""

    weights: Tree
    state: Tree
    slots: Tree


class Batch(NamedTuple):
    """What differs from step to step. For several steps, each leaf has a first axis of steps."""

    data: Tree
    step: Array
    learning_rate: Tree


class Step:
    """Compiles the step for a model whose output is its loss. `on_trace` gets each new batch.

    With `skips`, a step whose loss or gradients are not finite changes nothing.
    """

    def __init__(
        self,
        model: Layer,
        optimizer: Optimizer,
        trainable: Trainable,
        layout: Layout,
        precision: Precision,
        skips: bool,
        on_trace: Callable[[Tree], None],
        plainly: bool = False,
    ) -> None:
        plainly = plainly or not optimizer._is_built_in
        self._model = Rewritten(model, plainly=plainly, may_scan=optimizer._takes_stacks)
        self.is_rewritten = self._model.layer is not model
        self._optimizer, self._precision, self._on_trace = optimizer, precision, on_trace
        self._layout, self._skips = layout, skips
        self._forms: list[Form] = []
        self._origins = self._model.weight_origins()
        self._trainable = Trainable([trainable.flags[at.flat[0]] for at in self._origins])
        # Slots follow the order of the leaves, and `jit` would sort the dicts among them.
        self._leaf_order: Tree = None
        self.once = fastmath.jit(self._once)
        self.several_times = fastmath.jit(self._several_times)

    def packed(self, slots: Tree) -> Variables:
        """Returns the model's weights and state, and its `slots`, as the step takes them."""
        if (layout := self._layout).mesh is not None:
            layout.place_model(self._model.original)
            slots = layout.like(layout.forms_of(self._model.original.weights), slots)
        weights, state = self._model.packed()
        if layout.mesh is not None:
            self._forms = layout.forms_of(weights)
        if self._leaf_order is None:
            self._leaf_order = fastmath.nested_map(lambda _: 0, weights)
        if self.is_rewritten:
            slots = tuple(
                stacked([slots[i] for i in at]) if at.ndim else slots[at] for at in self._origins
            )
        return Variables(weights, state, slots)

    def unpacked(self, variables: Variables) -> tuple[dict[Slot, Tree], Tree]:
        """Undoes `packed`: returns the values for the model's slots, and the optimizer's slots."""
        weights, state, slots = variables
        if self.is_rewritten:
            by_index: dict[int, Tree] = {}
            for at, tree in zip(self._origins, slots, strict=True):
                trees = unstacked(tree, len(at)) if at.ndim else [tree]
                by_index.update(zip(at.flat, trees, strict=True))
            slots = tuple(by_index[i] for i in range(len(by_index)))
        return self._model.unpacked(ordered_like(self._leaf_order, weights), state), slots

    def gains_from_a_loop(self, variables: Variables, *arguments: Tree) -> bool:
        """Tells whether `several_times` would work and pay, given the arguments of `once`."""
        (after, metrics), is_brief = active().survey(self.once, variables, *arguments)
        before = fastmath.abstract_eval(lambda x: x)(variables)
        keeps_its_layout = dict(leaves_with_positions(after)) == dict(leaves_with_positions(before))
        return is_brief and keeps_its_layout and sorted(metrics) == list(_METRICS)

    def _once(
        self, variables: Variables, batch: Batch, params: Params, rng: Key
    ) -> tuple[Variables, Metrics]:
        self._on_trace(batch.data)
        key = fastmath.random.fold_in(rng, batch.step)
        with fastmath.use_precision(self._precision):
            (loss, (state, reported)), grads = self._layout.call(
                self._gradients, variables[:2], batch.data, key
            )
        whole, trainable = ordered_like(self._leaf_order, variables.weights), self._trainable
        params = {**params, "learning_rate": batch.learning_rate}
        arguments = (
            batch.step,
            grads,
            trainable.part(whole),
            trainable.picked(variables.slots),
            params,
        )
        if self.is_rewritten:
            are_stacked = trainable.picked([bool(at.ndim) for at in self._origins])
            weights, slots, norms = self._optimizer._update_all(*arguments, are_stacked)
        else:
            weights, slots, norms = self._optimizer.tree_update(*arguments, False)
        weights, slots = trainable.whole(weights, whole), trainable.spread(slots)
        new, metrics = Variables(weights, state, slots), {**reported, **norms, "loss": loss}
        if self._skips:
            new = _either(np.isfinite(loss) & np.isfinite(norms["gradients_l2"]), new, variables)
        return (new, metrics) if self._layout.mesh is None else self._laid_out(new, metrics)

    def _gradients(self, model: tuple[Tree, Tree], data: Tree, key: Key) -> Tree:
        """Returns `(loss, (new state, metrics)), gradients`, given the weights and the state."""
        whole = ordered_like(self._leaf_order, model[0])

        def objective(part: Tree, state: Tree, data: Tree, key: Key) -> tuple[Array, Tree]:
            weights, state = self._trainable.whole(part, whole), without_auxiliary_losses(state)
            loss, state = self._model.pure_fn(data, weights, state, key)
            terms = auxiliary_losses(state)
            return sum(terms.values(), _require_scalar(loss)), (state, terms)

        part = self._trainable.part(whole)
        return self._optimizer._gradients(objective, part, model[1], data, key)

    def _laid_out(self, new: Variables, metrics: Metrics) -> tuple[Variables, Metrics]:
        """Keeps the results sharded as the arguments were; XLA would choose for itself."""
        like, whole = functools.partial(self._layout.like, self._forms), self._layout.whole
        leaves = list(like(fastmath.tree_leaves(new.weights)))
        weights, _ = fastmath.tree_unflatten(leaves, new.weights, [None])
        return Variables(weights, whole(new.state), like(new.slots)), whole(metrics)

    def _several_times(
        self, variables: Variables, batches: Batch, n_steps: Array, params: Params, rng: Key
    ) -> tuple[Variables, Metrics]:
        """Takes the first `n_steps` steps. That number is traced, so one program serves for all."""

        def take_step(i: Array, carry: Tree) -> Tree:
            before, rows = carry
            batch = fastmath.nested_map(lambda x: x[i], batches)
            after, metrics = self.once(before, batch, params, rng)
            after = ordered_like(before, after)
            return after, {
                k: fastmath.index_update(rows[k], i, metrics[k].astype(np.float32)) for k in rows
            }

        rows = dict.fromkeys(_METRICS, np.zeros(len(batches.step), np.float32))
        result: tuple[Variables, Metrics] = fastmath.fori_loop(
            0, n_steps, take_step, (variables, rows)
        )
        return result


def _either(takes_new: Array, new: Variables, old: Variables) -> Variables:
    """Chooses leaf by leaf. State that has no counterpart of its shape yet is the new one."""
    before = dict(leaves_with_positions(old))
    old_shapes = {at: np.shape(x) for at, x in before.items() if x is not None}
    leaves = [
        np.where(takes_new, x, before[at]) if old_shapes.get(at) == np.shape(x) else x
        for at, x in leaves_with_positions(new)
        if x is not None
    ]
    chosen: Variables = fastmath.tree_unflatten(leaves, new, [None])[0]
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
