"""Small T5s that Transformers makes by itself."""

import io

import sentencepiece
import torch
import transformers

from tests.texts import documents

# Few buckets and a short reach, so that short texts meet every kind of bucket.
SMALL = {
    "d_model": 16,
    "d_kv": 8,
    "d_ff": 24,
    "num_heads": 4,
    "num_layers": 3,
    "num_decoder_layers": 2,
    "relative_attention_num_buckets": 8,
    "relative_attention_max_distance": 12,
    "decoder_start_token_id": 0,
}
GATED = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
FORMS = {"t5": ("t5", {}), "v1.1": ("t5", GATED), "mt5": ("mt5", {})}


def random_t5(form, vocab_size):
    kind, settings = FORMS[form]
    config = transformers.AutoConfig.for_model(kind, vocab_size=vocab_size, **SMALL | settings)
    peer = transformers.AutoModelForSeq2SeqLM.from_config(config)
    if form != "t5":  # As it is after loading a released model.
        peer.lm_head.weight = torch.nn.Parameter(peer.lm_head.weight.clone())
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, tensor in peer.named_parameters():
            spread = 1.0 if "relative" in name or "shared" in name else 0.3
            tensor.normal_(float("norm" in name), spread, generator=generator)
    return peer.eval()


def save_small_t5(folder, form="t5", words=()):
    """With 28 rows to spare, as the released ones have."""
    folder.mkdir(exist_ok=True)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(documents(100)),
        model_writer=(pieces := io.BytesIO()),
        vocab_size=56 + len(words),
        user_defined_symbols=[f"▁{word}" for word in words],
        pad_id=0,
        eos_id=1,
        unk_id=2,
        bos_id=-1,
        minloglevel=2,
    )
    (folder / "spiece.model").write_bytes(pieces.getvalue())
    tokenizer = transformers.T5Tokenizer.from_pretrained(folder, model_max_length=64)
    tokenizer.save_pretrained(folder)
    random_t5(form, len(tokenizer) + 28).save_pretrained(folder)
    return folder
