import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pyarrow.parquet
import pytest
import tiny

from quantkit import QuantkitError
from quantkit.data import sampling
from quantkit.data.encoder import Encoder
from quantkit.recipe import DataOptions

TEXTS = ['Plain, with "quotes"; and more', "Zwei Zeilen:\nüber\u2028all", "第三行"]
CHAT = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "forecast"}}]},
]


@pytest.fixture
def draw(llama):
    def rows(dataset, folder=llama, seed=0, **options):
        encoder = Encoder(folder, tiny.VOCABULARY, trust_remote_code=False)
        sample = sampling.draw(DataOptions(dataset=dataset, **options), encoder, 256, 1024, 128, seed)
        return [row.tolist() for row in sample.rows]

    return rows


@pytest.fixture
def decode(llama):
    return Encoder(llama, tiny.VOCABULARY, False).tokenizer.decode


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(header, rows, delimiter=","):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := io.BytesIO())
    return file.getvalue()


def write(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


ROWS = [{"text": text} for text in TEXTS]
FILES = {
    "clean.jsonl": jsonl(ROWS),
    "windows.JSONL": "\ufeff" + jsonl(ROWS).replace("\n", "\r\n"),
    "gaps.jsonl": "\n" + jsonl([ROWS[0], None, {"text": None}, {"text": " "}, *ROWS[1:]]) + "\n\n",
    "small.jsonl.gz": gzip.compress(jsonl(ROWS).encode()),
    "list.json": json.dumps(ROWS, indent=1),
    "strings.json": json.dumps(TEXTS),
    "lines.json": jsonl(ROWS),
    "one.csv": table(["text"], zip(TEXTS)),
    "excel.csv": "\ufeff" + table(["ID", " Text"], [*enumerate(TEXTS), ["", ""]], ";"),
    "tabs.tsv.xz": lzma.compress(table(["id", "text"], enumerate(TEXTS), "\t").encode()),
    "rows.parquet": parquet(ROWS),
    "LOUD.CSV.BZ2": bz2.compress(table(["text"], zip(TEXTS)).encode()),
    "pile.jsonl.zst": pyarrow.compress(jsonl(ROWS).encode(), "zstd", asbytes=True),
    "notepad.jsonl.txt": jsonl(ROWS),
    "pandas.jsonl": jsonl([{"text": float("nan")}, *ROWS]),
    "hinted.csv": "sep=;\r\n" + table(["id", "text"], enumerate(TEXTS), ";"),
    "pipes.csv": table(["id", "text"], enumerate(TEXTS), "|"),
    "typed.csv": "id, text\n" + "".join(f'0, "{text.replace('"', '""')}"\n' for text in TEXTS),
    "merged.parquet": parquet([{"text": TEXTS[0], "Text": None}, *({"text": None, "Text": t} for t in TEXTS[1:])]),
}


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_same_rows(draw, decode, tmp_path, name):
    path = write(tmp_path, name, FILES[name])
    assert [decode(row) for row in draw(path, seed=None)] == [f"<s>{text}" for text in TEXTS]
    assert draw(path) == draw(write(tmp_path, "reference.jsonl", jsonl(ROWS)))


def test_a_data_set_is_streamed_with_its_config_and_split(draw, decode, tmp_path):
    write(tmp_path, "a.jsonl", jsonl([{"body": "first"}]))
    write(tmp_path, "b.jsonl", jsonl([{"body": "second"}]))
    configs = [{"config_name": name, "data_files": [{"split": "valid", "path": f"{name}.jsonl"}]} for name in "ab"]
    write(tmp_path, "README.md", f"---\nconfigs: {json.dumps(configs)}\n---\n")
    assert [decode(row) for row in draw(tmp_path, dataset_config="b", split="valid", column="body")] == ["<s>second"]
    with pytest.raises(QuantkitError, match="valid"):
        draw(tmp_path, dataset_config="b")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("chat.jsonl", jsonl([{"messages": CHAT}])),
        ("chat.csv", table(["messages"], [[json.dumps(CHAT)]])),
        ("chat.parquet", parquet([{"messages": CHAT}])),
        ("typed.jsonl", jsonl([{"Messages": [{"Role": "User ", "Content": "Weather?"}, CHAT[1]]}])),
    ],
)
def test_chat_goes_through_the_template_with_one_bos(draw, decode, tmp_path, name, content):
    assert decode(draw(write(tmp_path, name, content))[0]) == "<s><user>Weather?</s><assistant>forecast</s>"


