"""A kernel's machine code, by way of NVIDIA's disassembler."""

import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from tuner._core.errors import TunerError, install_command

# By opcode, with its modifiers. Hopper spells the warpgroup products of fp8 and int8 with Q and I.
KINDS = {
    "HGMMA": r"[HQI]GMMA\b",
    "HMMA": r"[HQI]MMA\b",
    "FFMA": r"FFMA\b",
    "TMA loads": r"UTMALDG\b",
    "TMA stores": r"UTMASTG\b",
    "128-bit global loads": r"LDG(STS)?\..*\b128\b",
    "narrower global loads": r"LDG(STS)?\b(?!.*\b128\b)",
    "local loads and stores": r"(LDL|STL)\b",
}
_OPCODE = re.compile(r"^\s+/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?([A-Z][\w.]*)", re.MULTILINE)
_LIMIT_S = 60


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        try:
            command = [_nvdisasm(), "--print-code", file.name]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_LIMIT_S)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise TunerError(f"nvdisasm did not run: {error}. Install it again.") from None
    if done.returncode:
        raise TunerError(f"nvdisasm could not read the kernel: {done.stderr.strip()[:200]}. Try a newer one.")
    return done.stdout


def count_instructions(listing: str, entry: str = "gemm") -> dict[str, int]:
    """Counts instructions as they stand in the code of one function, not as often as they run."""
    sections = re.split(r"^\s*\.section\s+\.text\.(\w+).*$", listing, flags=re.MULTILINE)
    opcodes = Counter(_OPCODE.findall(dict(zip(sections[1::2], sections[2::2], strict=True)).get(entry, "")))
    counts = {kind: sum(n for opcode, n in opcodes.items() if re.match(rule, opcode)) for kind, rule in KINDS.items()}
    return counts | {"all": opcodes.total()}


def _nvdisasm() -> str:
    for distribution in importlib.metadata.distributions(name="nvidia-cuda-nvdisasm"):
        for file in distribution.files or ():
            if file.name == "nvdisasm":
                return str(Path(file.locate()))
    if found := shutil.which("nvdisasm"):
        return found
    command = install_command("nvidia-cuda-nvdisasm>=13,<14")
    raise TunerError(f"Reading machine code needs nvdisasm. Install it with: {command}")
