// The machine instructions that the kernels use, by name. No toolkit header is needed.
// Without Hopper's target (target.py), a kernel may call only what Ampere has or what gets a
// substitute here: no `elected`, bulk copies, barriers in shared memory or clusters.
#pragma once

#define DEVICE __device__ __forceinline__
using u32 = unsigned;
using u64 = unsigned long long;
using bf16 = unsigned short;

DEVICE char* shared_memory() {
  extern __shared__ __align__(1024) char memory[];
  return memory;
}
DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// The shuffle tells the compiler that the whole warp agrees.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }
// True in one lane of a converged warp.
DEVICE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen;
}
DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(~0u, value); }
DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(~0u, value); }
// A named barrier, for some of a block's warps. __syncthreads has number 0.
DEVICE void sync_warps(int number, int warps) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(32 * warps) : "memory");
}
DEVICE u32 multiprocessor_index() {
  u32 index;
  asm("mov.u32 %0, %%smid;" : "=r"(index));
  return index;
}

// Programmatic dependent launch (PDL). Before its wait, a kernel runs beside the previous one, and
// beside earlier ones too, back to the nearest that waits before it lets the next start. Until then
// it may read only what none of those writes, and write nothing that they use. matvec.cu and
// matmul.cu wait first, as in effect does any kernel without PDL, so behind a QKV product attention
// may read `places` and old KV early. The kernels of attention/ can release first.
// Every kernel must wait before it ends, or the next one's wait would not cover the earlier ones.
#if HAS_DEPENDENT_LAUNCH
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
#else
DEVICE void wait_for_previous_kernel() {}
DEVICE void let_next_kernel_start() {}
#endif

// Two BF16 values in a word.
DEVICE float low(u32 pair) { return __uint_as_float(pair << 16); }
DEVICE float high(u32 pair) { return __uint_as_float(pair & 0xffff0000); }
DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
DEVICE u32 multiply(u32 a, u32 b) {
  asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE u32 subtract(u32 a, u32 b) {
  asm("sub.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
// To two FP8 numbers, saturating.
DEVICE u32 to_fp8(u32 pair) {
  unsigned short bytes;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high(pair)), "f"(low(pair)));
  return bytes;
}
// No other thread may add to the same word.
DEVICE void add_to(u32* target, u32 pair) {
  asm volatile("red.global.add.noftz.bf16x2 [%0], %1;" ::"l"(target), "r"(pair) : "memory");
}
#else
#include "narrow.cuh"
constexpr u32 ONES = 0x3f803f80, SIGNS = 0x80008000;
DEVICE u32 multiply(u32 a, u32 b) { return multiply_add(a, b, SIGNS); }  // -0 adds nothing
DEVICE u32 subtract(u32 a, u32 b) { return multiply_add(b, ONES | SIGNS, a); }
DEVICE u32 to_fp8(u32 pair) { return narrow(low(pair)) | narrow(high(pair)) << 8; }
DEVICE void add_to(u32* target, u32 pair) { *target = multiply_add(pair, ONES, *target); }
#endif
DEVICE float power_of_two(float x) {  // without exp2f's care for results below 2^-126
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float reciprocal(float x) {  // likewise
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Each digit of `choice` picks one of the 8 bytes of a and b; with 8 added, that byte's sign.
DEVICE u32 pick_bytes(u32 a, u32 b, u32 choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(choice));
  return a;
}
// word & mask | set, which the compiler would make two instructions.
DEVICE u32 mask_and_set(u32 word, u32 mask, u32 set) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(set));
  return word;
}

// Loads of what another block wrote a moment ago. They pass by L1, which may hold an older copy.
DEVICE u32 load_fresh(const u32* from) {
  u32 word;
  asm volatile("ld.global.cg.b32 %0, [%1];" : "=r"(word) : "l"(from));
  return word;
}
DEVICE uint4 load_fresh(const uint4* from) {
  uint4 words;
  asm volatile("ld.global.cg.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(from));
  return words;
}
// For another block to load while both run. Each word arrives whole.
DEVICE void store_fresh(uint4* to, uint4 words) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(words.x),
               "r"(words.y), "r"(words.z), "r"(words.w));
}
DEVICE int count_up(int* counter) { return atomicAdd(counter, 1); }
// Publishes this block's writes, and makes those of earlier ticket holders visible.
DEVICE int take_ticket(int* counter, int added = 1) {
  int ticket;
  asm volatile("atom.acq_rel.gpu.global.add.s32 %0, [%1], %2;"
               : "=r"(ticket)
               : "l"(counter), "r"(added)
               : "memory");
  return ticket;
}

