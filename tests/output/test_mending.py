"""A chat template is mended, and small files are refreshed, without touching a tensor or running the model."""

import json
import os
import shutil
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

import hubquant
from hubquant.checkpoints.chat_templates import read_chat_template, with_chat_template
from support.faults import run_until_killed
from support.gguf_judges import keys_in, run, tensors_in
from support.outputs import edit_json, read_json
from support.paths import RELEASED
from support.tiny import write_tiny

MENDED = "{% for message in messages %}<{{ message.role }}> {{ message.content }} é\n{% endfor %}"
OTHER = "{{ messages[0].content }}!"
MLX, GGUF = "me/tiny-4bit-mlx", "me/tiny-GGUF"
LADDER = {"format": "mlx,gguf", "preset": "4bit,Q4_0,Q8_0"}
LLAMA_3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
CALIBRATED = {"method": "imatrix", "samples": 2, "seq_len": 32}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = write_tiny(tmp_path_factory.mktemp("models") / "tiny", "llama")
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    return folder


@pytest.fixture
def source(hub, release):
    hub.add_repo("org/tiny", release)
    Path("mended.jinja").write_text(MENDED)
    Path("other.jinja").write_text(OTHER)
    return shutil.copytree(release, Path("source/tiny"))


@pytest.fixture
def no_conversion(monkeypatch):
    """Returns a context in which the test fails if anything is quantized, or if a model is built."""

    @contextmanager
    def forbidding(model_too=True):
        with monkeypatch.context() as patch:
            patch.setattr("hubquant.pipeline.execute._run_steps", lambda *_: pytest.fail("It was converted."))
            if model_too:
                patch.setattr(
                    "hubquant.pipeline.calibrating.open_session", lambda *_: pytest.fail("A model was built.")
                )
            yield

    return forbidding


def download(hub, repo):
    folder = Path(next(name for number in count() if not Path(name := f"download{number}").exists()))
    folder.mkdir()
    for name, data in hub.files(repo).items():
        (folder / name).write_bytes(data)
    return folder


def templates_in(folder):
    """As the `gguf` package reads them from each first file, or as transformers loads the tokenizer."""
    if files := [
        file for file in sorted(Path(folder).glob("tiny-*.gguf")) if "-of-" not in file.name or "01-of" in file.name
    ]:
        return [keys_in(file)["tokenizer.chat_template"] for file in files]
    return [transformers.AutoTokenizer.from_pretrained(folder).chat_template]


def tensor_bytes(folder):
    files = Path(folder).glob("*.gguf")
    found = {(file.name, name): tensor.data.tobytes() for file in files for name, tensor in tensors_in(file).items()}
    return found | {file.name: file.read_bytes() for file in Path(folder).glob("*.safetensors")}


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir()}


def change_upstream(hub, source, file, **values):
    edit_json(source / file, lambda content: content.update(values))
    hub.add_repo("org/tiny", source)


@pytest.mark.defaults
@pytest.mark.parametrize("machine", ["the same", "another", "tidied"])
def test_mending_a_published_calibrated_ladder_runs_no_model_and_keeps_every_tensor(
    hub, source, no_conversion, machine
):
    options = {**LADDER, **CALIBRATED, "push": True, "shard_size": "100kB", "output": "out"}
    assert hubquant.convert("org/tiny", **options).ok
    before = {repo: download(hub, repo) for repo in (MLX, GGUF)}
    shutil.rmtree(os.environ["HF_HUB_CACHE"])
    if machine == "another":
        shutil.rmtree("out")
    elif machine == "tidied":
        for file in [*Path("out").rglob("*.safetensors"), *Path("out").rglob("tiny-*.gguf")]:
            file.unlink()
    hub.log.clear()
    with no_conversion():
        ladder = hubquant.convert("org/tiny", chat_template="mended.jinja", **options)
    assert [each.refreshed for each in ladder.conversions] == [True] * 3

    header_end = 8 + int.from_bytes((source / "model.safetensors").read_bytes()[:8], "little")
    ranges = [
        span for method, path, span in hub.log if method == "GET" and "org/tiny" in path and "safetensors" in path
    ]
    assert all(span and int(span.partition("=")[2].partition("-")[0]) < header_end for span in ranges)
    assert sum(size for path, size in hub.sent.items() if "-00002-of" in path) == 0
    for repo, old in before.items():
        new = download(hub, repo)
        assert set(templates_in(new)) == {MENDED}
        assert tensor_bytes(new) == tensor_bytes(old)
        assert read_json(new / "hubquant.json")["measurements"] == read_json(old / "hubquant.json")["measurements"]
        assert "--chat-template" in (new / "README.md").read_text()
        assert "outdated" not in (new / "README.md").read_text()
        assert hubquant.verify(new, source=source).notes == []
        assert not hub.repos[repo].tags
    assert "<user> {prompt} é" in (new / "README.md").read_text()
    run("llama-debug", "-t", 1, "-p", "a", "-m", min(new.glob("tiny-Q4_0*")))
    assert Path("out").exists() == (machine != "another")

    heads = [hub.repos[repo].head for repo in before]
    with no_conversion():
        assert hubquant.convert("org/tiny", **options).ok
    assert [hub.repos[repo].head for repo in before] == heads


