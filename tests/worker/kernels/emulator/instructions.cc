// What the .cuh files declare. It is compiled once, and each kernel links to it.
#include "threads.h"
#include "half.cuh"

using namespace emulator;

char* shared_memory() { return (char*)block().memory.data(); }
template <class Join>
static u32 warp_reduce(u32 value, Join join) {
  return with_warp(value, [&](u32** of) {
    u32 joined = 0;
    for (int lane = 0; lane < 32; ++lane) joined = join(joined, *of[lane]);
    for (int lane = 0; lane < 32; ++lane) *of[lane] = joined;
  });
}
u32 warp_max(u32 value) { return warp_reduce(value, max<u32>); }
u32 warp_sum(u32 value) { return warp_reduce(value, std::plus<u32>()); }
void sync_warps(int number, int warps) { meet(block().named[number], 32 * warps); }
void pass_warps(int number, int warps) {
  Meeting& meeting = block().named[number];
  if (++meeting.arrived == 32 * warps) meeting = {0, meeting.round + 1};
}
void cluster_barrier() { meet(cluster_meeting, blocks.size() * threads_per_block); }

u32 pack(float low, float high) {
  const auto rounded = [](float value) {
    const u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}
u32 pack_halves(float low, float high) {
  const auto bits = [](float value) { return __builtin_bit_cast(bf16, _Float16(value)); };
  return bits(low) | u32(bits(high)) << 16;
}
static float widen(bf16 bits, bool half) {
  if (!half) return low(bits);
  const bool finite = (bits & 0x7c00) != 0x7c00;
  const u32 shifted = u32(bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
  return finite ? __uint_as_float(shifted) * 0x1p112f : __uint_as_float(shifted | 0x7f800000);
}
float2 unpack_halves(u32 pair) { return {widen(pair, true), widen(pair >> 16, true)}; }
u32 multiply(u32 a, u32 b) { return pack(low(a) * low(b), high(a) * high(b)); }
u32 multiply_add(u32 a, u32 b, u32 c) {
  return pack(fmaf(low(a), low(b), low(c)), fmaf(high(a), high(b), high(c)));
}
u32 subtract(u32 a, u32 b) { return pack(low(a) - low(b), high(a) - high(b)); }
u32 convert_to_fp8(u32 pair) {
  const auto rounded = [](float value) {
    const float size = min(fabsf(value), 448.f);
    const int exponent = size ? max(ilogbf(size), -6) : -6;
    return signbit(value) << 7 | 8 * (exponent + 6) + int(rintf(ldexpf(size, 3 - exponent)));
  };
  return rounded(low(pair)) | rounded(high(pair)) << 8;
}
u32 pick_bytes(u32 a, u32 b, u32 choice) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i, choice >>= 4) {
    const u32 byte = (u64(b) << 32 | a) >> 8 * (choice & 7) & 0xff;
    picked |= (choice & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return picked;
}

static void bring(CopyBarrier& state, int bytes, std::function<void()> copy) {
  state.bytes -= bytes, ++state.changes, state.copies.push_back(copy);
}
void barrier_init(u64* barrier, int arrivals) { block().barriers[barrier] = {arrivals, arrivals}; }
void barrier_arrive(u64* barrier, int bytes_to_come) {
  auto& state = block().barriers.at(barrier);
  assert(state.missing > 0);
  --state.missing, state.bytes += bytes_to_come, ++state.changes;
}
void barrier_wait(u64* barrier, int parity) {
  auto& state = block().barriers.at(barrier);
  while (state.parity == parity && (state.missing || state.bytes))
    sleep_until_changed(state.changes);
  if (state.parity != parity) return;
  for (const auto& copy : state.copies) copy();
  state = {state.arrivals, state.arrivals, state.changes + 1, 0, parity ^ 1};
}
void bulk_copy(void* to, const void* from, int bytes, u64* barrier, bool) {
  assert((u64(to) | u64(from) | bytes) % 16 == 0);
  memset(to, 0xff, bytes);
  bring(block().barriers.at(barrier), bytes, [=] { memcpy(to, from, bytes); });
}
void copy_box(void* to, const TensorMap& map, int row, int column, u64* barrier) {
  assert(((char*)to - shared_memory()) % 1024 == 0);
  assert(row + map.box_rows <= map.rows);  // which would be right, but slow
  memset(to, 0xff, 128 * map.box_rows);
  bring(block().barriers.at(barrier), 128 * map.box_rows, [=] {
    for (int r = 0; r < map.box_rows; ++r)
      for (int c = 0; c < 64; ++c) {
        const bool inside = column + c < map.columns;
        ((bf16*)to)[swizzled(r, c)] = inside ? map.matrix[(row + r) * map.columns + column + c] : 0;
      }
  });
}
void send_bytes(int rank, void* to, const void* from, int bytes, u64* barrier) {
  Block& other = blocks.at(rank);
  const auto theirs = [&](void* ours) {
    return (char*)other.memory.data() + ((char*)ours - shared_memory());
  };
  const std::vector<char> value((char*)from, (char*)from + bytes);
  to = theirs(to);
  bring(other.barriers.at(theirs(barrier)), bytes, [=] { memcpy(to, value.data(), bytes); });
}

void copy_16(void* to, const void* from, bool valid) {
  assert((u64(to) | u64(from)) % 16 == 0);
  memset(to, 0xff, 16);
  const uint4 piece = valid ? *(const uint4*)from : uint4{};
  self->copy_groups.back().push_back([=] { *(uint4*)to = piece; });
}
void copy_4(u32* to, const u32* from) {
  *to = ~0u;
  self->copy_groups.back().push_back([to, word = *from] { *to = word; });
}
void arrive_when_copied(u64* barrier) {
  auto& copies = block().barriers.at(barrier).copies;
  for (auto& copy : std::exchange(self->copy_groups.back(), {})) copies.push_back(std::move(copy));
  barrier_arrive(barrier, 0);
}
void close_copy_group() { self->copy_groups.emplace_back(); }
void land_copy_groups(int pending) {
  for (auto& groups = self->copy_groups; groups.size() > pending + 1; groups.pop_front())
    for (const auto& copy : groups.front()) copy();
}

// Of a warp's 16 x 16 left operand, which its lanes hold in four words each.
static u32 left_pair(const uint4 (&a)[32], int row, int pair) {
  return (&a[row % 8 * 4 + pair % 4].x)[pair / 4 * 2 + row / 8];
}
template <bool HALF>
static void multiply_tile(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  struct Operands { float* c; uint4 a; u32 b[2]; };
  with_warp(Operands{c, a, {b0, b1}}, [](Operands** of) {
    uint4 left[32];
    for (int lane = 0; lane < 32; ++lane) left[lane] = of[lane]->a;
    for (int row = 0; row < 16; ++row)
      for (int column = 0; column < 8; ++column) {
        float& sum = of[row % 8 * 4 + column / 2]->c[row / 8 * 2 + column % 2];
        for (int k = 0; k < 8; ++k) {
          const u32 a = left_pair(left, row, k), b = of[4 * column + k % 4]->b[k / 4];
          sum += widen(a, HALF) * widen(b, HALF) + widen(a >> 16, HALF) * widen(b >> 16, HALF);
        }
      }
  });
}
void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) { multiply_tile<false>(c, a, b0, b1); }
void mma_of_halves(float (&c)[4], uint4 a, u32 b0, u32 b1) { multiply_tile<true>(c, a, b0, b1); }

// A warp's 16 rows of a warpgroup's product. `left` gives the element of a row and a column.
template <class Offer, class Left>
static void multiply_box(const BoxProduct& product, Offer** of, Left left) {
  float right[16][256], sums[256];
  for (int i = 0, inner = 16 * product.k; i < 16; ++i, ++inner)
    for (int c = 0; c < product.columns; ++c) {
      const bool plain = product.manner != UNTRANSPOSED;
      right[i][c] = widen(product.box[plain ? swizzled(c, inner) : swizzled(inner, c)], product.halves);
    }
  for (int row = 0; row < 16; ++row) {
    const auto cell = [&](int c) -> float& {
      return of[row % 8 * 4 + c % 8 / 2]->sums[c / 8 * 4 + row / 8 * 2 + c % 2];
    };
    for (int c = 0; c < product.columns; ++c) sums[c] = product.manner == OVERWRITE ? 0 : cell(c);
    for (int i = 0; i < 16; ++i) {
      const float factor = left(row, i);
      for (int c = 0; c < product.columns; ++c) sums[c] += factor * right[i][c];
    }
    for (int c = 0; c < product.columns; ++c) cell(c) = sums[c];
  }
}
// A product reads its box only when it is awaited, so a stage that is given back early is poison.
void defer_product(BoxProduct product, uint4 a) {
  assert(((char*)product.box - shared_memory()) % 1024 == 0);
  struct Offer { float* sums; uint4 a; };
  self->copy_groups.back().push_back([=] {
    with_warp(Offer{product.sums, a}, [&](Offer** of) {
      uint4 left[32];
      for (int lane = 0; lane < 32; ++lane) left[lane] = of[lane]->a;
      multiply_box(product, of, [&](int row, int i) {
        return widen(left_pair(left, row, i / 2) >> i % 2 * 16, product.halves);
      });
    });
  });
}
void defer_product(BoxProduct product, const bf16* a) {
  assert((((char*)a - shared_memory()) | ((char*)product.box - shared_memory())) % 1024 == 0);
  const int first_row = threadIdx.x % 128 / 32 * 16;
  self->copy_groups.back().push_back([=] {
    with_warp(product, [&](BoxProduct** of) {
      multiply_box(product, of, [&](int row, int i) {
        return widen(a[swizzled(first_row + row, 16 * product.k + i)], product.halves);
      });
    });
  });
}

struct Matrices { u32* row; uint4 words; };
uint4 load_matrices(const bf16* row) {
  assert(u64(row) % 16 == 0);
  return with_warp(Matrices{(u32*)row}, [](Matrices** of) {
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i) (&of[lane]->words.x)[i] = of[8 * i + lane / 4]->row[lane % 4];
  }).words;
}
void store_matrices(uint4* row, uint4 m) {
  with_warp(Matrices{(u32*)row, m}, [](Matrices** of) {
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i) of[8 * i + lane / 4]->row[lane % 4] = (&of[lane]->words.x)[i];
  });
}
u32 transpose(u32 matrix) {
  return with_warp(matrix, [](u32** of) {
    const auto at = [&](int row, int column) -> bf16& {
      return ((bf16*)of[4 * row + column / 2])[column % 2];
    };
    for (int row = 0; row < 8; ++row)
      for (int column = 0; column < row; ++column) std::swap(at(row, column), at(column, row));
  });
}
uint4 load_matrices_transposed(const bf16* row) {
  const uint4 m = load_matrices(row);
  return {transpose(m.x), transpose(m.y), transpose(m.z), transpose(m.w)};
}
float from_lane_xor(float value, int mask) {
  struct Exchange { float own; int mask; float other; };
  return with_warp(Exchange{value, mask}, [](Exchange** of) {
    for (int lane = 0; lane < 32; ++lane) of[lane]->other = of[lane ^ of[lane]->mask]->own;
  }).other;
}
