"""The four products of a fused decoder block in Transformers, for listing them and for running them alike."""

from dataclasses import replace

from tuner._core.activations import parse_epilogue
from tuner._core.formats import RMS_NORM
from tuner._core.problem import Problem

# The models whose block is Llama's: each half is an RMS norm, then attention or a gated MLP, then the residual.
MODEL_TYPES = "llama", "mistral", "qwen2", "qwen3", "smollm3"
# By a config's `hidden_act`.
GATES = {"silu": "gated_silu", "gelu_pytorch_tanh": "gated_gelu"}
PRODUCTS = QKV, OUT, GATE_UP, DOWN = "qkv_proj", "o_proj", "gate_up_proj", "down_proj"


def in_block(problem: Problem, product: str, gate: str) -> Problem:
    """Gives one of the four what it absorbs: the norm before it and any gate, or else the residual."""
    if product == QKV:
        return replace(problem, prologue=RMS_NORM)
    epilogue = parse_epilogue("+".join([*problem.terms, gate if product == GATE_UP else "beta"]))
    return replace(problem, epilogue=epilogue, prologue=RMS_NORM if product == GATE_UP else "none")
