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
#include "warpgroup.cuh"
#include "heads.cuh"
#include "ring.cuh"

constexpr int WARPS = 4 * WARPGROUPS, STEPS = DIM / 16, KEYS = COLUMNS;
// A slab is 64 features, the width of a box. If DIM is 96, half of the second one goes unused.
constexpr int SLABS = (DIM + 63) / 64;
constexpr u32 INFINITY_BITS = 0x7f800000;

struct Item {
  int blocks_at;     // in the tables behind the items
  int start, end;    // of the keys: at least one, from a multiple of 8
  int first, count;  // of the tokens; with PREFIX the tables list them, then their first partials
  int part;          // with PREFIX: of the partials that each reader gets
};
static_assert(sizeof(Item) == ITEM_FIELDS * sizeof(int), "work.py lays out another record");

using Stage = bf16[2][SLABS][KEYS][64];  // keys, then values, swizzled as boxes are
using Rows = bf16[16][DIM + 8];  // a warp's queries, and then its results; padded for the banks
constexpr int STAGES = (SHARED_BYTES - WARPS * sizeof(Rows)) / (sizeof(Stage) + 16);
struct Shared {
  Stage ring[STAGES];
  Rows rows[WARPS];
  u64 filled[STAGES], emptied[STAGES];
};
static_assert(WARPGROUPS == 2 && KEYS == 64 && DIM % 32 == 0 && DIM <= 128);

// The longest items come first, so going to and fro over the blocks evens them out.
template <class Work>
DEVICE void for_each_item(const int* work, Work take) {
  const int count = work[0], blocks = gridDim.x;
  for (int round = 0;; ++round) {
    const int index = round * blocks + (round % 2 ? blocks - 1 - blockIdx.x : blockIdx.x);
    if (index >= count * KV_HEADS) return;
    const Item* items = (const Item*)(work + 1);
    take(Item(items[index / KV_HEADS]), index % KV_HEADS, (const int*)(items + count));
  }
}

// A warp fetches 16 tokens of each tile, in pieces of 16 bytes. Those past the end become zeros.
DEVICE void fill_ring(Shared& shared, const int* work, const Stored* kv) {
  constexpr int ROUNDS = (8 * DIM / PIECE + 31) / 32;  // for 8 tokens' keys
  const int lane = threadIdx.x % 32, first_row = warp_index() % 4 * 16;
  Cursor<STAGES> at;
  for_each_item(work, [&](Item item, int kv_head, const int* tables) {
    for (int first = item.start; first < item.end; first += KEYS, at.advance()) {
      const auto keys_of = [&](int token) {
        return kv + key_offset(tables + item.blocks_at, kv_head, token < item.end ? token : first);
      };
      const Stored* keys[2] = {keys_of(first + first_row), keys_of(first + first_row + 8)};
      const auto for_each_piece = [&](auto take) {
#pragma unroll
        for (int i = 0; i < 4 * ROUNDS; ++i) {
          const int which = i / (2 * ROUNDS), eight = i / ROUNDS % 2;
          const int cell = (i % ROUNDS * 32 + lane) * PIECE, feature = cell % DIM;
          if (8 * DIM % (32 * PIECE) && cell >= 8 * DIM) continue;
          const int row = first_row + 8 * eight + cell / DIM;
          uint4* to = (uint4*)shared.ring[at.stage][which][feature / 64][row];
          const Stored* from = keys[eight] + which * VALUE_OFFSET + cell;
          take(i, from, first + row < item.end, to, feature % 64 / 8 ^ cell / DIM);
        }
      };
      if (first == item.start) wait_for_previous_kernel();
      if constexpr (FP8) {  // through registers, to be widened
        uint4 bytes[4 * ROUNDS] = {};
        for_each_piece([&](int i, const Stored* from, bool valid, uint4*, int) {
          if (valid) bytes[i] = load_fresh((const uint4*)from);
        });
        barrier_wait(&shared.emptied[at.stage], at.parity ^ 1);
        for_each_piece([&](int i, const Stored*, bool, uint4* row, int place) {
          row[place] = fp8_eight(bytes[i].x, bytes[i].y);
          row[place ^ 1] = fp8_eight(bytes[i].z, bytes[i].w);
        });
        barrier_arrive(&shared.filled[at.stage], 0);
      } else {
        barrier_wait(&shared.emptied[at.stage], at.parity ^ 1);
        for_each_piece([](int, const Stored* from, bool valid, uint4* row, int place) {
          copy_16(row + place, from, valid);
        });
        arrive_when_copied(&shared.filled[at.stage]);
      }
    }
  });
  close_copy_group(), wait_for_copy_groups<0>();
}

