// Batch-invariant attention, for prompt chunks, decoding and drafts alike: a query's result depends
// only on its own history. Q is already rotated, and K and V are stored.
//
// The order. A history is cut into segments at the multiples of SEGMENT, and those into tiles at the
// multiples of 64. Each segment has an online softmax of its own, and the segments are folded from
// the first to the last. Keys that a query may not see, even a whole segment of them, change no bit.
//
// Layout. As in chunk_attention.cu. A block may walk a whole history, and keeps the running total in
// shared memory. Or the host gives each segment to another block (split-KV): they leave partials,
// and the warp that finishes last folds those. Both ways do the same arithmetic, provided that the
// compiler contracts nothing, so the host is free to choose by the batch.
//
// Why it is fast. A decoding run uses few of a warpgroup's 64 rows, but even so a tile takes the
// tensor cores less time than it takes memory, and the ring runs on into the next item.
#include "attender.cuh"

// The Item's keys are a whole history, or with a `first_partial` the `part`th of its segments.
struct Share : Item {
  int length;         // of the history, up to the last query
  int place;          // unless -1, `length` and `end` are upper bounds, and this token is the last
  int first_partial;  // or -1. Each part has one for each query.
};
static_assert(sizeof(Share) == SHARE_FIELDS * sizeof(int) && SEGMENT % KEYS == 0 && !PREFIX);

struct Shares {
  const int* work;
  const u32* places;
};

// In the order of chunks.cuh. Rejected drafts may leave a history's last segment without a key.
template <class Work>
DEVICE void for_each_item(Shares of, Work take) {
  const int count = of.work[0], blocks = gridDim.x;
  for (int round = 0;; ++round) {
    const int index = round * blocks + (round % 2 ? blocks - 1 - blockIdx.x : blockIdx.x);
    if (index >= count * KV_HEADS) return;
    const Share* shares = (const Share*)(of.work + 1);
    Share share = shares[index / KV_HEADS];
    if (share.place >= 0) {
      share.length = load_fresh(of.places + share.place * PLACE_FIELDS + POSITION) + 1;
      share.end = min(share.end, share.length);
    }
    if (share.start < share.end) take(share, index % KV_HEADS, (const int*)(shares + count));
  }
}

union WarpMemory {
  Staged staged;
  float4 totals[DIM / 8][32];  // of the segments so far, laid out as the sums are
};
constexpr int STAGES = (SHARED_BYTES - WARPS * sizeof(WarpMemory)) / (sizeof(Stage) + 16);
struct Shared {
  Stage ring[STAGES];
  WarpMemory warps[WARPS];
  u64 filled[STAGES], emptied[STAGES];
};

struct Partials {
  float* sums;     // [partials, HEADS, DIM]
  float2* states;  // [partials, HEADS]: the best score, and the mass
  int* tickets;    // [partials, KV_HEADS, WARPS]; zeros between launches
};

// Adds a segment's sum of one feature to the total's.
struct Fold {
  float keep, take;
  DEVICE float operator()(float total, float part) const { return total * keep + part * take; }
};

// A row's softmax over the segments so far. It begins with the head's sink.
struct Total {
  float best = NOTHING, mass = 0;
  DEVICE Total(const bf16* sinks, int head) {
    if (SINKS) best = low(sinks[head]) * float(LOG2_E / SCALE), mass = 1;
  }
  DEVICE Fold add(float part_best, float part_mass) {
    const float top = fmaxf(best, part_best);
    const Fold fold = {power_of_two((best - top) * float(SCALE)),
                       power_of_two((part_best - top) * float(SCALE))};
    best = top, mass = fold(mass, part_mass);
    return fold;
  }
};

DEVICE u64 partial_of(const Share& share, const Rows& rows, int part, int row) {
  return u64(share.first_partial + part * share.count + rows.query(row)) * HEADS + rows.head(row);
}

DEVICE void store_partial(const Attender& attender, const Share& share, const Rows& rows,
                          Partials partials) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    if (!rows.present(lane / 4 + 8 * h)) continue;
    const u64 partial = partial_of(share, rows, share.part, lane / 4 + 8 * h);
    float2* to = (float2*)(partials.sums + partial * DIM) + lane % 4;
#pragma unroll
    for (int eight = 0; eight < DIM / 8; ++eight) {
      const float* pair = &attender.weighted[eight / 8][eight % 8 * 4 + 2 * h];
      to[4 * eight] = {pair[0], pair[1]};
    }
    if (lane % 4 == 0) partials.states[partial] = {attender.best[h], attender.mass[h]};
  }
}

// Whether all other parts of this warp's rows have been stored.
DEVICE bool is_last(int* counter, int parts) {
  __syncwarp();
  const int ticket = warp_max(threadIdx.x % 32 ? 0 : take_ticket(counter));
  __syncwarp();
  if (ticket == parts - 1 && threadIdx.x % 32 == 0) *counter = 0;
  return ticket == parts - 1;
}

