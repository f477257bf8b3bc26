"""What the commands return. `--json` prints the same fields."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

from hubquant.quants.scheme import Packing

EMBEDDING_TASKS = ("feature-extraction", "sentence-similarity")  # The Hub's `pipeline_tag`s for embedding models.
RANKING_TASK = "text-ranking"  # The Hub's `pipeline_tag` for rerankers.
Status = Literal[
    "converted",
    "refreshed",
    "would-convert",
    "would-refresh",
    "up-to-date",
    "paused",
    "deferred",
    "skipped",
    "held-back",
    "orphaned",
    "failed",
]


class Result:
    """What a function of the Python API returns. `notes` has the warnings of that call."""

    notes: list[str]

    def __repr__(self) -> str:
        from hubquant.records.summaries import as_line

        return as_line(self)

    def _repr_html_(self) -> str:
        """Return what a notebook shows."""
        from hubquant.records.summaries import as_html

        return as_html(self)


@dataclass(frozen=True)
class Origin:
    """Where a source came from. `restricted` says that it is private or gated, and is None where that is unknown.

    A source without a repo has a `fingerprint` of sampled weights, because many folders are called `final`. The
    other fields describe the base alone if an `adapter` is merged into it.
    """

    name: str
    repo: str | None = None
    commit: str | None = None
    restricted: bool | None = False
    metadata: dict[str, str | list[str]] = field(default_factory=dict)
    fingerprint: str | None = None
    adapter: "Origin | None" = None
    card_fault: str = ""  # Why the metadata of its card cannot be read, which hides its licence and any gate.

    @property
    def title(self) -> str:
        return self.repo or self.name

    @property
    def full_title(self) -> str:
        return f"{self.title} with {self.adapter.title}" if self.adapter else self.title

    @property
    def is_embedding_model(self) -> bool:
        return self.metadata.get("pipeline_tag") in EMBEDDING_TASKS

    @property
    def parts(self) -> tuple["Origin", ...]:
        """The base, and the adapter if there is one."""
        return (self, self.adapter) if self.adapter else (self,)


@dataclass(frozen=True)
class RoleReport:
    """The modules of one role, such as attention. `schemes` counts the modules by how they are stored."""

    role: str
    schemes: dict[str, int]
    parameters: int
    weight_bytes: int


@dataclass(frozen=True)
class ArtifactReport:
    """One loadable folder. `bit_map` is lines of text, with a column for each layer.

    `runtimes` lists the runtimes that can load the folder, according to the architecture's plugin. `untested_runtimes`
    lists the ones that hubquant's tests never run. `unfit_runtimes` gives the reason for each runtime that cannot load
    the folder. `float_share` is the share of the layers' linear weights that are not quantized. `largest_splits` has
    the most GPUs, up to eight, over which each server can split the model with tensor parallelism.
    """

    folder: str
    runtimes: list[str]
    untested_runtimes: list[str]
    unfit_runtimes: dict[str, str]
    vision: bool
    bpw: float
    disk_bpw: float
    weight_bytes: int
    shards: dict[str, int]
    roles: list[RoleReport]
    bit_map: list[str]
    bits_by_layer: list[float]
    float_share: float = 0.0
    largest_splits: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class CompanionReport:
    """A weight file that all presets of a folder share, such as GGUF's vision projector."""

    file: str
    size: int
    build: str = ""  # For a drafter: the first build of llama.cpp that runs it, if that is known.


@dataclass(frozen=True)
class RunMemory:
    """What it takes to run the main model on one text of `context` tokens: its weights, its KV cache, and headroom."""

    context: int
    weight_bytes: int
    cache_bytes: int
    headroom_bytes: int
    total_bytes: int


@dataclass(frozen=True, repr=False)
class PlanReport(Result):
    """What a conversion will write, and what it needs.

    `bpw` and `disk_bpw` are those of the first artifact, and `weight_bytes` is the sum of all weight files. `label`
    stands for the preset in the output's name. `variant` names this conversion in a folder that several share.
    `exported` is the plan as a recipe, if one was asked for. `left_out` has the source's files that are not copied.
    `trust_remote_code` says that the source's tokenizer is code. `companions` has the files that all presets share,
    by the part that they hold, such as `vision`.

    Converting needs `memory_bytes` on a CPU, or `device_memory_bytes` on a GPU, and a calibration uses more if it can.
    `min_disk_bytes` is the smallest `--max-disk` for a push. `run_memory` is what running the result needs.
    """

    name: str
    source: Origin
    model_type: str
    format: str
    method: str
    source_bytes: int
    bpw: float
    disk_bpw: float
    weight_bytes: int
    artifacts: list[ArtifactReport]
    modules: dict[str, Packing]
    dropped: dict[str, list[str]]
    notes: list[str]
    memory_bytes: int
    disk_bytes: int
    download_bytes: int
    exported: dict[str, Any] | None = None
    min_disk_bytes: int = 0
    left_out: list[str] = field(default_factory=list)
    trust_remote_code: bool = False
    variant: str = ""
    device_memory_bytes: int = 0
    run_memory: RunMemory | None = None
    label: str = ""
    companions: dict[str, CompanionReport] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.label} in {self.format}"

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True, repr=False)
class VerifyReport(Result):
    """What a verification has checked. `compared` counts the weights whose rows were compared with the source."""

    tensors: int
    weight_bytes: int
    compared: int
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"ok": True, **asdict(self)}


@dataclass(frozen=True)
class KindOfText:
    """An `Evaluation`'s KL divergence on the windows of one kind."""

    kind: str
    windows: int
    kl: float
    kl_error: float
    kl_p99: float