// A warp's online softmax. Lane 4g + t has rows g and g + 8; scores are laid out as `mma`'s sums.
struct Attender {
  uint4 queries[STEPS], weights[KEYS / 16];
  float scores[32], weighted[SLABS][32] = {};
  float best[2] = {NOTHING, NOTHING}, mass[2] = {}, keep[2];
  int last_seen[2];  // token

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

  // Turns the scores of the tile at `first` into weights. Only `cut` tiles have hidden keys.
  DEVICE void soften(int first, bool cut) {
    pin(scores);
    if (cut) {
#pragma unroll
      for (int i = 0; i < KEYS / 2; ++i) {
        const int age = last_seen[i / 2 % 2] - first - threadIdx.x % 4 * 2 - (i / 4 * 8 + i % 2);
        if (age < 0 || (WINDOW && age >= WINDOW)) scores[i] = -__uint_as_float(INFINITY_BITS);
      }
    }
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float top = best[h], sum = 0;
#pragma unroll
      for (int i = 2 * h; i < KEYS / 2; i += 4) top = fmaxf(top, fmaxf(scores[i], scores[i + 1]));
      top = fmaxf(top, from_lane_xor(top, 1)), top = fmaxf(top, from_lane_xor(top, 2));
      keep[h] = power_of_two((best[h] - top) * float(SCALE));
      const auto weight = [&](float score) {
        return power_of_two(score * float(SCALE) - top * float(SCALE));
      };
#pragma unroll
      for (int i = 2 * h; i < KEYS / 2; i += 4)
        sum += (scores[i] = weight(scores[i])) + (scores[i + 1] = weight(scores[i + 1]));
      best[h] = top, mass[h] = mass[h] * keep[h] + sum;
    }
    pin(scores);
  }

  // Call it once the tensor cores are done with the previous weights.
  DEVICE void take_weights() {
    for (auto& each : weighted) pin(each);
#pragma unroll
    for (int i = 0; i < 32 * SLABS; ++i) weighted[i / 32][i % 32] *= keep[i / 2 % 2];
#pragma unroll
    for (int k = 0; k < KEYS / 16; ++k) {
      const float* s = scores + 8 * k;
      weights[k] = {pack(s[0], s[1]), pack(s[2], s[3]), pack(s[4], s[5]), pack(s[6], s[7])};
      pin(weights[k]);
    }
    for (auto& each : weighted) pin(each);
  }

  DEVICE void walk(Shared& shared, Cursor<STAGES>& at, Item item) {
    const int seen_by_all = PREFIX ? item.end : item.end - item.count + 1;
    const auto is_cut = [&](int first) {
      return first + KEYS > seen_by_all || (WINDOW && first < item.end - WINDOW);
    };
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
    soften(item.start, is_cut(item.start));
    take_weights();
#pragma unroll 1
    for (int first = item.start + KEYS; first < item.end; first += KEYS) {
      const int previous = at.stage;
      at.advance();
      await_stage();
      start_scoring(shared.ring[at.stage]);
      start_weighing(shared.ring[previous]);
      wait_for_products<1>();
      soften(first, is_cut(first));
      // This wait is long over. It keeps the compiler from moving the next one above the softmax.
      barrier_wait(&shared.filled[at.stage], at.parity);
      wait_for_products<0>();
      give_back(previous);
      take_weights();
    }
    open_products();
    start_weighing(shared.ring[at.stage]);
    wait_for_products<0>();
    for (auto& each : weighted) pin(each);
    give_back(at.stage);
    at.advance();
    for (float& each : mass) each += from_lane_xor(each, 1), each += from_lane_xor(each, 2);
  }

  // Two features of row g + 8h.
  DEVICE float2 mean(int h, int eight) const {
    const float *pair = &weighted[eight / 8][eight % 8 * 4 + 2 * h], share = __fdividef(1, mass[h]);
    return {pair[0] * share, pair[1] * share};
  }
};

