"""Configuration with gin: the decorator that registers a name, and the loader of gin files."""

from stackwise.config.decorator import configurable
from stackwise.config.loader import load_config, shipped_configs
from stackwise.config.reports import warn_about_unused_bindings
from stackwise.errors import ConfigError

__all__ = [
    "ConfigError",
    "configurable",
    "load_config",
    "shipped_configs",
    "warn_about_unused_bindings",
]
