import pytest
import torch

from tests.runtime.checkpoints.recorded import FOLDER
from tests.vllm.models import TOKENS, assert_logits, plain
from tests.vllm.running import Server
from tests.vllm.stand_ins import DEVICE


def _rank(rank, folder, store):
    from tests.pretend_gpu import pretend_gpu
    from tuner._vllm import logger

    pretend_gpu(pytest.MonkeyPatch())
    lines = []
    logger.info = lambda text, *values: lines.append(text % values)
    server = Server(folder, rank=rank, store=store, tensor_parallel_size=2, distributed_executor_backend="mp")
    logits = server.logits(TOKENS)
    assert all("mlp.gate:" in line for line in lines[1:]), lines
    if rank == 0:
        assert_logits(logits, folder)


@pytest.mark.skipif(DEVICE != "cpu", reason="The ranks talk through gloo.")
@pytest.mark.parametrize("name", ["plain", "gptq-experts"])
def test_each_of_two_ranks_serves_its_share(tmp_path, tune, name):
    folder = plain(tmp_path / "model") if name == "plain" else FOLDER / name
    tune(folder, ranks=2)
    torch.multiprocessing.spawn(_rank, (folder, tmp_path / "store"), 2)
