"""One zip file with all that a worker needs: the agent, our own code, and the user's part."""

import ast
import dataclasses
import hashlib
import importlib.metadata
import importlib.resources
import importlib.util
import io
import json
import os
import re
import shlex
import sys
import textwrap
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import gin

from pegasus_jax.config.parsing import GIN_FOLDER
from pegasus_jax.config.sections import SECTIONS, RunConfig, TrainingStage
from pegasus_jax.data.seqio.vocabulary import VOCABULARY_VARIABLE
from pegasus_jax.errors import require
from pegasus_jax.runtime import paths
from pegasus_jax.tpu.pod import agent
from pegasus_jax.training.trackers import extras_for

MAX_BYTES = 100 << 20
PYTHON = "3.13"  # Of the workers. The lock has an older JAX for an older Python.
_PACKAGE = Path(__file__).parents[2]
_INSTALL_FILES = ("setup.py", "pyproject.toml", "requirements.lock", "README.md", "LICENSE")
_SUFFIXES = (".py", ".c", ".gin", ".html", ".txt", ".typed")  # With setup.py's package_data.
_OURS = ("pegasus_jax", "pegasus_tasks", "pegasus_gin", "gin", "seqio", "tensorflow")
_CREDENTIALS = re.compile(r"(WANDB|MLFLOW|DATABRICKS)_\w*(API_KEY|TOKEN|PASSWORD|SECRET)")
_TRACKER_ADDRESSES = ("WANDB_BASE_URL", "MLFLOW_TRACKING_URI")


@dataclasses.dataclass(frozen=True)
class Cargo:
    """What the user asked to have on the workers."""

    stage: TrainingStage | Literal["summarize"]
    arguments: list[str]  # Of that command, beside its gin file.
    workdir: str
    environment: dict[str, str]
    extra_files: list[str]
    shared_filesystem: bool
    # As it is before any --module has added its folder.
    search_path: list[str] = dataclasses.field(default_factory=lambda: list(sys.path))

    def __post_init__(self) -> None:
        for name, value in self.environment.items():
            has_password = name in _TRACKER_ADDRESSES and re.search(r"//[^/]*:[^/]*@", value)
            require(
                value.startswith(agent.SECRET)
                or not (_CREDENTIALS.fullmatch(name) or has_password),
                f"--env {name} holds a credential, which would be stored in the work directory, "
                "or on GKE in the manifest. Put it in Secret Manager, or on GKE in a Kubernetes "
                f"Secret, and pass --env {name}={agent.SECRET}NAME.",
            )


@dataclasses.dataclass(frozen=True)
class Bundle:
    content: bytes
    settings: dict[str, str]  # All but our own code.
    description: list[str]  # Lines for a dry run.

    @property
    def name(self) -> str:
        return f"pegasus-jax-{_digest(self.content)}.zip"


@dataclasses.dataclass(frozen=True)
class Shipment:
    """The user's part of a job. The files keep their places relative to the current folder."""

    values: dict[str, Any]  # Of our settings.
    other_statements: list[str]
    environment: dict[str, str]
    contents: dict[Path, bytes]
    imports: set[str]  # The installed packages that those files import, by top-level name.
    layout: dict[str, Any]  # For `agent.lay_out`.

    @property
    def bindings(self) -> list[str]:
        return [f"{key} = {value!r}" for key, value in self.values.items()]

    def zipped(self, job: dict[str, Any], more: dict[str, bytes]) -> bytes:
        """Without dates, so that the same files give the same bytes."""
        members = {
            "job.json": json.dumps(job | self.layout, indent=1).encode(),
            **{f"files{file}": content for file, content in self.contents.items()},
            **more,
        }
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in members.items():
                archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
        return buffer.getvalue()


