import csv
import io
import json
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import Field

from fvtrain import UsageError
from fvtrain_plugins.api import family_of
from fvtrain_plugins.data.prompt_files import PromptFile, read_prompts
from fvtrain_plugins.data.prompts import Prompts
from fvtrain_plugins.data.tables import read_rows
from helpers import build, train
from made_data import SMALL_STEP
from shallow import one_block

LETTERS = st.characters(codec="utf-8", exclude_characters="\0\r\n\x1a\ufeff\xa0") | st.sampled_from(
    ',;"\t]}\u2028\x0c\x85'
)
LINE = st.text(LETTERS, min_size=1, max_size=12).map(lambda text: f"a{text}z")
PROMPTS = st.lists(LINE, min_size=1, max_size=4)
ENCODINGS = st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32", "utf-16-le", "utf-16-be"])
ENDS = st.sampled_from(["\n", "\r\n", "\r"])
in_one_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def read(name, content, encoding="utf-8"):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
    return read_prompts(Path(name))


@in_one_folder
@given(PROMPTS, ENCODINGS, ENDS)
def test_text(prompts, encoding, end):
    assert read("p.txt", (end + " " + end).join(prompts * 2), encoding) == prompts * 2


@in_one_folder
@given(
    PROMPTS,
    ENCODINGS,
    ENDS,
    st.sampled_from(",;\t"),
    st.sampled_from(["prompt", "Caption", " PROMPT "]),
    st.booleans(),
)
def test_tables(prompts, encoding, end, delimiter, column, titled):
    prompts, text = [*prompts, "two\nlines"], io.StringIO()
    rows = [
        ["id", column],
        *([number, prompt] for number, prompt in enumerate(prompts)),
        ["", ""],
        [],
    ]
    csv.writer(text, delimiter=delimiter).writerows([["My prompts, 2nd try"], []] * titled + rows)
    assert read("p.csv", text.getvalue().replace("\r\n", end), encoding) == prompts


@in_one_folder
@given(PROMPTS, ENCODINGS, st.booleans())
def test_json(prompts, encoding, ascii_only):
    rows = [json.dumps({"Caption": prompt}, ensure_ascii=ascii_only) for prompt in prompts]
    assert read("p.json", json.dumps(prompts, ensure_ascii=ascii_only), encoding) == prompts
    assert (
        read(
            "p.json", '{"data": [' + "".join(f"{row[:-1]},}},\n" for row in rows) + "],}", encoding
        )
        == prompts
    )
    assert read("p.jsonl", "\r\n\r\n".join(rows), encoding) == prompts


@pytest.mark.parametrize("comma", ["", ","])
@pytest.mark.parametrize(
    "value",
    ["NaN", "-Infinity", "9" * 30, "0.1", '"a\u2028,]"', r'"\ud83d\ude00"', '{"a": 1, "a": 2}'],
)
def test_a_trailing_comma_changes_no_value(value, comma):
    Path("p.json").write_text(f'[{{"prompt": {value}{comma}}}{comma}]', encoding="utf-8")
    [(_, row)] = read_rows(Path("p.json"), ("prompt",))
    assert repr(row["prompt"]) == repr(json.loads(value))


