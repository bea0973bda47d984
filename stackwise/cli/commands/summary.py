"""`stackwise summary`: prints a table of the layers of a config's model, or of a trained one."""

import argparse
import functools
from collections.abc import Callable

from stackwise.cli import options
from stackwise.cli.output import show
from stackwise.config import shipped_configs
from stackwise.storage import as_path

SUMMARY = "list a model's layers"
COMPUTES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser, f"a config, a pretrained model, or {options.A_RUN}")
    options.add_data(parser, "the data, which gives a config its shapes")
    options.add_bindings(parser)
    parser.add_argument("--diagram", metavar="FILE", help="also draw the data flow, as SVG")


def main(arguments: argparse.Namespace) -> None:
    from stackwise import inspection
    from stackwise.checkpoints.files import replacing
    from stackwise.supervised.from_gin import untrained_model
    from stackwise.trained.pretrained_run import is_pretrained

    draw: Callable[[], str]
    name = arguments.run_dir
    is_a_config = name in shipped_configs() or name.endswith(".gin") or as_path(name).is_file()
    if is_a_config or not (as_path(name).is_dir() or is_pretrained(name)):
        if arguments.checkpoint is not None:
            raise ValueError(f"--checkpoint is for {options.A_RUN}. Leave it out.")
        options.load_configs([name], arguments)
        model, batch = untrained_model()
        show(model.summary(batch))
        draw = functools.partial(inspection.diagram, model, input_signature=batch)
    elif arguments.gin:
        raise ValueError("--gin changes a config, and not a trained model. Leave it out.")
    else:
        run = options.load_run(arguments)
        show(run.summary())
        draw = run.diagram
    if arguments.diagram:
        with replacing(options.output_path(arguments.diagram, arguments.data)) as partial:
            partial.write_text(draw(), encoding="utf-8")
        show(f"Wrote {arguments.diagram}.")
