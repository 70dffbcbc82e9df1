import json

from tests.support import ROOT
from tuner._workloads.importer import read_workload

# From one PyTorch program on an H200: a small Llama generating, a GPT-2 layer training, and an fp8 product.
CAPTURED = ROOT / "tests/workloads/captured"
LLAMA = json.loads((ROOT / "benchmarks/llama-8b.json").read_text())


def read(folder, content, *arguments, **options):
    path = folder / "input"
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_workload(path, *arguments, **options)


def calls(workload):
    return {str(demand.problem): demand.calls for demand in workload.demands}


def skipped(workload):
    return {reason: found.places for reason, found in workload.skipped.items()}
