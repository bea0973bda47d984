"""`stackwise train`: trains the model of a gin file, or goes on with its run."""

import argparse
from pathlib import Path

from stackwise.cli import options
from stackwise.config import load_config, registry
from stackwise.config.statements import Assignment, read_file
from stackwise.errors import ConfigError
from stackwise.storage import as_path

SUMMARY = "train a model, or go on with a run"
COMPUTES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", nargs="?", help="a gin file, or one of `stackwise configs`")
    add(
        "--config_file",
        metavar="FILE",
        action="append",
        default=[],
        help="Trax's way to give CONFIG; may be repeated, and later files win",
    )
    add(
        "--output-dir",
        "--output_dir",
        metavar="DIR",
        help="the run folder (default: runs/<config>, or runs/<config>-<data>)",
    )
    length = parser.add_mutually_exclusive_group()
    length.add_argument(
        "--epochs",
        metavar="N",
        type=options.at_least(0, float),
        help="the most passes over the rows; the schedule of a shipped config follows it",
    )
    length.add_argument(
        "--steps",
        metavar="N",
        type=options.at_least(1, int),
        help="the total number of steps to reach",
    )
    options.add_data(parser, "the data, which the config takes as %%DATA")
    options.add_bindings(parser)
    add("--coordinator", metavar="HOST:PORT", help="for several processes: process 0's address")
    add("--num-processes", metavar="N", type=options.at_least(1, int), help="how many there are")
    add(
        "--process-id", metavar="I", type=options.at_least(0, int), help="this one's number, from 0"
    )
    add("--distributed", action="store_true", help="take those three from the cluster, as Slurm's")
    add(
        "--peer-timeout",
        metavar="SECONDS",
        type=options.at_least(1, int),
        default=60,
        help="how soon the others end when a process is lost (default: 60)",
    )


def main(arguments: argparse.Namespace) -> None:
    from stackwise import distributed, fastmath
    from stackwise.supervised import from_gin, trainer_lib

    files = [name for name in (arguments.config, *arguments.config_file) if name]
    if not files and not arguments.gin:
        raise ConfigError(
            "Name a gin file, or a shipped config, as in `stackwise train quickstart`."
        )
    options.load_configs(files, arguments)
    if arguments.steps is not None:
        load_config(bindings=[f"trainer_lib.train.steps = {arguments.steps}"])
    if arguments.epochs is not None:
        from_gin.bind_epochs(arguments.epochs)
    run_name = "-".join(_stem(name) for name in (*files, arguments.data) if name) or "run"
    folder = as_path(arguments.output_dir or Path("runs", run_name))
    if arguments.data is None:
        _refuse_to_forget_the_data(folder)
    place = arguments.coordinator, arguments.num_processes, arguments.process_id
    if arguments.distributed or place != (None, None, None):
        distributed.initialize(*place, timeout=arguments.peer_timeout)
        arguments.has_peers = fastmath.process_count() > 1
    trainer_lib.train(folder)


def _stem(name: str) -> str:
    return Path(Path(name).absolute().name.removesuffix(".gz")).stem


def _refuse_to_forget_the_data(folder: Path) -> None:
    """Stops a run that was given --data from going on with the config's default data."""
    from stackwise.checkpoints.formats import find_checkpoint
    from stackwise.runs.saved_config import FILE_NAME

    has_run = find_checkpoint(folder) and (folder / FILE_NAME).is_file()
    data = dict(registry.bindings()).get(registry.BindingKey("DATA", registry.MACRO, "value"), "")
    if has_run and data is None:
        for statement in read_file(folder / FILE_NAME):
            if isinstance(statement, Assignment) and statement.name == "DATA" and statement.value:
                raise ConfigError(
                    f"{statement.line}: the run in {folder} was trained on {statement.value}. "
                    "Pass --data to go on with it, or choose another --output-dir."
                )
