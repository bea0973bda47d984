"""Keeps the rules of docs/architecture.md that import-linter cannot check."""

import ast
import re
from pathlib import Path

import stackwise

ROOT = Path(stackwise.__file__).parent
SOURCES = {path: path.read_text(encoding="utf-8") for path in ROOT.rglob("*.py")}
# Trax's own names, which programs written for it use too.
TRAX_NAMES = {"_sublayers", "_sublayers_to_print"}


def package_of(path):
    return path.relative_to(ROOT).parts[0]


def private_attributes(text):
    """Yields each private attribute in a file, and whether the file defines it."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Attribute) and re.fullmatch(r"_[a-z]\w*", node.attr):
            yield node.attr, ast.unparse(node.value) in ("self", "cls", "super()")
        elif isinstance(node, ast.FunctionDef) and node.name.startswith("_"):
            yield node.name, True
        elif isinstance(node, ast.AnnAssign) and re.fullmatch(
            r"_[a-z]\w*", ast.unparse(node.target)
        ):
            yield node.target.id, True


def test_no_private_name_crosses_a_packages_border():
    found = {path: list(private_attributes(text)) for path, text in SOURCES.items()}
    owners = {}
    for path, attributes in found.items():
        for name, is_own in attributes:
            if is_own:
                owners.setdefault(name, set()).add(package_of(path))
    crossings = [
        f"{path.relative_to(ROOT)}: {name}"
        for path, attributes in found.items()
        for name, _ in attributes
        if name in owners.keys() - TRAX_NAMES and package_of(path) not in owners[name]
    ]
    imports = re.compile(r"^from stackwise\S* import (?:[\w, ]+, )?(_\w+)", re.MULTILINE)
    crossings += [name for text in SOURCES.values() for name in imports.findall(text)]
    assert crossings == ["compat/pickles.py: _view"]  # It rebuilds a layer's stored attributes.


def test_no_folder_is_a_long_flat_list():
    sizes = {path.parent: len(list(path.parent.glob("*.py"))) for path in SOURCES}
    assert {folder: size for folder, size in sizes.items() if size > 20} == {}


def test_the_architecture_page_lists_all_context_variables():
    page = (Path(__file__).parents[1] / "docs" / "architecture.md").read_text(encoding="utf-8")
    section = page.partition("## Ambient state")[2].partition("\n## ")[0]
    declaration = re.compile(r"ContextVar\(|^ +global \w+$", re.MULTILINE)
    files = [path for path, text in SOURCES.items() if declaration.search(text)]
    names = [path.relative_to(ROOT).as_posix() for path in files]
    assert [name for name in names if name not in section] == []
