"""Finding a checkpoint, and reading what it says of itself.

A checkpoint is a folder with `weights/`, `about/checkpoint.json`, and `about/spiece.model` or
`about/tokenizer.json`. One that training can resume from also has `optimizer/`. A LoRA run's has
`adapter/` in place of `weights/`, and a fine-tuned one has `about/documents.bin`.
"""

import dataclasses
import hashlib
import itertools
import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from pegasus_jax.data.fingerprints import NO_DOCUMENTS, Fingerprints
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import UserError, require
from pegasus_jax.model.config import LoraConfig, ModelConfig
from pegasus_jax.runtime import paths
from pegasus_jax.runtime.hashing import digest
from pegasus_jax.runtime.internals import COMMIT_FILE, UNFINISHED_SUFFIX
from pegasus_jax.store import formats
from pegasus_jax.text.vocabulary import SentencePieceVocabulary, TokenizersVocabulary, Vocabulary
from pegasus_jax.text.window import LongDocuments, Side

ABOUT, DESCRIPTION_FILE, DOCUMENTS_FILE = "about", "checkpoint.json", "documents.bin"
STEP_FOLDERS = "checkpoints", "best"  # Of a work directory.
VOCABULARY_FILES = SentencePieceVocabulary.file_name, TokenizersVocabulary.file_name


class DamagedCheckpoint(UserError):
    def __init__(
        self,
        path: paths.Path,
        cause: object,
        remedy: str = "Name an earlier step, or copy this one again.",
    ) -> None:
        self.summary = f"The checkpoint {path} is damaged: {str(cause).splitlines()[0][:300]}"
        super().__init__(f"{self.summary}\n{remedy}")


@dataclasses.dataclass(frozen=True)
class Adaptation:
    """What an adapter is, and which weights it belongs to."""

    lora: LoraConfig
    base: str  # A path, or a hub name, which gains its @COMMIT when the base is read.
    base_digest: str | None = None  # Of its arrays. None until the base has been read.
    base_files: str | None = None  # Until then, the digest of the base as it is stored.
    copy: str | None = None  # Of a base that its own run may remove.

    @property
    def copy_name(self) -> str:
        return f"base-{str(self.base_digest)[:12]}"

    @property
    def place(self) -> str:
        """Where to read the base."""
        return self.copy if self.copy and is_whole_step(paths.Path(self.copy)) else self.base


