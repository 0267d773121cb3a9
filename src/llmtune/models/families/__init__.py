"""Holds what is particular to some families of models. Each is one module or folder here.

A `Family` subclass converts a checkpoint whose own code no longer runs, into an architecture that does.
A `Quirks` subclass says how an architecture that runs must be treated.
"""

import importlib
import pkgutil

from transformers import PreTrainedConfig

from llmtune.core.config.model_options import ModelOptions
from llmtune.models.families.conversion import Conversion, Family
from llmtune.models.families.quirks import Quirks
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


def quirks_of(config: PreTrainedConfig) -> Quirks:
    matching = (kind for kind in Quirks.__subclasses__() if kind.model_type == config.model_type)
    return next(matching, Quirks)(config)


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
