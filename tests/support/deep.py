"""Deep models in the graph language. Each takes its weights, and gives the function to trace."""

import numpy as np

import qcc

WIDTH = 64
ROWS = qcc.Spec(("m", WIDTH), "float32")


def weights(random, layers, width=WIDTH):
    shapes = [(width, width)] * 4 + [(width, 2 * width), (2 * width, width), (width,), (2 * width,)]
    return [
        [random.standard_normal(shape, np.float32) * np.float32(0.1) for shape in shapes]
        for _ in range(layers)
    ]


def attention(x, layer, mask=0.0):
    q, k, v = ((x @ w).reshape(-1, 2, w.shape[1] // 2).transpose(1, 0, 2) for w in layer[:3])
    mixed = qcc.softmax(q @ k.mT * 0.25 + mask) @ v
    return mixed.transpose(1, 0, 2).reshape(x.shape) @ layer[3], k


def feed_forward(x, layer):
    return qcc.gelu(x @ layer[4] + layer[7]) @ layer[5]


def pre_norm(layers):
    def model(x):
        for layer in layers:
            x = x + attention(qcc.rms_norm(x, layer[6]), layer)[0]
            x = x + feed_forward(qcc.rms_norm(x), layer)
        return x

    return model


def post_norm(layers):
    def model(x):
        for layer in layers:
            x = qcc.layer_norm(x + feed_forward(x, layer), layer[6])
        return x * 2

    return model


def decoder(layers):
    """It has a mask that all layers share, and returns each layer's keys."""

    def model(x):
        positions, keys = qcc.arange(x.shape[0]), []
        mask = qcc.where(positions[:, None] < positions, np.float32(-1e9), np.float32(0))
        for layer in layers:
            mixed, k = attention(qcc.rms_norm(x), layer, mask)
            x, keys = x + mixed, [*keys, k]
        return x, *keys

    return model


def quantized(layers):
    """Each layer has a scale of its own, as a number."""

    def model(x):
        for number, layer in enumerate(layers):
            q, scale = qcc.quantize_rows(x)
            product = (q @ (layer[0] * 200).astype(np.int8)).astype("float32")
            x = x + qcc.gelu(product * scale[:, None] * (0.004 + 0.001 * number))
        return x

    return model


def alternating(layers):
    def model(x):
        for number, layer in enumerate(layers):
            for w in layer[:2]:
                x = (qcc.relu, qcc.tanh)[number % 2](x @ w.T + layer[6])
        return x

    return model
