"""PEGASUS for one example, in float64 NumPy. It shares no code with the model."""

import numpy as np


def norm(x, weights, config):
    deviation = np.sqrt(x.var(-1, keepdims=True) + config.layer_norm_epsilon)
    return (x - x.mean(-1, keepdims=True)) / deviation * weights["scale"] + weights["bias"]


def dense(x, weights):
    return x @ weights["kernel"] + weights.get("bias", 0)


def log_softmax(x):
    return x - np.logaddexp.reduce(x, axis=-1, keepdims=True)


def attention(x, memory, weights, config, causal=False):
    x = norm(x, weights["norm"], config)
    memory = x if memory is None else memory
    sources = {"query": x, "key": memory, "value": memory}
    split = [np.split(dense(y, weights[name]), config.heads, -1) for name, y in sources.items()]
    heads = []
    for query, key, value in zip(*split, strict=True):
        scores = query @ key.T / np.sqrt(query.shape[1])
        if causal:
            scores[np.triu_indices(len(x), 1)] = -np.inf
        heads.append(np.exp(log_softmax(scores)) @ value)
    return dense(np.concatenate(heads, -1), weights["output"])


def layer_of(tree, index):
    if isinstance(tree, dict):
        return {name: layer_of(value, index) for name, value in tree.items()}
    return tree[index]


def stack(embedded, encoded, weights, depth, config):
    half = config.hidden_size // 2
    span = {"transformers": half, "tensorflow": half - 1}[config.position_frequencies]
    angles = [[t * 10000 ** (-i / span) for i in range(half)] for t in range(len(embedded))]
    x = embedded * np.sqrt(config.hidden_size) + np.hstack([np.sin(angles), np.cos(angles)])
    for index in range(depth):
        layer = layer_of(weights["layers"], index)
        x = x + attention(x, None, layer["self_attention"], config, causal=encoded is not None)
        if encoded is not None:
            x = x + attention(x, encoded, layer["cross_attention"], config)
        ffn = layer["feed_forward"]
        inner = dense(norm(x, ffn["norm"], config), ffn["expand"])
        x = x + dense(np.maximum(inner, 0), ffn["contract"])
    return norm(x, weights["final_norm"], config)


def encode(weights, config, inputs):
    embedded = weights["embedding"][inputs].astype(np.float64)
    return stack(embedded, None, weights["encoder"], config.encoder_layers, config)


def predict(states, weights):
    return log_softmax(states @ weights["embedding"].T + weights.get("logit_bias", 0))


def log_probabilities(weights, config, inputs, prefix):
    """The distribution of the first token, and of the token after each one of the prefix."""
    embedded = weights["embedding"][[0, *prefix]].astype(np.float64)
    if config.start_token == "zero":
        embedded[0] = 0
    encoded = encode(weights, config, inputs)
    states = stack(embedded, encoded, weights["decoder"], config.decoder_layers, config)
    return predict(states, weights)


def cross_entropies(predicted, targets, smoothing):
    return [
        -(1 - smoothing) * row[target] - smoothing * row.mean()
        for row, target in zip(predicted, targets, strict=True)
        if target != 0
    ]


def mean_loss(weights, config, examples, smoothing=0.0):
    losses = []
    for example in examples:
        predicted = log_probabilities(weights, config, example["inputs"], example["targets"][:-1])
        losses += cross_entropies(predicted, example["targets"], smoothing)
    return np.mean(losses)


def mean_mlm_loss(weights, config, examples):
    losses = []
    for example in examples:
        predicted = predict(encode(weights, config, example["inputs"]), weights)
        losses += cross_entropies(predicted, example["mlm_targets"], 0.0)
    return np.mean(losses)
