"""One GGUF file from a job's shards, a tensor at a time."""

import re
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quantkit import extras
from quantkit.formats.gguf.architecture import Architecture, describe
from quantkit.formats.gguf.vocabulary import vocabulary
from quantkit.model.gguf_tensors import for_file
from quantkit.model.shards import Derived, Entry
from quantkit.model.stream import StreamedModel

_NEAREST_MIX = {"q4_k": "q4_k_s", "q5_k": "q5_k_s"}  # a file cannot say that it has only the one type


@dataclass(frozen=True)
class GgufFile:
    title: str
    scheme: str
    architecture: Architecture
    vocabulary: dict[str, Any]

    @staticmethod
    def of(model: StreamedModel, scheme: str) -> "GgufFile":
        """Refuses what llama.cpp would not run as transformers does."""
        extras.require("gguf", "--format gguf")
        title, architecture = model.checkpoint.name.rpartition("/")[2], describe(model)
        return GgufFile(
            title, scheme, architecture, vocabulary(model.checkpoint, model.vocabulary, model.trust_remote_code)
        )

    @property
    def name(self) -> str:
        return f"{self.title}-{self.scheme.upper()}.gguf"

    def write(self, folder: Path, tensors: dict[str, Entry]) -> None:
        import gguf

        dialect = self.architecture.dialect
        stored = for_file(tensors, dialect)
        for name, tensor in self.architecture.tensors.items():
            stored[name] = "f32", Derived(tuple(tensor.shape), tensor.dtype, (), tensor.clone)
        order = sorted(stored, key=lambda name: (int(re.findall(r"\d+|$", name)[0] or -1), name))
        keys = {
            "general.type": "model",
            "general.name": self.title,
            "general.file_type": int(
                gguf.LlamaFileType[f"MOSTLY_{_NEAREST_MIX.get(self.scheme, self.scheme).upper()}"]
            ),
            "general.quantization_version": gguf.GGML_QUANT_VERSION,
            **{f"{dialect.architecture}.{key}": value for key, value in self.architecture.settings.items()},
            **self.vocabulary,
        }
        with closing(gguf.GGUFWriter(folder / self.name, dialect.architecture)) as writer:
            for key, value in keys.items():
                field = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, field)
            for name in order:
                kind, entry = stored[name]
                in_bytes = *entry.shape[:-1], entry.shape[-1] * entry.dtype.itemsize
                writer.add_tensor_info(
                    name, in_bytes, np.dtype("u1"), entry.nbytes, gguf.GGMLQuantizationType[kind.upper()]
                )
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for name in order:
                writer.write_tensor_data(stored[name][1].read().view(torch.uint8).numpy())