@dataclasses.dataclass(frozen=True)
class Description:
    """All that is needed, beside the weights, to use them."""

    step: int
    model: ModelConfig
    vocabulary: Vocabulary
    language: str
    input_length: int
    target_length: int
    decoding: DecodingConfig
    decoder_trained: bool  # False after MLM alone.
    # Each stage that led here, oldest first. Training's have the digests of their Origin.
    origin: list[dict[str, Any]]
    run: dict[str, Any]  # What the training loop wants back.
    adaptation: Adaptation | None = None
    fields: tuple[str, str] = ("", "")  # The document and summary that it was fine-tuned on.
    documents: Fingerprints = NO_DOCUMENTS  # Those that it or its ancestors were fine-tuned on.
    prefix: str = ""  # What it expects before each document.
    truncation_side: Side = "right"
    long_documents: LongDocuments = "whole"
    # Why an imported model's decoding cannot be followed, by the setting that would replace that.
    unfollowed: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def trained(self) -> str:
        """The item that holds what was learned."""
        return "adapter" if self.adaptation else "weights"

    @property
    def run_id(self) -> str | None:
        """The same in all steps of a run."""
        return self.origin[-1].get("run") if self.origin else None

    @property
    def given_language(self) -> str | None:
        """None if the user left it to the data, so that other data decides anew."""
        said = [stage["language_given"] for stage in self.origin if "language_given" in stage]
        return self.language if (said[-1] if said else self.language != "en") else None

    def require_followed(self, given: Mapping[str, Any] | None = None) -> None:
        """`given` are the user's decoding settings, in a command that takes some."""
        for name, cause in self.unfollowed.items():
            flag = f"--{'no-' * name.startswith('force')}{name.replace('_', '-')}"
            has_flag = given is not None and hasattr(self.decoding, name)
            require(
                name in (given or ()),
                f"{cause} Remove that key, in a copy of the folder, to go without it."
                + f" Or give {flag} in its place." * has_flag,
            )

    def decoding_with(self, given: Mapping[str, Any]) -> DecodingConfig:
        self.require_followed(given)
        length = self.decoding.max_length or self.target_length
        return self.decoding.under({"max_length": length}).override(given)

    def at(self, step: int, **run: Any) -> "Description":
        """The same run, later."""
        origin = [*self.origin[:-1], self.origin[-1] | {"steps": step}]
        return dataclasses.replace(self, step=step, origin=origin, run=self.run | run)

    def to_files(self, checksums: dict[str, int]) -> dict[str, bytes]:
        facts = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        facts |= {
            "model": vars(self.model),
            "decoding": vars(self.decoding),
            "vocabulary": self.vocabulary.digest,
            "vocabulary_file": self.vocabulary.file_name,
            "documents": hashlib.sha256(self.documents.content).hexdigest(),
            "adaptation": self.adaptation and dataclasses.asdict(self.adaptation),
            "checksums": checksums,
        }
        files = {DESCRIPTION_FILE: seal(facts), self.vocabulary.file_name: self.vocabulary.model}
        return files | ({DOCUMENTS_FILE: self.documents.content} if self.documents else {})


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: paths.Path
    about: Description
    checksums: dict[str, int]  # Of each array; in another format, of each file of weights.
    # Reads one weight by its name, if they are in another format.
    read_foreign: Callable[[str], np.ndarray] | None = None

    @property
    def name(self) -> str:
        """Its path. Of a copy that we hold, the path that it was made from."""
        return self.about.run.get("held_from", str(self.path))

    @property
    def digest(self) -> str:
        """Of all that decides its outputs, without reading its arrays."""
        # Without defaults, so that a release may add a setting and keep the digests.
        model = dict(vars(self.about.model).items() - vars(ModelConfig()).items())
        parts: list[Any] = [self.checksums, model, self.about.vocabulary.digest]
        if own := self.about.adaptation:
            parts += [own.lora.scale, own.lora.base_dtype, own.base_digest or own.base_files]
        return digest(parts)

    @classmethod
    def latest_in(cls, path: paths.Path) -> "Checkpoint | None":
        """The first of `ranked_in`."""
        return next(cls.ranked_in(path), None)

    @classmethod
    def ranked_in(cls, path: paths.Path) -> Iterator["Checkpoint"]:
        """A work directory's steps from the last back, or those of WORKDIR/best from the best."""
        for folder in (path / "checkpoints", path):
            if steps := whole_steps(folder):
                saved = (folder / str(step) for step in reversed(steps))
                sound = map(cls.read, itertools.filterfalse(is_blown_up, saved))
                if not (last := next(sound, None)):
                    raise DamagedCheckpoint(
                        folder / str(steps[-1]),
                        "its run had blown up, and saved none before that.",
                        "Train again with a lower --learning-rate.",
                    )
                ranked = itertools.chain([last], sound)
                if "merit" in last.about.run:
                    return iter(sorted(ranked, key=_rank_of))
                return ranked
        return iter(())

    @classmethod
    def read(cls, path: paths.Path) -> "Checkpoint":
        def checked(name: str, sha256: str) -> bytes:
            if sha256 == hashlib.sha256().hexdigest():
                return b""
            content = (path / ABOUT / name).read_bytes()
            if hashlib.sha256(content).hexdigest() != sha256:
                raise ValueError(f"{name} is not the one that was saved")
            return content

        try:
            facts = unseal(paths.read_bytes(path / ABOUT / DESCRIPTION_FILE), path)
            model = checked(facts.pop("vocabulary_file"), facts["vocabulary"])
            documents = checked(DOCUMENTS_FILE, facts["documents"])
        except (FileNotFoundError, NotADirectoryError, ValueError) as error:
            raise DamagedCheckpoint(path, error) from error
        checksums = facts.pop("checksums")
        facts |= {
            "model": ModelConfig(**facts["model"]),
            "decoding": DecodingConfig(**facts["decoding"]),
            "vocabulary": Vocabulary(model),
            "fields": tuple(facts["fields"]),
            "documents": Fingerprints(documents),
        }
        if adaptation := facts["adaptation"]:
            lora = LoraConfig(**adaptation["lora"] | {"targets": (*adaptation["lora"]["targets"],)})
            facts["adaptation"] = _with_nearest_copy(
                Adaptation(**adaptation | {"lora": lora}), path
            )
        return cls(path, Description(**facts), checksums)

    def amend(self, decoding: DecodingConfig | None = None, **run: Any) -> None:
        """Records what a run has learned since the save, in one write that leaves the arrays."""
        run, decoding = self.about.run | run, decoding or self.about.decoding
        files = dataclasses.replace(self.about, run=run, decoding=decoding).to_files(self.checksums)
        paths.write_bytes(self.path / ABOUT / DESCRIPTION_FILE, files[DESCRIPTION_FILE])


