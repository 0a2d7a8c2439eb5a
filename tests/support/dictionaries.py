"""Random dictionaries, their arithmetic written out plainly, and their files as each library lays them out."""

import json

import numpy as np
import safetensors.numpy

KINDS = ("relu", "jumprelu", "topk", "gated")
RANDOM = "ignore:Dictionary .* (explains|has only)"  # which is true of a random one


class Plain:
    def __init__(self, kind="topk", width=32, n_features=80, seed=0, output=None, subtract_b_dec=False):
        random, output = np.random.default_rng(seed), output or width
        shapes = {"W_enc": (width, n_features), "W_dec": (n_features, output), "b_dec": (output,)}
        own = {"gated": ["b_gate", "b_mag", "r_mag"], "jumprelu": ["b_enc", "threshold"]}.get(kind, ["b_enc"])
        shapes |= dict.fromkeys(own, (n_features,))
        self.tensors = {name: random.normal(0, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}
        self.k, self.subtract_b_dec = 5 if kind == "topk" else None, subtract_b_dec

    def save(self, db, name="sae", **options):
        db.save_dictionary(name, self.tensors, k=self.k, subtract_b_dec=self.subtract_b_dec, **options)
        return self

    def encode(self, rows):
        own = {name: values.astype(np.float64) for name, values in self.tensors.items()}
        products = (rows - own["b_dec"] if self.subtract_b_dec else rows) @ own["W_enc"]
        if "r_mag" in own:
            return (products + own["b_gate"] > 0) * (products * np.exp(own["r_mag"]) + own["b_mag"]).clip(0)
        values = products + own["b_enc"]
        if self.k:
            return (values >= np.sort(values)[:, [-self.k]]) * values.clip(0)
        return (values > own.get("threshold", 0)) * values.clip(0)

    def decode(self, features):
        return features @ self.tensors["W_dec"] + self.tensors["b_dec"]


def explained(rebuilt, rows):
    return 1 - np.square(rebuilt - rows).sum() / np.square(rows - rows.mean(0)).sum()


def assert_features(db, keys, expected, where="true", tolerance=1e-3):
    """The view has just the non-zeros of `expected`, each once. `keys` is a selection, or each row's prompt and pos."""
    if hasattr(keys, "metadata"):
        keys = zip(*keys.metadata(["prompt_id", "pos"]).to_pydict().values(), strict=True)
    places, found = {key: i for i, key in enumerate(keys)}, np.zeros_like(expected)
    for prompt, pos, feature, value in db.sql(
        f"SELECT prompt_id, pos, feature, value FROM features WHERE {where}"
    ).fetchall():
        assert value and not found[places[prompt, pos], feature]
        found[places[prompt, pos], feature] = value
    assert found.any()
    np.testing.assert_allclose(found, expected, atol=tolerance, rtol=tolerance)


def write(folder, weights, tensors, config=None, config_name="cfg.json"):
    folder.mkdir(parents=True)
    if weights.endswith(".npz"):
        np.savez(folder / weights, **tensors)
    else:
        safetensors.numpy.save_file(
            {name: np.ascontiguousarray(one) for name, one in tensors.items()}, folder / weights
        )
    if config is not None:
        (folder / config_name).write_text(json.dumps(config))
    return folder


def saelens(folder, tensors, **config):
    return write(folder, "sae_weights.safetensors", tensors, config)


def sparsify(folder, tensors, **config):
    own = dict(tensors)
    own["encoder.weight"], own["encoder.bias"] = own.pop("W_enc").T, own.pop("b_enc")
    return write(folder, "sae.safetensors", own, {"k": 5, **config})
