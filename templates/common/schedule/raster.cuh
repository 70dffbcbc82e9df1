// The order of output tiles: down each column of a band BAND tiles tall, so that the blocks running
// at one time share operands in L2. Odd bands go right to left, to reuse the last columns of B.
//% include "common/base.cuh"

struct TileIndex { int row, column; };

template <int BAND> DEVICE TileIndex raster_tile(u32 index, u32 rows, u32 columns) {
  const u32 band_tiles = min((u32)BAND, rows) * columns;
  const u32 band = index / band_tiles, within = index % band_tiles;
  const u32 height = min((u32)BAND, rows - band * BAND), column = within / height;
  return {(int)(band * BAND + within % height), (int)(band % 2 ? columns - 1 - column : column)};
}
