"""Containers for quantized weights. Each gives a codec for a grid, writes its config, and reads other tools'."""

from collections import Counter

from quantkit.errors import QuantkitError
from quantkit.formats.bitsandbytes import BitsAndBytes
from quantkit.formats.compressed_tensors import CompressedTensors
from quantkit.formats.declaration import Declaration
from quantkit.formats.exl3 import Exl3
from quantkit.formats.format import Format
from quantkit.formats.fp8 import Fp8
from quantkit.formats.gguf import Gguf
from quantkit.formats.gptq import Awq, Gptq
from quantkit.formats.modelopt import ModelOpt
from quantkit.formats.mxfp4 import Mxfp4
from quantkit.formats.paroquant import ParoQuant
from quantkit.formats.qqq import Qqq


def every_format(engine: str | None = None) -> dict[str, Format]:
    formats = CompressedTensors(), Gptq(1), Gptq(2), Awq(), Fp8(engine), Mxfp4(), ModelOpt(), Exl3()
    return {each.name: each for each in (*formats, Gguf(), BitsAndBytes(), Qqq(), ParoQuant())}


def coded_bytes(format: Format, declaration: Declaration) -> int:
    """Of all that a format stores in place of the quantized weights."""
    kinds = Counter((declaration.grids[key], shape) for key, shape in declaration.shapes.items())
    layouts = ((format.codec(grid).layout(shape), count) for (grid, shape), count in kinds.items())
    return sum(count * entry.nbytes for layout, count in layouts for entry in layout.values())


def require_room(format: Format, declaration: Declaration, *also: str) -> None:
    """Refuse a format that cannot hold the model, naming those that can and those in `also`."""
    if reason := format.objection(declaration):
        able = [name for name, other in every_format().items() if not other.objection(declaration)] + [*also]
        advice = f" Use --format {' or '.join(able)}." * bool(able)
        raise QuantkitError(f"The format {format.name} cannot hold {reason}.{advice}")
