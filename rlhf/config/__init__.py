"""Typed settings, validated once. Nothing here imports torch."""

from rlhf.config.schema import Config
from rlhf.config.yaml_file import dump_config, load_config, with_overrides

__all__ = ["Config", "dump_config", "load_config", "with_overrides"]