@pytest.mark.parametrize("format", ["mlx", "gguf", "gptq", "auto-round", "compressed-tensors"])
def test_a_lone_conversion_is_mended_into_what_a_fresh_one_gives(source, no_conversion, format):
    options = {"format": format, "preset": "4bit", "chat_template": "mended.jinja", "license": "cc0-1.0"}
    fresh = hubquant.convert(source, output="fresh", **options).output
    hubquant.convert(source, output="out", format=format, preset="4bit")
    with no_conversion():
        hubquant.convert(source, output="out", **options)
        assert hubquant.convert(source, output="out", **options).reused
    assert files_in("out") == files_in(fresh)
    assert templates_in("out") == [MENDED]


@pytest.mark.parametrize(
    ("kind", "config", "held"),
    [
        ("gemma3", {}, b"mmproj-"),
        ("qwen3_5", {"linear_key_head_dim": 32, "linear_value_head_dim": 32}, b"mtp-"),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, **LLAMA_3_ROPE}}, b"rope_freqs"),
    ],
)
def test_split_files_with_companions_or_constants_are_mended_alike(tiny, kind, config, held):
    source, options = tiny(kind, **config), {"preset": "Q4_0", "shard_size": "100kB"}
    Path("mended.jinja").write_text(MENDED)
    hubquant.convert(source, output="fresh", chat_template="mended.jinja", **options)
    hubquant.convert(source, output="out", **options)
    assert hubquant.convert(source, output="out", chat_template="mended.jinja", **options).refreshed
    assert files_in("out") == files_in("fresh")
    assert held in b"".join(files_in("out").values())


def test_the_template_outlasts_later_sizes_and_upstream_commits(hub, source, tiny):
    own = read_json(source / "tokenizer_config.json")["chat_template"]
    hubquant.convert("org/tiny", preset="Q4_0", chat_template="mended.jinja", push=True, output="first")
    hubquant.convert("org/tiny", preset="Q8_0", push=True, output="second")
    assert templates_in(download(hub, GGUF)) == [MENDED, MENDED]
    hubquant.convert("org/tiny", preset="4bit", push=True)
    assert templates_in(download(hub, MLX)) == [MENDED]
    assert templates_in(hubquant.convert("org/tiny", preset="6bit").output) == [MENDED]

    shutil.copy(tiny(name="retrained", seed=1) / "model.safetensors", source)
    change_upstream(hub, source, "tokenizer_config.json", chat_template="{% if %}")
    ladder = hubquant.convert("org/tiny", push=True, output="third", **LADDER)
    assert [each.reused for each in ladder.conversions] == [False] * 3
    assert templates_in(download(hub, GGUF)) + templates_in(download(hub, MLX)) == [MENDED] * 3

    change_upstream(hub, source, "tokenizer_config.json", chat_template=own)
    hubquant.convert("org/tiny", chat_template="source", output="third", **LADDER)
    hubquant.convert("org/tiny", push=True, output="third", **LADDER)
    assert templates_in(download(hub, GGUF)) + templates_in(download(hub, MLX)) == [own] * 3
    assert "chat_template.jinja" not in hub.files(MLX)


