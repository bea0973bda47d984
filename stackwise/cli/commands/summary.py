"""`stackwise summary`: prints a table of the layers of a config's model, or of a trained one."""

import argparse

from stackwise.cli import options
from stackwise.cli.output import show
from stackwise.config import shipped_configs
from stackwise.storage import as_path

SUMMARY = "list a model's layers"
COMPUTES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser, f"a config, or {options.A_RUN}")
    options.add_data(parser, "the data, which gives a config its shapes")
    options.add_bindings(parser)
    parser.add_argument("--diagram", metavar="FILE", help="also draw the data flow, as SVG")


def main(arguments: argparse.Namespace) -> None:
    from stackwise import inspection, interop, shapes
    from stackwise.checkpoints.files import replacing
    from stackwise.supervised.from_gin import untrained_model

    name = arguments.run_dir
    if not as_path(name).is_dir() or name in shipped_configs():
        options.refuse_a_checkpoint(arguments)
        options.load_configs([name], arguments)
        model, batch = untrained_model()
        show(model.summary(batch))
    elif arguments.gin:
        raise ValueError("--gin changes a config, and not a trained model. Leave it out.")
    elif options.is_a_run(name):
        run = options.load_run(arguments)
        model = run.model
        show(run.summary())
    else:
        options.refuse_a_checkpoint(arguments)
        model = interop.from_pretrained(name)
        show(model.summary(shapes.ShapeDtype((1, 8), "int32")))
    if arguments.diagram:
        with replacing(options.output_path(arguments.diagram, arguments.data)) as partial:
            partial.write_text(inspection.diagram(model), encoding="utf-8")
        show(f"Wrote {arguments.diagram}.")
