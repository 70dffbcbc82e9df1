"""Loads and runs a model as vLLM's worker does."""

import contextlib
import tempfile
from pathlib import Path

import torch

from tests.vllm.stand_ins import DEVICE, products

# isort: split
from vllm import _custom_ops, plugins
from vllm.config import set_current_vllm_config
from vllm.distributed import destroy_model_parallel, ensure_model_parallel_initialized, init_distributed_environment
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.model_loader import base_loader, get_model

_UNPATCHED = base_loader.process_weights_after_loading, _custom_ops.cutlass_scaled_mm


class Server:
    """Its plugins are found by their entry points, as in a new process. It is not compiled unless `mode` says so."""

    def __init__(self, folder, mode="NONE", *, rank=0, store=None, **arguments):
        base_loader.process_weights_after_loading, _custom_ops.cutlass_scaled_mm = _UNPATCHED
        plugins.plugins_loaded = False
        compilation = {"mode": mode, "cudagraph_mode": "FULL_DECODE_ONLY", "custom_ops": ["none"]}
        arguments = EngineArgs(str(folder), skip_tokenizer_init=True, compilation_config=compilation, **arguments)
        self.config = arguments.create_engine_config()
        ranks, store = arguments.tensor_parallel_size, store or Path(tempfile.mkdtemp()) / "store"
        with set_current_vllm_config(self.config):
            init_distributed_environment(ranks, rank, store.as_uri(), 0, "gloo")
            destroy_model_parallel()
            ensure_model_parallel_initialized(ranks, 1)
            self.model = get_model(vllm_config=self.config)

    @contextlib.contextmanager
    def running(self, tokens):
        with torch.no_grad(), set_current_vllm_config(self.config), set_forward_context(None, self.config, tokens):
            yield

    def logits(self, tokens):
        tokens = torch.tensor(tokens, device=DEVICE).flatten()
        products.clear()
        with self.running(len(tokens)):
            hidden = self.model(tokens, torch.arange(len(tokens), device=DEVICE))
            logits = self.model.compute_logits(hidden)  # only the first rank may get them
        return None if logits is None else logits[:, :32].float().cpu()
