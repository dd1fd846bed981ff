"""The server, on a loopback port of its own, through the official client."""

import json
import queue
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
import tiny
import torch

import quantkit
from quantkit.generation.generator import Generator
from quantkit.progress import Progress
from quantkit.serving import worker

pytest.importorskip("fastapi")
pytest.importorskip("uvicorn")
openai = pytest.importorskip("openai")
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's, of completions

HI = [{"role": "user", "content": "Hi"}]
JSON = {"Content-Type": "application/json"}
PATIENCE = 60  # seconds until a test that hangs fails


@contextmanager
def serving(folder, **options):
    progress, announced = Progress(), queue.Queue()
    progress.planned = announced.put
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(quantkit.serve, folder, port=0, progress=progress, **options)
        running.add_done_callback(lambda _: announced.put(None))
        summary = announced.get() or running.result()
        try:
            key = options.get("api_key", "none")
            with openai.OpenAI(base_url=summary["url"], api_key=key, max_retries=0, timeout=PATIENCE) as client:
                client.stop_server = summary["stop"]
                yield client
        finally:
            summary["stop"]()
            running.result()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    source = tiny.save(root / "source", "llama", torch.float32, tokenizer=True, vocab_size=259)
    quantkit.quantize(source, root / "tiny", method="rtn")
    config = {"do_sample": True, "suppress_tokens": [tiny.EOS]}  # so that no answer ends by chance
    (root / "tiny/generation_config.json").write_text(json.dumps(config))
    return root / "tiny"


@pytest.fixture(scope="module")
def client(folder):
    with serving(folder, max_length=64) as client:
        yield client


def send(client, body, headers=JSON, path="/v1/completions"):
    """For what the official client would not send."""
    with closing(HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=PATIENCE)) as connection:
        connection.request("POST", path, body, headers)
        response = connection.getresponse()
        return response.status, json.load(response)


@pytest.fixture
def endless(monkeypatch):
    """Generations that go on until they are stopped. Gives a queue of their starts and ends."""
    events = queue.Queue()

    def run(self, job, emit):
        events.put(("start", job.sampling.seed))
        try:
            for _ in range(100 * PATIENCE):
                emit("x")
                threading.Event().wait(0.01)
        finally:
            events.put(("end", job.sampling.seed))

    monkeypatch.setattr(Generator, "run", run)
    return lambda: events.get(timeout=PATIENCE / 2)


def test_chat_whole_and_streamed_is_what_generate_gives(client, folder):
    assert client.base_url.host == "127.0.0.1"
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id] == ["tiny"]
    expected = quantkit.generate(folder, "Hi", max_tokens=20, seed=0)
    whole = client.chat.completions.create(model="tiny", messages=HI, max_completion_tokens=20, seed=0, n=1, user="me")
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected["text"], "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (10, 20, 30)

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    first, *middle, last, counts = client.chat.completions.create(
        model="tiny", messages=parts, max_tokens=20, seed=0, stream=True, stream_options={"include_usage": True}
    )
    assert first.choices[0].delta.role == "assistant" and last.choices[0].finish_reason == "length"
    assert len(middle) > 1 and "".join(chunk.choices[0].delta.content for chunk in middle) == expected["text"]
    assert (counts.choices, counts.usage, counts.object) == ([], whole.usage, "chat.completion.chunk")

    again = [*HI, whole.choices[0].message.model_dump() | {"content": "Yes"}, *HI]
    assert client.chat.completions.create(model="tiny", messages=again).usage.total_tokens == 64


def test_completions_with_seeds_and_stops(client):
    def complete(**options):
        return client.completions.create(**{"model": "tiny", "prompt": "Hi", "seed": 1} | options)

    assert complete().usage.completion_tokens == 16
    text = complete(max_tokens=40).choices[0].text
    assert text == "".join(chunk.choices[0].text for chunk in complete(max_tokens=40, stream=True, prompt=["Hi"]))
    assert text != complete(max_tokens=40, seed=2).choices[0].text
    assert complete(seed=None).choices[0].text != complete(seed=None).choices[0].text
    stopped = complete(max_tokens=40, stop=text[8:11]).choices[0]
    assert (stopped.text, stopped.finish_reason) == (text[: text.index(text[8:11])], "stop")
    assert complete(prompt=[5, 6, 7]).usage.prompt_tokens == 3
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: complete(max_tokens=40).choices[0].text, range(4))) == {text}