// Bulk copies (TMA), which report to a barrier in shared memory.
DEVICE void barrier_init(u64* barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\n"
               "fence.proxy.async.shared::cta;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}
DEVICE void barrier_arrive(u64* barrier, int bytes_to_come) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                   shared_address(barrier)), "r"(bytes_to_come)
               : "memory");
}
DEVICE void barrier_wait(u64* barrier, int parity) {
  asm volatile("{ .reg .pred done;\n"
               "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
               "@!done bra again; }" ::"r"(shared_address(barrier)), "r"(parity)
               : "memory");
}
// What is read once should be the first to leave L2.
DEVICE u64 read_once_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
DEVICE u64 usual_policy() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(policy));
  return policy;
}
DEVICE void bulk_copy(void* to, const void* from, int bytes, u64* barrier, bool once = true) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)), "l"(from), "r"(bytes),
               "r"(shared_address(barrier)), "l"(once ? read_once_policy() : usual_policy())
               : "memory");
}
DEVICE void bulk_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}
DEVICE void prefetch_line(const void* from) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(from));
}

// cp.async: a few bytes a thread, awaited in groups. One that is not `valid` writes zeros.
DEVICE void copy_16(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(valid ? 16 : 0)
               : "memory");
}
// To to[at], and only if `wanted`. Spelled out so, the compiler keeps no address for each copy.
DEVICE void copy_16_if(bool wanted, uint4* to, int at, const void* from) {
  asm volatile("{ .reg .pred p; .reg .b32 to; setp.ne.b32 p, %3, 0; add.u32 to, %0, %1;\n"
               "@p cp.async.cg.shared.global.L2::128B [to], [%2], 16; }" ::"r"(shared_address(to)),
               "r"(16 * at), "l"(from), "r"(int(wanted))
               : "memory");
}
DEVICE void copy_16_once(void* to, const void* from, bool valid) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(
                   shared_address(to)), "l"(from), "r"(valid ? 16 : 0), "l"(read_once_policy())
               : "memory");
}
// A whole warp copies `bytes`, which is a multiple of 16, and at most MOST.
template <int MOST>
DEVICE void copy_row_once(void* to, const char* from, int bytes) {
  const int lane = threadIdx.x % 32, first = 16 * lane;
  // The shuffle changes nothing, but keeps the address out of the uniform registers. With one of
  // those beside a cache hint, ptxas before 13.4 can emit an illegal instruction.
  const u32 address = __shfl_sync(~0u, shared_address(to) + first, lane);
#pragma unroll
  for (int at = 0; at < MOST; at += 32 * 16)
    asm volatile("{ .reg .pred p; setp.gt.s32 p, %3, %4;\n"
                 "@p cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2; }" ::"r"(
                     address + at), "l"(from + first + at), "l"(read_once_policy()),
                 "r"(bytes - first), "r"(at)
                 : "memory");
}
DEVICE void copy_4(u32* to, const u32* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}
DEVICE void arrive_when_copied(u64* barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(barrier))
               : "memory");
}
DEVICE void close_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void wait_for_copy_groups() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Clusters: blocks that can write to one another's shared memory. The barrier orders nothing but
// `barrier_init`, because a full fence waits microseconds behind the weights in flight.
DEVICE void cluster_barrier() {
  asm volatile("fence.mbarrier_init.release.cluster;\n"
               "barrier.cluster.arrive.relaxed;\n"
               "barrier.cluster.wait;" ::: "memory");
}
// Writes to `to` as block `rank` has it, and reports 8 bytes to that block's `barrier`.
DEVICE void send(int rank, float2* to, float2 value, u64* barrier) {
  asm volatile("{ .reg .b32 to, barrier;\n"
               "mapa.shared::cluster.u32 to, %0, %2;\n"
               "mapa.shared::cluster.u32 barrier, %1, %2;\n"
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [to], {%3, %4},"
               " [barrier]; }" ::"r"(shared_address(to)), "r"(shared_address(barrier)), "r"(rank),
               "f"(value.x), "f"(value.y)
               : "memory");
}

// Tensor cores. In an 8x8 matrix, lane 4g + t holds columns 2t and 2t + 1 of row g.
// c[16x8] += a[16x16] b[16x8]. `a` is upper left, lower left, upper right, lower right, and `b`
// is given transposed.
DEVICE void mma(float (&c)[4], uint4 a, u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7},"
      " {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
}
// Four 8x8 matrices. Lane 8i + r gives the address of row r of matrix i.
DEVICE uint4 load_matrices(const bf16* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}
DEVICE uint4 load_matrices_transposed(const bf16* row) {
  uint4 m;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
               : "r"(shared_address(row))
               : "memory");
  return m;
}
DEVICE u32 transpose(u32 matrix) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(matrix));
  return matrix;
}
DEVICE float from_lane_xor(float value, int mask) { return __shfl_xor_sync(~0u, value, mask); }
