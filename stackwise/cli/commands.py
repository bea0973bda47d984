"""The commands `train`, `run` and `configs`. The heavy imports wait until a command needs them."""

import argparse
import runpy
import sys
from pathlib import Path

from stackwise import compat
from stackwise.cli.bindings import bind_data_options, is_bound, refuse_to_forget_the_data
from stackwise.compat.alias import alias_imports
from stackwise.config import load_config, registry, shipped_configs
from stackwise.errors import ConfigError


def train(arguments: argparse.Namespace) -> None:
    """Trains the model of a gin file. If the run folder holds a checkpoint, it goes on from it."""
    from stackwise import distributed, fastmath
    from stackwise.supervised import trainer_lib

    files = [name for name in (arguments.config, *arguments.config_file) if name]
    if not files and not arguments.gin:
        raise ConfigError(
            "Name a gin file, or a shipped config, as in `stackwise train quickstart`."
        )
    load_configs(files, arguments)
    if arguments.steps is not None:
        load_config(bindings=[f"trainer_lib.train.steps = {arguments.steps}"])
    run_name = "-".join(_stem(name) for name in (*files, arguments.data) if name) or "run"
    folder = Path(arguments.output_dir or Path("runs", run_name)).expanduser()
    if arguments.data is None:
        refuse_to_forget_the_data(folder)
    place = arguments.coordinator, arguments.num_processes, arguments.process_id
    if arguments.distributed or place != (None, None, None):
        distributed.initialize(*place, timeout=arguments.peer_timeout)
        arguments.has_peers = fastmath.process_count() > 1
    trainer_lib.train(folder)


def _stem(name: str) -> str:
    return Path(Path(name).absolute().name.removesuffix(".gz")).stem


def load_configs(files: list[str], arguments: argparse.Namespace) -> None:
    """Binds gin files, and then what the options say."""
    source = ", ".join(files) or "--gin"
    alias_imports()  # The config may import modules that were written for Trax.
    load_config(*files, bindings=arguments.gin)
    bind_data_options(arguments, source)
    missing = [] if is_bound("model") else ["train.model"]
    if not is_bound("inputs") and not registry.has_bindings("trax.data.batcher"):
        missing.append("train.inputs")
    if missing:
        raise ConfigError(
            f"{source}: {' and '.join(missing)} must be set, as in "
            "`train.model = @TransformerLM` and `train.inputs = @text_inputs`."
        )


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
