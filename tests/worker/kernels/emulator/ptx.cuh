// The kernels' ptx.cuh, in plain C++. What involves other threads is in instructions.cc.
#pragma once
#include "builtins.h"

#define DEVICE inline

char* shared_memory();
DEVICE int warp_index() { return threadIdx.x / 32; }
DEVICE bool elected() { return threadIdx.x % 32 == 0; }
u32 warp_max(u32 value);
u32 warp_sum(u32 value);
void sync_warps(int number, int warps);
DEVICE u32 multiprocessor_index() { return blockIdx.x; }
DEVICE void wait_for_previous_kernel() {}
DEVICE void let_next_kernel_start() {}

DEVICE float low(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
u32 pack(float low, float high);
u32 multiply(u32 a, u32 b);
u32 multiply_add(u32 a, u32 b, u32 c);
u32 subtract(u32 a, u32 b);
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
u32 convert_to_fp8(u32 pair);
DEVICE u32 to_fp8(u32 pair) { return convert_to_fp8(pair); }
#elif defined KERNEL
#include "narrow.cuh"
DEVICE u32 to_fp8(u32 pair) { return narrow(low(pair)) | narrow(high(pair)) << 8; }
#endif
DEVICE float power_of_two(float x) { return exp2f(x); }
DEVICE float reciprocal(float x) { return 1 / x; }
DEVICE void add_to(u32* to, u32 pair) { *to = pack(low(*to) + low(pair), high(*to) + high(pair)); }

u32 pick_bytes(u32 a, u32 b, u32 choice);
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 set) { return word & mask | set; }

template <class T>
DEVICE T load_fresh(const T* from) { return *from; }
DEVICE void store_fresh(uint4* to, uint4 words) { assert(u64(to) % 16 == 0), *to = words; }
DEVICE int take_ticket(int* counter, int added = 1) { return (*counter += added) - added; }
DEVICE int count_up(int* counter) { return take_ticket(counter); }

void barrier_init(u64* barrier, int arrivals);
void barrier_arrive(u64* barrier, int bytes_to_come);
void barrier_wait(u64* barrier, int parity);
void bulk_copy(void* to, const void* from, int bytes, u64* barrier, bool once = true);
DEVICE void bulk_prefetch(const void* from, int bytes) { assert((u64(from) | bytes) % 16 == 0); }
DEVICE void prefetch_line(const void*) {}

void copy_16(void* to, const void* from, bool valid);
constexpr auto copy_16_once = copy_16;
DEVICE void copy_16_if(bool wanted, uint4* to, int at, const void* from) {
  if (wanted) copy_16(to + at, from, true);
}
template <int MOST>
DEVICE void copy_row_once(void* to, const char* from, int bytes) {
  assert(bytes % 16 == 0 && bytes <= MOST);
  for (int at = threadIdx.x % 32 * 16; at < bytes; at += 32 * 16)
    copy_16((char*)to + at, from + at, true);
}
void arrive_when_copied(u64* barrier);
void copy_4(u32* to, const u32* from);
void close_copy_group();
void land_copy_groups(int pending);
template <int PENDING>
DEVICE void wait_for_copy_groups() { land_copy_groups(PENDING); }

void cluster_barrier();
void send_bytes(int rank, void* to, const void* from, int bytes, u64* barrier);
template <class T>
DEVICE void send(int rank, T* to, T value, u64* barrier) {
  send_bytes(rank, to, &value, sizeof(T), barrier);
}

void mma(float (&c)[4], uint4 a, u32 b0, u32 b1);
uint4 load_matrices(const bf16* row);
uint4 load_matrices_transposed(const bf16* row);
u32 transpose(u32 matrix);
float from_lane_xor(float value, int mask);
