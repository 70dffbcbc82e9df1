"""Records small layers as GPTQModel writes them, for the tests of `pack_gptq`.

Run it from the checkout, in an environment that has gptqmodel: python scripts/record_gptq.py
"""

import itertools
from pathlib import Path

import gptqmodel
import numpy as np
import torch
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.quantization import QuantizeConfig
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

_N, _K, _GROUP_SIZE = 32, 256, 64
_RECORDING = Path(__file__).parent.parent / "tests/runtime/recorded/gptqmodel.npz"


def write_layer(bits: int, symmetric: bool) -> dict[str, torch.Tensor]:
    """Its tensors in both formats, and the weight that GPTQModel itself dequantises from them."""
    g_idx = torch.arange(_K, dtype=torch.int32) // _GROUP_SIZE
    scales = 2.0 ** torch.randint(-6, -2, (_N, _K // _GROUP_SIZE))
    zeros = torch.randint(0, 2**bits, scales.shape) * (torch.rand(scales.shape) > 0.3)
    zeros = torch.full_like(zeros, 2 ** (bits - 1)) if symmetric else zeros
    linear = torch.nn.Linear(_K, _N, bias=False)
    linear.weight.data = (torch.randint(0, 2**bits, (_N, _K)) - zeros[:, g_idx]) * scales[:, g_idx]
    layer = TorchLinear(
        bits=bits, group_size=_GROUP_SIZE, sym=symmetric, desc_act=False, in_features=_K, out_features=_N, bias=False
    )
    layer.pack(linear, scales, zeros.float(), g_idx)
    layer.post_init()
    tensors = {"qweight": layer.qweight, "scales": layer.scales, "g_idx": layer.g_idx, "gptq_v2": layer.qzeros.clone()}
    tensors["weight"] = layer.dequantize_weight().t().half()
    assert torch.equal(tensors["weight"].float(), linear.weight)
    convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=bits))
    return tensors | {"gptq": layer.qzeros}


def main() -> None:
    torch.manual_seed(0)
    arrays = {
        f"{bits} {symmetric} {name}": tensor.detach().numpy()
        for bits, symmetric in itertools.product((4, 8), (False, True))
        for name, tensor in write_layer(bits, symmetric).items()
    }
    np.savez_compressed(_RECORDING, version=gptqmodel.__version__, **arrays)


if __name__ == "__main__":
    main()
