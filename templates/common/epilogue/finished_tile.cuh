// Rounds a warpgroup's part of a tile, and stores it at once or a chunk at a time during the next tile (sm_90).
//% include "common/epilogue/patch.cuh"
//% include "common/epilogue/staged_store.cuh"
//% include "common/schedule/tile_location.cuh"

// SLABS slabs of 64 rows by COLUMNS, rounded, and the count of their chunks that have been stored. If DEFERRED, the
// caller stores the rest with `store_until`. The last three parameters are StagedStore's. With no BUFFERS, each thread
// stores from its registers. `map` is null unless TMA writes C.
template <bool SWAP, int SLABS, int COLUMNS, bool DEFERRED, int PANEL_COLUMNS, int BUFFERS, bool BY_HAND>
struct FinishedTile {
  // A slab is stored in chunks of eight patches, or sixteen if each is one word. It is staged as 16-bit columns.
  static constexpr int PATCHES = COLUMNS / 8, NARROW = PATCH_WORDS == 1, CHUNK_COLUMNS = 64 << NARROW;
  static constexpr int SLAB_CHUNKS = (COLUMNS + CHUNK_COLUMNS - 1) / CHUNK_COLUMNS, CHUNKS = SLABS * SLAB_CHUNKS;
  using Staging = StagedStore<(COLUMNS >> NARROW), SWAP, PANEL_COLUMNS, BUFFERS, BY_HAND>;
  using Accumulators = Accumulator[SLABS][COLUMNS / 2];
  using Corner = TileCorner<SWAP>;

  const Output& c;
  const TensorMap* map;
  Epilogue epilogue;
  Staging staging;
  int consumer, stored = CHUNKS;
  Corner corner;
  u32 words[SLABS][PATCHES * PATCH_WORDS];

  // Halves keep the order of the accumulators, which is the one that staging takes.
  static DEVICE int place(int patch, int word) {
    return PATCH_HALVES ? Patch<SWAP>::pair(patch, word) : patch * PATCH_WORDS + word;
  }

  template <int SPAN> DEVICE void finish(const Accumulators& acc, int column) {
    const Output own = corner.part_of(c, epilogue.extras);
#pragma unroll
    for (int i = 0; i < SPAN / 8; ++i)
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        const int patch = column / 8 + i;
        if (patch >= PATCHES) continue;
        const Corner at = corner.moved(64 * slab, 0).of_warp();
        const Rounded rounded =
            Patch<SWAP>::{{ "template finish<false>" if checksum else "finish"
                         }}(epilogue, own, at.m, at.n, patch, Patch<SWAP>::of(acc[slab], patch));
#pragma unroll
        for (int word = 0; word < PATCH_WORDS; ++word) words[slab][place(patch, word)] = rounded.words[word];
      }
  }

  // An epilogue's loads for a whole tile would not fit beside the accumulators, so it goes a chunk at a time.
  // The compiler will not unroll so long a loop, and would move the accumulators to local memory.
  template <int COLUMN> DEVICE void finish_and_store(const Accumulators& acc) {
    finish<CHUNK_COLUMNS>(acc, COLUMN);
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) store_chunk(slab, COLUMN);
    if constexpr (COLUMN + CHUNK_COLUMNS < COLUMNS) finish_and_store<COLUMN + CHUNK_COLUMNS>(acc);
  }

  DEVICE void take(const Accumulators& acc, Corner from, bool store_now) {
    corner = from;
//% if checksum
    if constexpr (SWAP) {
      add_swapped_to_checksums(epilogue.extras, c, corner.of_warp().m, corner.of_warp().n, acc);
    } else {
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab) {
        const Corner at = corner.moved(64 * slab, 0).of_warp();
        add_slab_to_checksums(epilogue.extras, c, at.m, at.n, acc[slab]);
      }
    }
//% endif
    if constexpr (FUSED && !DEFERRED) {
      finish_and_store<0>(acc);
    } else {
      finish<COLUMNS>(acc, 0);
      stored = 0;
      if (store_now) store_until(CHUNKS);
    }
  }

  DEVICE void store_chunk(int slab, int column) {
    const int columns = min((int)CHUNK_COLUMNS, COLUMNS - column);
    const Corner at = corner.moved(64 * slab, column);
    const Output own = at.part_of(c, epilogue.extras);
    const u32* chunk = words[slab] + column / 8 * PATCH_WORDS;
    if constexpr (BUFFERS > 0 && BY_HAND) {
      return staging.store(own, chunk, columns >> NARROW, consumer, at.batch, at.m, at.n >> NARROW);
    } else if constexpr (BUFFERS > 0) {
      // TMA would not stop where an expert's rows do.
      if (!GROUPED || at.m + (SWAP ? columns : 64) <= at.end)
        return staging.store(*map, chunk, columns >> NARROW, consumer, at.batch, at.m, at.n >> NARROW);
    }
    if constexpr (GROUPED || BUFFERS == 0) {
      if (GROUPED && at.m >= at.end) return;
      const Corner warp = at.of_warp();
#pragma unroll
      for (int patch = 0; patch < CHUNK_COLUMNS / 8; ++patch) {
        if (patch >= columns / 8) continue;
        Rounded rounded;
#pragma unroll
        for (int word = 0; word < PATCH_WORDS; ++word) rounded.words[word] = chunk[place(patch, word)];
        Patch<SWAP>::store(own, warp.m, warp.n, patch, rounded);
      }
    }
  }

  // Registers cannot be indexed, so each chunk has code of its own.
  DEVICE void store_until(int end) {
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; ++chunk)
      if (stored <= chunk && chunk < end) store_chunk(chunk / SLAB_CHUNKS, chunk % SLAB_CHUNKS * CHUNK_COLUMNS);
    stored = end;
  }
};
