// The kernels' warpgroup.cuh, in plain C++. What involves other threads is in instructions.cc.
#pragma once
#include "ptx.cuh"

#define __grid_constant__
#ifndef PRODUCT_OF_HALVES
#define PRODUCT_OF_HALVES 0
#endif

template <int COUNT>
DEVICE void give_up_registers() {}
template <int COUNT>
DEVICE void take_registers() {}

DEVICE int lane_index() { return threadIdx.x % 32; }

DEVICE u32 cycles() {
  static u32 count;
  return count += 1000;
}

struct TensorMap {
  const bf16* matrix;
  u64 rows, columns, box_rows;
  TensorMap(u64 address) { memcpy(this, (void*)address, sizeof(*this)); }
};
DEVICE void prefetch_map(const TensorMap&) {}
DEVICE int swizzled(int row, int column) { return 64 * row + (column ^ row % 8 * 8); }
void copy_box(void* to, const TensorMap& map, int row, int column, u64* barrier);
constexpr auto copy_box_once = copy_box;
DEVICE void prefetch_box(const TensorMap&, int, int) {}

DEVICE void open_products() {}
DEVICE void close_products() { close_copy_group(); }
template <int PENDING>
DEVICE void wait_for_products() { wait_for_copy_groups<PENDING>(); }
template <class T>
DEVICE void pin(T&) {}
DEVICE void show_to_tensor_cores() {}
enum Manner { PLAIN, OVERWRITE, UNTRANSPOSED };
struct BoxProduct { float* sums; int columns; const bf16* box; int k; Manner manner; bool halves; };
void defer_product(BoxProduct product, uint4 a);
void defer_product(BoxProduct product, const bf16* a);
template <Manner MANNER = PLAIN, int CELLS, class Left>
DEVICE void add_product(float (&sums)[CELLS], Left a, const bf16* box, int k) {
  defer_product({sums, 2 * CELLS, box, k, MANNER, PRODUCT_OF_HALVES}, a);
}
#ifdef WIDE_PRODUCT
template <int ROWS>
DEVICE void add_wide_product(float (*sums)[32], uint4 a, const bf16 (*boxes)[ROWS][64], int k) {
  for (int i = 0; i < WIDE_BOXES; ++i) add_product<UNTRANSPOSED>(sums[i], a, boxes[i][0], k);
}
#endif
void pass_warps(int number, int warps);

void store_matrices(uint4* row, uint4 m);
DEVICE void add_to(uint4* to, uint4 a) {
  for (int i = 0; i < 4; ++i) add_to(&to->x + i, (&a.x)[i]);
}
