"""What each command does. The heavy imports wait until a command needs them."""

import argparse
import runpy
import sys
from pathlib import Path

import gin

from stackwise import compat
from stackwise.compat.alias import alias_imports
from stackwise.config import ConfigError, load_config, registry, shipped_configs
from stackwise.config.reports import macro_is_referenced
from stackwise.config.statements import Assignment, read_file

_DATA = registry.BindingKey("DATA", registry.MACRO, "value")


def train(arguments: argparse.Namespace) -> None:
    """Trains the model of a gin file. If the run folder holds a checkpoint, it goes on from it."""
    from stackwise import distributed, fastmath
    from stackwise.supervised import trainer_lib

    files = [name for name in (arguments.config, *arguments.config_file) if name]
    if not files and not arguments.gin:
        raise ConfigError(
            "Name a gin file, or a shipped config, as in `stackwise train quickstart`."
        )
    source = ", ".join(files) or "--gin"
    alias_imports()  # The config may import modules that were written for Trax.
    load_config(*files, bindings=arguments.gin)
    if arguments.steps is not None:
        load_config(bindings=[f"trainer_lib.train.steps = {arguments.steps}"])
    if arguments.data is not None:
        _bind_data(Path(arguments.data).expanduser(), source)
    missing = [] if _is_bound("model") else ["train.model"]
    if not _is_bound("inputs") and not registry.has_bindings("trax.data.batcher"):
        missing.append("train.inputs")
    if missing:
        raise ConfigError(
            f"{source}: {' and '.join(missing)} must be set, as in "
            "`train.model = @TransformerLM` and `train.inputs = @text_inputs`."
        )
    run_name = "-".join(Path(name).stem for name in (*files, arguments.data) if name) or "run"
    folder = Path(arguments.output_dir or Path("runs", run_name)).expanduser()
    if arguments.data is None:
        _refuse_to_forget_the_data(folder)
    place = arguments.coordinator, arguments.num_processes, arguments.process_id
    if arguments.distributed or place != (None, None, None):
        distributed.initialize(*place, timeout=arguments.peer_timeout)
        arguments.has_peers = fastmath.process_count() > 1
    trainer_lib.train(folder)


def _refuse_to_forget_the_data(folder: Path) -> None:
    """Stops a run that was given --data from going on with the config's default data."""
    from stackwise.checkpoints.formats import find_checkpoint
    from stackwise.supervised.saved_config import FILE_NAME

    has_run = find_checkpoint(folder) and (folder / FILE_NAME).is_file()
    if has_run and dict(registry.bindings()).get(_DATA, "") is None:
        for statement in read_file(folder / FILE_NAME):
            if isinstance(statement, Assignment) and statement.name == "DATA" and statement.value:
                raise ConfigError(
                    f"{statement.line}: the run in {folder} was trained on {statement.value}. "
                    "Pass --data to go on with it, or choose another --output-dir."
                )


def _bind_data(path: Path, config: str) -> None:
    if not macro_is_referenced("DATA"):
        raise ConfigError(
            f"{config}: --data sets the macro %DATA, which this config does not use. Add "
            "`DATA = None`, and a binding such as `text_inputs.path = %DATA`."
        )
    if not path.exists():
        raise FileNotFoundError(f"--data: {path} does not exist.")
    # Absolute, so that the saved config works from any folder.
    gin.bind_parameter(tuple(_DATA), str(path.absolute()))


def _is_bound(train_parameter: str) -> bool:
    from stackwise.supervised.saved_config import TRAIN

    return any(key == ("", TRAIN, train_parameter) for key, _ in registry.bindings())


def generate(arguments: argparse.Namespace) -> None:
    """Prints the prompt, and the text with which a run's byte-level language model continues it."""
    from stackwise.checkpoints.formats import find_checkpoint
    from stackwise.supervised import saved_config, text_sampling, trainer_lib

    folder = Path(arguments.run_dir).expanduser()
    checkpoint = find_checkpoint(folder) or folder / "model.safetensors"
    for path in (checkpoint, folder / saved_config.FILE_NAME):
        if not path.is_file():
            raise FileNotFoundError(
                f"{path} does not exist. Give the folder that `stackwise train` wrote, "
                "such as runs/quickstart."
            )
    alias_imports()
    load_config(folder / saved_config.FILE_NAME, allow_imports=arguments.allow_imports)
    if not _is_bound("model"):
        raise ConfigError(
            f"{folder / saved_config.FILE_NAME} has no `train.model`, because the model was built "
            "in Python. Build it there, and load it with `init_from_file`."
        )
    model = trainer_lib.configured_model("eval")
    model.init_from_file(checkpoint)
    pieces = text_sampling.sample_text(
        model, arguments.prompt, arguments.max_tokens, arguments.temperature, arguments.seed
    )
    print(arguments.prompt, end="")
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)


def run(arguments: argparse.Namespace) -> None:
    """Runs a Python script, or a module, in which `import trax` gives Stackwise."""
    compat.install()
    sys.argv = [arguments.script, *arguments.arguments]
    if arguments.is_module:
        sys.path.insert(0, str(Path.cwd()))
        runpy.run_module(arguments.script, run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(arguments.script).resolve().parent))
        runpy.run_path(arguments.script, run_name="__main__")


def configs(arguments: argparse.Namespace) -> None:
    """Lists the gin files that come with Stackwise, each with the first line of its description."""
    paths = shipped_configs()
    for name, path in paths.items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<{max(map(len, paths))}}  {summary}")
    print(f"\nRun one with `stackwise train NAME`, or copy it from {path.parent}")
