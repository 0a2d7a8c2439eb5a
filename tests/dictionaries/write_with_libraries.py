"""Have SAELens and sparsify write random dictionaries, each beside what its library makes of some rows.

It runs in the peers' Python, for `against_libraries.py`. Gemma Scope has no library, so SAELens reads those files.
"""

import json
import os
import sys
from pathlib import Path
from unittest import mock

os.environ["SPARSIFY_DISABLE_TRITON"] = "1"

import numpy as np
import safetensors.torch
import torch
from sae_lens import SAE
from sae_lens.loading import pretrained_sae_loaders as loaders
from sae_lens.registry import get_sae_class
from sae_lens.saes.sae import SAEMetadata
from sparsify import SparseCoder, SparseCoderConfig

WIDTH, N_FEATURES = 32, 96
torch.manual_seed(0)
torch.set_grad_enabled(False)
ROWS = torch.randn(200, WIDTH) + 0.5


def randomised(module):
    for parameter in module.parameters():
        parameter.copy_(0.3 * torch.randn_like(parameter))
    return module.eval()


def note(folder, features, rebuilt, site):
    np.savez(folder / "expected.npz", rows=ROWS, features=features, rebuilt=rebuilt, site=site)


def with_sae_lens(root):
    kinds = [
        (name, {"apply_b_dec_to_input": own})
        for name in ("standard", "jumprelu", "topk", "gated")
        for own in (True, False)
    ]
    kinds += [("topk", {"rescale_acts_by_decoder_norm": True})]
    kinds += [
        (name, {"normalize_activations": own})
        for name in ("topk", "gated")
        for own in ("layer_norm", "constant_norm_rescale")
    ]
    transcoders = ("transcoder", "skip_transcoder", "jumprelu_transcoder", "jumprelu_skip_transcoder")
    kinds += [(name, {"d_out": 20, "apply_b_dec_to_input": False}) for name in transcoders]
    for i, (name, settings) in enumerate(kinds):
        kind, config = get_sae_class(name)
        metadata = SAEMetadata(hook_name="blocks.3.hook_resid_pre", hook_name_out="blocks.3.hook_mlp_out")
        sizes = {"d_in": WIDTH, "d_sae": N_FEATURES} | ({"k": 7} if name == "topk" else {})
        folder = root / f"saelens-{i}-{name}"
        randomised(kind(config(metadata=metadata, **sizes, **settings))).save_model(folder)
        sae = SAE.load_from_disk(folder).eval()
        rebuilt = sae(ROWS)
        note(folder, sae.encode(ROWS), rebuilt, "resid_pre")


def with_sparsify(root):
    for i, settings in enumerate([{}, {"transcode": True}, {"transcode": True, "skip_connection": True}]):
        folder = root / f"sparsify-{i}" / ("layers.3.mlp" if settings else "layers.3")
        randomised(SparseCoder(WIDTH, SparseCoderConfig(num_latents=N_FEATURES, k=7, **settings))).save_to_disk(folder)
        found = SparseCoder.load_from_disk(folder)(ROWS)
        features = torch.zeros(len(ROWS), N_FEATURES).scatter(1, found.latent_indices, found.latent_acts)
        note(folder, features, found.sae_out, "mlp.input" if settings else "resid_post")


def as_gemma_scope(root):
    shapes = {"W_enc": (WIDTH, N_FEATURES), "W_dec": (N_FEATURES, WIDTH), "b_dec": (WIDTH,)}
    shapes |= dict.fromkeys(("b_enc", "threshold"), (N_FEATURES,))
    tensors = {name: 0.3 * torch.randn(shape) for name, shape in shapes.items()}

    def read(loader, repository, inner, site):
        with (
            mock.patch.object(
                loaders, "hf_hub_download", lambda repo_id, filename, **_: root / repo_id / inner / Path(filename).name
            ),
            mock.patch.object(
                loaders, "get_safetensors_tensor_shapes", lambda *_: {k.lower(): v for k, v in shapes.items()}
            ),
        ):
            config, weights, _ = loader(repository, inner, cfg_overrides={"d_in": WIDTH, "d_sae": N_FEATURES})
        sae = SAE.from_dict(loaders.handle_config_defaulting(config)).eval()
        sae.load_state_dict(weights)
        note(root / repository / inner, sae.encode(ROWS), sae(ROWS), site)

    repository, inner = "gemma-scope-2b-pt-res", "layer_3/width_16k/average_l0_59"
    (root / repository / inner).mkdir(parents=True)
    np.savez(root / repository / inner / "params.npz", **tensors)
    read(loaders.gemma_2_sae_huggingface_loader, repository, inner, "resid_post")

    repository, inner = "gemma-scope-2-1b-pt", "transcoder/layer_3_width_16k_l0_small_affine"
    (root / repository / inner).mkdir(parents=True)
    named = {name.lower(): one for name, one in tensors.items()} | {"affine_skip_connection": torch.randn(WIDTH, WIDTH)}
    safetensors.torch.save_file(named, root / repository / inner / "params.safetensors")
    (root / repository / inner / "config.json").write_text(
        json.dumps(loaders._infer_gemma_3_raw_cfg_dict(repository, inner))
    )
    read(loaders.gemma_3_sae_huggingface_loader, repository, inner, "pre_feedforward_layernorm")


for write in (with_sae_lens, with_sparsify, as_gemma_scope):
    write(Path(sys.argv[1]))
