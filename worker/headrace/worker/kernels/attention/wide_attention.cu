// chunk_attention.cu for heads of 256 and 512, whose sums leave no registers for the queries.
//
// Layout. The queries stay in shared memory, where wgmma reads them. A stage is 256 features of a
// tile's keys or of its values, so that five stages fit beside the queries. With heads of 256 each
// warpgroup has 64 rows of its own. With 512 both have the same rows and compute the same scores,
// and each weighs half of every stage of values.
//
// Why it is fast. One warpgroup's softmax runs beside the other's products. With heads of 512 the
// time goes to fetching from L2, which hides that the scores are computed twice.
#include "chunks.cuh"

constexpr int OWN = SLABS / SLICES;  // of a stage's slabs, those that one warpgroup weighs
constexpr int STAGES = (SHARED_BYTES - WARPGROUPS * sizeof(Stage)) / (sizeof(Stage) + 16);
struct Shared {
  Stage ring[STAGES];
  // [64 rows or a slice, slab]. A warp later puts its results where it put its queries.
  bf16 queries[WARPGROUPS * SLABS][64][64];
  u64 filled[STAGES], emptied[STAGES];
};
static_assert(WIDE && SLICES <= WARPGROUPS && sizeof(Shared) <= SHARED_BYTES);

// `queries` is the first slab of the warpgroup's rows, and `own` the first that it weighs.
DEVICE void walk(Shared& shared, Cursor<STAGES>& at, Item item, Softmax& softmax,
                 const bf16 (*queries)[64][64], int own) {
  // Each slice's stage is given back as soon as its products have ended.
  const auto for_each_slice = [&](auto multiply) {
    const auto give_back = [&](int stage) {
      if (threadIdx.x % 32 == 0) barrier_arrive(&shared.emptied[stage], 0);
    };
    int previous;
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      barrier_wait(&shared.filled[at.stage], at.parity);
      show_to_tensor_cores();
      open_products();
      multiply(slice, shared.ring[at.stage][0]);
      close_products();
      if (slice) wait_for_products<1>(), give_back(previous);
      previous = at.stage;
      at.advance();
    }
    wait_for_products<0>();
    give_back(previous);
  };
#pragma unroll 1
  for (int first = item.start; first < item.end; first += KEYS) {
    for_each_slice([&](int slice, const bf16 (*keys)[KEYS][64]) {
#pragma unroll
      for (int k = 0; k < WIDTH / 16; ++k) {
        const bf16 *a = queries[slice * SLABS + k / 4][0], *b = keys[k / 4][0];
        if (slice + k == 0) add_product<OVERWRITE>(softmax.scores, a, b, 0);
        else add_product(softmax.scores, a, b, k % 4);
      }
    });
    softmax.soften(first, is_cut(item, first));
    softmax.take_weights();
    for_each_slice([&](int slice, const bf16 (*values)[KEYS][64]) {
#pragma unroll
      for (int k = 0; k < KEYS / 16; ++k)
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
          auto& sums = softmax.weighted[slice * OWN + i];
          add_product<UNTRANSPOSED>(sums, softmax.weights[k], values[own + i][0], k);
        }
    });
    softmax.pin_sums();
  }
  softmax.finish();
}

DEVICE void take_item(Shared& shared, Cursor<STAGES>& at, const Rows& rows, const bf16* qkv,
                      const bf16* sinks, void* out, float2* means, float* log_masses) {
  const int lane = threadIdx.x % 32, warpgroup = warp_index() / 4;
  const int team = warpgroup / SLICES, own = warpgroup % SLICES * OWN;  // a team shares its rows
  const auto queries = shared.queries + team * SLABS;
  const auto slab_of = [&](int i) { return i / OWN * SLABS + own + i % OWN; };
  // Piece p of a row is its pth 8 features among this warpgroup's 256.
  const auto staged = [&](int row, int piece) {
    return (uint4*)queries[slab_of(piece / 8)][rows.first % 64 + row] + (piece % 8 ^ row % 8);
  };
  const int feature = slab_of(lane / 8) * 64 + lane % 8 * 8;

  wait_for_previous_kernel();
#pragma unroll 4
  for (int row = 0; row < 16; ++row)
    copy_16(staged(row, lane), rows.input(qkv, row) + feature, true);
  Softmax softmax(rows, sinks);
  close_copy_group(), wait_for_copy_groups<0>();
  show_to_tensor_cores();
  sync_warps(1 + team, 4 * SLICES);
  walk(shared, at, rows.item, softmax, queries, own);
  sync_warps(1 + team, 4 * SLICES);  // from here on, no product reads the queries

  if (rows.item.leaves_partials()) {
    softmax.store_partials(rows, means, log_masses, slab_of);
  } else {
#pragma unroll
    for (int k = 0; k < WIDTH / 16; ++k)
      store_matrices(staged(lane % 16, 2 * k + lane / 16), softmax.packed(k));
    __syncwarp();
#pragma unroll 4
    for (int row = 0; row < 16; ++row)
      if (rows.present(row)) *(uint4*)(rows.output(out, row) + feature) = *staged(row, lane);
    __syncwarp();
  }
}

// work: the number of items, the items, and their tables. out: BF16, or with PREFIX float.
extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    KERNEL(const int* work, const bf16* qkv, const Stored* kv, void* out, float* log_masses,
           const bf16* sinks) {
  Shared& shared = *(Shared*)shared_memory();
  // Without PREFIX a GEMM is next, whose blocks would crowd onto the SMs that are free first.
  if (PREFIX) let_next_kernel_start();
  init_ring(shared.filled, shared.emptied);
  if (warp_index() >= WARPS) {
    give_up_registers<FP8 ? 88 : 56>();
    fill_ring(shared.ring, shared.filled, shared.emptied, work, kv);
  } else {
    take_registers<FP8 ? 208 : 224>();
    Cursor<STAGES> at;
    for_each_item(work, [&](Item item, int kv_head, const int* tables) {
      const Rows rows = {item, tables, kv_head, 16 * (warp_index() % (WARPS / SLICES))};
      take_item(shared, at, rows, qkv, sinks, out, means_of(out, log_masses), log_masses);
    });
  }
}