def gather_shipment(cargo: Cargo, config: RunConfig, *, with_vocabulary: bool) -> Shipment:
    """Call it while gin still holds the configuration, and after the modules were imported."""
    code, others = _UserCode(), _other_gin_statements()
    imported = [line.split()[1] for line in others if re.match(r"(import|from) ", line)]
    for module in (*config.data.modules, *imported):
        if not module.endswith(".py"):
            code.add_module(module)
        elif not paths.is_remote(module):
            code.add_file(Path(module))
    # A --module adds its own folder there as here: last, where it hides no library.
    added = {str(paths.as_path(m).parent) for m in config.data.modules if m.endswith(".py")}
    roots = set(map(str, code.roots)) - (added - set(map(os.path.abspath, cargo.search_path)))
    files = set(code.files)
    for name in cargo.extra_files:
        found = list(_visible_files(Path(paths.as_path(name))))
        require(bool(found), f"--ship {name} has no file to ship. Give a local file or folder.")
        files.update(found)

    def shipped(name: str) -> str:
        if not _is_local_file(name):
            return name
        files.add(Path(paths.as_path(name)))
        return os.path.relpath(paths.as_path(name))

    def vocabulary(name: str) -> str:
        require(
            with_vocabulary or cargo.shared_filesystem or not _is_local_file(name),
            f"The vocabulary {name} is on this machine, and a manifest has no room for it. Put it "
            "on gs://, and name it there with --vocab.",
        )
        return shipped(name) if with_vocabulary else name

    values = {key: _value(config, key) for key in config.values() if key in config.bound}
    environment = dict(cargo.environment)
    if config.data.modules:
        values["Data.modules"] = tuple(
            shipped(name) if name.endswith(".py") else name for name in config.data.modules
        )
    if config.data.vocab:
        values["Data.vocab"] = vocabulary(config.data.vocab)
    elif vocab := os.environ.get(VOCABULARY_VARIABLE):
        environment[VOCABULARY_VARIABLE] = vocabulary(vocab)
    if folder := os.environ.get("TFDS_DATA_DIR"):
        environment.setdefault("TFDS_DATA_DIR", folder)
    size = sum(file.stat().st_size for file in files)
    require(
        size <= MAX_BYTES,
        f"The files to ship have {size >> 20:,} MiB, and the limit is {MAX_BYTES >> 20}. Put "
        "large files on gs://, and leave them out of --ship.",
    )
    layout = {
        "shared_filesystem": cargo.shared_filesystem,
        "folder": os.getcwd(),
        "python_path": sorted(map(os.path.relpath, roots)),
    }
    contents = {file: file.read_bytes() for file in sorted(files)}
    return Shipment(values, others, environment, contents, code.installed, layout)


def make_bundle(cargo: Cargo, config: RunConfig) -> Bundle:
    project = {name: file.read_bytes() for name, file in project_files().items()}
    shipment = gather_shipment(cargo, config, with_vocabulary=True)
    gin_text = "".join(f"{line}\n" for line in (*shipment.other_statements, *shipment.bindings))
    requirements = _requirements(shipment.imports, project["requirements.lock"].decode())
    requirements += [f".[{extra}]" for extra in extras_for(config.training.trackers)]
    job = {
        "stage": cargo.stage,
        "arguments": cargo.arguments,
        "environment": shipment.environment,
        "python": PYTHON,
        "requirements": requirements,
    }
    ours = {
        "__main__.py": Path(agent.__file__).read_bytes(),
        "run.gin": gin_text.encode(),
        **{f"checkout/{name}": content for name, content in project.items()},
    }
    settings = {key: repr(value) for key, value in shipment.values.items()} | {
        "the command": cargo.stage,
        **({"its arguments": shlex.join(cargo.arguments)} if cargo.stage == "summarize" else {}),
        "other gin statements": repr(shipment.other_statements),
        "--env": repr(shipment.environment),
        **{os.path.relpath(file): _digest(content) for file, content in shipment.contents.items()},
    }
    content = shipment.zipped(job, ours)
    variables = [f"{name}={shlex.quote(value)}" for name, value in cargo.environment.items()]
    command = shlex.join(["pegasus-jax", cargo.stage, *cargo.arguments, "--gin_file=run.gin"])
    description = [
        f"Each worker runs: {' '.join([*variables, command])}",
        f"run.gin:\n{textwrap.indent(gin_text.rstrip(), '  ')}",
        f"The bundle has {len(content) >> 10:,} KiB:",
        *(f"  {each}" for each in ("this copy of pegasus-jax", *shipment.contents, *requirements)),
    ]
    return Bundle(content, settings, description)


