// FlashAttention over a paged history, once Q is rotated and K and V are stored. The queries are
// adjacent tokens of a prompt (chunked prefill). With PREFIX they are decoding runs that share the
// history (cascade attention): each gets a partial, which decode_attention.cu merges with its own.
// With SPLIT_KV an item may be a piece of a history, whose partials merge_pieces.cu merges.
//
// Layout. The host cuts the work into items (work.py). A block goes from item to item, for one KV
// head at a time. Each of its WARPGROUPS has 64 rows: the GQA GROUP's query heads of each token.
// One more warpgroup only keeps a ring of keys and values full (warp specialization).
//
// Why it is fast. The tensor cores (wgmma) weigh one tile's values while the next tile's softmax
// runs, and take turns between the warpgroups. The ring runs on into the next item.
#include "attender.cuh"

constexpr int STAGES = (SHARED_BYTES - WARPS * sizeof(Staged)) / (sizeof(Stage) + 16);
struct Shared {
  Stage ring[STAGES];  // keys, then values
  Staged staged[WARPS];
  u64 filled[STAGES], emptied[STAGES];
};

DEVICE void take_item(Shared& shared, Cursor<STAGES>& at, const Rows& rows, const bf16* qkv,
                      const bf16* sinks, void* out, float2* means, float* log_masses) {
  const int lane = threadIdx.x % 32;
  Staged& staged = shared.staged[rows.first / 16];
  fetch_queries(staged, rows, qkv, lane);
  Attender attender(rows, sinks);
  attender.take_queries(staged, lane);
  attender.walk(shared, at, rows.item, rows.item.start, rows.item.end);
  if (rows.item.leaves_partials())
    attender.store_partials(rows, means, log_masses, [](int slab) { return slab; });
  else
    attender.store_means(staged, rows, out, lane);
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
      take_item(shared, at, rows, qkv, sinks, out, means_of(out, log_masses), log_masses);
    });
  }
}
