// What a call brings beside its operands and sizes. A plain product's kernel has none of these parameters.
constexpr bool BATCHED = {{ batched }};
// Each expert has a B of its own, with its scales and its bias, and takes a run of the rows of A and C.
constexpr int EXPERTS = {{ experts }};
constexpr bool GROUPED = EXPERTS > 0;

// The first members are the rows of ARGUMENTS in tuner/_core/arguments.py.
//% set members = extras + (("batch", "int"), ("stride_a", "i64"), ("stride_b", "i64"), ("stride_c", "i64"))
struct Extras {
//% for name, type in members
  {{ type }} {{ name }};
//% endfor
};

//% if takes_extras
#define EXTRA_PARAMETERS /*% for name, type in members %*/, {{ type }} {{ name }}/*% endfor %*/
#define EXTRAS Extras{ {{- members | map("first") | join(", ") -}} }
//% else
#define EXTRA_PARAMETERS
#define EXTRAS Extras{}
//% endif

// For kernels that spread a batch along the grid's second side.
DEVICE int grid_batch() { return BATCHED ? blockIdx.y : 0; }
