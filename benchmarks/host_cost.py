"""What patching costs the host: a tiny layer's forward and backward pass on the CPU, plain and patched.

python -m benchmarks.host_cost BUNDLE

The last figure has every product looked up, as in the first calls on a GPU, and says what that costs for each.
"""

import argparse
import copy
import json
import timeit
from pathlib import Path

import torch

from tuner.runtime import load
from tuner.runtime._patching.interception import interceptor
from tuner.runtime._patching.serving import HOST_US, TableServer

PRODUCTS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bundle", type=Path)
    table, plain, x = load(parser.parse_args().bundle), torch.nn.Linear(8, 8), torch.randn(4, 8, requires_grad=True)
    table.patch(patched := copy.deepcopy(plain))
    server, gradient = TableServer(table._dispatcher, HOST_US), torch.ones(4, 8)
    steps = {
        "plain_us": lambda: plain(x).backward(gradient),
        "patched_us": lambda: patched(x).backward(gradient),
        "looked_up_us": lambda: interceptor.run(server, plain, x).backward(gradient),
    }
    times = dict.fromkeys(steps, float("inf"))
    for _ in range(15):
        for name, step in steps.items():
            interceptor.prepare(is_needed=True) if name == "looked_up_us" else interceptor.withdraw()
            times[name] = min(times[name], 1e3 * timeit.timeit(step, number=1000))
    each_us = (times["looked_up_us"] - times["plain_us"]) / PRODUCTS
    print(json.dumps(times | {"ratio": times["patched_us"] / times["plain_us"], "each_look_up_us": each_us}))


if __name__ == "__main__":
    main()
