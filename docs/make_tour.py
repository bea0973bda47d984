"""Writes `tour.ipynb`, the notebook form of `layers.md`."""

import json
import re
from pathlib import Path

HERE = Path(__file__).parent
parts = re.split(r"(?ms)^```python\n(.*?)^```\n", (HERE / "layers.md").read_text("utf-8"))
KINDS = [{"cell_type": "markdown"}, {"cell_type": "code", "execution_count": None, "outputs": []}]
notebook = {
    "nbformat": 4,
    "nbformat_minor": 5,
    "metadata": {"kernelspec": {"name": "python3", "display_name": "Python 3"}},
    "cells": [
        {**KINDS[i % 2], "id": f"cell-{i}", "metadata": {}, "source": part.strip()}
        for i, part in enumerate(parts)
        if part.strip()
    ],
}

if __name__ == "__main__":
    (HERE / "tour.ipynb").write_text(json.dumps(notebook, indent=1) + "\n", "utf-8")
