"""Patches a small PyTorch model, checks it, reports on it, and saves the shapes that are still to tune.

tune export --format bundle --out bundle
python examples/model.py bundle missed.csv
tune bench missed.csv
"""

import argparse

import torch

from tuner.runtime import load


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle")
    parser.add_argument("misses", help="the suite to write")
    arguments = parser.parse_args()

    table = load(arguments.bundle)
    model = torch.nn.Sequential(
        torch.nn.Linear(4096, 4096, bias=False), torch.nn.GELU(), torch.nn.Linear(4096, 1000)
    ).to("cuda", torch.bfloat16)
    x = torch.randn(16, 4096, device="cuda", dtype=torch.bfloat16)

    with torch.inference_mode():
        expected = model(x)
        print(f"Patched {table.patch(model)} layers.")
        torch.testing.assert_close(model(x), expected, rtol=2e-2, atol=1e-2)

    print(table.report())
    for n in (4096, 1000):
        found = table.lookup(16, n, 4096)
        print(f"16x{n}x4096: {found.match}. {found.reason}")
    table.save_misses(arguments.misses)
    print(f"The outputs agree. {len(table.misses)} shapes to tune are in {arguments.misses}.")


if __name__ == "__main__":
    main()
