"""A checkpoint under evaluation, and what is known of it so far."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from quantkit.data.encoder import Encoder
from quantkit.errors import QuantkitError
from quantkit.formats.contents import read_contents, sizes
from quantkit.formats.lora import open_adapter
from quantkit.model.checkpoint import Checkpoint
from quantkit.model.rehearsal import rehearsal
from quantkit.model.stream import StreamedModel
from quantkit.runtime.adapter import attach
from quantkit.simulation import simulate


class Subject:
    def __init__(
        self,
        name: str,
        checkpoint: Checkpoint,
        adapter: str | Path | None,
        device: torch.device,
        trust_remote_code: bool,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self.dtype = dtype
        self.name, self.folder, self.device, self.trust_remote_code = name, checkpoint.folder, device, trust_remote_code
        with self.blamed():
            self._contents = contents = read_contents(checkpoint, trust_remote_code)
            self.adapter, self._adapter = adapter, open_adapter(adapter, contents.dense())
        rounds = {"activations": any(grid.inputs for grid in contents.grids.values()), "cache": contents.cache}
        simulated = [kind for kind, declared in rounds.items() if declared]
        measured = sizes(checkpoint, contents, self._adapter.nbytes if self._adapter else 0)
        self.result: dict[str, Any] = {"model": name, **measured, "simulated": simulated}
        self.result["adapter"] = self._adapter and self._adapter.name
        self._loaded = False

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Errors say which checkpoint they are about."""
        try:
            yield
        except QuantkitError as error:
            if not str(error).startswith(f"{self.name} "):
                error.args = (f"{self.name}: {error}",)
            raise

    @cached_property
    def model(self) -> StreamedModel:
        """It holds no weights until `load`."""
        with self.blamed():
            return StreamedModel(self._contents.dense(self.dtype), self.device, self.dtype, self.trust_remote_code)

    def encoder(self) -> Encoder:
        return Encoder(self.folder, self.model.vocabulary, self.trust_remote_code)

    def load(self) -> None:
        """Check the model, and read the weights that surround its layers."""
        if not self._loaded:
            with self.blamed():
                with rehearsal(self.model, head=True):
                    pass
                simulate(self.model, self._contents)
                attach(self.model, self._adapter)
            self._loaded = True

    def unload(self) -> None:
        if self._loaded:
            del self.model
            self._loaded = False
            gc.collect()  # a model's hooks refer back to it


def distinct_names(checkpoints: list[Checkpoint]) -> list[str]:
    """Folders of one name get as many of their parents as tell them apart."""
    names = []
    for each in checkpoints:
        parts = each.folder.parts
        namesakes = [other.folder.parts for other in checkpoints if other.name == each.name]
        depth = 1
        while any(other != parts and other[-depth:] == parts[-depth:] for other in namesakes):
            depth += 1
        names.append(str(Path(*parts[-depth:])) if len(set(namesakes)) > 1 else each.name)
    return names
