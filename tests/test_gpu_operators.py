"""What a GPU computes otherwise than a CPU, besides the Triton kernels."""

import pytest
import torch
from diffusers import AutoencoderKLWan
from torch import nn

from fvtrain import Location, Random
from fvtrain_plugins.operators.attention import Gpu, activated
from fvtrain_plugins.operators.fused import Fused
from fvtrain_plugins.wan.codec import WanCodec
from fvtrain_plugins.wan.sources import ModelFolder
from helpers import relative_error
from simulated import on_any_gpu, on_simulated_gpu
from tiny_pipeline import VAE, WAN_2_2_VAE


def layer_and_input():
    with Random("layer").seeded():
        layer = nn.Linear(64, 96).to("cuda", torch.bfloat16)
    return layer, (4 * Random("x").normal((2, 5, 64))).to("cuda", torch.bfloat16)


@on_any_gpu
def test_the_product_with_a_gelu_follows_the_formula():
    layer, x = layer_and_input()
    y = x.double() @ layer.weight.double().T + layer.bias.double()
    expected = y * (1 + ((2 / torch.pi) ** 0.5 * (y + 0.044715 * y**3)).tanh()) / 2
    with torch.no_grad():
        assert relative_error(Fused().linear_gelu(layer, x).double(), expected) < 3e-3
    ours, theirs = (
        torch.autograd.grad(each.sum(), layer.weight)[0].double()
        for each in (Fused().linear_gelu(layer, x), expected)
    )
    assert relative_error(ours, theirs) < 1e-2


@on_simulated_gpu
def test_it_is_one_kernel_unless_the_layer_has_a_hook():
    from simulated_gpu.triton_kernels import launches

    layer, x = layer_and_input()
    with torch.no_grad():
        assert Fused().linear_gelu(layer, x).any() and launches["product_with_gelu"] == 1
        layer.register_forward_hook(lambda layer, inputs, output: output * 0)
        assert not Fused().linear_gelu(layer, x).any()


@pytest.mark.parametrize("config", [VAE, WAN_2_2_VAE], ids=["2.1", "2.2"])
@on_any_gpu
def test_the_vae_gives_diffusers_results(config, tmp_path):
    torch.backends.cudnn.allow_tf32 = False
    with Random("vae").seeded():
        stock = AutoencoderKLWan(**config).requires_grad_(False)
        for name, weight in stock.named_parameters():
            if name.endswith("gamma"):
                weight.uniform_(0.5, 1.5)
    stock.save_pretrained(tmp_path / "vae")
    (tmp_path / "text_encoder").mkdir()
    (tmp_path / "text_encoder/config.json").write_text('{"d_model": 8}')
    codec = WanCodec(ModelFolder(Location(tmp_path)), torch.device("cuda"))
    videos = Random("videos").normal((2, 3, 9, 32, 48))
    latents = stock.encode(videos).latent_dist.mode()
    expected, given = stock.decode(latents).sample, codec.normalise(latents.cuda())
    stream = codec.decoder()
    streamed = torch.cat([stream(part) for part in given.split(2, dim=2)], dim=2)
    encoded, decoded = codec.encode(videos), codec.decode(given)
    torch.backends.cudnn.allow_tf32 = True
    assert relative_error(encoded.cpu(), latents) < 1e-4 and encoded.is_contiguous()
    assert relative_error(decoded.cpu(), expected) < 1e-4 and decoded.is_contiguous()
    assert relative_error(streamed.cpu(), expected) < 1e-4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("queries", "keys"), [(4680, 4680), (4680, 32760), (32760, 512), (4368, 29120)]
)
def test_each_attention_back_end_at_real_lengths(queries, keys):
    """The last is a length at which cuDNN's backward has given NaN."""
    device = torch.device("cuda")
    *inputs, direction = (
        Random(number).normal((1, tokens, 2, 128)).to(device, torch.bfloat16).transpose(1, 2)
        for number, tokens in enumerate((queries, keys, keys, queries))
    )

    def outcomes(attend, dtype):
        leaves = [each.to(dtype).detach().requires_grad_() for each in inputs]
        output = attend(*leaves)
        return [output, *torch.autograd.grad(output, leaves, direction.to(dtype))]

    expected = outcomes(lambda q, k, v: (q @ k.mT / 128**0.5).softmax(3) @ v, torch.float64)
    gpu = Gpu.at(device)
    for backend in gpu.usable(torch.bfloat16, 128):
        found = outcomes(activated(backend, gpu), torch.bfloat16)
        for ours, theirs in zip(found, expected, strict=True):
            assert relative_error(ours.double(), theirs) < 1e-2, backend
