"""Plain references for attention and for estimates by gradient, one prompt at a time."""

import numpy as np
import torch


def attention_of(db, texts, run="base", n_layers=3, n_heads=4):
    """The view as dense arrays, one for each prompt, with NaN where it has no line."""
    found = [np.full((n_layers, n_heads, len(text), len(text)), np.nan) for text in texts]
    query = "SELECT prompt_id, layer, head, pos, key_pos, weight FROM attention WHERE run = ?"
    for prompt, *place, weight in db.sql(query, [run]).fetchall():
        assert np.isnan(found[prompt][*place])
        found[prompt][*place] = weight
    return found


def assert_attention(db, model, texts, k, tolerance=1e-4):
    """Each query has its k largest weights, and no key that it does not see."""
    for found, text in zip(attention_of(db, texts), texts, strict=True):
        expected, is_kept = model.attention(text), ~np.isnan(found)
        np.testing.assert_allclose(found[is_kept], expected[is_kept], atol=tolerance)
        np.testing.assert_array_equal(is_kept.sum(3), np.minimum((expected > 0).sum(3), k))
        assert (np.where(is_kept, 0, expected).max(3) <= np.nanmin(found, 3) + tolerance).all()


def gradients(model, ids, site, layer, objective):
    """A site's rows, and by them the gradient of `objective(log-probabilities)`. Both are [tokens, width]."""
    held = []

    def hold(value):
        held.append(value.clone().requires_grad_())
        return held[0]

    module = model.module(site, layer)
    with (
        module.register_forward_pre_hook(lambda _, args: (hold(args[0]), *args[1:]))
        if site in ("attn_heads", "mlp_hidden", "resid_pre")
        else module.register_forward_hook(lambda _, args, output: hold(output))
    ):
        total = objective(model.model(torch.tensor([ids])).logits[0].log_softmax(1))
    return held[0].detach()[0].numpy(), torch.autograd.grad(total, held[0])[0][0].numpy()


def estimate(model, text, completions, site, layer, effect):
    """Of the first completion's score less any second's. `effect(rows, gradient)` is for one pass."""
    total = 0
    for sign, completion in zip((1, -1), completions, strict=False):
        ids, n = model.ids(text + completion), len(model.ids(text))
        found = gradients(model, ids[:-1], site, layer, lambda logs: logs[range(n - 1, len(logs)), ids[n:]].sum())  # noqa: B023
        total = total + sign * effect(*found)
    return total


def by_head(rows, gradient):
    """What zeroing each head does."""
    return -(rows * gradient).reshape(len(rows), -1, 8).sum((0, 2))


def estimates_of(db, run="sweep", order="layer, head"):
    """[prompts, edits]."""
    query = f"SELECT list(estimate ORDER BY {order}) FROM estimates JOIN sweeps USING (run, edit) WHERE run = ? GROUP BY prompt_id ORDER BY prompt_id"
    return np.array([values for (values,) in db.sql(query, [run]).fetchall()])
