"""Reads other frameworks' configs as recipes, and writes recipes as configs. No config is ever executed."""

from anchorkit.interop.configs.export import export_config
from anchorkit.interop.configs.load import load_recipe

__all__ = ["export_config", "load_recipe"]