@dataclass(frozen=True, repr=False)
class Evaluation(Result):
    """How far a copy's predictions are from its source's.

    `kl` is the KL divergence from the source to the copy, in nats per token. `kl_p99` is the divergence that one token
    in a hundred exceeds. Each `_error` is a standard error over the windows. `by_kind` is empty unless the text has
    kinds. `drift_by_layer` is the relative distance between the two models' hidden states after each layer. Two
    evaluations compare if they have the same `windows_hash`.
    """

    text: str
    windows: int
    seq_len: int
    kl: float
    kl_error: float
    perplexity: float
    perplexity_error: float
    source_perplexity: float
    source_perplexity_error: float
    top1_agreement: float
    top1_agreement_error: float
    drift_by_layer: list[float]
    notes: list[str] = field(default_factory=list)
    kl_p99: float | None = None
    by_kind: list[KindOfText] = field(default_factory=list)
    windows_hash: str = ""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Published:
    """A repo after a push."""

    repo: str
    url: str
    commit: str
    private: bool


class Pushed(Result, list[Published]):
    """The repos of a push, as a list that also has `notes`. The main model's repo is last."""

    def __init__(self, repos: Iterable[Published] = (), notes: Iterable[str] = ()) -> None:
        super().__init__(repos)
        self.notes = list(notes)

    def to_dict(self) -> dict[str, Any]:
        return {"published": [asdict(repo) for repo in self], "notes": self.notes}


@dataclass(frozen=True, repr=False)
class Conversion(Result):
    """A finished conversion.

    `published` lists the repos in the order in which they were pushed, so the main model is last. `kept` is False if
    the shards went to the Hub as they were finished, so that `output` does not hold the model. `reused` says that an
    earlier run has made these weights, and `refreshed` that this run has renewed their small files or headers.
    """

    output: Path
    plan: PlanReport
    verification: VerifyReport
    evaluation: Evaluation | None
    published: list[Published]
    seconds: float
    kept: bool = True
    reused: bool = False
    refreshed: bool = False
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Add the parts' notes, so that a rung of a ladder has them too."""
        parts = [self.plan, self.verification, *filter(None, [self.evaluation])]
        notes = [*self.notes, *(note for part in parts for note in part.notes)]
        object.__setattr__(self, "notes", list(dict.fromkeys(notes)))

    def to_dict(self) -> dict[str, Any]:
        return {
            "output": str(self.output),
            "kept": self.kept,
            "reused": self.reused,
            "refreshed": self.refreshed,
            "seconds": self.seconds,
            "verification": self.verification.to_dict(),
            "evaluation": self.evaluation.to_dict() if self.evaluation else None,
            "published": [asdict(repo) for repo in self.published],
            **self.plan.to_dict(),
            "notes": self.notes,
        }


@dataclass(frozen=True)
class Failure:
    """A rung that was refused or has failed, with the exit status that it would have had alone."""

    preset: str
    format: str
    error: str
    status: int

    @property
    def title(self) -> str:
        return " in ".join(filter(None, (self.preset, self.format)))


@dataclass(frozen=True, repr=False)
class LadderPlan(Result):
    """The plans of several presets or formats."""

    plans: list[PlanReport]
    failures: list[Failure]
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, **asdict(self)}


@dataclass(frozen=True, repr=False)
class Ladder(Result):
    """The conversions of several presets or formats, with the rungs that an earlier run has made.

    `collections` has the addresses of the collections on the Hub.
    """

    conversions: list[Conversion]
    failures: list[Failure]
    seconds: float
    collections: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return not self.failures

    def to_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "conversions": [conversion.to_dict() for conversion in self.conversions],
            "failures": [asdict(failure) for failure in self.failures],
            "seconds": self.seconds,
            "collections": self.collections,
            "notes": self.notes,
        }


@dataclass(frozen=True)
class Compared:
    """One model of a comparison. `kl` repeats its evaluation's."""

    model: str
    format: str
    weight_bytes: int
    kl: float
    evaluation: Evaluation


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """Several copies of one source, in the order in which they were given."""

    source: str
    results: list[Compared]
    notes: list[str] = field(default_factory=list)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Mirrored:
    """What became of one source in one preset. A watch that could not be listed has its pattern and no `repo`.

    `commit` is the source's, and `size` that of the copy's weight files. `time` is when the result was known, in UTC.
    """

    source: str
    repo: str | None
    status: Status
    reason: str = ""
    published: list[Published] = field(default_factory=list)
    variant: str = ""  # Its preset, if several share the repo.
    commit: str | None = None
    size: int | None = None
    kl: float | None = None
    time: str = ""

    @property
    def title(self) -> str:
        return f"{self.repo}:{self.variant}" if self.variant else self.repo or ""


@dataclass(frozen=True, repr=False)
class MirrorReport(Result):
    """What a mirror's run has done, with a result for each copy.

    `download_bytes` are the source files of its conversions. `stored_bytes` are the weight files of all copies after
    the run. In a dry run, both are what they would be.
    """

    results: list[Mirrored]
    dry_run: bool
    seconds: float
    started: str = ""
    download_bytes: int = 0
    stored_bytes: int = 0
    notes: list[str] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        return dict(Counter(result.status for result in self.results))

    @property
    def ok(self) -> bool:
        return "failed" not in self.counts

    def to_dict(self) -> dict[str, Any]:
        return {"ok": self.ok, "counts": self.counts, **asdict(self)}