def _with_nearest_copy(adaptation: Adaptation, step: paths.Path) -> Adaptation:
    """The copy of a base moves with the folder that holds the adapter's steps."""
    folder = step.parent.parent if step.parent.name in STEP_FOLDERS else step.parent
    copy = folder / adaptation.copy_name
    return dataclasses.replace(adaptation, copy=str(copy)) if is_whole_step(copy) else adaptation


def rank_among_best(merit: float, step: int) -> tuple[float, float]:
    """Lower is better. Of equal merits the earliest step wins, but a trained one beats step 0."""
    return -merit, step or math.inf


def _rank_of(best: Checkpoint) -> tuple[float, float]:
    return rank_among_best(best.about.run.get("merit", -math.inf), best.about.step)


def is_run_step(path: paths.Path) -> bool:
    """Whether a run may remove it, as it goes on."""
    is_among_steps = any(each.parent.name in STEP_FOLDERS for each in (path, paths.real(path)))
    return is_among_steps and paths.exists(path / ABOUT / DESCRIPTION_FILE)


def whole_steps(folder: paths.Path) -> list[int]:
    """The steps in a folder whose saves were finished, in rising order."""
    names = (name for name in paths.names_in(folder) if name.isdecimal())
    return sorted(int(name) for name in names if is_whole_step(folder / name))


def is_blown_up(step: paths.Path) -> bool:
    """Whether its run has marked it so. Damage is left for `Checkpoint.read` to report."""
    try:
        return "blown_up" in unseal(paths.read_bytes(step / ABOUT / DESCRIPTION_FILE), step)["run"]
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return False


def is_whole_step(path: paths.Path) -> bool:
    # Orbax ends a save by renaming the folder, or on Cloud Storage by writing a marker.
    if paths.is_remote(path):
        return (path / COMMIT_FILE).exists()
    return path.is_dir() and UNFINISHED_SUFFIX not in path.name


def seal(facts: dict[str, Any]) -> bytes:
    """JSON with a format version, and a hash that shows damage which leaves it readable."""
    plain = json.loads(json.dumps(facts))
    return json.dumps(
        formats.stamped("checkpoint", plain | {"sha256": json_digest(plain)})
    ).encode()


def unseal(content: bytes, path: paths.Path) -> dict[str, Any]:
    stored = json.loads(content)
    formats.version_of("checkpoint", stored, path)  # A later format may be sealed in another way.
    if stored.pop("sha256", None) != json_digest(
        {k: x for k, x in stored.items() if k != "format"}
    ):
        raise ValueError("its description is not the one that was saved")
    return formats.opened("checkpoint", stored, path)


def json_digest(value: Any) -> str:
    return digest([value])
