"""`stackwise export`: writes a run's model in a form that runs without Stackwise."""

import argparse

from stackwise.cli import options
from stackwise.cli.output import show
from stackwise.storage import as_path

SUMMARY = "write a model that runs without this library"
COMPUTES = True


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    options.add_quantize(parser)
    add = parser.add_argument
    add("-o", "--output", metavar="PATH", help="where to (default: RUN/model[.int8].stablehlo)")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--transformers", action="store_true", help="write a fine-tuned model for transformers")
    add("--adapter", action="store_true", help="write only its LoRA adapter, for PEFT")


def main(arguments: argparse.Namespace) -> None:
    from stackwise import interop
    from stackwise.trained.matching import one_tower
    from stackwise.trained.pretrained_run import is_pretrained

    run = options.load_run(arguments)
    folder = as_path(arguments.run_dir)
    if arguments.output is None and is_pretrained(folder):
        raise ValueError(f"{folder} is no run, so say with -o where to write.")
    if arguments.transformers:
        path = arguments.output or folder / "transformers"
        interop.save_pretrained(one_tower(run.model), path)
        show(f"Wrote {path}, which transformers' `from_pretrained` loads.")
        return
    if arguments.adapter:
        path = arguments.output or folder / "adapter"
        interop.save_adapter(run.model, path)
        show(f"Wrote {path}, which PEFT and `interop.from_pretrained` load.")
        return
    name = f"model.{arguments.quantize}" if arguments.quantize else "model"
    path = arguments.output or folder / f"{name}.stablehlo"
    companions = run.export(path)
    show(
        f"Wrote {path}. With JAX and flatbuffers alone, run it as\n"
        f"  jax.export.deserialize(bytearray(open({str(path)!r}, 'rb').read())).call(*inputs)"
    )
    if companions:
        show(f"For its inputs and outputs, see {', '.join(x.name for x in companions)} beside it.")
