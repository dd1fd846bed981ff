"""What probing cannot find out, from the YAML files in configs/."""

from functools import cache
from typing import Any

import yaml

from quantkit.configs import CONFIGS
from quantkit.model.stream import StreamedModel


@cache
def _read(name: str) -> dict[str, Any]:
    return yaml.safe_load((CONFIGS / name).read_bytes())


def known_exceptions(model: StreamedModel) -> dict[str, Any]:
    """Those of every model, then of its language model's type, then of its own type."""
    kinds = ("every model", model.config.model_type, model.module.config.model_type)
    found = [_read("models.yaml").get(kind, {}) for kind in kinds]
    dense = {pattern: why for each in found for pattern, why in each.get("dense", {}).items()}
    return {key: value for each in found for key, value in each.items()} | {"dense": dense}


def loader_results() -> dict[str, Any]:
    return _read("loaders.yaml")


def table_results() -> dict[str, Any]:
    return _read("tables.yaml")
