"""What bf12 makes of trained weights. It needs no GPU.

python -m benchmarks.lossless MODEL...

Each is a folder or a Hub id. Its linear layers are converted to bf16, packed, and checked bit for bit.
"""

import sys

import torch
from transformers import AutoModel

from tuner.runtime import pack_lossless


def main() -> None:
    print("| Model | Layers | Size | Corrections in 10,000 values | In the worst layer |\n|---|---|---|---|---|")
    for name in sys.argv[1:]:
        model = AutoModel.from_pretrained(name, dtype=torch.bfloat16)
        weights = [layer.weight for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
        packed = [pack_lossless(weight) for weight in weights]
        for dense, small in zip(weights, packed, strict=True):
            if not torch.equal(small.unpack().view(torch.int16), dense.view(torch.int16)):
                sys.exit(f"A weight of {name} came back changed.")
        values, corrections = [x.numel() for x in weights], [x._packing.corrections for x in packed]
        size = sum(x.data.nbytes for x in packed) / (2 * sum(values))
        worst = max(1e4 * count / total for count, total in zip(corrections, values, strict=True))
        print(f"| {name} | {len(weights)} | {size:.1%} | {1e4 * sum(corrections) / sum(values):.1f} | {worst:.1f} |")


if __name__ == "__main__":
    main()