// Eight lanes take a row. They load several parts at once, since the time goes to waiting.
DEVICE void fold_partials(const Share& share, const Rows& rows, Partials partials, int parts,
                          const bf16* sinks, bf16* out) {
  constexpr int FOURS = DIM / 32, AT_ONCE = 6;
  const int lane = threadIdx.x % 32;
#pragma unroll 1
  for (int row = lane / 8; row < 16 && rows.present(row); row += 4) {
    Total total(sinks, rows.head(row));
    float sums[FOURS][4] = {};
#pragma unroll 1
    for (int first = 0; first < parts; first += AT_ONCE) {
      uint4 loaded[AT_ONCE][FOURS];
      u32 best[AT_ONCE], mass[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const u64 partial = partial_of(share, rows, min(first + i, parts - 1), row);
        const u32* state = (const u32*)(partials.states + partial);
        best[i] = load_fresh(state), mass[i] = load_fresh(state + 1);
#pragma unroll
        for (int f = 0; f < FOURS; ++f)
          loaded[i][f] = load_fresh((const uint4*)(partials.sums + partial * DIM) + 8 * f + lane % 8);
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i >= parts) continue;
        const Fold fold = total.add(__uint_as_float(best[i]), __uint_as_float(mass[i]));
#pragma unroll
        for (int f = 0; f < FOURS; ++f) {
          const u32 words[] = {loaded[i][f].x, loaded[i][f].y, loaded[i][f].z, loaded[i][f].w};
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[f][j] = fold(sums[f][j], __uint_as_float(words[j]));
        }
      }
    }
    const float scale = __fdividef(1, total.mass);  // as in Softmax::mean
#pragma unroll
    for (int f = 0; f < FOURS; ++f) {
      const float* s = sums[f];
      ((uint2*)rows.output(out, row))[8 * f + lane % 8] = {pack(s[0] * scale, s[1] * scale),
                                                           pack(s[2] * scale, s[3] * scale)};
    }
  }
}

// Leaves the new total in the attender's sums, and unless the segment is the last, in `memory`.
DEVICE void fold_segment(Attender& attender, Total (&totals)[2], WarpMemory& memory, bool is_first,
                         bool is_last) {
  const Fold upper = totals[0].add(attender.best[0], attender.mass[0]);
  const Fold lower = totals[1].add(attender.best[1], attender.mass[1]);
  __syncwarp();
#pragma unroll
  for (int eight = 0; eight < DIM / 8; ++eight) {
    float4& kept = memory.totals[eight][threadIdx.x % 32];
    const float4 before = is_first ? float4{} : kept;
    float* s = &attender.weighted[eight / 8][eight % 8 * 4];
    s[0] = upper(before.x, s[0]), s[1] = upper(before.y, s[1]);
    s[2] = lower(before.z, s[2]), s[3] = lower(before.w, s[3]);
    if (!is_last) kept = {s[0], s[1], s[2], s[3]};
  }
  __syncwarp();
  attender.mass[0] = totals[0].mass, attender.mass[1] = totals[1].mass;
}

DEVICE void take_share(Shared& shared, Cursor<STAGES>& at, const Share& share, const Rows& rows,
                       const bf16* qkv, const bf16* sinks, Partials partials, bf16* out) {
  const int lane = threadIdx.x % 32, warp = rows.first / 16;
  WarpMemory& memory = shared.warps[warp];
  fetch_queries(memory.staged, rows, qkv, lane);
  Attender attender(rows, sinks);
  Total totals[2] = {{sinks, rows.head(lane / 4)}, {sinks, rows.head(lane / 4 + 8)}};
  attender.take_queries(memory.staged, lane);
#pragma unroll 1
  for (int start = share.start, end; start < share.end; start = end) {
    end = min((start / SEGMENT + 1) * SEGMENT, share.end);
    attender.restart();
    attender.walk(shared, at, rows.item, start, end);
    if (share.first_partial < 0)
      fold_segment(attender, totals, memory, start == share.start, end == share.end);
  }
  if (share.first_partial < 0) {
    attender.store_means(memory.staged, rows, out, lane);
  } else if (rows.present(0)) {
    store_partial(attender, share, rows, partials);
    const int parts = share.part + (share.length - 1) / SEGMENT - share.start / SEGMENT + 1;
    int* counter = partials.tickets + (share.first_partial * KV_HEADS + rows.kv_head) * WARPS + warp;
    if (is_last(counter, parts)) fold_partials(share, rows, partials, parts, sinks, out);
  }
  __syncwarp();
}

// A warpgroup without a query leaves the tensor cores to the other.
DEVICE void skip_share(Shared& shared, Cursor<STAGES>& at, const Share& share) {
  for (int first = share.start; first < share.end; first += KEYS, at.advance()) {
    barrier_wait(&shared.filled[at.stage], at.parity);
    __syncwarp();
    if (threadIdx.x % 32 == 0) barrier_arrive(&shared.emptied[at.stage], 0);
  }
}

// work: the number of shares, the shares, and their block tables.
extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1)
    KERNEL(const int* work, const u32* places, const bf16* qkv, const Stored* kv,
           const bf16* sinks, float* sums, float2* states, int* tickets, bf16* out) {
  Shared& shared = *(Shared*)shared_memory();
  // matmul.cu is next. Each of its blocks takes a whole SM, and on an idle one fetches its weights.
  let_next_kernel_start();
  init_ring(shared.filled, shared.emptied);
  if (warp_index() >= WARPS) {
    give_up_registers<88>();  // with fewer, these warps spill
    fill_ring(shared.ring, shared.filled, shared.emptied, Shares{work, places}, kv);
  } else {
    take_registers<208>();
    Cursor<STAGES> at;
    for_each_item(Shares{work, places}, [&](Share share, int kv_head, const int* tables) {
      Rows rows = {share, tables, kv_head, 16 * warp_index()};
      rows.item.end = share.length;  // which the queries' positions follow from
      if (warp_index() / 4 * 64 >= share.count * GROUP) skip_share(shared, at, share);
      else take_share(shared, at, share, rows, qkv, sinks, {sums, states, tickets}, out);
    });
  }
}
