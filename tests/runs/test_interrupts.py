import signal

import pytest
from helpers import (
    Hooks,
    evaluated_loop,
    saved_step,
)


@pytest.mark.parametrize(
    ("number", "default_handler", "error"),
    [
        (signal.SIGINT, signal.default_int_handler, KeyboardInterrupt),
        (signal.SIGTERM, signal.SIG_DFL, SystemExit),
    ],
)
def test_a_signal_finishes_the_step_and_saves_it(tmp_path, number, default_handler, error):
    def press(loop, step):
        if step == 3:
            signal.raise_signal(number)

    loop = evaluated_loop(output_dir=tmp_path, callbacks=[Hooks(on_step_begin=press)])
    previous = signal.signal(number, default_handler)
    try:
        with pytest.raises(error):
            loop.run(10)
    finally:
        assert signal.signal(number, previous) is default_handler
    assert loop.model.state[1][2] == saved_step(tmp_path) == 3
    loop.run(2)
    assert loop.step == 5
