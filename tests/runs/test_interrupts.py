import contextlib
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
        (signal.SIGHUP, signal.SIG_DFL, SystemExit),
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


@pytest.mark.parametrize(("handler", "last_step"), [(signal.SIG_DFL, 3), (signal.SIG_IGN, 5)])
def test_two_hangups_still_save_and_nohup_ignores_them(tmp_path, handler, last_step):
    def hang_up(loop, step):
        for _ in range(2 * (step == 3)):
            assert signal.getsignal(signal.SIGHUP) is not signal.SIG_DFL  # It would end the tests.
            signal.raise_signal(signal.SIGHUP)

    loop = evaluated_loop(output_dir=tmp_path, callbacks=[Hooks(on_step_begin=hang_up)])
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        with contextlib.suppress(SystemExit):
            loop.run(5)
    finally:
        assert signal.signal(signal.SIGHUP, previous) is handler
    assert saved_step(tmp_path) == last_step
