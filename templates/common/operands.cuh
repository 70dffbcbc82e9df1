// The tiles of A and B in a stage, and the products that go with B's form (sm_90a). Each form gives `add_chained`, or
// if sums are promoted `add_promoted`. This is where the two Hopper families' knobs become the tiles' parameters.
//% include "common/ptx/tma.cuh"
//% if not packed
//% include "common/ptx/wgmma.cuh"
//% elif weights == "2:4"
//% include "common/weights/wgmma_sparse.cuh"
//% elif is_bf12
//% include "common/weights/wgmma_bf12.cuh"
//% else
//% include "common/weights/wgmma_quantised.cuh"
//% endif

using A = PanelTile<{{ bm }}, {{ bk }}, {{ a_mn_major }}, {{ a_width }}>;
//% if packed and not is_bf12
using B = PackedTile<{{ bn }}, {{ bk }}, {{ b_width }}>;
#define B_PARAMETERS const __grid_constant__ TensorMap b_codes, const __grid_constant__ TensorMap b_side
#define B_MAP PackedMap{b_codes, b_side}
//% else
//% if is_bf12
using B = Bf12Tile<{{ bn }}, {{ bk }}, {{ b_width }}>;
//% else
using B = PanelTile<{{ bn }}, {{ bk }}, {{ b_mn_major }}, {{ b_width }}, GATED, BATCHED || GROUPED>;
//% endif
#define B_PARAMETERS const __grid_constant__ TensorMap b
#define B_MAP b
//% endif
// wgmma's 64-row side, and its narrow one.
using Left = {{ "B" if swap else "A" }};
using Right = {{ "A" if swap else "B" }};
