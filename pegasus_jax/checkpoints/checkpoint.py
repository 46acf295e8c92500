"""Finding a checkpoint, and reading what it says of itself.

A checkpoint is a folder with `weights/`, `about/checkpoint.json` and `about/spiece.model`. One
that training can resume from also has `optimizer/`.
"""

import dataclasses
import functools
import hashlib
import json
from collections.abc import Callable
from typing import Any

from pegasus_jax import paths
from pegasus_jax.checkpoints.foreign.folders import CONFIG_FILE, Folder, HubFolder, is_hub_name
from pegasus_jax.checkpoints.foreign.source import Source, naming
from pegasus_jax.checkpoints.foreign.tensorflow_source import find_prefix, open_tensorflow
from pegasus_jax.checkpoints.foreign.transformers_source import open_transformers
from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import UserError, require
from pegasus_jax.model.config import ModelConfig
from pegasus_jax.text.vocabulary import Vocabulary

FORMAT = 1
ABOUT, DESCRIPTION_FILE, VOCABULARY_FILE = "about", "checkpoint.json", "spiece.model"
COMMIT_FILE = "commit_success.txt"


class DamagedCheckpoint(UserError):
    def __init__(self, path: paths.Path, cause: object) -> None:
        self.summary = f"The checkpoint {path} is damaged: {str(cause).splitlines()[0][:300]}"
        super().__init__(f"{self.summary}\nName an earlier step, or copy this one again.")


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
    origin: list[dict[str, Any]]  # Each stage of training that led here, oldest first.
    run: dict[str, Any]  # What the training loop wants back.

    def to_files(self, checksums: dict[str, int]) -> dict[str, bytes]:
        facts = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        facts |= {
            "model": dataclasses.asdict(self.model),
            "decoding": dataclasses.asdict(self.decoding),
            "vocabulary": self.vocabulary.digest,
            "checksums": checksums,
        }
        return {DESCRIPTION_FILE: seal(facts), VOCABULARY_FILE: self.vocabulary.model}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    path: paths.Path
    about: Description
    checksums: dict[str, int]  # Of each array; in another format, of each file of weights.
    foreign: Source | None = None  # What reads the weights, if they are in another format.

    @classmethod
    def find(cls, name: paths.PathLike) -> "Checkpoint":
        """A work directory's latest step, WORKDIR/best, one step, or a model in another format."""
        if is_hub_name(name):
            return cls._open_foreign(HubFolder(str(name)), open_transformers)
        path = paths.as_path(name)
        for folder in (path / "checkpoints", path):
            if steps := whole_steps(folder):
                return cls.read(folder / str(steps[-1]))
        if CONFIG_FILE in paths.names_in(path):
            return cls._open_foreign(Folder(path), open_transformers)
        if prefix := find_prefix(path):
            opener = functools.partial(open_tensorflow, stem=prefix.name)
            return cls._open_foreign(Folder(prefix.parent), opener)
        remedy = (
            "Give a work directory, WORKDIR/best, WORKDIR/checkpoints/STEP, a folder with "
            f"Transformers' {CONFIG_FILE}, a TensorFlow checkpoint, or a hub name: OWNER/MODEL, "
            "where there is no folder OWNER."
        )
        require(
            paths.exists(path), f"There is no checkpoint at {name}: it does not exist. {remedy}"
        )
        is_step = {ABOUT, "weights"} & set(paths.names_in(path))
        require(bool(is_step), f"There is no checkpoint in {name}. {remedy}")
        require(_is_whole(path), f"The save of {name} was never finished. Name another step.")
        return cls.read(path)

    @classmethod
    def read(cls, path: paths.Path) -> "Checkpoint":
        try:
            content = (path / ABOUT / DESCRIPTION_FILE).read_bytes()
            model = (path / ABOUT / VOCABULARY_FILE).read_bytes()
            facts = unseal(content, path)
            if hashlib.sha256(model).hexdigest() != facts["vocabulary"]:
                raise ValueError(f"{VOCABULARY_FILE} is not the one that was saved")
        except (FileNotFoundError, NotADirectoryError, ValueError) as error:
            raise DamagedCheckpoint(path, error) from error
        checksums = facts.pop("checksums")
        facts |= {
            "model": ModelConfig(**facts["model"]),
            "decoding": DecodingConfig(**facts["decoding"]),
            "vocabulary": Vocabulary(model),
        }
        return cls(path, Description(**facts), checksums)

    @classmethod
    def _open_foreign(cls, folder: Folder, opener: Callable[[Folder], Source]) -> "Checkpoint":
        with naming(folder):
            source = opener(folder)
        stage = {"stage": "import", "tasks": [], "init_from": str(folder.path), "steps": 0}
        about = Description(
            step=0,
            model=source.model,
            vocabulary=source.vocabulary,
            language=source.language,
            input_length=source.input_length,
            target_length=source.target_length,
            decoding=source.decoding,
            decoder_trained=source.decoder_trained,
            origin=[stage | source.origin],
            run={},
        )
        checksums = {name: folder.checksum(name) for name in source.files}
        return cls(folder.path, about, checksums, source)


def whole_steps(folder: paths.Path) -> list[int]:
    """The steps in a folder whose saves were finished, in rising order."""
    names = (name for name in paths.names_in(folder) if name.isdecimal())
    return sorted(int(name) for name in names if _is_whole(folder / name))


def _is_whole(path: paths.Path) -> bool:
    # Orbax ends a save by renaming the folder, or on Cloud Storage by writing a marker.
    if paths.is_remote(path):
        return (path / COMMIT_FILE).exists()
    return path.is_dir() and ".orbax-checkpoint-tmp" not in path.name


def seal(facts: dict[str, Any]) -> bytes:
    """JSON with a format version, and a hash that shows damage which leaves it readable."""
    plain = json.loads(json.dumps(facts))
    return json.dumps({"format": FORMAT, **plain, "sha256": json_digest(plain)}).encode()


def unseal(content: bytes, path: paths.Path) -> dict[str, Any]:
    facts = json.loads(content)
    if not isinstance(facts, dict) or not isinstance(version := facts.pop("format", None), int):
        raise ValueError("its description has no format version")
    require(
        version <= FORMAT,
        f"{path} has format {version}, and this release reads up to {FORMAT}. Upgrade pegasus-jax.",
    )
    if facts.pop("sha256", None) != json_digest(facts):
        raise ValueError("its description is not the one that was saved")
    return facts


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
