import gin
import numpy as np
import pytest

from stackwise import data


def test_log_prints_some_examples_and_passes_all(capsys):
    examples = [(np.zeros(n, np.int32), "text") for n in range(1, 4)]
    assert list(data.Log(2)(examples)) == examples
    assert capsys.readouterr().out.splitlines() == [
        f"(ShapeDtype{{shape:({n},), dtype:int32}}, 'text')" for n in (1, 3)
    ]
    list(data.Log(only_shapes=False)([np.arange(2)]))
    assert capsys.readouterr().out == "[0 1]\n"


@pytest.mark.parametrize(("method", "numbers"), [("pow", [1, 2, 4]), ("every", [1, 2, 3, 4, 5])])
def test_debug_pipeline_prints_only_when_gin_asks(capsys, method, numbers):
    def tens(n):
        yield from range(10, 10 * n + 1, 10)

    assert data.debug_pipeline(tens) is tens
    gin.parse_config("trax.data.debug_data_pipeline.debug_pipeline.debug = True")
    assert list(data.debug_pipeline(tens, method=method)(5)) == [10, 20, 30, 40, 50]
    assert capsys.readouterr().out == "".join(f"tens example[{n}] = {n}0\n" for n in numbers)
