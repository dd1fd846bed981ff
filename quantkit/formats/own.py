"""quantkit's own config, for tables that the format of the layers cannot declare.

It goes around that format's config, under a method that no other loader knows, so that none can overlook a table. The
tables have the tensors and the config groups of compressed-tensors.
"""

from collections.abc import Iterator, Mapping

from quantkit.formats.codec import Codec
from quantkit.formats.compressed_tensors import CompressedTensors, group_of
from quantkit.formats.declaration import Declaration
from quantkit.formats.format import Config, Format
from quantkit.model.shards import Entry

METHOD = "quantkit"


def with_tables(format: Format, declared: Config, declaration: Declaration) -> Config:
    """A config of the layers, whichever tool wrote it, that declares the tables too."""
    declared = format.with_tables(declared, declaration) if declaration.tables else declared
    groups = {table.key: group_of(table.codec, [table.key]) for table in declaration.tables if not table.native}
    return {"quant_method": METHOD, "layers": declared, "tables": groups} if groups else declared


def side_files(format: Format, declared: Config, declaration: Declaration) -> dict[str, Config]:
    """A loader that found the format's own would not look further."""
    return {} if declared.get("quant_method") == METHOD else format.side_files(declared, declaration)


def unwrapped(declared: Config) -> tuple[Config, Config]:
    """The config of the layers, and that of each table which it does not declare."""
    return (declared["layers"], declared["tables"]) if declared.get("quant_method") == METHOD else (declared, {})


def read_tables(groups: Config, tensors: Mapping[str, Entry]) -> Iterator[tuple[str, Codec]]:
    theirs = {name: entry for name, entry in tensors.items() if name.rpartition(".")[0] in groups}
    return CompressedTensors().read({"config_groups": groups}, theirs)
