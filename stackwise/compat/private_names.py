"""What Trax keeps private and public programs use anyway. `spellings.py` has Trax's names."""

import math
from collections.abc import Callable, Sequence

from stackwise import layers as tl
from stackwise.base.modes import Mode
from stackwise.models.parts import Parts


def _builder_of(block: Callable[[Parts], list[tl.Layer]]) -> Callable[..., list[tl.Layer]]:
    """Returns a method of `Parts` as a function of the arguments that Trax's blocks take."""

    def build(
        d_model: int,
        d_ff: int,
        n_heads: int,
        dropout: float,
        dropout_shared_axes: Sequence[int] | None,
        mode: Mode,
        ff_activation: Callable[[], tl.Layer],
    ) -> list[tl.Layer]:
        return block(
            Parts(d_model, d_ff, n_heads, dropout, dropout_shared_axes, ff_activation, mode)
        )

    return build


EncoderBlock = _builder_of(Parts.encoder_block)
DecoderBlock = _builder_of(Parts.decoder_block)
EncoderDecoderBlock = _builder_of(Parts.encoder_decoder_block)


class CosineSawtoothTail:
    """A `tail_fn` for `BodyAndTail`: in each cycle, half a cosine down towards `min_value`."""

    def __init__(self, steps_per_cycle: int, min_value: float = 1e-5) -> None:
        self._steps_per_cycle, self._min_value = steps_per_cycle, min_value

    def __call__(self, step: int, tail_start: int, body_value: float) -> float:
        progress = (step - tail_start) % self._steps_per_cycle / self._steps_per_cycle
        height = body_value - self._min_value
        return self._min_value + height * (1 + math.cos(math.pi * progress)) / 2
