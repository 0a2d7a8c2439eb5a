"""Reading each library's files. `make test-dictionaries` holds the same to files that the libraries wrote."""

import huggingface_hub
import numpy as np
import pytest
import torch

import actdb
from tests.support.dictionaries import KINDS, RANDOM, Plain, assert_features, explained, saelens, sparsify, write

pytestmark = pytest.mark.filterwarnings(RANDOM)
ROWS = np.random.default_rng(0).normal(0.5, 1, (50, 32)).astype(np.float32)
HOOK = {"hook_name": "blocks.2.hook_resid_post"}


def check(db, features, rebuilt=None, rows=ROWS):
    """Encode `ROWS` where the dictionary says that it lies."""
    ((site, layer),) = db.sql("SELECT coalesce(site, 'resid_post'), coalesce(layer, 0) FROM dictionaries").fetchall()
    db.import_activations(ROWS, run="base", site=site, layer=layer)
    (line,) = db.encode(None, "sae").features
    assert_features(db, db.select(), features)
    assert line["features_per_row"] == np.count_nonzero(features) / len(ROWS)
    assert line["variance_explained"] == (
        None if rebuilt is None else pytest.approx(explained(rebuilt, rows), rel=1e-4)
    )
    return site, layer


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("subtracts", [False, True])
@pytest.mark.parametrize("source", ["tensors", "saelens"])
def test_each_kind(db, tmp_path, kind, subtracts, source):
    plain = Plain(kind, subtract_b_dec=subtracts)
    if source == "tensors":
        plain.save(db, site="resid_post", layer=2)
    else:
        config = {
            "architecture": kind.replace("relu", "standard") if kind == "relu" else kind,
            "k": 5,
            "metadata": HOOK,
        }
        config |= {} if subtracts else {"apply_b_dec_to_input": False}
        db.save_dictionary("sae", saelens(tmp_path / "sae", plain.tensors, **config))
    assert check(db, plain.encode(ROWS), plain.decode(plain.encode(ROWS))) == ("resid_post", 2)
    assert db.sql("SELECT kind, width, n_features FROM dictionaries").fetchall() == [(kind, 32, 80)]


def test_an_old_saelens_config(db, tmp_path):
    plain = Plain(subtract_b_dec=True)
    config = {"architecture": "standard", "activation_fn_str": "topk", "activation_fn_kwargs": {"k": 5}, "lr": 1}
    config |= {"hook_point": "blocks.1.attn.hook_z", "normalize_activations": False}
    db.save_dictionary("sae", saelens(tmp_path / "sae", plain.tensors | {"scaling_factor": np.ones(80)}, **config))
    assert check(db, plain.encode(ROWS), plain.decode(plain.encode(ROWS))) == ("attn_heads", 1)


@pytest.mark.parametrize("setting", ["center", "layer_norm", "constant_norm_rescale"])
def test_rows_that_are_normalised_first(db, tmp_path, setting):
    plain, means = Plain("relu", subtract_b_dec=True), ROWS.mean(1, keepdims=True)
    shift, scale, config = {
        "center": (means, 1, {"model_from_pretrained_kwargs": {"center_writing_weights": True}}),
        "layer_norm": (means, ROWS.std(1, ddof=1, keepdims=True), {"normalize_activations": setting}),
        "constant_norm_rescale": (
            0,
            np.linalg.norm(ROWS, axis=1)[:, None] / 32**0.5,
            {"normalize_activations": setting},
        ),
    }[setting]
    db.save_dictionary("sae", saelens(tmp_path / "sae", plain.tensors, **config))
    features, lost = plain.encode((ROWS - shift) / scale), means * (setting == "center")
    check(db, features, plain.decode(features) * scale + shift - lost, ROWS - lost)


def test_features_that_are_scaled_by_their_directions(db, tmp_path):
    plain, config = Plain(subtract_b_dec=True), {"architecture": "topk", "k": 5, "rescale_acts_by_decoder_norm": True}
    db.save_dictionary("sae", saelens(tmp_path / "sae", plain.tensors, **config))
    lengths = np.linalg.norm(plain.tensors["W_dec"], axis=1)
    plain.tensors |= {name: plain.tensors[name] * lengths for name in ("W_enc", "b_enc")}
    check(db, plain.encode(ROWS), plain.decode(plain.encode(ROWS) / lengths))


@pytest.mark.parametrize(
    ("module", "transcode", "place"),
    [("layers.3", False, ("resid_post", 3)), ("h.1.mlp", True, ("mlp.input", 1)), ("best", False, ("resid_post", 0))],
)
def test_sparsify(db, tmp_path, module, transcode, place):
    plain = Plain(subtract_b_dec=not transcode)
    db.save_dictionary("sae", sparsify(tmp_path / module, plain.tensors, transcode=transcode))
    assert check(db, plain.encode(ROWS), None if transcode else plain.decode(plain.encode(ROWS))) == place


