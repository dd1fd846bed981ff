"""What is said of one engine."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Verdict:
    loads: bool | None  # None: its loader has not been tried with this architecture
    reason: str | None = None  # why not, or why not on more GPUs
    tensor_parallel: list[int] = field(default_factory=list)
    silent: bool = False  # it would load the result wrongly, without an error
    for_tables: bool = False  # it might do so because of a quantized table or head