def test_a_table_gives_what_the_same_records_give(draw, tmp_path):
    for column, header, record in [
        (None, ["id", "text"], {"id": 1, "text": "    indented"}),
        (None, ["Input IDs", "Attention Mask"], {"input_ids": [7, 8, 0], "attention_mask": [1, 1, 0]}),
        ("dialogue", ["dialogue"], {"dialogue": CHAT}),
    ]:
        cells = [value if isinstance(value, str) else json.dumps(value) for value in record.values()]
        expected = draw(write(tmp_path, "a.jsonl", jsonl([record])), column=column)
        assert draw(write(tmp_path, "a.csv", table(header, [cells])), column=column) == expected


def test_a_role_that_the_template_passes_over_is_named(draw, decode, tmp_path):
    template = "{% for m in messages if m.role in ('user', 'critic') %}{{ m.content }}{% endfor %}"
    tiny.save_tokenizer(tmp_path, template=template)
    chats = [{"messages": [CHAT[0], {"role": role, "content": "Rain."}]} for role in ("critic", "gpt")]
    assert decode(draw(write(tmp_path, "a.jsonl", jsonl(chats[:1])), tmp_path)[0]) == "<s>Weather?Rain."
    with pytest.raises(QuantkitError, match="line 2: the model's chat template leaves out the role 'gpt'"):
        draw(write(tmp_path, "b.jsonl", jsonl(chats)), tmp_path)


def test_a_model_without_bos_or_template(draw, decode, tmp_path):
    tiny.save_tokenizer(tmp_path, bos=False, template=None)
    assert decode(draw(write(tmp_path, "a.jsonl", jsonl(ROWS[:1])), tmp_path)[0]) == TEXTS[0]
    with pytest.raises(QuantkitError, match="line 1: the model has no chat template"):
        draw(write(tmp_path, "b.jsonl", jsonl([{"messages": CHAT}])), tmp_path)
    assert len(draw(None, tmp_path, samples=200)) == 200  # the built-in conversations do without


def test_a_text_file_is_cut_into_consecutive_windows(draw, decode, tmp_path):
    text = "".join(f"line {number}\n" for number in range(2000))
    rows = draw(write(tmp_path, "a.txt", text.replace("\n", "\r\n")), seed=None, samples=3, seq_len=21)
    assert [decode(row) for row in rows] == [f"<s>{text[start : start + 20]}" for start in (0, 20, 40)]
    assert draw(tmp_path / "a.txt", seed=1) == draw(tmp_path / "a.txt", seed=1) != draw(tmp_path / "a.txt", seed=2)


def test_long_and_short_rows_are_all_used(draw, tmp_path):
    path = write(tmp_path, "a.jsonl", jsonl([{"text": letter * 100} for letter in "abc"]))
    assert [len(row) for row in draw(path, seq_len=200)] == [101] * 3
    first, more = draw(path, seq_len=16, samples=3), draw(path, seq_len=16, samples=7)
    assert len({row[-1] for row in first}) == 3 and more[:3] == first and len(more) == 7