def test_sizes_with_different_templates_on_record_make_a_new_size_ask(source, cli):
    hubquant.convert(source, preset="4bit", chat_template="mended.jinja")
    hubquant.convert(source, preset="6bit", chat_template="other.jinja")
    cli("convert", source, "--preset", "8bit").refused("different chat templates", "--chat-template")
    output = hubquant.convert(source, preset="8bit", chat_template="tiny-6bit-mlx/hubquant.json").output
    assert templates_in(output) == [OTHER]


def test_a_plan_counts_the_template_and_the_licence_on_record(source):
    hubquant.convert(source, preset="Q4_0", chat_template="other.jinja", license="creativeml-openrail-m")
    planned = hubquant.plan(source, preset="Q8_0").weight_bytes
    assert planned == (hubquant.convert(source, preset="Q8_0").output / "tiny-Q8_0.gguf").stat().st_size


def test_a_copy_under_another_name_keeps_its_template_to_itself(hub, source):
    hubquant.convert("org/tiny", name="tiny-support", chat_template="mended.jinja", push=True, private=True)
    hubquant.convert("org/tiny", chat_template="other.jinja", output="tiny-trial", push=True, repo="me/tiny-trial")
    hubquant.convert("org/tiny", push=True)
    assert templates_in(download(hub, MLX)) == [read_json(source / "tokenizer_config.json")["chat_template"]]
    assert templates_in(hubquant.convert("org/tiny", name="tiny-support", preset="8bit").output) == [MENDED]


def test_a_file_that_was_left_out_of_a_mend_is_marked_until_it_is_named(source, no_conversion):
    hubquant.convert(source, preset="Q4_0,Q8_0")
    with no_conversion():
        hubquant.convert(source, preset="Q4_0", chat_template="mended.jinja")
        assert "Q8\\_0 (outdated)" in Path("tiny-GGUF/README.md").read_text().replace("Q8_0", "Q8\\_0")
        assert read_chat_template("tiny-GGUF/hubquant.json") == MENDED  # The card's command takes it from there.
        hubquant.convert(source, preset="Q8_0")
    assert templates_in("tiny-GGUF") == [MENDED, MENDED]
    assert "outdated" not in Path("tiny-GGUF/README.md").read_text()


@pytest.mark.parametrize("format", ["mlx", "gguf"])
@pytest.mark.parametrize("first", [None, "other.jinja"])
def test_a_folder_from_before_the_mend_does_not_undo_it(hub, source, cli, format, first):
    hubquant.convert("org/tiny", format=format, output="older", chat_template=first, push=True)
    repo = hubquant.convert("org/tiny", format=format, chat_template="mended.jinja", push=True).published[0].repo
    cli("push", "older").refused("chat template", "--force")
    hubquant.convert("org/tiny", format=format, output="older", push=True)
    assert templates_in("older") == templates_in(download(hub, repo)) == [MENDED]


@pytest.mark.parametrize("format", ["mlx", "gguf"])
def test_a_template_that_the_folder_has_never_had_is_replaced_only_on_request(hub, source, cli, format):
    hubquant.convert("org/tiny", format=format, output="mine", chat_template="other.jinja")
    repo = hubquant.convert("org/tiny", format=format, chat_template="mended.jinja", push=True).published[0].repo
    cli("push", "mine").refused("another chat template", "--force")
    cli("convert", "org/tiny", "--format", format, "-o", "mine", "--push").refused("different chat templates")
    assert templates_in(download(hub, repo)) == [MENDED]
    hubquant.push("mine", force=True)
    assert templates_in(download(hub, repo)) == [OTHER]


@pytest.mark.parametrize("format", ["mlx", "gguf"])
@pytest.mark.parametrize("command", ["push", "convert"])
def test_a_folder_that_is_mended_after_its_push_is_known_to_be_the_later_one(hub, source, format, command):
    options = {"format": format, "output": "mine"}
    repo = hubquant.convert("org/tiny", chat_template="other.jinja", push=True, **options).published[0].repo
    hubquant.convert("org/tiny", chat_template="mended.jinja", **options)
    hubquant.push("mine") if command == "push" else hubquant.convert("org/tiny", push=True, **options)
    assert templates_in(download(hub, repo)) == [MENDED]


