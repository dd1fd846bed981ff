"""Options that several commands share."""

from typing import Annotated

from typer import Argument, Option

_DATA = "Data"
FORMATS = "compressed-tensors, gptq, gptq-v2, awq, fp8, mxfp4, modelopt, qqq"
ENGINE = "transformers, vllm, sglang, exllamav3 or llama.cpp: stop unless it loads the result."

Model = Annotated[str, Argument(help="A model's folder or hub id.", metavar="MODEL", show_default=False)]
Dataset = Annotated[
    str | None,
    Option(
        help="A text, JSONL, JSON, CSV or Parquet file, or a hub id. Default: built-in text.", rich_help_panel=_DATA
    ),
]
DatasetConfig = Annotated[str | None, Option(help="The config of a hub data set.", rich_help_panel=_DATA)]
Split = Annotated[str | None, Option(help="The split of a hub data set.", rich_help_panel=_DATA)]
Column = Annotated[
    str | None, Option(help="The column to read. Default: input_ids, messages or text.", rich_help_panel=_DATA)
]
Samples = Annotated[int | None, Option(help="The number of rows.", rich_help_panel=_DATA)]
SeqLen = Annotated[int | None, Option(help="The most tokens in a row.", rich_help_panel=_DATA)]
Seed = Annotated[int | None, Option(help="Picks the rows. Default: 0.", rich_help_panel=_DATA)]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: a GPU if there is one.")]
Adapter = Annotated[
    str | None, Option(help="A LoRA adapter's folder or hub id, or none. Default: the model's own, if it has one.")
]
Dtype = Annotated[str | None, Option(help="bfloat16, float16 or float32. Default: the model's own.")]
Compile = Annotated[bool, Option("--compile", help="Use torch.compile: a slower start, and faster tokens on a GPU.")]
MaxMemory = Annotated[float | None, Option(help="GiB of device memory to plan batches for. Default: what is free.")]
MaxKl = Annotated[float | None, Option(help="Publish no result with a higher KL. Default: what its bits explain.")]
Force = Annotated[bool, Option("--force", help="Replace an earlier result, or another job's unfinished work.")]
Sync = Annotated[bool, Option(help="Wait until the disk has the result, so that a power cut cannot damage it.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run the model's own Python code.")]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
