from pegasus_jax.evaluation.scores import Predictions, read_predictions, score


def score_file(name, language=None):
    return score(read_predictions(name).with_language(language))


def score_rows(rows, language):
    return score(Predictions(rows, language))
