"""A mirror's config, as people write it and get it wrong."""

import contextlib
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import hubquant
from hubquant.mirroring.config import MirrorConfig, ModelEntry, WatchEntry, keys_of, parse_duration
from hubquant.mirroring.wanted import load_copies
from support.paths import ROOT

TOP = 'namespace = "me"\n'
MODEL = '[[model]]\nsource = "org/model"\n'
WATCH = '[[watch]]\nauthor = "org"\n'
EXAMPLE = ROOT / "examples" / "mirror" / "mirror.toml"


def targets(content):
    """The hub is empty, so every model fails, and its row names the repo that it would have had."""
    Path("mirror.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [result.repo for result in hubquant.mirror("mirror.toml", dry_run=True).results]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MODEL, ["`namespace` is missing"]),
        (TOP, ["nothing to mirror"]),
        ('namspace = "me"\n' + MODEL, ["`namspace`", "Did you mean `namespace`?"]),
        ('namespace = "me/x"\n' + MODEL, ["`namespace`", "me/x"]),
        (MODEL + TOP, ["[[model]] 1: `namespace`", "Move it above"]),
        (TOP + 'presets = ["4bit"]\n' + MODEL, ["`presets`", "belongs in a [[model]] or [[watch]]"]),
        (TOP + 'max_disk = "9GB"\n' + MODEL, ["`max_disk`", "--max-disk"]),
        (TOP + "max_models = 0\n" + MODEL, ["`max_models` must be a whole number above 0"]),
        (TOP + 'max_time = "5"\n' + MODEL, ["`max_time` '5'", "unit"]),
        (TOP + '[model]\nsource = "org/model"', ["[[model]], in double brackets"]),
        (TOP + '[[models]]\nsource = "org/model"', ["`models`", "Did you mean `model`?"]),
        (TOP + "[[model]]\nsource = org/model\n", ["not valid TOML", "line 3", "source = org/model"]),
        (TOP + MODEL + 'source = "org/other"\n', ["not valid TOML", "line 4", "org/other"]),
        (TOP + '[[model]]\nsource = "./folder"', ["[[model]] 1: `source`", "org/model"]),
        (TOP + MODEL + WATCH + 'preset = "4bit"', ["[[watch]] 1: `preset`", "Did you mean `presets`?"]),
        (TOP + MODEL + "group-size = 32", ["Did you mean `group_size`?"]),
        (TOP + MODEL + 'presets = "4bit"', ["[[model]] 1: `presets` must be a list", 'It is "4bit"']),
        (TOP + MODEL + "presets = []", ["`presets` must be a list such as"]),
        (TOP + MODEL + 'private = "false"', ["`private` must be true or false"]),
        (TOP + WATCH + "max_source_size = 300", ["`max_source_size` must be a size"]),
        (TOP + WATCH + 'max_source_size = "big"', ["`max_source_size` 'big'"]),
        (TOP + WATCH + 'allow = ["unlicenced"]', ["`allow`", '"unlicensed"']),
        (TOP + WATCH + 'match = "org/*"', ["`match`", "without their author"]),
        (TOP + WATCH + 'since = "last year"', ["`since` must be a date"]),
        (TOP + WATCH + 'min_age = "3"', ["`min_age` '3'", "3d"]),
        (TOP + WATCH + "limit = 0", ["`limit` must be a whole number above 0"]),
        (TOP + WATCH + 'licenses = "mit"', ["`licenses` must be a list"]),
        (TOP + MODEL + 'licenses = ["mit"]', ["`licenses`", "belongs in a [[watch]]"]),
        (TOP + "[[watch]]\nauthor = []", ["`author` must be a name, or a list"]),
        (TOP + 'orphans = "delete"\n' + MODEL, ['`orphans` must be "report" or "private"']),
        (TOP + 'max_storage = "much"\n' + MODEL, ["`max_storage` 'much'"]),
        (TOP + MODEL + 'format = ["mlx", "gptq"]\nrepo = "x"', ["Two `format` of [[model]] 1", "me/x"]),
        (TOP + WATCH + 'repo = "all"', ["`repo` must hold {model}"]),
        (TOP + MODEL + WATCH + 'presets = ["4bot"]', ["[[watch]] 1: `presets` '4bot'"]),
        (TOP + MODEL + 'presets = ["7bit"]', ["`presets` 7bit", "widths"]),
        (TOP + MODEL + 'presets = ["1.5bpw"]', ["`presets` 1.5bpw"]),
        (TOP + MODEL + 'presets = ["mxfp4"]\nformat = "gptq"', ["`presets` mxfp4", "gptq"]),
        (TOP + MODEL + 'presets = ["4bit"]\nsize = "1GB"', ["`presets` and `size`"]),
        (TOP + MODEL + 'set = ["*=7"]', ["`set` '*=7'"]),
        (TOP + MODEL + "group_size = 48", ["`group_size` 48"]),
        (TOP + MODEL + 'format = "awq"', ["`format` 'awq'"]),
        (TOP + MODEL + 'method = "awq"', ["`method` 'awq'"]),
        (TOP + MODEL + 'recipe = "recipes/gone.json"', ["`recipe` 'recipes/gone.json'"]),
        (TOP + MODEL + 'method = "gptq"\ncalibration = "gone.txt"', ["`calibration` 'gone.txt'"]),
        (TOP + MODEL + 'repo = "{name}-q"', ["`repo`", "{name}", "{model}"]),
        (TOP + MODEL + 'repo = "Org/Model"', ["`repo`", "the source itself"]),
        (TOP + MODEL + 'presets = ["4bit", "4 bits"]', ["Two `presets` of [[model]] 1", "me/model-4bit-mlx"]),
        (TOP + MODEL + '[[model]]\nsource = "other/MODEL"', ["[[model]] 1 and [[model]] 2", "`repo`"]),
        (TOP + MODEL + MODEL + 'repo = "model-4bit-mlx-mtp"', ["[[model]] 1 and [[model]] 2"]),
        (TOP + WATCH + WATCH + "group_size = 32", ["[[watch]] 1 and [[watch]] 2"]),
    ],
)
def test_a_faulty_config_names_the_key_and_does_nothing(hub, text, words):
    with pytest.raises(hubquant.InputError, match=r"^mirror\.toml: ") as refusal:
        targets(text)
    assert [word for word in words if word not in str(refusal.value)] == [], refusal.value
    assert hub.log == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_a_config_saved_on_windows_works(hub, encoding):
    text = "# Für alle\n" + TOP + MODEL + 'presets = ["2.50 BPW", "4bit"]\n'
    assert targets(text.replace("\n", "\r\n").encode(encoding)) == ["me/model-2.5bpw-mlx", "me/model-4bit-mlx"]


