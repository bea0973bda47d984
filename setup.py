"""Ships the top-level `configs/` folder as `stackwise.configs`; the rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["stackwise", "stackwise.*"]), "stackwise.configs"],
    package_dir={"stackwise.configs": "configs"},
    package_data={"stackwise": ["py.typed"], "stackwise.configs": ["*.gin"]},
)
