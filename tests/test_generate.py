import json

import pytest
import tiny
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import AutoModelForCausalLM, GenerationConfig, PreTrainedTokenizerFast

import quantkit
from quantkit.generation.choice import Chooser, Sampling
from quantkit.generation.generator import Generator
from quantkit.generation.text import TextStream

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
CHAT = tiny.TEMPLATE + "{% if add_generation_prompt %}<assistant>{% endif %}"


@pytest.fixture
def talker(tmp_path):
    """Every token has a text."""
    folder = tiny.save(tmp_path / "talker", "llama", torch.float32, vocab_size=259)
    tiny.save_tokenizer(folder, template=CHAT)
    return folder


@pytest.fixture
def tokenizer(tmp_path):
    return tiny.save_tokenizer(tmp_path / "tokenizer")


def their_tokens(folder, ids, count):
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0, len(ids) :].tolist()


def configure(folder, **settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))


def test_the_answer_is_that_of_transformers(talker, tokenizer):
    configure(talker, repetition_penalty=1.5, max_new_tokens=20)
    ids, pieces = tokenizer("<system>Be brief</s><user>Hi</s><assistant>")["input_ids"], []
    result = quantkit.generate(talker, "Hi", system="Be brief", on_text=pieces.append, dtype="float32")
    assert result["text"] == "".join(pieces) == tokenizer.decode(their_tokens(talker, ids, 20), True)
    assert len(pieces) > 1 and result["tokens_per_second"] > 0
    assert (result["prompt_tokens"], result["completion_tokens"], result["finish_reason"]) == (len(ids), 20, "length")


def test_any_of_the_end_tokens_ends_the_answer(talker, tokenizer):
    tokens = their_tokens(talker, tokenizer("Hi")["input_ids"], 4)
    configure(talker, eos_token_id=[0, tokens[-1]])
    result, end = quantkit.generate(talker, "Hi", raw=True, dtype="float32"), tokens.index(tokens[-1])
    assert (result["completion_tokens"], result["finish_reason"]) == (end + 1, "stop")
    assert result["text"] == tokenizer.decode(tokens[:end], True)


@pytest.mark.parametrize(("adds", "template", "in_chat"), [(True, CHAT, 1), (False, CHAT, 1), (False, "x", 0)])
def test_there_is_one_bos_or_none(talker, adds, template, in_chat):
    tiny.save_tokenizer(talker, adds, template)
    generator = Generator(talker, False)
    counts = [
        generator.prepare(prompt, Sampling(), 1).ids.count(tiny.BOS)
        for prompt in ([{"role": "user", "content": "Hi"}], "Hi", "<s>Hi")
    ]
    assert counts == [in_chat, adds, 1]


def test_a_base_model_continues_the_text_up_to_its_last_position(talker):
    (talker / "chat_template.jinja").unlink()
    result = quantkit.generate(talker, "a" * 250)
    assert (result["chat"], result["prompt_tokens"], result["completion_tokens"]) == (False, 251, 5)


def test_mistakes_are_refused_before_the_weights_load(talker, monkeypatch):
    monkeypatch.setattr(Generator, "load", lambda *_: pytest.fail("the weights were loaded"))
    tiny.save_tokenizer(talker, bos=False)
    (talker / "chat_template.jinja").unlink()
    mistakes = {
        "no chat template": {"prompt": "Hi", "system": "Be brief"},
        "limit of 256": {"prompt": "Hi", "max_tokens": 255},
        "is empty": {"prompt": ""},
        "not valid Unicode": {"prompt": "\udcff"},
        "outside the model's vocabulary": {"prompt": [259]},
        "temperature cannot be -1": {"prompt": "Hi", "temperature": -1},
        "Did you mean 'top_p'": {"prompt": "Hi", "topp": 1},
    }
    for message, arguments in mistakes.items():
        with pytest.raises(quantkit.QuantkitError, match=message):
            quantkit.generate(talker, **arguments)


def test_logits_that_overflow_are_an_error(talker):
    tiny.edit_tensors(talker, lambda tensors: tensors["model.norm.weight"].fill_(60000))
    with pytest.raises(quantkit.QuantkitError, match="not finite"):
        quantkit.generate(talker, "Hi", dtype="float16", temperature=1)


def shares(config, ids=(0,), **settings):
    """How often each of four tokens is chosen."""
    choose = Chooser(Sampling(**{"seed": 0} | settings), GenerationConfig(**config), 1, DEVICE)
    ids, logits = torch.tensor([ids], device=DEVICE), torch.tensor([[0.5, 0.3, 0.15, 0.05]], device=DEVICE).log()
    return (torch.cat([choose(ids, logits) for _ in range(1000)]).bincount(minlength=4) / 1000).tolist()


@pytest.mark.parametrize(
    ("config", "settings", "expected"),
    [
        ({}, {}, [1, 0, 0, 0]),
        ({}, {"temperature": 1}, [0.5, 0.3, 0.15, 0.05]),
        ({}, {"top_p": 0.7}, [0.625, 0.375, 0, 0]),
        ({}, {"temperature": 1e-40}, [1, 0, 0, 0]),
        ({"do_sample": True, "temperature": 0.5, "top_k": 2}, {}, [0.735, 0.265, 0, 0]),
        ({"do_sample": True, "temperature": 0.5, "top_k": 2}, {"temperature": 1, "top_k": -1}, [0.5, 0.3, 0.15, 0.05]),
        ({"do_sample": True}, {"temperature": 0}, [1, 0, 0, 0]),
        ({"suppress_tokens": [0]}, {}, [0, 1, 0, 0]),
        ({}, {"presence_penalty": 2}, [1, 0, 0, 0]),  # token 0 is in the prompt only
        ({}, {"presence_penalty": 0.4, "ids": (0, 0, 0)}, [1, 0, 0, 0]),
        ({}, {"frequency_penalty": 0.4, "ids": (0, 0, 0)}, [0, 1, 0, 0]),
    ],
)
def test_settings_go_before_the_generation_config(config, settings, expected):
    assert shares(config, **settings) == pytest.approx(expected, abs=0.05)


def streamed(tokenizer, tokens, stops=(), context=()):
    stream, pieces = TextStream(tokenizer, list(context), list(stops)), []
    for token in tokens:
        if not stream.stopped:
            pieces.append(stream.add(token))
    return list(filter(None, [*pieces, stream.finish()])), stream.stopped


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("é漢🙂", [], (["é", "漢", "🙂"], False)),
        ("aEND!", ["END"], (["a"], True)),
        ("EEND", ["END"], (["E"], True)),
        ("ENxEN", ["END"], (["ENx", "EN"], False)),
        ("a漢字b", ["b", "漢字"], (["a"], True)),
    ],
)
def test_pieces_are_whole_characters_and_no_part_of_a_stop(tokenizer, text, stops, expected):
    assert streamed(tokenizer, tokenizer(text, add_special_tokens=False)["input_ids"], stops) == expected


def test_a_continuation_keeps_its_first_space():
    core = Tokenizer(models.WordLevel({"▁one": 0, "▁two": 1, "<s>": 2}, "<s>"))
    core.decoder = decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")
    assert streamed(tokenizer, [1, 2, 0], context=[0])[0] == [" two", " one"]
    assert streamed(tokenizer, [1, 0])[0] == ["two", " one"]
