import pytest

from pegasus_jax.decoding.config import DecodingConfig
from pegasus_jax.errors import UserError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beam_size": 0}, "--beam-size is 0"),
        ({"beam_size": 2.5}, "--beam-size is 2.5"),
        ({"beam_size": 257}, "up to 256"),
        ({"alpha": -1.0}, "Decoding.alpha is -1"),
        ({"length_penalty": 0.8}, "'paper' or 'transformers'"),
        ({"early_stopping": "yes"}, "False, True or 'never'"),
        ({"max_length": 0}, "Decoding.max_length is 0"),
        ({"max_length": 10**9}, "from 1 to 16,384"),
        ({"min_length": -1}, "Decoding.min_length is -1"),
        ({"min_length": 9, "max_length": 8}, "is above Decoding.max_length"),
        ({"temperature": float("nan")}, "Decoding.temperature is nan"),
        ({"temperature": 1, "top_p": 0}, "Decoding.top_p is 0"),
        ({"temperature": 1, "seed": -1}, "Decoding.seed is -1"),
        ({"temperature": 1, "beam_size": 4}, "--beam-size 1 to sample"),
        ({"top_k": 5}, "--top-k applies only to sampling"),
        ({"top_p": 0.5}, "--top-p applies only to sampling"),
        ({"seed": 1}, "--seed applies only to sampling"),
        ({"beam_size": 4, "early_stopping": True}, "Add --length-penalty transformers"),
        ({"beamsize": 4}, "Did you mean 'beam_size'"),
    ],
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        DecodingConfig().override(settings)


def test_one_setting_is_enough_to_leave_a_checkpoints_way_of_decoding():
    sampled = DecodingConfig(temperature=0.7, top_k=50)
    assert sampled.override({"top_p": 0.9}).top_p == 0.9
    assert sampled.override({"temperature": 0}).temperature == 0
    theirs = DecodingConfig(beam_size=8, length_penalty="transformers", early_stopping=True)
    assert theirs.override({"length_penalty": "paper"}).length_penalty == "paper"


def test_n_best_needs_as_wide_a_beam_or_sampling():
    DecodingConfig(beam_size=3).check_n_best(3)
    DecodingConfig(temperature=1).check_n_best(3)
    with pytest.raises(UserError, match="Give --beam-size 3 or more"):
        DecodingConfig(beam_size=2).check_n_best(3)
