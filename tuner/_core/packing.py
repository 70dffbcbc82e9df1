"""Where things lie in a packed weight. docs/serving.md describes the format, and a released version never changes."""

import struct
from dataclasses import dataclass

from tuner._core.errors import InputError
from tuner._core.formats import BF12, DENSE, DTYPES, ELEMENT_BYTES, SPARSE, WEIGHTS

VERSION = max(row.version for row in WEIGHTS.values())
MAGIC = b"GEMMPACK"
HEADER_BYTES = 256
ROWS_AT_BYTE = 12  # where the header has N
# A line of the side table is padded to a multiple of this many rows of the weight, which is 16 bytes.
SIDE_ROWS = 8
# The K that one word of a 2:4 weight's positions covers, and what each word is XORed with, so that zeros are valid.
SPARSE_SPAN = 16
USUAL_POSITIONS = 0x4444
# Kernels dequantise to bf16 this many powers of two too small, and make that up in the sum.
# That limits the scales to the range below.
BF16_SHORTFALL = 32
BF16_SCALES = 2.0**-64, 2.0**24
# The bits of a word that hold each of its 4-bit floats: the fraction, the exponent's two and the sign. These are the
# first of each register's two. The second lies 16 bits further round.
FP4_BITS = (6, 7, 8, 15), (9, 10, 11, 18), (12, 13, 14, 21), (4, 0, 1, 3)
# Three pieces of bf12 codes cover this much of K. A row has one record, and a correction for each value that no code
# can hold.
BF12_SPAN, RECORD_BYTES, CORRECTION_BYTES = 32, 16, 8
# Trained weights, and normal ones, have a correction for about one value in this many. Kernels are tuned on that.
USUAL_VALUES_PER_CORRECTION = 10_000

_DTYPES = {name: row.number for name, row in DTYPES.items()}
_WEIGHTS = {name: row.number for name, row in WEIGHTS.items()}
_SPANS = {DENSE: 1, SPARSE: SPARSE_SPAN, BF12: BF12_SPAN}
_HEADER = struct.Struct("<8s8I")


@dataclass(frozen=True)
class Packing:
    """A header, then N rows of codes, then the side table: 16-bit words, one for each row in each line.

    `dtype` is the activations'. A group has a line of scales and perhaps one of zero points. A 2:4 weight's codes are
    the values that it keeps, and its lines say where those belong. With 4-bit floats a word has the scales of two
    groups, and the table may be followed by each row's factor. A bf12 weight's table is a record for each row, and is
    followed by its `corrections`. A weight that stayed dense has its values for codes, and no table.
    """

    n: int
    k: int
    dtype: str
    weights: str
    group_size: int
    zero_points: bool
    corrections: int = 0

    @property
    def code_bits(self) -> int:
        return WEIGHTS[self.weights].code_bits or 8 * ELEMENT_BYTES[self.dtype]

    @property
    def is_fp4(self) -> bool:
        return WEIGHTS[self.weights].fp4_group_size > 0

    @property
    def span(self) -> int:
        """What must divide K. Where the side table has lines, it is the K that one covers."""
        return _SPANS.get(self.weights) or self.group_size * (1 + self.is_fp4)

    @property
    def lines_per_span(self) -> int:
        return 0 if self.weights in (DENSE, BF12) else 1 + self.zero_points

    @property
    def scale_dtype(self) -> str:
        return "bf16" if self.dtype == "bf16" else "fp16"

    @property
    def row_bytes(self) -> int:
        return self.k * self.code_bits // 8

    @property
    def side_at(self) -> int:
        return HEADER_BYTES + self.n * self.row_bytes

    @property
    def side_shape(self) -> tuple[int, int]:
        return self.k // self.span * self.lines_per_span, self.n + -self.n % SIDE_ROWS

    @property
    def factors_at(self) -> int:
        lines, pitch = self.side_shape
        return self.side_at + (RECORD_BYTES * self.n if self.weights == BF12 else 2 * lines * pitch)

    @property
    def corrections_at(self) -> int:
        return self.factors_at + 4 * self.n * WEIGHTS[self.weights].has_row_factors

    @property
    def size_bytes(self) -> int:
        return self.corrections_at + CORRECTION_BYTES * self.corrections

    @property
    def spelling(self) -> str:
        """The packing as text, for a PyTorch op, whose arguments cannot be objects.

        The count of corrections is left out, so that layers of one shape share a graph.
        """
        return f"{self.n} {self.k} {self.dtype} {self.weights} {self.group_size} {self.zero_points:d}"

    @staticmethod
    def from_spelling(text: str) -> "Packing":
        n, k, dtype, weights, group_size, zero_points = text.split()
        return Packing(int(n), int(k), dtype, weights, int(group_size), zero_points == "1")

    def header(self) -> bytes:
        kinds = _DTYPES[self.dtype], _WEIGHTS[self.weights], self.group_size, self.zero_points, self.corrections
        return _HEADER.pack(MAGIC, WEIGHTS[self.weights].version, self.n, self.k, *kinds).ljust(HEADER_BYTES, b"\0")

    @staticmethod
    def from_header(header: bytes) -> "Packing":
        if len(header) < HEADER_BYTES or not header.startswith(MAGIC):
            raise InputError("These bytes are not a packed weight: they lack its header. Make one with pack.")
        _, version, n, k, dtype, weights, group_size, zero_points, corrections = _HEADER.unpack_from(header)
        if not 1 <= version <= VERSION:
            raise InputError(
                f"This weight was packed in format version {version}, and this gemm-tuner reads up to {VERSION}. "
                "Upgrade gemm-tuner, or pack the weight again."
            )
        dtypes, kinds = ({number: name for name, number in names.items()} for names in (_DTYPES, _WEIGHTS))
        if dtype not in dtypes or weights not in kinds or zero_points > 1:
            raise InputError("This packed weight's header is damaged. Pack the weight again.")
        return Packing(n, k, dtypes[dtype], kinds[weights], group_size, bool(zero_points), corrections)
