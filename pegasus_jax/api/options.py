"""Each flag of a command and the keyword of its function, declared once."""

import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, TypedDict

from pegasus_jax.metrics.support import DEFAULT_CHECKER
from pegasus_jax.runtime.typed import DataTable

Path = str | os.PathLike[str]
Paths = Path | Sequence[Path]
Names = str | Sequence[str]
Data = Paths | DataTable
GinFiles = Path | Iterable[Path]
Bindings = str | Iterable[str]

VOCAB_HELP = "a SentencePiece model or a tokenizer.json, where no checkpoint gives one"
_CHECKER = f"the T5 that judges support (default: {DEFAULT_CHECKER})"
_ENCODING = "of text files that are not Unicode, such as cp1250 or shift_jis"
FILES: dict[str, Any] = {"nargs": "+", "action": "extend", "metavar": "FILE"}
_REPEATED: dict[str, Any] = {"nargs": 1, "action": "extend"}


class Flag:
    def __init__(
        self, text: str, setting: str | None = None, *, is_positive: bool = False, **parsing: Any
    ) -> None:
        """With a `setting`, it is short for that gin binding. `parsing` is for argparse."""
        self.text, self.setting = f"{text} [{setting}]" if setting else text, setting
        self.is_positive, self.parsing = is_positive, parsing


def flags_of(*groups: type) -> dict[str, tuple[Any, Flag]]:
    """Each one's type and declaration, by its keyword."""
    hints = (typing.get_type_hints(each, include_extras=True) for each in groups)
    return {name: typing.get_args(hint) for own in hints for name, hint in own.items()}


class _SourceFlags(TypedDict, total=False):
    data: Annotated[
        Data,
        Flag("files, globs or folders, tfds:NAME or hf:OWNER/NAME", "Data.files", **FILES),
    ]
    task: Annotated[str, Flag("a task or mixture; with --data it reads those files", "Data.task")]


class ModuleFlags(TypedDict, total=False):
    module: Annotated[
        Paths,
        Flag(
            "a .py file or module that registers tasks, optimizers or trackers",
            "Data.modules",
            metavar="FILE_OR_NAME",
            **_REPEATED,
        ),
    ]


class FieldFlags(TypedDict, total=False):
    input_field: Annotated[str, Flag("the field with the document", "Data.input_field")]
    text_unit: Annotated[
        str,
        Flag(
            "in plain text, a document is a file, paragraph or line",
            "Data.text_unit",
            metavar="UNIT",
        ),
    ]
    encoding: Annotated[str, Flag(_ENCODING, "Data.encoding")]


class EncodingFlags(TypedDict, total=False):
    """For a command without gin settings."""

    encoding: Annotated[str, Flag(_ENCODING)]


class DataFlags(_SourceFlags, ModuleFlags, FieldFlags, total=False):
    target_field: Annotated[str, Flag("the field with the summary", "Data.target_field")]
    skip_bad_rows: Annotated[bool, Flag("skip and count broken rows", "Data.skip_bad_rows")]
    language: Annotated[str, Flag("an ISO 639 code, such as de", "Data.language", metavar="CODE")]


class _InputFlags(TypedDict, total=False):
    vocab: Annotated[Path, Flag(VOCAB_HELP, "Data.vocab", metavar="FILE")]
    input_length: Annotated[int, Flag("tokens in an input row", "Data.input_length")]
    prefix: Annotated[
        str,
        Flag(
            "put before each document, in place of the checkpoint's; '' for none",
            "Data.prefix",
            metavar="TEXT",
        ),
    ]


class _ExampleFlags(DataFlags, _InputFlags, total=False):
    target_length: Annotated[int, Flag("tokens in a target row", "Data.target_length")]


class _LongFlags(TypedDict, total=False):
    long_documents: Annotated[
        Literal["whole", "cut"],
        Flag(
            "of a document that does not fit, read the principal sentences (whole) or the start",
            "Data.long_documents",
        ),
    ]


class _ObjectiveFlags(TypedDict, total=False):
    objective: Annotated[
        str,
        Flag(
            "random, lead, ind_orig, ind_uniq, seq_orig, seq_uniq, stochastic, long, mlm, mlm_gsg "
            "or span_corruption"
        ),
    ]
    gap_ratio: Annotated[
        float,
        Flag(
            "the share of sentences to choose, or in span corruption of tokens",
            "Objective.gap_ratio",
        ),
    ]


