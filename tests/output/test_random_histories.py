"""Seeded histories of converting, editing, changing the source, evaluating, pushing, mirroring and killing.

After any history no edit and no calibrated copy is lost, nothing stale is called current, and no copy is more open than
its source unless that was asked for. HUBQUANT_HISTORIES=300 runs that many histories in the place of a few.
"""

import json
import os
import re
import shutil
import tempfile
from contextlib import suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import hubquant
from support.faults import run_until_killed
from support.gguf_judges import keys_in, tensors_in
from support.outputs import edit_json, edit_shard, span
from support.paths import RELEASED

pytestmark = pytest.mark.slow

TINY = RELEASED / "tiny"
QUICK = {"samples": 2, "seq_len": 32}
METHODS = {"rtn": {"method": "rtn"}, "imatrix": {"method": "imatrix", **QUICK}}
MIRROR = """namespace = "team"
[[model]]
source = "org/tiny"
method = "rtn"
eval = false
[[model]]
source = "org/tiny"
method = "rtn"
eval = false
format = "gguf"
presets = ["Q4_0", "Q8_0"]
"""
REFUSALS = "would replace it with a worse one|is private or gated|from a newer version"


class Rung(NamedTuple):
    format: str
    preset: str
    name: str
    file: str


RUNGS = (
    Rung("mlx", "4bit", "tiny-4bit-mlx", "model.safetensors"),
    Rung("gguf", "Q4_0", "tiny-GGUF", "tiny-Q4_0.gguf"),
    Rung("gguf", "Q8_0", "tiny-GGUF", "tiny-Q8_0.gguf"),
)


class Version(NamedTuple):
    """Of the source. Each field may go back to an earlier value."""

    rows: bool = False
    end_token: bool = False
    template: bool = False
    licence: bool = False
    typo: bool = False


def write_source(folder, version):
    def change_rows(header, data):  # No sample looks at the last rows.
        data[span(header, "model.embed_tokens.weight").stop - 1] ^= 0x80

    shutil.copytree(TINY, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    if version.rows:
        edit_shard(folder / "model.safetensors", change_rows)
    if version.end_token:
        edit_json(folder / "config.json", lambda config: config.update(eos_token_id=256))
        edit_json(folder / "generation_config.json", lambda config: config.update(eos_token_id=256))
    if version.template:
        edit_json(folder / "tokenizer_config.json", lambda c: c.update(chat_template="Hi. " + c["chat_template"]))
    licence = "apache-2.0" if version.licence else "mit"
    (folder / "README.md").write_text(
        f"---\nlicense: {licence}\n---\nRandom {'wieghts' if version.typo else 'weights'}."
    )
    return folder


def files_in(folder):
    visible = (path for path in Path(folder).rglob("*") if not any(part.startswith(".") for part in path.parts))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in visible if path.is_file()}


@cache
def without_licence(weights):
    """A GGUF file gets a new licence when its preset is next named, and works as well until then."""
    if not weights.startswith(b"GGUF"):
        return weights
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(weights)
        keys = {key: value for key, value in keys_in(file.name).items() if key != "general.license"}
        return keys, [tensor.data.tobytes() for tensor in tensors_in(file.name).values()]


def variants_in(files):
    manifest = json.loads(files.get("hubquant.json", "null"))
    return {
        each["settings"]["preset"]: each for each in ([manifest, *manifest.get("siblings", ())] if manifest else ())
    }


