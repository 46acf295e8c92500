"""The paper's 12 summarization tasks."""

from pegasus_jax import register_summarization_task

USUAL_SPLITS = {"train": "train", "validation": "validation", "test": "test"}
OTHER_SPLITS = {
    "reddit_tifu": {"train": "train[:80%]", "validation": "train[80%:90%]", "test": "train[90%:]"},
    "billsum": {"train": "train[:90%]", "validation": "train[90%:]", "test": "test"},
}

for name, tfds_name, input_field, target_field in [
    ("aeslc", "aeslc:1.0.0", "email_body", "subject_line"),
    ("arxiv", "scientific_papers/arxiv:1.1.1", "article", "abstract"),
    ("big_patent", "big_patent/all:2.1.2", "description", "abstract"),
    ("billsum", "billsum:3.0.0", "text", "summary"),
    ("cnn_dailymail", "cnn_dailymail:3.4.0", "article", "highlights"),
    ("gigaword", "gigaword:1.2.0", "document", "summary"),
    ("multi_news", "multi_news:2.1.0", "document", "summary"),
    ("newsroom", "newsroom:1.0.0", "text", "summary"),
    ("pubmed", "scientific_papers/pubmed:1.1.1", "article", "abstract"),
    ("reddit_tifu", "reddit_tifu/long:1.1.2", "documents", "tldr"),
    ("wikihow", "wikihow/all:1.2.0", "text", "headline"),
    ("xsum", "xsum:1.1.0", "document", "summary"),
]:
    register_summarization_task(
        name,
        f"tfds:{tfds_name}",
        input_field=input_field,
        target_field=target_field,
        tfds_splits=OTHER_SPLITS.get(name, USUAL_SPLITS),
    )
