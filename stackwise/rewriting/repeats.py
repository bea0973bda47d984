"""Runs of equal blocks as one scan, so that the time to compile does not grow with the depth."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

from stackwise import fastmath
from stackwise.base import Layer
from stackwise.base.binding import Binding, current_binding, read
from stackwise.base.keys import Keys
from stackwise.base.paths import walk
from stackwise.base.stack import as_items, as_stack
from stackwise.combinators import Remat, Serial
from stackwise.fastmath.types import Array, Tree
from stackwise.layers import Conv

# A scan's steps are somewhat slower, which fewer blocks than this do not make up for in compiling.
MIN_BLOCKS = 16
_MAX_LAYERS_PER_BLOCK = 8


class Repeated(Layer):
    """Stands for `blocks`, by running the first one's layers with each one's weights and state.

    Its own weights and state are lists, with one stacked entry per layer of a block.
    """

    def __init__(self, blocks: Sequence[Sequence[Layer]]) -> None:
        self._block = Serial(blocks[0], name=None)
        super().__init__(self._block.n_in, self._block.n_out)
        layers = [[place.layer for top in block for place in walk(top)] for block in blocks]
        counterparts = list(zip(*layers, strict=True))  # Each layer of a block, in every block.
        # For each of its own two variables: per entry, the variables that are stacked there.
        self.sources = {
            self.own_weights: [[layer.own_weights for layer in each] for each in counterparts],
            self.own_state: [[layer.own_state for layer in each] for each in counterparts],
        }
        self._n_blocks = len(blocks)

    def forward(self, inputs: Tree) -> Tree:
        first_weights, first_state = ([group[0] for group in x] for x in self.sources.values())
        outer = current_binding()
        assert outer is not None
        inner_keys: list[Keys] = []

        # Keys are numbered by call. Each block goes on counting where the last one stopped, as it
        # would if unrolled; neither this layer's own call nor that of `_block` counts.
        def step(carry: Tree, values: Tree) -> Tree:
            stack, n_calls = carry
            with Binding(self) as binding:
                binding.keys = keys = outer.keys.continued(n_calls)
                binding.values.update(
                    zip(first_weights + first_state, itertools.chain(*values), strict=True)
                )
                stack = as_items(self._block.forward(as_stack(stack)))
                inner_keys.append(keys)
                return (stack, n_calls + keys.n_calls), [read(variable) for variable in first_state]

        outer.keys.n_calls -= 1
        first: tuple[Tree, Array] = as_items(inputs), outer.keys.position
        (stack, _), self.state = fastmath.scan(
            step, first, (self.weights, self.state), self._n_blocks
        )
        outer.keys.n_calls += self._n_blocks * inner_keys[-1].n_calls
        return as_stack(stack)


def with_repeats(layers: Sequence[Layer], kinds: Sequence[Hashable | None]) -> list[Layer]:
    """Replaces each long run of equal blocks. `kinds` has each layer's `StructureIds`."""
    result: list[Layer] = []
    for start, size, n_blocks in runs_of(kinds):
        blocks = [layers[start + i * size : start + (i + 1) * size] for i in range(n_blocks)]
        is_worthwhile = n_blocks > 1 and _is_worth_a_scan(blocks[0], n_blocks)
        if is_worthwhile:
            result.append(Repeated(blocks))
        else:
            result.extend(itertools.chain(*blocks))
    return result


def runs_of(kinds: Sequence[Hashable | None]) -> Iterator[tuple[int, int, int]]:
    """Divides a sequence into runs of equal blocks; yields their start, block size and count.

    None equals nothing.
    """
    start = 0
    while start < len(kinds):
        size, n_blocks = _run_at(start, kinds)
        yield start, size, n_blocks
        start += size * n_blocks


def _run_at(start: int, kinds: Sequence[Hashable | None]) -> tuple[int, int]:
    """Returns the size and the number of the equal blocks that reach furthest from `start`."""
    runs = [(1, 1)]
    for size in range(1, _MAX_LAYERS_PER_BLOCK + 1):
        block, n_blocks = kinds[start : start + size], 1
        if None in block:
            break
        while kinds[start + n_blocks * size : start + (n_blocks + 1) * size] == block:
            n_blocks += 1
        if n_blocks > 1:
            runs.append((size, n_blocks))
    return max(runs, key=math.prod)


def _is_worth_a_scan(block: Sequence[Layer], n_blocks: int) -> bool:
    inside = [place.layer for layer in block for place in walk(layer)]
    keeps_the_stack_size = sum(layer.n_out - layer.n_in for layer in block) == 0
    # On CPUs, XLA undoes a `Remat` that is in no loop, and convolves far more slowly in one.
    is_needed = n_blocks >= MIN_BLOCKS or any(isinstance(layer, Remat) for layer in inside)
    return keeps_the_stack_size and is_needed and not any(isinstance(x, Conv) for x in inside)