DEVICE void take_item(Shared& shared, Cursor<STAGES>& at, Item item, int kv_head, const int* tables,
                      const bf16* qkv, void* out, float* log_masses) {
  const int warp = warp_index(), lane = threadIdx.x % 32;
  Rows& rows = shared.rows[warp];
  // Rows beyond the item's repeat its last query, and are not written.
  const auto present = [&](int row) { return (16 * warp + row) / GROUP < item.count; };
  const auto query = [&](int row) { return min((16 * warp + row) / GROUP, item.count - 1); };
  const auto head = [&](int row) { return kv_head * GROUP + (16 * warp + row) % GROUP; };
  const auto for_each_piece = [&](auto take) {
#pragma unroll
    for (int i = 0; i < DIM / 16; ++i) take((32 * i + lane) * 8 / DIM, (32 * i + lane) * 8 % DIM);
  };

  wait_for_previous_kernel();
  for_each_piece([&](int row, int feature) {
    const u64 token = PREFIX ? tables[item.first + query(row)] : item.first + query(row);
    copy_16(&rows[row][feature], qkv + token * 2 * QKV_WORDS + head(row) * DIM + feature, true);
  });
  close_copy_group(), wait_for_copy_groups<0>();
  __syncwarp();
  Attender attender;
#pragma unroll
  for (int k = 0; k < STEPS; ++k) {
    attender.queries[k] = load_matrices(&rows[lane % 16][16 * k + lane / 16 * 8]);
    pin(attender.queries[k]);
  }
  for (int h = 0; h < 2; ++h)
    attender.last_seen[h] = PREFIX ? item.end - 1 : item.end - item.count + query(lane / 4 + 8 * h);
  attender.walk(shared, at, item);

  if constexpr (PREFIX) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const int row = lane / 4 + 8 * h, partial = tables[item.first + item.count + query(row)];
      if (!present(row)) continue;
      const u64 result = (partial + item.part) * HEADS + head(row);
      float2* means = (float2*)out + result * DIM / 2 + lane % 4;
#pragma unroll
      for (int eight = 0; eight < DIM / 8; ++eight) means[4 * eight] = attender.mean(h, eight);
      if (lane % 4 == 0)
        log_masses[result] = attender.best[h] * float(SCALE) + log2f(attender.mass[h]);
    }
  } else {
    const auto pair = [&](int h, int eight) {
      return pack(attender.mean(h, eight).x, attender.mean(h, eight).y);
    };
#pragma unroll
    for (int k = 0; k < STEPS; ++k)
      store_matrices((uint4*)&rows[lane % 16][16 * k + lane / 16 * 8],
                     {pair(0, 2 * k), pair(1, 2 * k), pair(0, 2 * k + 1), pair(1, 2 * k + 1)});
    __syncwarp();
    for_each_piece([&](int row, int feature) {
      bf16* to = (bf16*)out + (u64(item.first + query(row)) * HEADS + head(row)) * DIM + feature;
      if (present(row)) *(uint4*)to = (uint4&)rows[row][feature];
    });
  }
  __syncwarp();
}

// work: the number of items, the items, and their tables. out: BF16, or with PREFIX float.
extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    KERNEL(const int* work, const bf16* qkv, const Stored* kv, void* out, float* log_masses) {
  Shared& shared = *(Shared*)shared_memory();
  // Without PREFIX a GEMM is next, whose blocks would crowd onto the SMs that are free first.
  if (PREFIX) let_next_kernel_start();
  if (const int stage = threadIdx.x; stage < STAGES)
    barrier_init(&shared.filled[stage], 128), barrier_init(&shared.emptied[stage], WARPS);
  __syncthreads();
  if (warp_index() >= WARPS) {
    give_up_registers<FP8 ? 88 : 56>();
    fill_ring(shared, work, kv);
    wait_for_previous_kernel();  // even with no item, so that this kernel never ends before it
  } else {
    take_registers<FP8 ? 208 : 224>();
    Cursor<STAGES> at;
    for_each_item(work, [&](Item item, int kv_head, const int* tables) {
      take_item(shared, at, item, kv_head, tables, qkv, out, log_masses);
    });
  }
}
