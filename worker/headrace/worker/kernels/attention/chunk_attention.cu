// FlashAttention over a paged history, once Q is rotated and K and V are stored. The queries are
// adjacent tokens of a prompt (chunked prefill). With PREFIX they are decoding runs that share the
// history (cascade attention): each gets a partial, which decode_attention.cu merges with its own.
//
// Layout. The host cuts the work into items (work.py). A block goes from item to item, for one KV
// head at a time. Each of its WARPGROUPS has 64 rows: the GQA GROUP's query heads of each token.
// One more warpgroup only keeps a ring of keys and values full (warp specialization).
//
// Why it is fast. The tensor cores (wgmma) weigh one tile's values while the next tile's softmax
// runs, and take turns between the warpgroups. The ring runs on into the next item.
#include "chunks.cuh"

constexpr int STEPS = DIM / 16;
using Staged = bf16[16][DIM + 8];  // a warp's queries, and then its results; padded for the banks
constexpr int STAGES = (SHARED_BYTES - WARPS * sizeof(Staged)) / (sizeof(Stage) + 16);
struct Shared {
  Stage ring[STAGES];  // keys, then values
  Staged staged[WARPS];
  u64 filled[STAGES], emptied[STAGES];
};
static_assert(!WIDE);

struct Attender : Softmax {
  using Softmax::Softmax;
  uint4 queries[STEPS];

  DEVICE void start_scoring(const Stage& stage) {
    add_product<OVERWRITE>(scores, queries[0], stage[0][0][0], 0);
#pragma unroll
    for (int k = 1; k < STEPS; ++k) add_product(scores, queries[k], stage[0][k / 4][0], k % 4);
    close_products();
  }

  DEVICE void start_weighing(const Stage& stage) {
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k)
#pragma unroll
      for (int slab = 0; slab < SLABS; ++slab)
        add_product<UNTRANSPOSED>(weighted[slab], weights[k], stage[1][slab][0], k);
    close_products();
  }

  DEVICE void walk(Shared& shared, Cursor<STAGES>& at, Item item) {
    const auto await_stage = [&] {
      barrier_wait(&shared.filled[at.stage], at.parity);
      show_to_tensor_cores();
      open_products();
    };
    const auto give_back = [&](int stage) {
      if (threadIdx.x % 32 == 0) barrier_arrive(&shared.emptied[stage], 0);
    };
    await_stage();
    start_scoring(shared.ring[at.stage]);
    wait_for_products<0>();
    soften(item.start, is_cut(item, item.start));
    take_weights();
#pragma unroll 1
    for (int first = item.start + KEYS; first < item.end; first += KEYS) {
      const int previous = at.stage;
      at.advance();
      await_stage();
      start_scoring(shared.ring[at.stage]);
      start_weighing(shared.ring[previous]);
      wait_for_products<1>();
      soften(first, is_cut(item, first));
      // This wait is long over. It keeps the compiler from moving the next one above the softmax.
      barrier_wait(&shared.filled[at.stage], at.parity);
      wait_for_products<0>();
      give_back(previous);
      take_weights();
    }
    open_products();
    start_weighing(shared.ring[at.stage]);
    wait_for_products<0>();
    give_back(at.stage);
    at.advance();
    finish();
  }
};

DEVICE void take_item(Shared& shared, Cursor<STAGES>& at, const Rows& rows, const bf16* qkv,
                      const bf16* sinks, void* out, float* log_masses) {
  const int lane = threadIdx.x % 32;
  Staged& staged = shared.staged[rows.first / 16];
  const auto for_each_piece = [&](auto take) {
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i) take((32 * i + lane) * 8 / DIM, (32 * i + lane) * 8 % DIM);
  };

  wait_for_previous_kernel();
  for_each_piece([&](int row, int feature) {
    copy_16(&staged[row][feature], rows.input(qkv, row) + feature, true);
  });
  Attender attender(rows, sinks);
  close_copy_group(), wait_for_copy_groups<0>();
  __syncwarp();
#pragma unroll
  for (int k = 0; k < STEPS; ++k) {
    attender.queries[k] = load_matrices(&staged[lane % 16][16 * k + lane / 16 * 8]);
    pin(attender.queries[k]);
  }
  attender.walk(shared, at, rows.item);

  if constexpr (PREFIX) {
    attender.store_partials(rows, (float2*)out, log_masses, [](int slab) { return slab; });
  } else {
#pragma unroll
    for (int k = 0; k < STEPS; ++k)
      store_matrices((uint4*)&staged[lane % 16][16 * k + lane / 16 * 8], attender.packed(k));
    __syncwarp();
    for_each_piece([&](int row, int feature) {
      bf16* to = rows.output(out, row) + feature;
      if (rows.present(row)) *(uint4*)to = (uint4&)staged[row][feature];
    });
  }
  __syncwarp();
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
      const Rows rows = {item, tables, kv_head, 16 * warp_index()};
      take_item(shared, at, rows, qkv, sinks, out, log_masses);
    });
  }
}
