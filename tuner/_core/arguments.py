"""The table of what one call brings beside its sizes.

A row's name is a symbol in plans, a member of the C header's `gt_problem`, and a keyword of `Table.gemm`.
"""

from typing import NamedTuple


class Argument(NamedTuple):
    # Its type as a kernel's parameter. A pointer's value is an address, and a float's is its fp32 bits.
    kernel_type: str
    # Whether it is in the `Extras` that all but a plain product's kernels take. Otherwise a family passes it itself.
    in_extras: bool = True

    @property
    def is_address(self) -> bool:
        return self.kernel_type.endswith("*")


# Every call has these. A plan's argument that mentions one is that address plus an offset that mentions none.
ADDRESSES = ("a", "b", "c", "workspace")
# A call has those of these that its problem uses. Kernels take them in this order.
ARGUMENTS = {
    "a_scale": Argument("const float*"),
    "b_scale": Argument("const float*"),
    "out_scale": Argument("const float*"),
    "amax": Argument("float*"),
    "bias": Argument("const SideElement*"),
    "addend": Argument("const SideElement*"),
    "alpha": Argument("float"),
    "beta": Argument("float"),
    "expert_rows": Argument("const int*", in_extras=False),
    "norm_weight": Argument("const Element*", in_extras=False),
    "norm_epsilon": Argument("float", in_extras=False),
}
EXTRAS = tuple(name for name, row in ARGUMENTS.items() if row.in_extras)
CALL_VALUES = (*ADDRESSES, *ARGUMENTS)
