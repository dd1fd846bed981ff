"""The config of the formats whose only other reader is GPTQModel."""

import re

from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config
from quantkit.formats.gptq import grid_keys

# It gives the right logits for these. For some others it has its own names for Linears, leaves them unfilled and warns.
CHECKED = (
    "apertus", "bloom", "cohere", "cohere2", "dots1", "exaone4", "falcon", "gemma", "gemma2", "gemma3_text", "granite",
    "llama", "ministral3", "mistral", "olmo2", "olmo3", "olmoe", "opt", "phi", "qwen2", "qwen2_moe", "qwen3",
    "qwen3_5_text", "qwen3_moe", "qwen3_next", "seed_oss", "smollm3", "solar_open", "stablelm", "starcoder2",
)  # fmt: skip
STOP = "gptqmodel-might-load-this-model-wrongly"


def is_checked(declaration: Declaration, kinds: tuple[str, ...] = CHECKED) -> bool:
    """Whether the model is of one of these types, and has on disk the names that it has in memory."""
    model = declaration.model
    return model.module.config.model_type in kinds and all(name == key for name, key in model.names.stored.items())


def config(method: str, declaration: Declaration) -> Config:
    (grid,) = declaration.targets
    in_layers = (name for name in declaration.skipped if re.search(r"\.\d+\.", name))
    return {
        "quant_method": method,
        "checkpoint_format": method if is_checked(declaration) else STOP,
        **grid_keys(grid),
        "lm_head": False,
        "dynamic": {f"-:{re.escape(name)}$": {} for name in in_layers},
    }