class _CheckFlags(TypedDict, total=False):
    check: Annotated[bool, Flag("have a model check each sentence against its document")]
    checker: Annotated[Path, Flag(f"implies --check; {_CHECKER}", metavar="PATH")]


class _MeshFlags(TypedDict, total=False):
    mesh: Annotated[
        str | Mapping[str, int], Flag("devices on each axis", metavar="data=2,fsdp=2,tensor=2")
    ]


class SliceFlags(TypedDict, total=False):
    tpu: Annotated[
        str,
        Flag(
            "a slice such as v5e-256; applies its preset from gin/hardware",
            "Hardware.tpu",
            metavar="SLICE",
        ),
    ]
    slices: Annotated[int, Flag("how many such slices", "Hardware.slices")]


def _kept_layers(stack: str) -> Flag:
    text = f"make a smaller model from these layers of --init-from's {stack}, from 0"
    return Flag(text, f"Training.keep_{stack}_layers", type=int, nargs="+")


class _RunFlags(TypedDict, total=False):
    validation_data: Annotated[
        Data, Flag("else a share of the data is held out", "Data.validation_files", **FILES)
    ]
    model: Annotated[
        str, Flag("tiny (the default), small, base or large; chunks or long reads long documents")
    ]
    init_from: Annotated[
        Path, Flag("a checkpoint or hub model to start from", "Training.init_from", metavar="PATH")
    ]
    steps: Annotated[int, Flag("the step to stop at", "Training.steps")]
    batch_size: Annotated[int, Flag("rows a step, over all hosts", "Training.batch_size")]
    learning_rate: Annotated[float, Flag("its peak", "Optimizer.learning_rate")]
    seed: Annotated[int, Flag("of weights, order, masks and dropout", "Step.seed")]
    save_every: Annotated[int, Flag("steps between saves", "Checkpoints.every_steps")]
    eval_every: Annotated[int, Flag("steps between validations", "Training.eval_every")]
    best_metric: Annotated[
        str,
        Flag(
            "the validation score that chooses WORKDIR/best, such as rouge2, loss or a task's own",
            "Training.best_metric",
        ),
    ]
    patience: Annotated[
        int, Flag("stop after this many validations without a better score", "Training.patience")
    ]
    lora_rank: Annotated[
        int, Flag("freeze the weights, and train an adapter of this rank", "Lora.rank")
    ]
    keep_encoder_layers: Annotated[Sequence[int], _kept_layers("encoder")]
    keep_decoder_layers: Annotated[Sequence[int], _kept_layers("decoder")]
    candidates: Annotated[
        int,
        Flag(
            "calibrate: train a fine-tuned model to rank so many of its own summaries, such as 16",
            "Calibration.candidates",
        ),
    ]
    rank_by: Annotated[
        str,
        Flag(
            "the score that ranks them, such as rouge2, support or a task's own",
            "Calibration.rank_by",
        ),
    ]
    drop_unsupported: Annotated[
        bool,
        Flag(
            "leave out the pairs whose summary its document does not support",
            "Training.drop_unsupported",
        ),
    ]
    checker: Annotated[Path, Flag(_CHECKER, "Training.checker", metavar="PATH")]
    tracker: Annotated[
        Names,
        Flag(
            "also report to wandb, mlflow or one that --module registers",
            "Training.trackers",
            **_REPEATED,
        ),
    ]
    profile_steps: Annotated[
        tuple[int, int],
        Flag(
            "record a trace", "Training.profile_steps", type=int, nargs=2, metavar=("FIRST", "LAST")
        ),
    ]


class PretrainFlags(_ExampleFlags, _RunFlags, _MeshFlags, SliceFlags, _ObjectiveFlags):
    pass


class FinetuneFlags(_ExampleFlags, _RunFlags, _MeshFlags, SliceFlags, _LongFlags):
    pass


class PreviewFlags(_ExampleFlags, _LongFlags, _ObjectiveFlags, total=False):
    model: Annotated[str, Flag("take this model's pre-training defaults")]
    limit: Annotated[int, Flag("examples", is_positive=True, default=3)]
    seed: Annotated[int, Flag("of the masks", "Step.seed")]


