// The instructions of a warpgroup, which is four warps (wgmma), and the TMA copies that feed them.
#pragma once
#include "ptx.cuh"

template <int COUNT>
DEVICE void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// The compiler takes each call for a new value, so it keeps no addresses that follow from one.
DEVICE int lane_index() { return __shfl_sync(~0u, threadIdx.x % 32, threadIdx.x % 32); }

DEVICE u32 cycles() {
  u32 count;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(count));
  return count;
}

// A box is rows of 128 bytes from a matrix, with zeros beyond its edges. It lands swizzled: piece p
// of row r, 16 bytes long, takes the place of piece p ^ r % 8.
struct alignas(64) TensorMap {
  u64 opaque[16];
};
DEVICE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}
#define COPY_BOX "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
DEVICE void copy_box(void* to, const TensorMap& map, int row, int column, u64* barrier) {
  asm volatile(COPY_BOX " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)), "l"(&map),
               "r"(column), "r"(row), "r"(shared_address(barrier))
               : "memory");
}
DEVICE void copy_box_once(void* to, const TensorMap& map, int row, int column, u64* barrier) {
  asm volatile(COPY_BOX ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
               "l"(&map), "r"(column), "r"(row), "r"(shared_address(barrier)),
               "l"(read_once_policy())
               : "memory");
}
DEVICE void prefetch_box(const TensorMap& map, int row, int column) {
  asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&map),
               "r"(column), "r"(row));
}

// Products run in the background, and are awaited in commit groups.
DEVICE void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void close_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving work on these registers across this place.
template <int COUNT>
DEVICE void pin(float (&values)[COUNT]) {
#pragma unroll
  for (float& value : values) asm volatile("" : "+f"(value));
}
DEVICE void pin(uint4& a) { asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)); }
// Call it between seeing other threads' writes to shared memory and a product that reads them.
DEVICE void show_to_tensor_cores() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// sums[16 x COLUMNS] += a[16x16] times the kth 16 columns of `box`, transposed; UNTRANSPOSED takes
// its kth 16 rows. Each warp has its own `a` and `sums`, laid out as for `mma`. warpgroup.py spells
// out the instruction's registers.
enum Manner { PLAIN, OVERWRITE, UNTRANSPOSED };
constexpr u64 SWIZZLED_ROWS_OF_128_BYTES = 0x4000004000010000;
template <Manner MANNER = PLAIN>
DEVICE void add_product(float (&sums)[COLUMNS / 2], uint4 a, const bf16* box, int k) {
  const u32 at = shared_address(box) % (1 << 18) / 16 + (MANNER == UNTRANSPOSED ? 128 : 2) * k;
  asm volatile(PRODUCT
               : PRODUCT_SUMS
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(SWIZZLED_ROWS_OF_128_BYTES | at),
                 "n"(int(MANNER != OVERWRITE)), "n"(int(MANNER == UNTRANSPOSED)));
}
// Likewise, where `a` is the kth 16 columns of a box of 64 rows.
template <Manner MANNER = PLAIN>
DEVICE void add_product(float (&sums)[COLUMNS / 2], const bf16* a, const bf16* box, int k) {
  static_assert(MANNER != UNTRANSPOSED);
  const auto described = [&](const bf16* rows) {
    return SWIZZLED_ROWS_OF_128_BYTES | (shared_address(rows) % (1 << 18) / 16 + 2 * k);
  };
  asm volatile(PRODUCT_OF_BOXES
               : PRODUCT_SUMS
               : "l"(described(a)), "l"(described(box)), "n"(int(MANNER != OVERWRITE)));
}
#ifdef WIDE_PRODUCT
// An UNTRANSPOSED product with several adjacent boxes at once, each with 64 columns of `sums`.
template <int ROWS>
DEVICE void add_wide_product(float (*sums)[32], uint4 a, const bf16 (*boxes)[ROWS][64], int k) {
  // The descriptor's leading byte offset, from bit 16 on, leads from one box to the next.
  constexpr u64 LAYOUT = SWIZZLED_ROWS_OF_128_BYTES >> 32 << 32 | sizeof(*boxes) / 16 << 16;
  const u32 at = shared_address(boxes) % (1 << 18) / 16 + 128 * k;
  asm volatile(WIDE_PRODUCT
               : WIDE_PRODUCT_SUMS
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(LAYOUT | at), "n"(1), "n"(1));
}
#endif
// Counts this warp at a barrier of sync_warps, and does not wait there.
DEVICE void pass_warps(int number, int warps) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(32 * warps) : "memory");
}

// The reverse of ptx.cuh's load_matrices, and wider forms of its add_to and send.
DEVICE void store_matrices(uint4* row, uint4 m) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(row)), "r"(m.x), "r"(m.y), "r"(m.z), "r"(m.w)
               : "memory");
}
DEVICE void add_to(uint4* target, uint4 a) {
  asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(target), "r"(a.x),
               "r"(a.y), "r"(a.z), "r"(a.w)
               : "memory");
}
DEVICE void send(int rank, float4* to, float4 value, u64* barrier) {
  asm volatile("{ .reg .b32 to, barrier;\n"
               "mapa.shared::cluster.u32 to, %0, %2;\n"
               "mapa.shared::cluster.u32 barrier, %1, %2;\n"
               "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to],"
               " {%3, %4, %5, %6}, [barrier]; }" ::"r"(shared_address(to)),
               "r"(shared_address(barrier)), "r"(rank), "f"(value.x), "f"(value.y), "f"(value.z),
               "f"(value.w)
               : "memory");
}
