import pytest

from stackwise import config, data
from stackwise.data.legacy.tensor2tensor import REPLACEMENTS


@pytest.mark.parametrize("name", [*REPLACEMENTS, "t2t_translate_enfr_wmt32k"])
def test_a_name_is_refused_with_bindings_that_load(name):
    with pytest.raises(ValueError, match=f"'{name}' is a data set of Tensor2Tensor") as error:
        data.data_streams(name)
    _, _, *bindings = str(error.value).splitlines()
    assert bindings
    config.load_config(bindings=[line.strip() for line in bindings])