def test_parquet():
    pq.write_table(pa.table({"Prompt": ["a", None, "b"], "n": [1, 2, 3]}), "p.parquet")
    assert read_prompts(Path("p.parquet")) == ["a", "b"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("p.txt", " \n\n", "holds no prompts"),
        ("p.txt", "fine\ncafé".encode("cp1252"), "line 2: not UTF-8"),
        ("p.txt", b"\xef\xbb\xbfa\n\xe9", "line 2: not UTF-8"),
        ("p.txt", "上\nb\nc".encode("utf-16")[:-1], "line 3: not UTF-8 or UTF-16"),
        ("p.txt", "中 cat".encode("utf-16-le"), "no byte order mark"),
        ("p.txt", "a\n" + "x" * 100_001, "line 2: a prompt may have 100,000"),
        ("p.txt", "a\nb\n\x1a", "line 3 holds DOS's end-of-file mark"),
        ("p.txt", "\ufeffa\n\ufeffb", "line 2 holds a byte order mark"),
        ("p.csv", "prompt\na\nPrompt\nb", "line 3 is a second header"),
        ("p.csv", "```csv\nprompt\na\n```", "line 4 is .* a code fence"),
        ("p.csv", "text\na cat", "no column named prompt or caption"),
        ("p.csv", "prompt,id\na cat, a dog,1", "line 2: more cells"),
        ("p.csv", 'prompt\nfine\n"a cat\na dog', "line 3.*double quotes"),
        ("p.csv", "prompt,caption\na,b", "prompt and caption differ"),
        ("p.json", '[\n"a"\n"b"]', "line 3: invalid JSON"),
        ("p.json", '[{"prompt": "猫猫猫猫猫猫",},\n"a"\n"b",\n\n\n"c"]', "line 3: invalid JSON"),
        ("p.jsonl", '"a"\n\n{"prompt": "b",,}', "line 3: invalid JSON"),
        ("p.json", r'["C:\data",]', "line 1: invalid JSON: Invalid escape"),
        ("p.json", '["a",\n"b', "line 2: invalid JSON"),
        ("p.json", '["a",\n"cut \\ud83d",]', "line 2: invalid JSON: The surrogate pair"),
        ("p.json", r'["a cat \ud83d"]', "line 1: invalid JSON: The surrogate pair"),
        ("p.jsonl", '[\n{"prompt": "a"}\n]', r"line 1: invalid JSON.*\.json file holds one list"),
        ("p.json", '{"prompt": "a"}\n{"prompt": "b"}', r"line 2: .*\.jsonl file one row on each"),
        ("p.json", "[" * 100_000, "invalid JSON"),
        ("p.json", '{"a":' * 100_000, "invalid JSON"),
        ("p.json", f"[{'9' * 5000},]", "invalid JSON"),
        ("p.json", '[{"prompt": 3}]', "item 1: the prompt must be text"),
        ("p.jsonl", '{"prompt": "a"}\n{"text": "b"}', "line 2: no prompt or caption among text"),
        ("p.parquet", "not parquet", "not a readable Parquet"),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_what_is_unclear_is_named(name, content, expected):
    with pytest.raises(UsageError, match=expected):
        read(name, content)


@pytest.mark.slow
def test_memory_is_proportional_to_the_file():
    Path("p.txt").write_text(
        "".join(f"a cat that walks through the snow at night, take {n}\n" for n in range(50_000))
    )
    tracemalloc.start()
    count, peak = len(read_prompts(Path("p.txt"))), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == 50_000
    assert peak < 6 * Path("p.txt").stat().st_size


def test_pasted_spaces():
    assert read("a.txt", "a\xa0cat\nb") == ["a cat", "b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", "# mine\nprompts:\n  - a cat,\n    asleep\n  - 'b'\nseeds: [1, 2]\n"),
        ("a.yml", "- prompt: a cat, asleep\n  image: null\n- b\n"),
        ("a.toml", "prompts = ['a cat, asleep', 'b']"),
        ("a.csv", 'id,prompt\n1, "a cat, asleep" \n2,"b"  '),
        ("a.csv", "id,caption\n1,\"['a cat, asleep', 'b']\"\n"),
        ("a.jsonl", '{"prompts": ["a cat, asleep"]}\n{"caption": ["b"]}'),
        ("a.json", '[{"prompt_en": "a cat, asleep"}, {"prompt_en": "b"}]'),
    ],
)
def test_structure_is_not_taken_for_text(name, content):
    assert read(name, content) == ["a cat, asleep", "b"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.yaml", "lr: 1\ntags: [a, b]", "no list named prompts"),
        ("a.yaml", "a cat\na dog", "no list named prompts"),
        ("a.yaml", "- a cat\n- 'a dog", "cannot be parsed.*line 2"),
        ("a.rtf", "a cat", "not a list of prompts"),
        ("a.txt", "prompts:\n- a cat", "line 1 looks like a header"),
        ("a.txt", "image,prompt\na.png,a cat", "looks like a header"),
        ("a.txt", '{"prompt": "a cat"}', "looks like JSON"),
        ("a.md", "\n# Animals\na cat", "line 2 looks like a comment"),
        ("a.txt", "a cat --w 832 --h 480", "another program's options"),
        ("a.txt", "a cat@@cat.png", "a prompt with its image"),
    ],
)
def test_other_text_is_refused_unless_it_is_to_be_taken_verbatim(name, content, expected):
    with pytest.raises(UsageError, match=expected):
        read(name, content)
    assert PromptFile(Path(name), verbatim=True).prompts == content.strip().split("\n")


@pytest.mark.parametrize("prompt", ["[Scene 1] a cat", "#cat", "{red|blue} car", "a prompt reply"])
def test_a_prompt_may_begin_with_any_sign(prompt):
    assert read("a.txt", prompt) == read("a.csv", f"prompt\n{prompt}") == [prompt]


def test_a_story_is_refused_with_the_way_to_make_it():
    with pytest.raises(UsageError, match=r"line 1 has 2 prompts.*--switch"):
        read("a.jsonl", '{"prompts": ["a cat sits", "it leaves"]}')


@pytest.mark.slow
def test_a_run_on_the_lines_of_a_yaml_file_goes_on_with_them(monkeypatch):
    Path("a.yaml").write_text("prompts:\n- a red disc moving up\n")
    arguments = one_block("dmd"), "out", "plugins.prompts.path=a.yaml", "run.steps=2", SMALL_STEP

    class Earlier(Prompts.Options):
        verbatim: bool = Field(True, exclude=True)  # as it was before there was such a key

    with monkeypatch.context() as patch:
        patch.setattr(Prompts, "Options", Earlier)
        train(*arguments, stop_after=1)
    assert train(*arguments, resume=True).facts["samples"] == 2


def test_the_prompts_that_are_cut_are_counted(cli, capsys, monkeypatch):
    Path("a.txt").write_text("a red disc moving up\n" + "a red disc moving left\n" * 2)
    run = build(one_block("dmd"), "plugins.prompts.path=a.txt")
    codec = type(family_of(run).codec)
    monkeypatch.setattr(codec, "tokens_cut", lambda _, text: text.count("left"), raising=False)
    run.plugins["prompts"].instance.on_start(run)
    assert "2 of 3 prompts are cut" in capsys.readouterr().err
    sample = (
        "sample",
        one_block("dmd"),
        "--prompts",
        "a.txt",
        "--schedule",
        "F",
        "--output",
        "out",
    )
    assert "2 of 3 prompts are cut" in cli(*sample).err
