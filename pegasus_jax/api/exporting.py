"""export."""

import logging
from typing import Unpack

from pegasus_jax.api.keywords import Options, as_options, with_keywords
from pegasus_jax.api.options import ExportFlags, Path
from pegasus_jax.errors import require

log = logging.getLogger(__name__)

# What reads each format, and the types that it is written in.
_FORMATS = {
    "transformers": ("AutoModelForSeq2SeqLM and AutoTokenizer", ("float32", "bfloat16")),
    "ctranslate2": ("ctranslate2.Translator", ("float32", "int8")),
    "peft": ("PeftModel", ("float32",)),
}


@with_keywords
def export(checkpoint: Path, out: Path, **flags: Unpack[ExportFlags]) -> str:
    """Writes a checkpoint into a new or empty folder, for Transformers, CTranslate2 or PEFT.

    Returns that folder. The keywords are the command's flags:
    """
    return write(as_options(ExportFlags, flags, checkpoint=checkpoint, out=out))


def write(options: Options) -> str:
    (reader, dtypes), dtype = _FORMATS[options.format], options.dtype
    able = " or ".join(name for name, (_, its) in _FORMATS.items() if dtype in its)
    require(
        dtype in dtypes,
        f"--format {options.format} is not written in {dtype}. Give --dtype {' or '.join(dtypes)}, "
        f"or --format {able}.",
    )
    from pegasus_jax.loading import conversion
    from pegasus_jax.runtime import paths

    out = paths.as_path(options.out)
    if options.format == "peft":
        caveats = conversion.export_adapter(options.checkpoint, out)
    elif options.format == "ctranslate2":
        caveats = conversion.export_for_ctranslate2(options.checkpoint, out, dtype)
    else:
        caveats = conversion.export_model(options.checkpoint, out, dtype)
    for caveat in caveats:
        log.info("note: %s", caveat)
    log.info("Exported to %s, for %s.", out, reader)
    return str(out)
