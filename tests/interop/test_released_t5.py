"""The released T5s against Transformers. Random weights would hide a wrong scale or token."""

import numpy as np
import pytest

from pegasus_jax import Summarizer
from pegasus_jax.training.config import OptimizerConfig
from tests.interop import barts
from tests.interop.test_released_bart import ARTICLE, emails, released
from tests.texts import read_rows

NAMES = "google-t5/t5-small", "google/flan-t5-small", "google/flan-t5-base"


def generated(name, texts):
    """With the settings that the model's config has for summaries, as a caller must give them."""
    settings = dict(barts.load(name)[1].config.task_specific_params["summarization"])
    prefix = settings.pop("prefix")
    batches = (texts[start : start + 5] for start in range(0, len(texts), 5))
    prefixed = ([prefix + text for text in batch] for batch in batches)
    return [summary for batch in prefixed for summary in barts.generate(name, batch, **settings)]


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_the_logits_and_the_summary_are_those_of_transformers(name):
    (summary,) = generated(released(name), [ARTICLE])
    assert Summarizer(name, long_documents="cut").summarize([ARTICLE]) == [summary]
    assert "bridge" in summary
    rows = [{"document": f"summarize: {ARTICLE * 3}", "summary": ARTICLE * 2}]  # Past the reach.
    error = barts.largest_logit_error(name, rows, relative=True)
    print(f"The logits differ by {error:.1e} of the largest.")
    assert error < 1e-4


@pytest.mark.parametrize(
    ("name", "count"),
    [
        pytest.param(NAMES[0], 10, marks=pytest.mark.slow),
        *(pytest.param(name, 50, marks=pytest.mark.full) for name in NAMES),
    ],
)
def test_beam_summaries_of_real_articles_equal_those_of_transformers(real_data, name, count):
    rows = read_rows(real_data / "pairs" / "cnn_dailymail_test.jsonl.gz")[:count]
    texts = [row["document"].strip() for row in rows]
    ours = Summarizer(released(name), long_documents="cut").summarize(texts)
    equal = sum(one == other for one, other in zip(ours, generated(name, texts), strict=True))
    print(f"{equal} of {count} are equal.")
    assert equal >= 0.96 * count


@pytest.mark.parametrize(
    ("name", "tolerance"),
    [
        # Rounding grows in the model with ReLU: PyTorch's own fp32 strays 6e-4 from its fp64.
        pytest.param(NAMES[0], 1e-3, marks=pytest.mark.full),
        pytest.param(NAMES[1], 2e-5, marks=pytest.mark.slow),
        pytest.param(NAMES[2], 2e-5, marks=pytest.mark.full),
    ],
)
def test_twenty_losses_equal_those_of_pytorch(real_data, name, tolerance):
    # On the first 80, rounding grows: flan-t5-small strays 1e-4 in PyTorch's own fp32.
    later = emails(real_data, 160)[80:]
    rows = [row | {"document": f"summarize: {row['document']}"} for row in later]
    batches = [rows[start : start + 4] for start in range(0, 80, 4)]
    ours, theirs = barts.losses_of_both(released(name), batches, OptimizerConfig(2e-4), (96, 16))
    print("The largest relative difference is", np.abs(np.divide(ours, theirs) - 1).max())
    np.testing.assert_allclose(ours, theirs, rtol=tolerance)