@pytest.mark.parametrize("release", [1, 2])
def test_gemma_scope_from_the_hub(db, tmp_path, monkeypatch, release):
    plain, inner = Plain("jumprelu"), "layer_12/width_16k/average_l0_82"
    root = tmp_path / "not-transcoders/models--google--gemma-scope-2b-pt-att/snapshots/0"
    if release == 1:
        write(root / inner, "params.npz", plain.tensors)
    else:
        config = {"architecture": "jump_relu", "hf_hook_point_in": "model.layers.12.self_attn.o_proj.input"}
        write(
            root / inner, "params.safetensors", {k.lower(): v for k, v in plain.tensors.items()}, config, "config.json"
        )
    asked = []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", lambda name, **how: asked.append((name, how)) or root)
    db.save_dictionary("sae", f"google/gemma-scope-2b-pt-att/{inner}@v1")
    ((name, how),) = asked
    assert (name, how["revision"]) == ("google/gemma-scope-2b-pt-att", "v1")
    assert all(one.startswith(f"{inner}/") for one in how["allow_patterns"])
    assert check(db, plain.encode(ROWS), plain.decode(plain.encode(ROWS))) == ("attn_heads", 12)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "temporal"}, "architecture is 'temporal'"),
        ({"architecture": "jumprelu"}, "disagree on the tensors 'threshold'"),
        ({"architecture": "topk"}, "has no k"),
        ({"architecture": "topk", "k": 0}, "k cannot be 0"),
        ({"activation_fn_str": "tanh-relu"}, "activation_fn_str is 'tanh-relu'"),
        ({"normalize_activations": "expected_average_only_in"}, "normalize_activations is 'expected_average_only_in'"),
        ({"normalize_activations": "covariance_whitening"}, "normalize_activations is 'covariance_whitening'"),
        ({"metadata": {"hook_head_index": 0}}, "hook_head_index is 0"),
        ({"metadata": [1]}, "metadata is"),
        ({"apply_b_dec_to_input": "false"}, "apply_b_dec_to_input is 'false'"),
        ({"hook_name": "blocks.0.ln2.hook_normalized"}, "trained on blocks.0.ln2.hook_normalized.*site="),
        ({"architecture": "transcoder"}, "output_site="),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused_by_name(db, tmp_path, config, message):
    with pytest.raises(actdb.Error, match=message):
        db.save_dictionary("sae", saelens(tmp_path / "sae", Plain("relu").tensors, **config))
    assert not db.path.exists()


def test_other_refusals(db, tmp_path):
    tensors = Plain("relu").tensors
    torch.save(tensors, tmp_path / "sae.pt")
    cut = saelens(tmp_path / "cut", tensors)
    (cut / "sae_weights.safetensors").write_bytes(b"version https://git-lfs")
    for source, options, message in [
        (sparsify(tmp_path / "many/layers.0", tensors, activation="groupmax"), {}, "activation is 'groupmax'"),
        (sparsify(tmp_path / "signed", tensors, signed=True), {}, "signed is True"),
        (sparsify(tmp_path / "fine", tensors), {"k": 3}, "Its files say how"),
        (sparsify(tmp_path / "old", tensors, skip_connection=True), {}, "whether it is a transcoder"),
        (write(tmp_path / "renamed", "a.safetensors", tensors, {}) / "a.safetensors", {}, "would be ignored"),
        (tmp_path / "many", {}, "Name one within it: 'layers.0'"),
        (tmp_path / "sae.pt", {}, "reads no pickle"),
        (write(tmp_path / "objects", "params.npz", {"W_enc": np.array([{}])}), {}, "Cannot read .* as tensors"),
        (write(tmp_path / "bare", "sae.safetensors", tensors), {}, "cfg.json is missing"),
        (cut, {}, "Cannot read .* as tensors"),
        (tmp_path / "nowhere", {}, "no folder or file"),
        (torch.nn.Linear(2, 2), {}, "state_dict"),
        (tensors | {"W_enc": tensors["W_enc"].T}, {}, r"W_dec has shape \[80, 32\], and must be \[features 32"),
        (tensors | {"b_enc": np.full(80, np.nan)}, {}, "b_enc holds NaN"),
        (tensors | {"log_threshold": np.ones(80)}, {}, "'log_threshold'"),
        (tensors | {"threshold": 1.0}, {"k": 3}, "mixes kinds"),
        (tensors, {"k": 81}, "k is 81"),
        (Plain(output=7).tensors, {}, "If it is a transcoder"),
    ]:
        with pytest.raises(actdb.Error, match=message):
            db.save_dictionary("sae", source, **options)
    for name in ("a:b", "", "neurons", 3):
        with pytest.raises(actdb.Error, match="name"):
            db.save_dictionary(name, tensors)


def test_weights_are_kept_once_and_a_name_in_use_keeps_its_meaning(db):
    def n_files():
        return len(list(db.path.glob("dictionaries/*.safetensors")))

    tied = torch.randn(32, 80)
    db.save_dictionary("sae", {"W_enc": tied, "W_dec": tied.T})
    for name in ("sae", "<twin>"):
        Plain().save(db, name)
    db.import_activations(ROWS, run="base")
    db.encode(None, "sae")
    assert n_files() == 1 and len(db.sql("FROM dictionaries")) == 2
    Plain().save(db, layer=0)
    assert db.sql("SELECT layer FROM dictionaries WHERE name = 'sae'").fetchall() == [(0,)]
    with pytest.raises(actdb.Error, match="holds features of another dictionary named 'sae'"):
        Plain(seed=1).save(db)
    db.remove_dictionary("sae")
    assert (n_files(), len(db.sql("FROM features")), len(db.select())) == (1, 0, 50)
    db.remove_dictionary("<twin>")
    assert n_files() == 0 and db.verify() == []
    with pytest.raises(actdb.Error, match="No dictionary is saved as 'sae'"):
        db.remove_dictionary("sae")
