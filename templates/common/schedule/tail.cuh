// A swapped tile that has fewer than BM rows of A left multiplies only those, in steps of {{ tail_columns }} (sm_90a).
//% include "common/schedule/tile_location.cuh"

// The tensor cores' other columns keep whatever they held. They lie beyond the last row, so they are never stored.
template <int BM> struct Tail {
  static constexpr int STEP_ROWS = {{ tail_columns }};
  int skipped, steps;

  // A tile that has moved back over its neighbour need not make the rows that they share.
  template <class Corner> DEVICE Tail(const Corner& tile, int M) {
    skipped = GROUPED ? 0 : (BM - (u32)tile.m % BM) % BM / STEP_ROWS * STEP_ROWS;
    steps = ceil_div(max(1, min(BM, (GROUPED ? tile.end : M) - tile.m - skipped)), STEP_ROWS);
  }
};
