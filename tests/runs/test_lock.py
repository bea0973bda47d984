import signal

import pytest
from helpers import logged, make_loop, saved_step
from runs.helpers import start, wait_for_step


def test_a_second_run_is_refused_while_the_first_lives_and_after_it_has_moved_on(tmp_path):
    idle = make_loop(output_dir=tmp_path)
    with start(tmp_path, 10**6) as first:
        try:
            wait_for_step(first, 4)
            for act in (lambda: make_loop(output_dir=tmp_path), idle.run, idle.save_checkpoint):
                with pytest.raises(RuntimeError, match="Another run is using"):
                    act()
            first.terminate()
            first.stdout.read()
        except BaseException:
            first.kill()
            raise
    assert first.returncode == 128 + signal.SIGTERM
    last_logged = logged(tmp_path)[-1]["step"]
    with pytest.raises(RuntimeError, match="Another process has written"):
        idle.run()
    assert saved_step(tmp_path) - last_logged in (0, 1)
