"""Small BARTs that Transformers and tokenizers make themselves, and comparisons for any model."""

import jax
import numpy as np
import peft
import tokenizers
import torch
import transformers

from pegasus_jax.checkpoints.arrays import abstract_trained, restore
from pegasus_jax.data.packing import Example, Layout, pack_all
from pegasus_jax.loading.opening import open_checkpoint
from pegasus_jax.model.config import NO_LORA, ComputeConfig
from pegasus_jax.text.vocabulary import cut_and_end
from pegasus_jax.training.config import StepConfig
from pegasus_jax.training.step import abstract_state, initial_state, make_train_step
from tests.interop.foreign import SMALL, our_logits, weights_at
from tests.model.support import mesh_of
from tests.texts import documents


def save_small_bart(folder, *, has_mask_row=True, added=(), **settings):
    """The mask is the last id, as in the released models."""
    folder.mkdir(exist_ok=True)
    learner = tokenizers.ByteLevelBPETokenizer()
    first = ["<s>", "<pad>", "</s>", "<unk>"]
    learner.train_from_iterator(documents(100), 400, show_progress=False, special_tokens=first)
    learner.save_model(str(folder))
    tokenizer = transformers.BartTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(added), special_tokens=True)
    tokenizer.save_pretrained(folder)

    sizes = {"vocab_size": len(tokenizer) - (not has_mask_row)}
    usual = {"activation_function": "gelu", "scale_embedding": False}
    peer = transformers.BartForConditionalGeneration(
        transformers.BartConfig(**SMALL | sizes | usual | settings)
    )
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in peer.named_parameters():
            is_scale = "norm" in name and name.endswith("weight")
            tensor.normal_(float(is_scale), 0.4, generator=generator)
        peer.final_logits_bias.normal_(0, 0.25, generator=generator)
        peer.final_logits_bias[0, :3] = torch.tensor([0.5, -20, 2.5])  # Summaries end, unpadded.
    peer.save_pretrained(folder)
    return folder


def load(name, **options):
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, **options)
    return transformers.AutoTokenizer.from_pretrained(name), peer.eval()


def longest_input(tokenizer, peer):
    return getattr(peer.config, "max_position_embeddings", tokenizer.model_max_length)


def generate(name, texts, **settings):
    tokenizer, peer = load(name)
    most = longest_input(tokenizer, peer)
    inputs = tokenizer(texts, padding=True, truncation=True, max_length=most, return_tensors="pt")
    ids = peer.generate(**inputs, **settings)
    return [text.strip() for text in tokenizer.batch_decode(ids, skip_special_tokens=True)]


def largest_logit_error(name, rows, mesh=None, loaded=None, *, relative=False):
    """Each side encodes the texts with its own tokenizer. `relative`: to the largest logit."""
    tokenizer, peer = loaded or load(name)
    about, most = open_checkpoint(name).about, longest_input(tokenizer, peer)
    ours, theirs = [], []
    for texts in ([row[key] for row in rows] for key in ("document", "summary")):
        cut = [cut_and_end(ids, most) for ids in about.vocabulary.encode_all(texts)]
        ours.append(np.stack([np.pad(ids, (0, max(map(len, cut)) - len(ids))) for ids in cut]))
        options = {"padding": True, "truncation": True, "max_length": most}
        theirs.append(tokenizer(texts, return_tensors="pt", **options))
    with torch.no_grad():
        expected = peer(**theirs[0], labels=theirs[1].input_ids).logits.numpy()
    first = [2, 0, 1] if about.vocabulary.kind == "bart" else [0, 1, 2]
    logits = our_logits(name, *ours, mesh)[..., [*first, *range(3, about.model.vocab_size)]]
    error = np.abs(logits - expected)[ours[1] != 0].max()
    return error / np.abs(expected[ours[1] != 0]).max() if relative else error


def losses_of_both(name, batches, config, lengths):
    """Fine-tuning without dropout: ours on packed rows, and PyTorch's on padded ones.

    `name` may be PEFT's folder. PyTorch computes in fp64: in fp32 it drifts further from that than
    we do.
    """
    source, mesh, lora = open_checkpoint(name), mesh_of(), NO_LORA
    about, base = source.about, source.about.adaptation.base if source.about.adaptation else name
    rates = "dropout", "attention_dropout", "activation_dropout"
    off = dict.fromkeys(["dropout_rate"] if about.model.family == "t5" else rates, 0.0)
    tokenizer, peer = load(base, dtype=torch.float64, **off)
    parameters = {"weights": weights_at(base)}
    if about.adaptation:
        peer = peft.PeftModel.from_pretrained(peer, name, is_trainable=True).double()
        parameters |= restore(source, abstract_trained(about, mesh))
        lora = about.adaptation.lora
    trained = [each for each in peer.train().parameters() if each.requires_grad]
    if config.name == "adamw":
        optimizer = torch.optim.AdamW(trained, config.learning_rate, weight_decay=0)
    else:
        optimizer = transformers.Adafactor(trained, config.learning_rate, relative_step=False)
    state = initial_state(parameters, abstract_state(about.model, mesh, config, lora), config)
    settings = StepConfig(dropout=0.0, label_smoothing=0.1)
    step = make_train_step(about.model, ComputeConfig(), config, settings, mesh, lora)

    ours, theirs = [], []
    for rows in batches:
        sides = [[row[key] for row in rows] for key in ("document", "summary")]
        encoded = (
            [cut_and_end(ids, length) for ids in about.vocabulary.encode_all(texts)]
            for texts, length in zip(sides, lengths, strict=True)
        )
        (batch,) = pack_all(map(Example, *encoded), Layout(len(rows), *lengths, pack=True))
        state, metrics = step(state, batch)
        ours.append(float(jax.block_until_ready(metrics)["loss"]))

        inputs, targets = (
            tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
            for texts, length in zip(sides, lengths, strict=True)
        )
        logits = peer(**inputs, labels=targets.input_ids).logits
        loss = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1),
            targets.input_ids.flatten(),
            ignore_index=tokenizer.pad_token_id,
            label_smoothing=0.1,
        )
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        theirs.append(loss.item())
    return ours, theirs