def machine_for(hub, root):
    @cache
    def fresh_copy(version, rung, method, source):
        """What a first conversion gives. The other places must come to the same."""
        folder = Path(tempfile.mkdtemp(dir=root))
        location = write_source(folder / "tiny", version) if source == "tiny" else source
        hubquant.convert(location, output=folder / "out", format=rung.format, preset=rung.preset, **METHODS[method])
        return files_in(folder / "out")

    class Publisher(RuleBasedStateMachine):
        @initialize(source=st.sampled_from(["org/tiny", "tiny"]))
        def begin(self, source):
            os.chdir(tempfile.mkdtemp(dir=root))
            hub.reset()
            shutil.rmtree(Path(os.environ["HUBQUANT_CACHE"], "work"), ignore_errors=True)
            Path("mirror.toml").write_text(MIRROR)
            self.source, self.version, self.is_closed = source, Version(), False
            self.numbers, self.edits, self.calibrated = count(), [], set()
            self.release()

        def release(self):
            hub.add_repo("org/tiny", write_source(Path("tiny"), self.version), gated=self.is_closed)

        def files(self, place):
            if place.startswith("out/"):
                return files_in(place)
            return hub.files(place) if place in hub.repos else {}

        def places(self):
            return [f"{home}/{name}" for home in ("out", "me", "team") for name in ("tiny-4bit-mlx", "tiny-GGUF")]

        def run(self, command, *arguments, kill=None, **options):
            """Returns the result, or None if the command was killed or rightly refused."""
            before = {place: self.files(place) for place in self.places()}
            public = {name for name, repo in hub.repos.items() if not repo.private}
            backups, result = list(Path().glob("out/*.old*")), None
            if kill is not None:
                run_until_killed(command, arguments, options, kill, str(Path("out")))
            else:
                try:
                    result = getattr(hubquant, command)(*arguments, **options)
                except hubquant.InputError as error:
                    if not re.search(REFUSALS, str(error)):
                        raise
            for place, old in before.items():
                new = self.files(place)
                if not options.get("force"):
                    self.check_edits_stay(place, old, new, backups)
                    self.check_calibration_stays_published(place, old, new)
                is_too_open = self.is_closed and self.source != "tiny" and options.get("private") is None
                if is_too_open and place in hub.repos and not hub.repos[place].private:
                    assert place in public, "a public repo was made of a closed source"
                    assert variants_in(new) == variants_in(old), "a closed source's copy was published openly"
            return result

        def check_edits_stay(self, place, old, new, backups):
            weights = [file for file in old if file.endswith((".safetensors", ".gguf")) and "/" not in file]
            is_backed_up = place.startswith("out/") and list(Path().glob("out/*.old*")) != backups
            if "hubquant.json" in old and all(old[file] == new.get(file) for file in weights) and not is_backed_up:
                for where, file, words in self.edits:
                    folder = place.replace("me/", "out/")
                    is_pushed_over = place != folder and (folder, file) in (edit[:2] for edit in self.edits)
                    if where == place and words in old.get(file, b"") and not is_pushed_over:
                        assert words in new.get(file, b""), f"an edit of {file} left {place}, whose weights stayed"

        def check_calibration_stays_published(self, place, old, new):
            for preset, variant in variants_in(old).items():
                if not place.startswith("out/") and "calibration" in variant["measurements"]:
                    assert "calibration" in variants_in(new)[preset]["measurements"]

        def check_current(self, place, rung, method):
            files, expected = self.files(place), fresh_copy(self.version, rung, method, self.source)
            edited = {file for _, file, words in self.edits if words in files.get(file, b"")}
            for file in expected.keys() - {"README.md", "hubquant.json", *edited}:
                found, fresh = (re.sub(rb'\nFROM ".*', b"", each[file]) for each in (files, expected))  # Any preset.
                assert found == fresh, f"{file} of {place} is stale"
            if "README.md" not in edited:
                assert f"license: {'apache-2.0' if self.version.licence else 'mit'}".encode() in files["README.md"]
            variants = variants_in(files)
            for other in (each for each in RUNGS if each.name == rung.name and each.preset in variants):
                made_by = variants[other.preset]["settings"]["method"]
                fresh = fresh_copy(self.version, other, made_by, self.source)[other.file]
                is_stale = without_licence(files[other.file]) != without_licence(fresh)
                assert variants[other.preset].get("outdated", False) == is_stale, f"{other.file} of {place}"

        @rule(
            rung=st.sampled_from(RUNGS),
            method=st.sampled_from(["rtn", "rtn", "imatrix"]),
            is_ladder=st.booleans(),
            delivery=st.sampled_from([{}, {"push": True}, {"push": True}, {"push": True, "max_disk": "50MB"}]),
            force=st.sampled_from([False, False, False, False, True]),
            kill=st.none() | st.none() | st.integers(0, 70),
        )
        def convert(self, rung, method, is_ladder, delivery, force, kill):
            preset, output = ([rung.preset], "out") if is_ladder else (rung.preset, f"out/{rung.name}")
            options = {"format": rung.format, "preset": preset, "output": output, **METHODS[method], **delivery}
            if result := self.run("convert", self.source, force=force, eval=False, threads=1, kill=kill, **options):
                (made,) = result.conversions if is_ladder else [result]
                for place in [f"out/{rung.name}"] * made.kept + [each.repo for each in made.published]:
                    self.check_current(place, rung, method)
                assert bool(made.published) == bool(delivery)

        @rule(part=st.sampled_from(Version._fields))
        def change_the_source(self, part):
            self.version = self.version._replace(**{part: not getattr(self.version, part)})
            self.release()

        @precondition(lambda self: self.source != "tiny")
        @rule()
        def open_or_close_the_source(self):
            self.is_closed = not self.is_closed
            hub.repos["org/tiny"].gated = "manual" if self.is_closed else False

        @precondition(lambda self: any("hubquant.json" in self.files(place) for place in self.places()))
        @rule(data=st.data(), file=st.sampled_from(["README.md", "tokenizer_config.json", "processor_config.json"]))
        def edit(self, data, file):
            place = data.draw(st.sampled_from([p for p in self.places() if "hubquant.json" in self.files(p)]))
            file = "README.md" if place.endswith("GGUF") else file
            words, old = f"Edit {next(self.numbers)}.".encode(), self.files(place).get(file, b"{}")
            if file == "README.md":
                new = (re.sub(rb"<!--.*?-->", b"", old) if data.draw(st.booleans()) else old) + words
            else:
                new = json.dumps(json.loads(old) | {words.decode(): 1}).encode()
            if place.startswith("out/"):
                Path(place, file).write_bytes(new)
            else:
                hub.add_repo(place, hub.files(place) | {file: new}, private=hub.repos[place].private)
            self.edits.append((place, file, words))

        def finished(self):
            return [rung for rung in RUNGS if rung.preset in variants_in(self.files(f"out/{rung.name}"))]

        def location(self, rung):
            return f"out/{rung.name}/{rung.file}" if rung.format == "gguf" else f"out/{rung.name}"

        @precondition(lambda self: self.finished())
        @rule(data=st.data(), kill=st.none() | st.none() | st.integers(0, 12))
        def evaluate(self, data, kill):
            rung = data.draw(st.sampled_from(self.finished()))
            marks = self.marks(f"out/{rung.name}")
            with suppress(hubquant.VerificationError):  # A kill may have left a refresh half done.
                self.run("evaluate", self.location(rung), source=self.source, kill=kill, **QUICK)
            assert self.marks(f"out/{rung.name}") == marks

        @precondition(lambda self: self.finished())
        @rule(data=st.data(), private=st.sampled_from([None, None, True, False]), kill=st.none() | st.integers(0, 25))
        def push(self, data, private, kill):
            rung = data.draw(st.sampled_from(self.finished()))
            location = self.location(rung) if data.draw(st.booleans()) else f"out/{rung.name}"
            with suppress(hubquant.VerificationError):
                if self.run("push", location, private=private, eval=False, kill=kill):
                    assert hub.files(f"me/{rung.name}")[rung.file] == Path("out", rung.name, rung.file).read_bytes()
                    if self.marks(f"out/{rung.name}")[rung.preset] and len(self.marks(f"me/{rung.name}")) == 1:
                        assert self.marks(f"me/{rung.name}")[rung.preset]

        @precondition(lambda self: self.source != "tiny")
        @rule(kill=st.none() | st.integers(0, 150))
        def mirror(self, kill):
            if report := self.run("mirror", "mirror.toml", threads=1, kill=kill):
                assert report.ok, report
                for rung in RUNGS:
                    place = f"team/{rung.name}"
                    if not self.is_closed:
                        self.check_current(place, rung, "rtn")
                    elif variants_in(self.files(place)):
                        assert hub.repos[place].private

        def marks(self, place):
            return {preset: each.get("outdated", False) for preset, each in variants_in(self.files(place)).items()}

        def everything_kept_of(self, place):
            if place.startswith("out/"):
                return list(files_in("out").values())
            return [
                data for revision in ("main", *hub.repos[place].tags) for data in hub.files(place, revision).values()
            ]

        @invariant()
        def no_edit_and_no_calibrated_copy_is_lost(self):
            for place in self.places():
                files = self.files(place)
                for variant in variants_in(files).values():
                    if "calibration" in variant["measurements"]:
                        self.calibrated |= {(place, files[file]) for file in variant["plan"]["artifacts"][0]["shards"]}
            for place, content in self.calibrated:
                # The same calibration may come back under a new GGUF header, which takes less than half of the file.
                assert any(data.endswith(content[len(content) // 2 :]) for data in self.everything_kept_of(place))
            for place, _, words in self.edits:
                assert any(words in data for data in self.everything_kept_of(place)), f"{words} of {place} is lost"

        @invariant()
        def no_card_suggests_an_outdated_file_beside_a_current_one(self):
            for place in (place for place in self.places() if place.endswith("GGUF")):
                card, marks = self.files(place).get("README.md", b""), self.marks(place)
                is_settled = not Path(place, ".hubquant-installing").exists() and b"Edit " not in card
                if is_settled and not all(marks.values()):
                    assert not marks[re.search(rb"llama-cli -hf \S+:(\w+)", card)[1].decode()]

    return Publisher


def test_no_history_loses_work_calls_a_stale_copy_current_or_opens_a_closed_source(hub, tmp_path):
    examples = int(os.environ.get("HUBQUANT_HISTORIES", 12))
    # Shrinking a history takes many minutes.
    limits = settings(
        max_examples=examples, stateful_step_count=25, suppress_health_check=list(HealthCheck), phases=[Phase.generate]
    )
    run_state_machine_as_test(machine_for(hub, tmp_path), settings=limits)