@pytest.mark.parametrize(
    ("options", "status", "code", "param"),
    [
        ({"n": 2}, 400, "unsupported_parameter", "n"),
        ({"logprobs": True}, 400, "unsupported_parameter", "logprobs"),
        ({"response_format": {"type": "json_object"}}, 400, "unsupported_parameter", "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, 400, "unsupported_parameter", "tools"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, 400, None, "messages.0.content"),
        ({"messages": []}, 400, None, "messages"),
        ({"messages": HI * 2049}, 400, None, "messages"),
        ({"temperature": "warm"}, 400, None, "temperature"),
        ({"max_tokens": 55, "stream": True}, 400, "context_length_exceeded", None),
        ({"messages": HI * 8}, 400, "context_length_exceeded", None),
        ({"model": "another"}, 404, "model_not_found", "model"),
    ],
)
def test_errors_have_openai_s_shape(client, options, status, code, param):
    with pytest.raises(openai.APIStatusError) as caught:
        client.chat.completions.create(**{"model": "tiny", "messages": HI} | options)
    error = caught.value
    assert (error.status_code, error.code, error.param, error.type) == (status, code, param, "invalid_request_error")


def test_bodies_that_are_malformed_or_too_large(client):
    for body in ("{", "[]", "[" * 5000, '{"prompt": ["a", "b"]}', '{"prompt": "\\ud800"}', '{"prompt": [259]}'):
        status, content = send(client, body)
        assert status == 400 and content["error"]["message"]
    assert send(client, '{"prompt": "a", "logprobs": 0}')[1]["error"]["param"] == "logprobs"
    assert send(client, "{}", path="/v1/embeddings")[1]["error"]["message"].startswith("Use GET")
    assert send(client, None, JSON | {"Content-Length": str(1 << 40)})[0] == 413
    assert send(client, iter([b" " * (1 << 19)] * 2 + [b"{}"]))[0] == 413
    assert send(client, iter([b" " * (1 << 19), b'{"prompt": "a"}']))[0] == 200


def test_without_a_key_web_pages_are_refused(client):
    body = '{"prompt": "a", "max_tokens": 1}'
    assert send(client, body, JSON | {"Host": "localhost:8000"})[0] == 200
    for headers in ({"Origin": "https://example.com"}, {"Origin": "null"}, {"Host": "127.0.0.1.example.com"}):
        assert send(client, body, JSON | headers)[0] == 403
    assert send(client, body, {"Content-Type": "text/plain"})[0] == 415


def test_a_key_guards_every_route_and_a_base_model_does_not_chat(own_llama):
    (own_llama / "chat_template.jinja").unlink()
    with serving(own_llama, api_key="secret", name="base") as client:
        assert client.completions.create(model="base", prompt="a", max_tokens=1).model == "base"
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(model="base", messages=HI)
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="secre").models.list()
        assert send(client, "{}")[0] == send(client, "{}", {"Authorization": "Bearer é"})[0] == 401


def test_what_is_refused_before_the_model_is_opened():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        mistakes = {
            "needs a key": {"host": "0.0.0.0"},
            "not empty": {"host": "0.0.0.0", "api_key": ""},
            "port cannot be": {"port": 70000},
            "Cannot listen": {"port": taken.getsockname()[1]},
        }
        for message, options in mistakes.items():
            with pytest.raises(quantkit.QuantkitError, match=message):
                quantkit.serve("absent/", **options)


def test_the_queue_is_bounded_and_leaving_stops_a_generation(client, endless, monkeypatch):
    monkeypatch.setattr(worker, "MOST_REQUESTS", 2)
    first, second = (client.completions.create(model="tiny", prompt="a", seed=seed, stream=True) for seed in (1, 2))
    with pytest.raises(openai.RateLimitError):
        client.completions.create(model="tiny", prompt="a")
    first.close()
    assert [endless(), endless(), endless()] == [("start", 1), ("end", 1), ("start", 2)]
    second.close()
    assert endless() == ("end", 2)
    with closing(HTTPConnection(urlsplit(str(client.base_url)).netloc)) as connection:  # not streamed
        connection.request("POST", "/v1/completions", '{"prompt": "a", "seed": 3}', JSON)
        assert endless() == ("start", 3)
    assert endless() == ("end", 3)


def test_stopping_the_server_ends_its_streams(folder, endless):
    with serving(folder) as client:
        streams = [client.completions.create(model="tiny", prompt="a", stream=True) for _ in range(2)]
        client.stop_server()
        for stream in streams:
            with pytest.raises(openai.APIError, match="shutting down"):
                list(stream)


def test_a_failed_generation_is_an_error_and_the_server_goes_on(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Generator, "run", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError, match="log says why"):
            client.completions.create(model="tiny", prompt="a")
    assert client.completions.create(model="tiny", prompt="a", max_tokens=2).usage.completion_tokens == 2
