"""Which other project's format a name stands for, if any."""

import functools
import json
import logging
import re
from collections.abc import Callable
from pathlib import PureWindowsPath
from typing import Any

from pegasus_jax.checkpoints.checkpoint import (
    Checkpoint,
)
from pegasus_jax.errors import UserError, require
from pegasus_jax.interop.folders import (
    ADAPTER_CONFIG_FILE,
    CONFIG_FILE,
    Folder,
    HubFolder,
    is_hub_name,
)
from pegasus_jax.interop.foreign_model import Vocab, naming
from pegasus_jax.interop.peft_format import open_peft
from pegasus_jax.interop.t5x_format import find_step, open_t5x
from pegasus_jax.interop.tensorflow_format import find_prefix, open_tensorflow
from pegasus_jax.interop.transformers_format import open_transformers
from pegasus_jax.interop.weight_files import has_weight_files
from pegasus_jax.runtime import paths

log = logging.getLogger(__name__)

_TRAINER_STEP, _TRAINER_STATE = re.compile(r"checkpoint-(\d+)"), "trainer_state.json"
_WEIGHT_FILE = re.compile(
    r"(adapter_|pytorch_|flax_|tf_)?model(-\d+-of-\d+)?\.(safetensors|bin|msgpack|h5)"
)


def foreign_model_in(path: paths.Path) -> bool:
    """Whether the folder holds weights in another format."""
    names = paths.names_in(path)
    has_weight_file = any(map(_WEIGHT_FILE.fullmatch, names))
    return has_weight_file or bool(names and (find_prefix(path) or find_step(path)))


def open_foreign(
    name: paths.PathLike,
    base: str | None,
    vocab: Vocab,
    open_base: Callable[[str], Checkpoint],
    *,
    as_base: bool,
) -> Checkpoint | None:
    """`base` is where an adapter's base is, if not where the adapter says."""

    def open_model_or_adapter(folder: Folder, vocab: Vocab) -> Checkpoint:
        if not folder.find(ADAPTER_CONFIG_FILE):
            return open_transformers(folder, vocab)
        has_model = folder.find(CONFIG_FILE) and has_weight_files(folder)
        if has_model and as_base:
            return open_transformers(folder, vocab)
        require(
            not has_model or bool(base),
            "It holds both a model and an adapter, and nothing tells whether the adapter is merged "
            f"already. To apply it, run `pegasus-jax import {name} --base {name} --out DIR`. To "
            f"use the model alone, move {ADAPTER_CONFIG_FILE} away.",
        )
        return open_peft(folder, base, open_base)

    opener: Callable[[Folder, Vocab], Checkpoint] = open_model_or_adapter
    if is_hub_name(name):
        folder: Folder = HubFolder(str(name))
    elif step := _trainer_step(path := paths.as_path(name)):
        # An adapter that names the folder was trained on what lay at its top, not on this step.
        require(not as_base, f"It holds only a Trainer's steps, such as {step}.")
        folder = Folder(step)
    elif {CONFIG_FILE, ADAPTER_CONFIG_FILE} & set(paths.names_in(path)):
        folder = Folder(path)
    elif prefix := find_prefix(path):
        folder, opener = Folder(prefix.parent), functools.partial(open_tensorflow, stem=prefix.name)
    elif step := find_step(path):
        if step != path:
            log.info("Using %s, the latest step that T5X saved.", step)
        folder, opener = Folder(step), open_t5x
    else:
        return None
    with naming(folder):
        return opener(folder, vocab)


def _trainer_step(path: paths.Path) -> paths.Path | None:
    """Of a Trainer's output folder with no model at its top: the best step, or else the latest."""
    found = filter(None, map(_TRAINER_STEP.fullmatch, paths.names_in(path)))
    steps = [path / each[0] for each in sorted(found, key=lambda each: -int(each[1]))]
    if not steps or foreign_model_in(path):
        return None
    for latest in steps:
        if state := _trainer_state(latest):
            # That is the path which it had in training, perhaps on Windows.
            best = path / PureWindowsPath(str(state.get("best_model_checkpoint"))).name
            is_there = best in steps and _trainer_state(best)
            step, which = (best, "best") if is_there else (latest, "latest")
            log.info("Using %s, the %s step that Trainer saved.", step, which)
            return step
    raise UserError(
        f"No step in {path} has both its weights and the {_TRAINER_STATE} that ends a save. If "
        f"{steps[0]} is whole all the same, give that."
    )


def _trainer_state(step: paths.Path) -> dict[str, Any] | None:
    """None unless the step is whole. Trainer saves in place, and writes this file last."""
    try:
        state = json.loads(paths.read_bytes(step / _TRAINER_STATE))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return state if isinstance(state, dict) and foreign_model_in(step) else None
