import io
import sys

import gin
import pytest

from stackwise import config, data, optimizers, shapes
from stackwise import layers as tl
from stackwise.errors import ArgumentError

X = shapes.ShapeDtype((1, 2))


@gin.configurable(module="loader_tests")
def held(value=None):
    return value


@pytest.fixture
def load(tmp_path):
    def load_text(text, encoding="utf-8", **options):
        (tmp_path / "run.gin").write_bytes(text.encode(encoding))
        config.load_config(tmp_path / "run.gin", **options)

    return load_text


@pytest.mark.parametrize(
    "name", ["Dense", "layers.Dense", "trax.layers.Dense", "stackwise.layers.Dense"]
)
def test_bindings_reach_calls_from_python(load, name):
    load(f"import trax.layers\nimport stackwise.models\n{name}.use_bias = False")
    layer = tl.Dense(3)
    assert type(layer) is tl.Dense
    assert layer.init(X)[0].shape == (2, 3)
    assert "trax" not in sys.modules


def test_later_bindings_win_and_macros_work(load):
    load("RATE = 0.5\nAdam:\n  b1 = %RATE\n", bindings=["RATE = 0.25"])
    assert optimizers.Adam().opt_params["b1"] == 0.25


def test_sublayers_from_gin_do_not_leak_into_inner_combinators(load):
    expected = str(tl.Serial(tl.Residual(tl.Dense(2), tl.Relu()), tl.Branch([], tl.Tanh())))
    load(
        """
        held.value = @Serial()
        Serial.sublayers = [@Residual(), @Branch()]
        Residual.sublayers = [@Dense(), @Relu()]
        Branch.sublayers = [[], @Tanh()]
        Dense.n_units = 2
        """
    )
    assert str(held()) == expected


def test_other_options_of_a_combinator_still_reach_python_calls(load):
    load("SkippingSerial.skip_fraction = 7")
    with pytest.raises(ValueError, match="got 7"):
        tl.SkippingSerial(tl.Relu())


def test_an_ambiguous_name_means_the_users_then_the_data_stage(load):
    gin.external_configurable(lambda: "mine", "Swish", module="loader_tests")
    load("held.value = [@Swish(), @Dup, @layers.Dup]")
    mine, stage, layer = held()
    assert (mine, stage.__wrapped__, layer.__wrapped__) == ("mine", data.Dup, tl.Dup)


def test_includes_and_imports_are_found_beside_the_file_and_among_shipped_configs(load, tmp_path):
    (tmp_path / "beside.gin").write_text("include 'quickstart.gin'\nimport beside_the_config")
    (tmp_path / "beside_the_config.py").write_text(
        "import gin\n@gin.configurable\ndef answer(): return 42"
    )
    load("include 'beside.gin'\nheld.value = @answer()")
    assert (held(), gin.query_parameter("TransformerLM.vocab_size")) == (42, 256)
    assert "import beside_the_config" in gin.config_str()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them(load, encoding, recwarn):
    load("# größe\r\nheld.value = [\r\n 'é',\r\n]", encoding)
    assert len(recwarn) == (encoding != "utf-8-sig")
    assert held() == ["é"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Dence.n_units = 3", "2: nothing called 'Dence'.*Did you mean 'Dense'"),
        ("Dense.units = 3", "2: Dense has no parameter 'units'. Did you mean 'n_units'"),
        ("Dense.zzz = 3", "2: .*It has: n_units, kernel_initializer"),
        ("train.output_dir = 'x'", "2: train gets 'output_dir' from its caller"),
        ("held.value = [\n@Dense,\n@relu\n]", "4: .*Did you mean 'Relu'"),
        ("WIDTH = 3\nheld.value = %WIDHT", "3: the macro %WIDHT is not defined.*'WIDTH'"),
        ("held.value = text", "2: Unable to parse value. Write text as 'text'"),
        ("held.value 3", "2: "),
        ("held.value = 'open", "2: "),
        ("held.value = {[]: 1}", "2: "),
        ("held.value = [1,\n2,\n", "2: A bracket or quote is never closed"),
        ("include 'absent.gin'", "2: 'absent.gin' is neither"),
        ("include 'run.gin'", "2: 'run.gin' ends up including itself"),
        ("import trax.absent", "2: cannot import 'trax.absent'"),
        ("from __gin__ import dynamic_registration", "2: dynamic registration"),
    ],
)
def test_a_mistake_gives_its_line_and_nothing_is_bound(load, text, message):
    with pytest.raises(config.ConfigError, match=rf"run\.gin:{message}"):
        load(f"Adam.b1 = 0.5\n{text}")
    assert gin.config_str() == ""


