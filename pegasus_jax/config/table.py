"""What holds for each setting: on resume, from a checkpoint, and in a sweep's digests."""

from typing import Literal, NamedTuple


class Rule(NamedTuple):
    # Whether a resumed run may give another value. A fixed one would change what the weights or the
    # saved position mean. Data may move, and the manifest then checks it; a vocabulary has a hash.
    on_resume: Literal["fixed", "free", "moves", "hashed"]
    # Where a value that is left out comes from: the run that is resumed; that or --init-from; or
    # neither, since it says where this command finds its data and devices.
    inherited: Literal["resume", "always", "never"]
    # The kinds of sweep stage that are given it, by initial: vocab, pretrain, finetune, evaluate.
    used_by: str
    # Those whose digest it enters. Of a path the contents enter instead, and what changes a result
    # by rounding at most stays out.
    digest: str
    # Whether, left out, it follows from the data or a checkpoint, and so has no one default.
    is_derived: bool = False


# A section's row holds for those of its settings that have none of their own.
# fmt: off
RULES = {
    "Model":                        Rule("fixed",  "always", "pf",   "pf", is_derived=True),
    "Objective":                    Rule("fixed",  "resume", "p",    "p"),

    "Data.task":                    Rule("fixed",  "never",  "vpfe", "vpfe"),
    "Data.files":                   Rule("moves",  "never",  "vpfe", ""),
    "Data.validation_files":        Rule("moves",  "never",  "vpfe", ""),
    "Data.sources":                 Rule("moves",  "never",  "vpfe", ""),
    "Data.mixture":                 Rule("free",   "never",  "vpfe", "vpfe"),  # Not its tasks.
    "Data.modules":                 Rule("free",   "never",  "vpfe", ""),
    "Data.tfds_dir":                Rule("free",   "never",  "vpfe", ""),
    "Data.input_field":             Rule("fixed",  "resume", "vpfe", "vpfe"),
    "Data.target_field":            Rule("fixed",  "resume", "vpfe", "vpfe"),
    "Data.preferred_fields":        Rule("fixed",  "always", "pfe",  "pfe", is_derived=True),
    "Data.text_unit":               Rule("fixed",  "resume", "vpfe", "vpfe"),
    "Data.encoding":                Rule("fixed",  "resume", "vpfe", "vpfe"),
    "Data.skip_bad_rows":           Rule("free",   "resume", "vpfe", "vpfe"),
    "Data.splits_by_name":          Rule("fixed",  "resume", "vpfe", ""),
    "Data.train_split":             Rule("fixed",  "resume", "vpf",  "vpf"),
    "Data.validation_share":        Rule("fixed",  "resume", "vpfe", "vpfe"),
    "Data.language":                Rule("fixed",  "always", "pfe",  "pfe", is_derived=True),
    "Data.vocab":                   Rule("hashed", "never",  "pf",   ""),
    "Data.vocab_pieces":            Rule("free",   "resume", "vpf",  "v"),  # Any --model sets it.
    "Data.vocab_type":              Rule("fixed",  "resume", "vpf",  "v"),
    "Data.vocab_lowercase":         Rule("fixed",  "resume", "vpf",  "v"),
    "Data.input_length":            Rule("fixed",  "resume", "pfe",  "pfe"),
    "Data.target_length":           Rule("fixed",  "resume", "pfe",  "pfe"),
    "Data.prefix":                  Rule("fixed",  "always", "pfe",  "pfe", is_derived=True),
    "Data.truncation_side":         Rule("fixed",  "always", "pfe",  "pfe", is_derived=True),
    "Data.long_documents":          Rule("fixed",  "resume", "pfe",  "pfe", is_derived=True),
    "Data.length_groups":           Rule("free",   "resume", "pf",   "pf"),
    "Data.pack":                    Rule("fixed",  "resume", "pf",   "pf"),

    "Training.init_from":           Rule("fixed",  "resume", "pf",   ""),
    "Training.keep_encoder_layers": Rule("fixed",  "resume", "pf",   "pf"),
    "Training.keep_decoder_layers": Rule("fixed",  "resume", "pf",   "pf"),
    "Training.steps":               Rule("free",   "resume", "pf",   "pf", is_derived=True),
    "Training.batch_size":          Rule("free",   "resume", "pf",   "pf", is_derived=True),
    "Training.eval_every":          Rule("free",   "resume", "pf",   "pf", is_derived=True),
    "Training.log_every":           Rule("free",   "resume", "pf",   "",   is_derived=True),
    "Training.validation_examples": Rule("fixed",  "resume", "pf",   "pf"),
    "Training.skip_batches":        Rule("free",   "resume", "pf",   "pf"),
    "Training.profile_steps":       Rule("free",   "never",  "pf",   ""),
    "Training.deterministic":       Rule("free",   "never",  "pf",   "pf"),
    "Training.greedy_validation":   Rule("free",   "resume", "pf",   "pf"),
    "Training.validation_samples":  Rule("free",   "resume", "pf",   ""),
    "Training.best_metric":         Rule("fixed",  "resume", "pf",   "pf"),
    "Training.lower_is_better":     Rule("fixed",  "resume", "pf",   "pf"),
    "Training.patience":            Rule("free",   "resume", "pf",   "pf"),
    "Training.drop_unsupported":    Rule("fixed",  "resume", "f",    "f"),
    "Training.checker":             Rule("moves",  "resume", "f",    "f"),
    "Training.trackers":            Rule("free",   "resume", "pf",   ""),

    "Optimizer.learning_rate":      Rule("free",   "resume", "pf",   "pf", is_derived=True),
    "Optimizer.warmup_steps":       Rule("free",   "resume", "pf",   "pf", is_derived=True),
    "Optimizer.flat_steps":         Rule("free",   "resume", "pf",   "pf", is_derived=True),
    "Optimizer.decay_steps":        Rule("free",   "resume", "pf",   "pf", is_derived=True),
    "Optimizer.name":               Rule("fixed",  "resume", "pf",   "pf"),
    "Optimizer.options":            Rule("fixed",  "resume", "pf",   "pf"),  # May shape its state.
    "Optimizer.frozen":             Rule("fixed",  "resume", "pf",   "pf"),
    "Optimizer.schedule":           Rule("fixed",  "resume", "pf",   "pf"),
    "Optimizer":                    Rule("free",   "resume", "pf",   "pf"),
    "Lora":                         Rule("fixed",  "resume", "pf",   "pf"),

    "Calibration.candidates":       Rule("fixed",  "resume", "f",    "f"),
    "Calibration.diversity":        Rule("fixed",  "resume", "f",    "f"),
    "Calibration.rank_by":          Rule("fixed",  "resume", "f",    "f"),
    "Calibration.lower_is_better":  Rule("fixed",  "resume", "f",    "f"),
    "Calibration":                  Rule("free",   "resume", "f",    "f"),

    "Step.dropout":                 Rule("free",   "resume", "pf",   "pf"),
    "Step.label_smoothing":         Rule("free",   "resume", "pf",   "pf"),
    "Step.microbatches":            Rule("free",   "never",  "pf",   "pf"),
    "Step.seed":                    Rule("fixed",  "resume", "pf",   "pf"),

    "Checkpoints":                  Rule("free",   "resume", "pf",   ""),
    "Hardware":                     Rule("free",   "never",  "pf",   ""),
    "Mesh":                         Rule("free",   "never",  "pfe",  ""),
    "Compute":                      Rule("free",   "never",  "pfe",  ""),
    "Compute.dtype":                Rule("free",   "never",  "pfe",  "pfe"),

    # A sweep's fine-tuning validates greedily by default, and then heeds only a summary's limits.
    "Decoding":                      Rule("free",  "resume", "fe",   "e"),
    "Decoding.max_length":           Rule("free",  "resume", "fe",   "fe"),
    "Decoding.min_length":           Rule("free",  "resume", "fe",   "fe"),
    "Decoding.max_sentences":        Rule("free",  "resume", "fe",   "fe"),
    "Decoding.repetition_penalty":   Rule("free",  "resume", "fe",   "fe"),
    "Decoding.force_start":          Rule("free",  "always", "fe",   "fe", is_derived=True),
    "Decoding.force_end":            Rule("free",  "resume", "fe",   "fe"),
    "Decoding.no_repeat_ngram_size": Rule("free",  "resume", "fe",   "fe"),
}
# fmt: on


def rule(setting: str) -> Rule:
    return RULES.get(setting) or RULES[setting.partition(".")[0]]