def test_a_push_of_outdated_presets_does_not_undo_their_mend(hub, source, cli):
    hubquant.convert("org/tiny", preset="Q4_0", push=True)
    hubquant.convert("org/tiny", preset="Q4_0", push=True, output="elsewhere", chat_template="mended.jinja")
    hubquant.convert("org/tiny", preset="Q8_0", push=True)
    cli("push", "tiny-GGUF").refused("chat template", "--force")
    assert templates_in(download(hub, GGUF)) == [MENDED, MENDED]


def test_an_older_folder_follows_its_mended_repo_and_uploads_nothing(hub, source, cli):
    command = ("convert", "org/tiny", "--preset", "Q4_0,Q8_0", "--push", "-o")
    cli(*command, "older")
    assert "2 refreshed" in cli(*command, "elsewhere", "--chat-template", "mended.jinja").out
    assert "Uploading" not in cli(*command, "older").err
    assert templates_in("older/tiny-GGUF") == templates_in(download(hub, GGUF)) == [MENDED, MENDED]


def test_the_given_template_wins_over_one_that_was_edited_in_and_keeps_it(source):
    output = hubquant.convert(source).output
    (output / "chat_template.jinja").write_text(OTHER)
    hubquant.convert(source, chat_template="mended.jinja")
    assert templates_in(output) == [MENDED]
    assert (output / "replaced/chat_template.jinja").read_text() == OTHER


@pytest.mark.parametrize("preset", ["Q4_0", "Q8_0"])
def test_the_given_template_wins_over_an_edited_modelfile_once(source, preset):
    modelfile = hubquant.convert(source, preset="Q4_0").output / "Modelfile"
    modelfile.write_text(edited := modelfile.read_text() + "PARAMETER num_ctx 8192\n")
    hubquant.convert(source, preset=preset, chat_template="mended.jinja")
    assert "<user> " in modelfile.read_text()
    assert Path("tiny-GGUF/replaced/Modelfile").read_text() == edited
    modelfile.write_text(edited)
    hubquant.convert(source, preset="Q4_0,Q8_0")
    assert modelfile.read_text() == edited


def test_a_calibration_and_figures_on_the_users_chats_survive_a_mend(hub, source, no_conversion):
    def write_chats(file, seed):
        lines = (" ".join(str((seed + line * 31 + word) ** 3) for word in range(12)) for line in range(40))
        chats = ({"messages": [{"role": "user", "content": line}]} for line in lines)
        Path(file).write_text("\n".join(map(json.dumps, chats)))

    write_chats("chats.jsonl", 1)
    write_chats("held-out.jsonl", 5000)
    texts = {"calibration": "chats.jsonl", "eval": "held-out.jsonl", "samples": 4, "seq_len": 64}
    options = {"preset": ["4bit"], "method": "imatrix", "push": True, "max_disk": "1GB", **texts}
    (first,) = hubquant.convert("org/tiny", **options).conversions
    with no_conversion(model_too=False):
        for template in ("mended.jinja", None):
            (again,) = hubquant.convert("org/tiny", chat_template=template, **options).conversions
            assert again.evaluation.kl == first.evaluation.kl
    write_chats("chats.jsonl", 9000)
    assert not hubquant.convert("org/tiny", **options).conversions[0].reused