class DecodingFlags(TypedDict, total=False):
    beam_size: Annotated[int, Flag("1 is greedy", "Decoding.beam_size")]
    alpha: Annotated[float, Flag("the length penalty's exponent", "Decoding.alpha", metavar="A")]
    length_penalty: Annotated[
        str,
        Flag(
            "paper or transformers: whose penalty and beam search; the number is --alpha",
            "Decoding.length_penalty",
        ),
    ]
    early_stopping: Annotated[
        bool | Literal["never"],
        Flag(
            "Transformers' stop rule: false, true or never",
            "Decoding.early_stopping",
            metavar="RULE",
        ),
    ]
    min_length: Annotated[int, Flag("tokens in a summary", "Decoding.min_length")]
    max_length: Annotated[int, Flag("tokens in a summary", "Decoding.max_length")]
    max_sentences: Annotated[
        int, Flag("keep at most this many sentences, all whole", "Decoding.max_sentences")
    ]
    force_start: Annotated[bool, Flag("write BART's <s> first", "Decoding.force_start")]
    force_end: Annotated[bool, Flag("keep the last token for the end id", "Decoding.force_end")]
    no_repeat_ngram_size: Annotated[
        int,
        Flag("no run of this many tokens comes twice; 0 is off", "Decoding.no_repeat_ngram_size"),
    ]
    repetition_penalty: Annotated[
        float,
        Flag("above 1, written tokens are less likely; 1 is off", "Decoding.repetition_penalty"),
    ]
    diversity: Annotated[
        float,
        Flag(
            "above 0, the --n-best summaries avoid each other's tokens",
            "Decoding.diversity",
            metavar="D",
        ),
    ]
    temperature: Annotated[float, Flag("above 0, sample", "Decoding.temperature", metavar="T")]
    top_k: Annotated[
        int, Flag("sample among this many likeliest tokens; 0 is off", "Decoding.top_k")
    ]
    top_p: Annotated[
        float,
        Flag(
            "sample among the likeliest tokens that reach this probability; 1 is off",
            "Decoding.top_p",
            metavar="P",
        ),
    ]
    seed: Annotated[int, Flag("for sampling", "Decoding.seed")]


class WriterFlags(_InputFlags, _LongFlags, _CheckFlags, _MeshFlags, DecodingFlags, total=False):
    batch_size: Annotated[
        int,
        Flag("documents at a time; fewer of those over 1,024 tokens", is_positive=True, default=16),
    ]


class EvaluateFlags(DataFlags, WriterFlags, total=False):
    split: Annotated[str, Flag("of --task (default: test, else validation)", metavar="S")]
    limit: Annotated[int, Flag("only the first examples", is_positive=True)]
    references: Annotated[
        Literal["raw", "cut"],
        Flag(
            "cut: tokenized and cut to the target length, as in the paper (default: raw)",
            default="raw",
        ),
    ]
    out: Annotated[
        Path,
        Flag(
            "for predictions, scores and a report; an interrupted evaluation goes on there",
            metavar="DIR",
        ),
    ]
    overwrite: Annotated[bool, Flag("replace another one in --out")]
    allow_trained: Annotated[
        bool, Flag("score the data even if the checkpoint was fine-tuned on most of it")
    ]


REFERENCES_HELP = "files that hold the references, joined by `id` or else in order"


class ScoreFlags(_CheckFlags, EncodingFlags, total=False):
    language: Annotated[
        str,
        Flag(
            "an ISO 639 code; any but en keeps every letter (default: the evaluation's; else en, "
            "or und if most of the references' letters are outside a to z)",
            metavar="CODE",
        ),
    ]
    prediction_field: Annotated[str, Flag("(default: prediction)")]
    reference_field: Annotated[
        Names,
        Flag("repeat it for several (default: reference, or a list in `references`)", **_REPEATED),
    ]
    input_field: Annotated[str, Flag("(default: document)")]
    task: Annotated[str, Flag("add this task's own metrics")]
    module: Annotated[
        Paths, Flag("a .py file or a module that registers the task", metavar="FILE", **_REPEATED)
    ]
    report: Annotated[Path, Flag("write an HTML report", metavar="FILE")]


class CompareFlags(ScoreFlags, total=False):
    references: Annotated[Data, Flag(REFERENCES_HELP, metavar="FILE", **_REPEATED)]


class ExportFlags(TypedDict, total=False):
    format: Annotated[
        Literal["transformers", "ctranslate2", "peft"],
        Flag(
            "peft is an adapter alone; the others have any adapter merged (default: transformers)",
            default="transformers",
        ),
    ]
    dtype: Annotated[
        Literal["float32", "bfloat16", "int8"],
        Flag(
            "bfloat16 is for transformers, and int8 for ctranslate2 (default: float32)",
            default="float32",
        ),
    ]
