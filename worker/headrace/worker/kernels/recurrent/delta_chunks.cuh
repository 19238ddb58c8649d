// What delta_solve.cu and delta_scan.cu share. chunked.py has their mathematics and their lists.
// Neither knows of a state's log: delta_step.cu has emptied it.
#pragma once
#include "warpgroup.cuh"
#include "delta_slot.cuh"
#include "eight.cuh"
#include "half.cuh"

using f16 = unsigned short;
constexpr int CHUNK = 64, KEYS_AT = KEY_HEADS * DIM, VALUES_AT = 2 * KEYS_AT;
constexpr int SQUARES_LINE = VALUE_HEADS * 2 * CHUNK;

// A square is a lower triangle, so only the tiles of 16 x 16 up to its diagonal are stored.
DEVICE bool is_stored(int row, int piece) { return piece / 2 <= row / 16; }

// Eight values in a row of memory, or a product's sums as the next one's left operand.
template <class Of>
DEVICE uint4 halves(Of of) {
  return {pack_halves(of(0), of(1)), pack_halves(of(2), of(3)), pack_halves(of(4), of(5)),
          pack_halves(of(6), of(7))};
}
DEVICE Eight widen_halves(uint4 words) {
  const float2 pairs[] = {unpack_halves(words.x), unpack_halves(words.y), unpack_halves(words.z),
                          unpack_halves(words.w)};
  return Eight::each([&](int i) { return i % 2 ? pairs[i / 2].y : pairs[i / 2].x; });
}
// Of a 16 x 16 tile, where a lane's ith value lies.
DEVICE int row_of(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
DEVICE int column_of(int i) { return threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2; }
// A lane's values in such a tile, of a vector that has one for each column.
DEVICE Eight by_column(const float* vector) {
  const float2 pairs[] = {*(const float2*)(vector + column_of(0)),
                          *(const float2*)(vector + column_of(4))};
  return Eight::each([&](int i) { return i % 2 ? pairs[i / 4].y : pairs[i / 4].x; });
}