def test_a_repo_is_named_by_its_template_its_size_or_its_recipe(hub):
    Path("my recipe.json").write_text('{"bits": 4, "group_size": 32, "quant_method": "gptq"}')
    entries = 'repo = "team/{author}-{model}-{preset}"\n', 'size = "1.5 GB"\n', 'recipe = "my recipe.json"\n'
    assert targets(TOP + "".join(MODEL + entry for entry in entries)) == [
        "team/org-model-4bit",
        "me/model-1.5GB-mlx",
        "me/model-my-recipe-gptq",
    ]


def test_the_example_is_a_valid_config(hub):
    assert "your-name/SmolLM2-135M-Instruct-4bit-gptq" in targets(EXAMPLE.read_bytes())


def test_times_are_read_as_people_write_them():
    times = {"5h": 18000, "1h 30m": 5400, "90 min": 5400, "1.5 Hours": 5400, "2d": 172800, "45s": 45, 0.5: 0.5}
    assert {text: parse_duration(text) for text in times} == times


WORDS = ["4bit", "2.5bpw", "9GB", "5h", "gptq", "text", "gated", "*=4", "org/model", "{model}", "~x", ".", "x" * 300]
LEAVES = st.one_of(st.sampled_from(WORDS), st.text(max_size=8), st.integers(), st.booleans(), st.floats(0, 9))
VALUES = LEAVES | st.lists(LEAVES, max_size=2) | st.just({})


def lines(kind):
    table = st.dictionaries(st.sampled_from(list(keys_of(kind))), VALUES, max_size=2)
    return table.map(lambda pairs: {key: json.dumps(value, ensure_ascii=False) for key, value in pairs.items()})


@st.composite
def configs(draw):
    tables = {"": {"namespace": '"me"'}, "[[model]]": {"source": '"org/model"'}, "[[watch]]": {"author": '"org"'}}
    heading, kind = draw(st.sampled_from([*zip(tables, (MirrorConfig, ModelEntry, WatchEntry), strict=True)]))
    tables[heading] |= draw(lines(kind))
    text = "".join(f"{name}\n" + "".join(f"{k} = {v}\n" for k, v in pairs.items()) for name, pairs in tables.items())
    data = text.encode(draw(st.sampled_from(["utf-8", "utf-16"])))
    if draw(st.integers(0, 3)):
        return data
    at = draw(st.integers(0, len(data)))
    return data[:at] + draw(st.binary(max_size=4)) + data[at + draw(st.integers(0, 9)) :]


@pytest.mark.slow
@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(configs())
def test_any_config_gives_a_result_or_an_input_error(hub, content):
    with contextlib.suppress(hubquant.InputError):
        assert targets(content)


def test_a_file_that_two_options_name_reaches_another_machine_for_both(tmp_path):
    Path("text.txt").write_text("Some words.\n")
    Path("mirror.toml").write_text(TOP + MODEL + 'method = "gptq"\ncalibration = "text.txt"\neval = "text.txt"')
    _, (copy,) = load_copies(Path("mirror.toml"))
    sent = {path: Path(path).read_bytes() for path in copy.local_files.values()}
    Path("text.txt").unlink()
    options = copy.with_files(sent, tmp_path).options
    assert [Path(options[key]).read_text() for key in ("calibration", "eval")] == ["Some words.\n"] * 2


def test_a_path_in_the_home_of_an_unknown_user_is_a_missing_file(tiny, cli):
    cli("mirror", "~no-such-user/mirror.toml").refused("No such file")
    cli("plan", tiny(), "--chat-template", "~no-such-user/chat.jinja").refused("not a template's file")
