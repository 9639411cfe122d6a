"""Typed settings, validated once. Nothing here imports torch."""

from rlhf.config.files import dump_config, load_config, with_overrides
from rlhf.config.schema import Config

__all__ = ["Config", "dump_config", "load_config", "with_overrides"]
