// The kernels' ptx.cuh, in plain C++.
#pragma once
#include "threads.h"

#define DEVICE inline

DEVICE char* shared_memory() { return (char*)emulator::block().memory.data(); }
DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE bool elected() { return emulator::lane() == 0; }
template <class Join>
DEVICE u32 warp_reduce(u32 value, Join join) {
  return emulator::with_warp(value, [&](auto of) {
    u32 joined = 0;
    for (int lane = 0; lane < 32; ++lane) joined = join(joined, of(lane));
    return joined;
  });
}
DEVICE u32 warp_max(u32 value) { return warp_reduce(value, [](u32 a, u32 b) { return max(a, b); }); }
DEVICE u32 warp_sum(u32 value) { return warp_reduce(value, std::plus<u32>()); }
DEVICE void sync_warps(int number, int warps) { meet(emulator::block().named[number], 32 * warps); }
DEVICE u32 multiprocessor_index() { return blockIdx.x; }
DEVICE void wait_for_previous_kernel() {}
DEVICE void let_next_kernel_start() {}

DEVICE float low(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE u32 pack(float low, float high) {
  const auto rounded = [](float value) {
    const u32 bits = __builtin_bit_cast(u32, value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}
DEVICE u32 multiply(u32 a, u32 b) { return pack(low(a) * low(b), high(a) * high(b)); }
DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  return pack(fmaf(low(a), low(b), low(c)), fmaf(high(a), high(b), high(c)));
}
DEVICE u32 subtract(u32 a, u32 b) { return pack(low(a) - low(b), high(a) - high(b)); }
DEVICE u32 to_fp8(u32 pair) {
  const auto rounded = [](float value) {
    const float size = min(fabsf(value), 448.f);
    const int exponent = size ? max(ilogbf(size), -6) : -6;
    return std::signbit(value) << 7 | 8 * (exponent + 6) + int(rintf(ldexpf(size, 3 - exponent)));
  };
  return rounded(low(pair)) | rounded(high(pair)) << 8;
}
DEVICE float power_of_two(float x) { return exp2f(x); }
DEVICE void add_to(u32* to, u32 pair) { *to = pack(low(*to) + low(pair), high(*to) + high(pair)); }

DEVICE u32 pick_bytes(u32 a, u32 b, u32 choice) {
  u32 picked = 0;
  for (int i = 0; i < 4; ++i, choice >>= 4) {
    const u32 byte = (u64(b) << 32 | a) >> 8 * (choice & 7) & 0xff;
    picked |= (choice & 8 ? (byte >> 7) * 0xff : byte) << 8 * i;
  }
  return picked;
}
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 set) { return word & mask | set; }

template <class T>
DEVICE T load_fresh(const T* from) { return *from; }
DEVICE int take_ticket(int* counter) { return (*counter)++; }
constexpr auto count_up = take_ticket;

DEVICE void barrier_init(u64* barrier, int arrivals) {
  emulator::block().barriers[barrier] = {arrivals, arrivals};
}
DEVICE void barrier_arrive(u64* barrier, int bytes_to_come) {
  auto& state = emulator::block().barriers.at(barrier);
  assert(state.missing > 0);
  --state.missing, state.bytes += bytes_to_come, ++emulator::progress;
}
DEVICE void barrier_wait(u64* barrier, int parity) {
  auto& state = emulator::block().barriers.at(barrier);
  while (state.parity == parity && (state.missing || state.bytes)) emulator::pause();
  if (state.parity != parity) return;
  for (const auto& copy : state.copies) copy();
  state = {state.arrivals, state.arrivals, 0, parity ^ 1};
}
DEVICE void bulk_copy(void* to, const void* from, int bytes, u64* barrier) {
  assert((u64(to) | u64(from) | bytes) % 16 == 0);
  auto& state = emulator::block().barriers.at(barrier);
  memset(to, 0xff, bytes);
  state.bytes -= bytes, state.copies.push_back([=] { memcpy(to, from, bytes); });
}
DEVICE void bulk_prefetch(const void* from, int bytes) { assert((u64(from) | bytes) % 16 == 0); }

DEVICE void copy_16(void* to, const void* from, bool valid) {
  assert((u64(to) | u64(from)) % 16 == 0);
  memset(to, 0xff, 16);
  const uint4 piece = valid ? *(const uint4*)from : uint4{};
  emulator::self->copy_groups.back().push_back([=] { *(uint4*)to = piece; });
}
constexpr auto copy_16_once = copy_16;
DEVICE void copy_16_if(bool wanted, uint4* to, int at, const void* from) {
  if (wanted) copy_16(to + at, from, true);
}
DEVICE void arrive_when_copied(u64* barrier) {
  auto& copies = emulator::block().barriers.at(barrier).copies;
  for (auto& copy : std::exchange(emulator::self->copy_groups.back(), {})) copies.push_back(copy);
  barrier_arrive(barrier, 0);
}
DEVICE void copy_4(u32* to, const u32* from) {
  *to = ~0u;
  emulator::self->copy_groups.back().push_back([to, word = *from] { *to = word; });
}
DEVICE void close_copy_group() { emulator::self->copy_groups.emplace_back(); }
template <int PENDING>
DEVICE void wait_for_copy_groups() {
  for (auto& groups = emulator::self->copy_groups; groups.size() > PENDING + 1; groups.pop_front())
    for (const auto& copy : groups.front()) copy();
}

DEVICE void cluster_barrier() {
  meet(emulator::cluster_meeting, emulator::blocks.size() * emulator::threads_per_block);
}
template <class T>
DEVICE void send(int rank, T* to, T value, u64* barrier) {
  auto& block = emulator::blocks.at(rank);
  const auto theirs = [&](void* ours) { return (char*)&block.memory[0] + ((char*)ours - shared_memory()); };
  auto& state = block.barriers.at(theirs(barrier));
  state.bytes -= sizeof(T), state.copies.push_back([to = theirs(to), value] { *(T*)to = value; });
  ++emulator::progress;
}

DEVICE void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  struct Operands { u32 a[4], b[2]; };
  emulator::with_warp(Operands{{a.x, a.y, a.z, a.w}, {b0, b1}}, [&](auto of) {
    const int g = emulator::lane() / 4, t = emulator::lane() % 4;
    for (int cell = 0; cell < 4; ++cell)
      for (int k = 0; k < 8; ++k) {
        const u32 row = of(4 * g + k % 4).a[k / 4 * 2 + cell / 2];
        const u32 column = of(4 * (2 * t + cell % 2) + k % 4).b[k / 4];
        c[cell] += low(row) * low(column) + high(row) * high(column);
      }
    return 0;
  });
}
DEVICE uint4 load_matrices(const bf16* row) {
  assert(u64(row) % 16 == 0);
  return emulator::with_warp((const u32*)row, [](auto of) {
    const int g = emulator::lane() / 4, t = emulator::lane() % 4;
    return uint4{of(g)[t], of(8 + g)[t], of(16 + g)[t], of(24 + g)[t]};
  });
}
DEVICE u32 transpose(u32 matrix) {
  return emulator::with_warp(matrix, [](auto of) {
    const int g = emulator::lane() / 4, t = emulator::lane() % 4;
    const auto at = [&](int row) { return of(4 * row + g / 2) >> g % 2 * 16 & 0xffff; };
    return at(2 * t) | at(2 * t + 1) << 16;
  });
}
DEVICE uint4 load_matrices_transposed(const bf16* row) {
  const uint4 m = load_matrices(row);
  return {transpose(m.x), transpose(m.y), transpose(m.z), transpose(m.w)};
}
DEVICE float from_lane_xor(float value, int mask) {
  return emulator::with_warp(value, [&](auto of) { return of(emulator::lane() ^ mask); });
}