def _is_local_file(name: str) -> bool:
    return not paths.is_remote(name) and os.path.isfile(paths.as_path(name))


def _value(config: RunConfig, key: str) -> Any:
    section, name = key.split(".")
    return getattr(getattr(config, section.lower()), name)


def _other_gin_statements() -> list[str]:
    """Imports, bindings of the user's own configurables, and the macros that those use."""
    lines = gin.config_str(max_line_length=1 << 20).splitlines()
    ours = re.compile(rf"#|$|(pegasus_jax\.)?({'|'.join(SECTIONS)})\.\w+ = ")
    macros = {match[1]: line for line in lines if (match := re.match(r"([\w/]+) = ", line))}
    kept = [line for line in lines if not ours.match(line) and line not in macros.values()]
    for line in kept:  # It grows, by macros that may use others.
        kept += [macros.pop(name) for name in re.findall(r"%([\w/]+)", line) if name in macros]
    return kept


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:12]


@dataclasses.dataclass
class _UserCode:
    """Which of the user's files, and which further packages, their modules need."""

    files: set[Path] = dataclasses.field(default_factory=set)
    roots: set[Path] = dataclasses.field(default_factory=set)  # For PYTHONPATH.
    installed: set[str] = dataclasses.field(default_factory=set)  # Top-level names.

    def add_file(self, file: Path) -> None:
        """Follows its imports, also those inside functions. Call it after the file has run."""
        if file not in self.files:
            self.files.add(file)
            for name in _imported_names(file):
                self.add_module(name)

    def add_module(self, name: str) -> None:
        name = name.partition(".")[0]
        if name in sys.stdlib_module_names or name in _OURS or name == "__main__":
            return
        if not (spec := importlib.util.find_spec(name)):
            return  # An optional import, which fails here too.
        for place in map(Path, spec.submodule_search_locations or [str(spec.origin)]):
            if {"site-packages", "dist-packages"} & set(place.parts):
                self.installed.add(name)
            elif place.exists():
                self.roots.add(place.absolute().parent)
                for file in _visible_files(place.absolute()):
                    if file.suffix == ".py":
                        self.add_file(file)


def _requirements(imports: set[str], lock: str) -> list[str]:
    """At this machine's versions, unless the lock has one."""
    providers = importlib.metadata.packages_distributions() if imports else {}
    names = {_normal(each) for top in imports for each in providers.get(top, ())}
    locked = set(map(_normal, re.findall(r"^([\w.-]+)==", lock, re.MULTILINE)))
    return [
        name if name in locked else f"{name}=={importlib.metadata.version(name)}"
        for name in sorted(names)
    ]


def _visible_files(path: Path) -> Iterator[Path]:
    """Hidden files are where credentials live, so none is ever found in a folder."""
    if path.is_file():
        yield path
    elif path.is_dir() and not (path / "pyvenv.cfg").exists():
        for child in sorted(path.iterdir()):
            is_loop = child.is_symlink() and path.resolve().is_relative_to(child.resolve())
            if not child.name.startswith(".") and child.name != "__pycache__" and not is_loop:
                yield from _visible_files(child)


def _imported_names(file: Path) -> Iterator[str]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):  # A file of the package that the job does not import.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module


def _normal(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def project_files() -> dict[str, Path]:
    """Only what installs this code, so no data or secret. By their names in a checkout."""
    copies = _PACKAGE / "install_files"  # setup.py makes them in an installed package.
    files = {n: (copies if copies.exists() else _PACKAGE.parent) / n for n in _INSTALL_FILES}
    tasks = importlib.resources.files("pegasus_tasks")
    for name, folder in {"pegasus_jax": _PACKAGE, "tasks": tasks, "gin": GIN_FOLDER}.items():
        for file in sorted(Path(str(folder)).rglob("*")):
            place = f"{name}/{file.relative_to(str(folder))}"
            if file.suffix in _SUFFIXES and file.parent != copies and "/." not in place:
                files[place] = file
    return files