def test_a_mirror_refreshes_for_its_own_template_and_for_the_sources_settings(hub, source, no_conversion):
    def mirror(more=""):
        entry = f'[[model]]\nsource = "org/tiny"\nmethod = "imatrix"\nsamples = 2\nseq_len = 32\n{more}\n'
        Path("mirror.toml").write_text(f'namespace = "me"\n{entry}{entry}presets = ["Q4_0", "Q8_0"]')
        return {result.status for result in hubquant.mirror("mirror.toml").results}

    assert mirror() == {"converted"}
    before = {repo: tensor_bytes(download(hub, repo)) for repo in (MLX, GGUF)}
    with no_conversion():
        change_upstream(hub, source, "tokenizer_config.json", chat_template=OTHER)
        assert mirror() == {"refreshed"}
        assert templates_in(download(hub, GGUF)) == [OTHER, OTHER]
        assert mirror(key := 'chat_template = "mended.jinja"') == {"refreshed"}
        change_upstream(hub, source, "config.json", eos_token_id=[258, 256])
        change_upstream(hub, source, "generation_config.json", eos_token_id=[258, 256])
        assert mirror(key) == {"refreshed"}
        assert mirror(key) == {"up-to-date"}
    for repo, tensors in before.items():
        assert set(templates_in(folder := download(hub, repo))) == {MENDED}
        assert tensor_bytes(folder) == tensors
    assert keys_in(folder / "tiny-Q8_0.gguf")["tokenizer.ggml.eot_token_id"] == 256
    assert not list(Path(os.environ["HUBQUANT_CACHE"], "work").rglob("*.gguf"))
    change_upstream(hub, source, "config.json", rope_theta=777.0)
    assert mirror(key) == {"converted"}


def test_the_measured_size_that_a_search_has_chosen_is_mended(source, no_conversion):
    options = {"format": "gguf", "max_kl": 0.5, "samples": 2, "seq_len": 32}
    before = tensor_bytes(output := hubquant.convert(source, **options).output)
    with no_conversion(model_too=False):
        hubquant.convert(source, chat_template="mended.jinja", **options)
    assert (templates_in(output), tensor_bytes(output)) == ([MENDED], before)


def test_a_file_that_fills_its_size_keeps_its_tensors_under_a_longer_template(source, no_conversion):
    Path("long.jinja").write_text(long := MENDED + "{# " + "\xa0" * 9000 + " #}")
    before = tensor_bytes(output := hubquant.convert(source, format="gguf", size="400kB").output)
    with no_conversion():
        hubquant.convert(source, format="gguf", size="400kB", chat_template="long.jinja")
    assert (templates_in(output), tensor_bytes(output)) == ([long], before)
    assert hubquant.verify(output, source=source).notes == []


def test_a_new_licence_reaches_the_header_of_every_preset(source, no_conversion):
    hubquant.convert(source, preset="Q4_0,Q8_0")
    (source / "README.md").write_text("---\nlicense: cc0-1.0\n---\n")
    with no_conversion():
        hubquant.convert(source, preset="Q4_0,Q8_0")
    hubquant.convert(source, preset="Q5_0", license="apache-2.0")
    hubquant.convert(source, preset="Q6_K")
    licences = [keys_in(file)["general.license"] for file in sorted(Path("tiny-GGUF").glob("*.gguf"))]
    assert licences == ["cc0-1.0", "apache-2.0", "apache-2.0", "cc0-1.0"]


@pytest.mark.defaults
def test_a_released_gguf_folder_is_mended(source, no_conversion):
    shutil.copytree(RELEASED / "gguf", "out")
    Path("out/tiny-other.gguf").unlink()
    before = tensor_bytes("out")
    shutil.copytree(RELEASED / "tiny", "tiny")
    for file in Path("out").iterdir():
        file.touch()  # Such a copy has no hash of its source, and must be newer than that.
    with no_conversion():
        for preset in ("Q4_0", "Q8_0"):
            hubquant.convert("./tiny", preset=preset, chat_template="mended.jinja", output="out")
    assert (templates_in("out"), tensor_bytes("out")) == ([MENDED, MENDED], before)
    assert hubquant.verify("out", source="./tiny").notes == []


@pytest.mark.slow
def test_a_mend_that_is_killed_at_any_step_loses_nothing(source, no_conversion):
    options = {"preset": "Q4_0", "shard_size": "100kB", "output": "out"}
    hubquant.convert(source, **options)
    shutil.copytree("out", "before")
    hubquant.convert(source, chat_template="mended.jinja", **options)
    expected = files_in("out")
    for step in count():
        shutil.rmtree("out")
        shutil.copytree("before", "out")
        if not run_until_killed("convert", [source], {"chat_template": "mended.jinja", **options}, step, "out"):
            break
        assert tensor_bytes("out") == tensor_bytes("before")
        with no_conversion():
            hubquant.convert(source, chat_template="mended.jinja", **options)
        assert files_in("out") == expected, step
    assert step > 5


