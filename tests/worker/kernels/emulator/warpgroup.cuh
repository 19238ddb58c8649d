// The kernels' warpgroup.cuh, in plain C++.
#pragma once
#include "ptx.cuh"

#define __grid_constant__

template <int COUNT>
DEVICE void give_up_registers() {}
template <int COUNT>
DEVICE void take_registers() {}

struct TensorMap {
  const bf16* matrix;
  u64 rows, columns, box_rows;
  TensorMap(u64 address) { memcpy(this, (void*)address, sizeof(*this)); }
};
DEVICE void prefetch_map(const TensorMap&) {}
DEVICE int swizzled(int row, int column) { return 64 * row + (column ^ row % 8 * 8); }
DEVICE void copy_box(void* to, const TensorMap& map, int row, int column, u64* barrier) {
  assert(((char*)to - shared_memory()) % 1024 == 0);
  assert(row + map.box_rows <= map.rows);  // which would be right, but slow
  auto& state = emulator::block().barriers.at(barrier);
  memset(to, 0xff, 128 * map.box_rows);
  state.bytes -= 128 * map.box_rows, ++emulator::progress;
  state.copies.push_back([=] {
    for (int r = 0; r < map.box_rows; ++r)
      for (int c = 0; c < 64; ++c) {
        const bool inside = column + c < map.columns;
        ((bf16*)to)[swizzled(r, c)] = inside ? map.matrix[(row + r) * map.columns + column + c] : 0;
      }
  });
}
constexpr auto copy_box_once = copy_box;

// A product reads its box only when it is awaited, so a stage that is given back early is poison.
DEVICE void open_products() {}
DEVICE void close_products() { close_copy_group(); }
template <int PENDING>
DEVICE void wait_for_products() { wait_for_copy_groups<PENDING>(); }
template <class T>
DEVICE void pin(T&) {}
DEVICE void show_to_tensor_cores() {}
enum Manner { PLAIN, OVERWRITE, UNTRANSPOSED };
template <Manner MANNER = PLAIN>
DEVICE void add_product(float (&sums)[COLUMNS / 2], uint4 a, const bf16* box, int k) {
  assert(((char*)box - shared_memory()) % 1024 == 0);
  emulator::self->copy_groups.back().push_back([&sums, a, box, k] {
    emulator::with_warp(a, [&](auto of) {
      const int g = emulator::lane() / 4, t = emulator::lane() % 4;
      for (int cell = 0; cell < COLUMNS / 2; ++cell) {
        const int column = cell / 4 * 8 + 2 * t + cell % 2;
        const auto b = [&](int i) {
          const int inner = 16 * k + i;
          return low(box[MANNER == UNTRANSPOSED ? swizzled(inner, column) : swizzled(column, inner)]);
        };
        if (MANNER == OVERWRITE) sums[cell] = 0;
        for (int pair = 0; pair < 8; ++pair) {
          const u32 row = (&of(4 * g + pair % 4).x)[pair / 4 * 2 + cell % 4 / 2];
          sums[cell] += low(row) * b(2 * pair) + high(row) * b(2 * pair + 1);
        }
      }
      return 0;
    });
  });
}
template <Manner MANNER = PLAIN>
DEVICE void add_product(float (&sums)[COLUMNS / 2], const bf16* a, const bf16* box, int k) {
  assert(((char*)a - shared_memory()) % 1024 == 0 && ((char*)box - shared_memory()) % 1024 == 0);
  const int g = threadIdx.x % 128 / 32 * 16 + emulator::lane() / 4, t = emulator::lane() % 4;
  emulator::self->copy_groups.back().push_back([&sums, a, box, k, g, t] {
    for (int cell = 0; cell < COLUMNS / 2; ++cell) {
      const int row = g + cell % 4 / 2 * 8, column = cell / 4 * 8 + 2 * t + cell % 2;
      if (MANNER == OVERWRITE) sums[cell] = 0;
      for (int inner = 16 * k; inner < 16 * k + 16; ++inner)
        sums[cell] += low(a[swizzled(row, inner)]) * low(box[swizzled(column, inner)]);
    }
    __syncwarp();  // one lane gives the stage back for all
  });
}

DEVICE void store_matrices(uint4* row, uint4 m) {
  emulator::with_warp((u32*)row, [&](auto of) {
    for (int i = 0; i < 4; ++i) of(8 * i + emulator::lane() / 4)[emulator::lane() % 4] = (&m.x)[i];
    return 0;
  });
}
DEVICE void add_to(uint4* to, uint4 a) {
  for (int i = 0; i < 4; ++i) add_to(&to->x + i, (&a.x)[i]);
}
