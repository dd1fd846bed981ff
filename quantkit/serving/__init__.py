"""`quantkit.serve`: OpenAI's chat and completions API, for trying a model."""

from pathlib import Path

from pydantic import Field

from quantkit import extras
from quantkit.progress import Progress
from quantkit.recipe import Settings, validate
from quantkit.serving.access import Access

MAX_LENGTH = 4096


class _Options(Settings):
    port: int = Field(ge=0, le=65535)
    name: str | None = Field(None, min_length=1)
    max_length: int = Field(MAX_LENGTH, ge=2)


def serve(
    model: str | Path,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    name: str | None = None,
    max_length: int | None = None,
    adapter: str | Path | None = None,
    device: str | None = None,
    dtype: str | None = None,
    compile: bool = False,
    trust_remote_code: bool = False,
    progress: Progress | None = None,
) -> None:
    """Serve until interrupted. `progress.planned` gets the `url`, and a function to `stop` the server."""
    extras.require("serve", "serve")
    options, access = validate(_Options, {"port": port, "name": name, "max_length": max_length}), Access(host, api_key)
    with access.listen(options.port) as listener:
        # Not sooner, so that a refusal does not wait for transformers.
        from quantkit.generation.generator import Generator
        from quantkit.serving.app import Server

        generator = Generator(model, trust_remote_code, options.max_length)
        generator.load(device, dtype, compile, adapter)
        server = Server(generator, [options.name] if options.name else [generator.name, str(model)], access)
        address, port = listener.getsockname()[:2]
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}/v1"
        summary = {"model": server.names[0], "url": url, "key": bool(api_key), "chat": generator.chats}
        (progress or Progress()).planned(summary | {"max_length": generator.max_length, "stop": server.stop})
        server.run([listener])