def test_a_mend_without_room_or_of_a_damaged_file_changes_nothing_that_is_sound(hub, source, cli):
    file = hubquant.convert(source, preset="Q4_0").output / "tiny-Q4_0.gguf"
    before, flags = files_in(file.parent), ("--preset", "Q4_0", "--chat-template", "mended.jinja")
    cli("convert", source, *flags, "--max-disk", "20kB").refused("new header", "--max-disk")
    assert files_in(file.parent) == before
    file.write_bytes(before[file.name][:-40] + bytes(40))
    assert "has changed since it was written" in cli("convert", source, *flags).err
    assert hubquant.verify(file, source=source).tensors
    assert templates_in(file.parent) == [MENDED]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("{% for message in messages %}", ["does not render", "endfor"]),
        ("{{ messages[0].content }}{{ absent.key }}", ["does not render", "absent"]),
        ("{{ messages[0].content }}{% if messages[1] %}{{ 1 + 'a' }}{% endif %}", ["three turns"]),
        ("{{ messages[0].content }}{{ ''.__class__.__mro__ }}", ["does not render"]),
        ("{{ .System }} {{ .Prompt }}", ["does not render"]),
        ("# A README", ["without the user's message"]),
        ("\n{{ messages[0].content\xa0| trim }}", ["U+00A0", "line 2"]),
        (f"{OTHER}\0", ["U+0000"]),
        (" \n", ["holds no template"]),
        (f"{OTHER} hf_{'a1B' * 12}", ["credential"]),
        (None, ["not a template's file"]),
    ],
)
def test_a_template_that_does_not_render_is_refused_before_any_work(hub, cli, content, words):
    if content:
        Path("bad.jinja").write_text(content)
    cli("convert", "org/tiny", "--push", "--chat-template", "bad.jinja").refused("--chat-template", *words)
    assert hub.log == []


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_template_saved_on_windows_gives_the_clean_result(source, encoding):
    Path("saved.jinja").write_bytes(MENDED.replace("\n", "\r\n").encode(encoding))
    assert templates_in(hubquant.convert(source, preset="Q4_0", chat_template="saved.jinja").output) == [MENDED]


@pytest.mark.parametrize("text", [json.dumps(MENDED) + ",\n", json.dumps({"chat_template": MENDED}), MENDED])
def test_a_template_that_is_still_in_json_is_taken_out_whatever_its_file_is_called(text):
    Path("template.txt").write_text(text)
    assert read_chat_template("template.txt") == MENDED


def test_a_template_of_another_name_stays(source):
    named = [{"name": "default", "template": "Old."}, {"name": "tool_use", "template": OTHER}]
    edit_json(source / "tokenizer_config.json", lambda content: content.update(chat_template=named))
    output = hubquant.convert(source, chat_template="mended.jinja").output
    assert templates_in(output) == [{"default": MENDED, "tool_use": OTHER}]


@settings(max_examples=30)
@given(
    st.dictionaries(
        st.sampled_from(["tokenizer_config.json", "chat_template.json", "processor_config.json"]),
        st.sampled_from([None, "Old.", [{"name": "default", "template": "Old."}]]),
    ),
    st.booleans(),
    st.text(min_size=1).filter(lambda text: "Old." not in text),
)
def test_no_file_keeps_the_old_template(configs, has_file, template):
    files = {file: json.dumps({"chat_template": old, "other": 1}).encode() for file, old in configs.items()}
    mended = with_chat_template(files | ({"chat_template.jinja": b"Old."} if has_file else {}), template)
    assert not any(b"Old." in data for data in mended.values())
    assert all(json.loads(mended[file])["other"] == 1 for file in configs)
    listed = (json.loads(mended[file])["chat_template"] for file in configs)
    assert (
        mended.get("chat_template.jinja") == template.encode() or [{"name": "default", "template": template}] in listed
    )
