// Decides whether a row's checksum is off.

// What a row's squares usually gain from a 1 in A, given B's sums over N.
// Where B's columns are alike, so are their roundings.
DEVICE float usual_square(float sum, float squares) { return squares + sum * sum; }

// docs/guarantees.md explains it.
DEVICE float allowance_for(float size, int N, int K) { return (K / 16 + 16 + sqrtf(N) / 2) * 0x1p-22f * size + 1e-15f; }
DEVICE bool is_finite(float x) { return fabsf(x) < 0x1p127f; }

// False where `judge` would find nothing, whatever the row's usual squares.
DEVICE bool needs_judging(float2 found, float expected, int N, int K) {
  const float least = allowance_for(sqrtf(found.y) + fabsf(expected), N, K);
  return is_finite(expected) && !(is_finite(least) && fabsf(found.x - expected) <= least);
}

// `report` has a count of the rows that are off, and then the first few, as a row and its error over the allowance.
DEVICE void judge(int row, float2 found, float2 expected, int N, int K, uint2* report) {
  // No right row has squares above K times the usual, so a wild accumulator cannot widen its own allowance.
  const float size = sqrtf(fminf(found.y, K * expected.y)) + sqrtf(expected.y) + fabsf(expected.x);
  const float allowance = allowance_for(size, N, K), error = fabsf(found.x - expected.x);
  if (error <= allowance || !is_finite(allowance)) return;  // operands that are not finite get no verdict
  const u32 place = atomicAdd(&report->x, 1) + 1;
  if (place < {{ report_bytes }} / 8) report[place] = {(u32)row, __float_as_uint(error / allowance)};
}
