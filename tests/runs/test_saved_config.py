import math
from pathlib import Path

import gin
import numpy as np
import pytest

from stackwise import config
from stackwise.runs import saved_config

LONG = "/a folder/with spaces, 'quotes' and ü\n\u2028\udcff" * 5


@gin.configurable(module="saved_config_tests")
def kept(value=None, other=None):
    return value


def reload(folder):
    saved_config.write_config(folder, saved_config.config_text(0))
    gin.clear_config()
    config.load_config(folder / "config.gin")


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ({"z": 1, "a": {3: LONG, 2: ()}}, {"z": 1, "a": {3: LONG, 2: ()}}),
        ([math.inf, (-math.inf,)], [math.inf, (-math.inf,)]),
        ((np.float32(0.5), np.int64(3), np.True_), (0.5, 3, True)),
        (Path("data", "a.csv"), str(Path("data", "a.csv"))),
        (LONG, LONG),
        ([LONG, b"\0" * 99], [LONG, b"\0" * 99]),
    ],
    ids=["dicts", "infinity", "numpy", "path", "text", "list"],
)
@pytest.mark.parametrize("way", ["binding", "macro", "constant"])
def test_a_value_reads_back(value, expected, way, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(gin.config, "_CONSTANTS", gin.config._CONSTANTS.copy())
        if way == "constant":
            gin.constant("somewhere.VALUE", value)
        if way == "macro":
            gin.bind_parameter("%VALUE", value)
        gin.bind_parameter("kept.value", value)
        if way != "binding":
            gin.parse_config("kept.value = %VALUE")
        saved_config.warn_about_unsaved_bindings()
        text = saved_config.config_text(0)
    gin.clear_config()
    config.load_config(bindings=[text])
    assert repr(kept()) == repr(expected)
    saved_config.warn_about_changes(text, 0)


def test_a_macro_for_an_object_is_left_out_and_named_on_saving_and_on_loading(tmp_path):
    gin.bind_parameter("%THING", object())
    gin.parse_config("kept.value = [%THING]\nkept.other = 1")
    with pytest.warns(UserWarning, match="will lack THING, kept.value"):
        saved_config.warn_about_unsaved_bindings()
    reload(tmp_path)
    assert gin.get_bindings(kept) == {"other": 1}
    with pytest.warns(UserWarning, match="lacks THING, kept.value"):
        saved_config.warn_of_missing_settings(tmp_path / "config.gin")


def test_only_changed_values_are_named():
    gin.bind_parameter("kept.value", {"z" * 60: 1, "a" * 60: [2]})
    gin.bind_parameter("kept.other", "a.csv")
    text = gin.config_str()  # As the release wrote it: sorted, and on several lines.
    saved_config.warn_about_changes(text, 0)
    gin.bind_parameter("kept.other", "b.csv")
    saved_config.warn_about_changes(text, 0, checked_paths=["b.csv"])
    with pytest.warns(UserWarning, match=r"- kept.other = 'a.csv'\n  \+ kept.other = 'b.csv'$"):
        saved_config.warn_about_changes(text, 0)