def test_imports_can_be_refused(load):
    with pytest.raises(config.ConfigError, match="would run its code"):
        load("import trax.layers\nimport this", allow_imports=False)
    assert "this" not in sys.modules


def test_bindings_that_nothing_used_are_reported(load):
    load("Dense.use_bias = False\nDense.n_units = 9\nother/Dense.use_bias = True\nUNUSED = 1")
    with gin.config_scope("inner"):
        tl.Dense(3)
    with pytest.warns(UserWarning, match="had no effect") as caught:
        config.warn_about_unused_bindings()
    reported = [str(w.message).partition("run.gin:")[2].partition(" had")[0] for w in caught]
    assert reported == ["2: Dense.n_units", "3: other/Dense.use_bias", "4: UNUSED"]


def test_a_layer_knows_the_line_of_the_config_that_made_it(load):
    load("held.value = @Serial()\nSerial.sublayers = [\n@Relu(),\n@Add(),\n]")
    with pytest.raises(tl.LayerError, match=r"made at: .*run\.gin:4"):
        held().init(X)


@pytest.fixture
def _own_search_paths(monkeypatch):
    for name in ("_LOCATION_PREFIXES", "_FILE_READERS"):
        monkeypatch.setattr(gin.config, name, list(getattr(gin.config, name)))


@pytest.mark.usefixtures("_own_search_paths")
@pytest.mark.parametrize(
    "name", ["searched.gin", "gin_files/packed.gin", "packed.gin", "memory:a.gin", "siamese.gin"]
)
def test_a_file_is_found_where_gin_finds_it(name, tmp_path, monkeypatch):
    for folder in ("first", "second", "gin_files"):
        (tmp_path / folder).mkdir()
    for file in ("first/searched", "second/searched", "second/siamese", "gin_files/packed"):
        (tmp_path / f"{file}.gin").write_text(f"held.value = {file!r}")
    (tmp_path / "gin_files/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    for prefix in (tmp_path / "first", tmp_path / "second", "gin_files"):
        gin.add_config_file_search_path(str(prefix))
    gin.config.register_file_reader(
        lambda _: io.BytesIO(b"include 'searched.gin'"), lambda x: x.startswith("memory:")
    )
    gin.parse_config_file(name)
    expected = held()
    for configs, bindings in [([name], []), ([], [f"include {name!r}"])]:
        gin.clear_config()
        config.load_config(*configs, bindings=bindings)
        assert held() == expected


@pytest.mark.usefixtures("_own_search_paths")
def test_an_import_may_add_a_search_path_for_the_next_include(load, tmp_path, caplog):
    (folder := tmp_path / "more").mkdir()
    (folder / "late.gin").write_text("held.value = 3")
    (tmp_path / "adds_a_path.py").write_text(
        f"import gin\ngin.add_config_file_search_path({str(folder)!r})"
    )
    load("import adds_a_path\ninclude 'late.gin'")
    assert (held(), caplog.records) == (3, [])


def test_without_imports_no_package_is_searched(load):
    with pytest.raises(config.ConfigError, match="neither a gin file"):
        load("include 'stackwise/configs/siamese.gin'", allow_imports=False)


@pytest.mark.parametrize(
    ("make", "kind"), [(lambda: tl.Dense(0), ArgumentError), (lambda: data.Prefetch(0), ValueError)]
)
def test_an_error_has_its_args_and_without_gin_no_note_from_it(make, kind):
    with pytest.raises(ValueError, match="got 0") as caught:
        make()
    plain = caught.value
    assert (type(plain), plain.args, plain.__context__) == (kind, (str(plain),), None)
    assert "configurable" not in str(plain)
    gin.bind_parameter("Adam.b1", 0.5)
    with pytest.raises(ValueError, match="In call to configurable") as caught:
        make()
    assert caught.value.args == plain.args