def test_token_ids_are_used_as_they_are_and_need_no_tokenizer(draw, tmp_path):
    rows = [{"input_ids": [5, tiny.EOS, 6] * 60}, {"input_ids": [7, 8, 0, 0], "attention_mask": [1, 1, 0, 0]}]
    assert draw(write(tmp_path, "a.jsonl", jsonl(rows)), tmp_path, seed=None) == [rows[0]["input_ids"], [7, 8]]
    with pytest.raises(QuantkitError, match="no tokenizer"):
        draw(None, tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"body": "x", "id": 1}\n', "columns are 'body', 'id'"),
        ("a.jsonl", '{"text": "x"}\n\n{"text": \n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "x"}\n{"text": 3}\n', "line 2: 'text' must be"),
        ("a.jsonl", '{"input_ids": [1, 512]}\n', "line 1: the token id 512"),
        ("a.jsonl", '{"input_ids": [1, 2.5]}\n', "line 1: 'input_ids' must be"),
        ("a.jsonl", '{"messages": [{"from": "human"}]}\n', "line 1: 'messages' must be"),
        ("a.jsonl", '{"text": "\\ud800"}\n', "line 1: the text is not valid Unicode"),
        ("a.jsonl", '{"text": ""}\n', "no usable rows"),
        ("a.json", '[\n{"text": "x"},\n]', "line [23]: not valid JSON"),
        ("a.csv", "text\none, two\n", "line 2: 2 cells under a header of 1"),
        ("a.csv", 'text\n"never closed\nmore\n', "not valid CSV"),
        ("a.txt", " \n", "no usable rows"),
        ("a.txt", "text".encode("utf-16"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(b"text " * 99, mtime=0)[:-9], "cannot be read"),
        ("a.parquet", b"PAR1", "not a readable Parquet"),
        ("a.xlsx", b"PK", "does not read .xlsx"),
        ("a.jsonl.zip", b"PK", "is an archive. Unpack it"),
        ("a.parquet.gz", gzip.compress(parquet(ROWS), mtime=0), "is an archive. Unpack it"),
        ("a.gz", gzip.compress(jsonl(ROWS).encode(), mtime=0), "does not say what it holds"),
        ("a.jsonl.zst", FILES["pile.jsonl.zst"][:-9], "cannot be read"),
        ("a.jsonl.zst", jsonl(ROWS), "cannot be read"),
        ("a.jsonl", jsonl(ROWS).encode("utf-16"), "not UTF-8"),
        ("a.csv", "text\ncafé\n".encode("cp1252"), "not UTF-8"),
        ("a.jsonl", json.dumps(ROWS, indent=1), "End its name in .json"),
        ("a.json", '[\n{"text": "x"}\n]\n]', "line 4: not valid JSON"),
        ("a.jsonl", '{"input_ids": [5, 6], "attention_mask": ["1", "0"]}\n', "one number for each token"),
        ("a.csv", "text,text\none,two\n", "two columns named 'text'"),
        ("a.csv", "text,Text\none,two\n", "line 2 has two columns named text"),
        ("a.csv", "\nsep=,\nid,text\nthe rest of a cell\n", "line 4 has no column named"),
        ("a.csv", "My data,\nid,text\n1,x\n", "columns are 'My data'.*must start with its header"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_bad_data_is_named(draw, tmp_path, name, content, message):
    with pytest.raises(QuantkitError, match=message):
        draw(write(tmp_path, name, content), samples=1)


def test_the_built_in_corpus_is_varied_small_and_apart_from_the_evaluation_text():
    corpus, held_out = (
        lzma.decompress(p.read_bytes()).splitlines() for p in (sampling.CORPUS, sampling.EVALUATION_TEXT)
    )
    assert {json.loads(row)["kind"] for row in corpus} == {"prose", "code", "mathematics", "chat", "tools", "languages"}
    assert sampling.CORPUS.stat().st_size < 1e6 and sum(map(len, corpus)) > 1.4e6
    assert held_out and not set(corpus) & set(held_out)


def test_the_default_amount_follows_the_widths():
    assert [sampling.default_amount(width) for width in (256, 1536, 14336, 53248)] == [
        (32768, 512), (65536, 512), (262144, 2048), (262144, 2048),
    ]  # fmt: skip
