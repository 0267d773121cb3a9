"""Converts checkpoints whose own code no longer runs, into an architecture that does.

A family is one module here, with a `Family` subclass.
"""

import importlib
import pkgutil

from llmtune.core.config.model_options import ModelOptions
from llmtune.models.families.conversion import Conversion, Family
from llmtune.models.loading.locations import Location, read_json

for module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{module.name}")


def native(at: Location, options: ModelOptions) -> tuple[Location, Conversion | None]:
    """Returns where transformers can load the model from, and any conversion that writes it there."""
    stored = read_json(at, "config.json", options)
    for family in Family.__subclasses__():
        if family.takes(stored):
            conversion = Conversion(family(stored, at, options))
            return Location(str(conversion.folder)), conversion
    return at, None


def current_names(model_type: str, module: str) -> list[str]:
    """Returns the names that a module of an original checkpoint has in its native architecture."""
    families = (family for family in Family.__subclasses__() if family.native_type == model_type)
    parts = [
        part
        for family in families
        for old, new in family.layer_modules.items()
        if f".{old}".endswith(f".{module}")
        for part in new
    ]
    return list(dict.fromkeys(parts))
