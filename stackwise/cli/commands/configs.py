"""`stackwise configs`: lists the gin files that come with Stackwise, and what each does."""

import argparse

from stackwise.config import shipped_configs

SUMMARY = "list the configs that come with it"
COMPUTES = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(arguments: argparse.Namespace) -> None:
    paths = shipped_configs()
    for name, path in paths.items():
        summary = path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
        print(f"{name:<{max(map(len, paths))}}  {summary}")
    print(f"\nRun one with `stackwise train NAME`, or copy it from {path.parent}")
