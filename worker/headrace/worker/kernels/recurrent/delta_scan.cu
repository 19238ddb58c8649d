// Gated DeltaNet over prompts, all that follows delta_solve.cu: the scan and the gated norm. Each
// leg leaves the state and the convolution's history in its slot.
//
// Layout. An item is one value head of one run, and each block takes every gridDim.x-th. A chunk
// passes through a ring of stages, and by four warpgroups: one fetches it, two scan it with half of
// the state's rows each, and one norms the results, which take the place of V.
//
// Where items are too few to fill the card, SPLIT is 2, and a cluster of two blocks takes each. A
// block then has one scanning warpgroup, and the two exchange their sums of squares for the norm.
//
// Why it is fast. The scan is a chain of products, and those who compute it do nothing else. Each
// product's sums are the next one's left operand, so they stay in registers.
#include "delta_chunks.cuh"
#include "ring.cuh"

constexpr int STAGES = 3, SCANNING_WARPS = 8 / SPLIT;
// A block's pieces of a token's results; the tokens that its threads span; those that each norms.
constexpr int PIECES = DIM / 8 / SPLIT, SPAN = 128 / PIECES, OWN_ROWS = CHUNK / SPAN;
enum Role { NORMING = SCANNING_WARPS / 4, FETCHING };

using Box = f16[CHUNK][64];
struct Stage {
  Box queries[2], keys[2], values[2], squares[2];  // the last are `solved` and the scores
};
// A norming warp's, for the other block's squares of one chunk.
struct Inbox {
  float4 squares[32 / PIECES];
  u64 received;
};
struct Shared {
  Stage ring[STAGES];
  uint4 gates[2][CHUNK * PIECES];  // of this chunk and the next
  Inbox inboxes[2][4];            // likewise
  float decays[STAGES][2 * CHUNK];  // `since` and `until`
  u64 filled[STAGES], scanned[STAGES], emptied[STAGES];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

struct Work {
  const int* runs;
  const Run *legs, *chunks;
};
struct Item {
  int head, chunk, first_leg, last_leg;
};
template <class Visit>
DEVICE void for_each_item(Work work, Visit visit) {
#pragma unroll 1
  for (int item = blockIdx.x / SPLIT; item < work.runs[0] * VALUE_HEADS; item += gridDim.x / SPLIT) {
    const int* run = work.runs + 1 + item / VALUE_HEADS * 3;
    visit(Item{item % VALUE_HEADS, run[0], run[1] + 1, run[2]});
  }
}
// `visit` gets each chunk's first token and the tokens that are left of its leg.
template <class Visit, class End>
DEVICE void for_each_chunk(Work work, Item item, Cursor<STAGES>& at, Visit visit, End end_leg) {
#pragma unroll 1
  for (int index = item.first_leg; index <= item.last_leg; ++index) {
    const Run leg = work.legs[index];
#pragma unroll 1
    for (int before = 0; before < leg.count; before += CHUNK, at.advance())
      visit(u64(leg.first + before), leg.count - before);
    end_leg(leg);
  }
}

DEVICE int rank() { return blockIdx.x % SPLIT; }
// A scanning warp has these 16 rows of the state, and so these features of the results.
DEVICE int band() { return SCANNING_WARPS * rank() + warp_index(); }

// Piece p of a row is its pth 8 features, in one box or in two.
DEVICE f16* piece_of(Box* boxes, int row, int piece) {
  return boxes[piece / 8][row] + 8 * (piece % 8 ^ row % 8);
}
DEVICE void warp_arrives(u64* barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) barrier_arrive(barrier, 0);
}

// Rows past a leg's end are zeros, so that nothing of the next comes in.
DEVICE void fetch(Shared& shared, Work work, const bf16* qkv, int line, const f16* convolved,
                  const f16* squares, const float* decays, Slot* slots) {
  const int thread = threadIdx.x % 128;
  Cursor<STAGES> at;
  for_each_item(work, [&](Item item) {
    const Run run = work.chunks[1 + item.chunk];
    if (thread == 0 && run.start)
      bulk_prefetch(slots[run.slot].matrices[item.head], sizeof(Matrix));
    const float* own_decays = decays + (item.chunk * VALUE_HEADS + item.head) * 2 * CHUNK;
    const auto fill = [&](u64 first, int left) {
      barrier_wait(&shared.emptied[at.stage], at.parity ^ 1);
      Stage& stage = shared.ring[at.stage];
      const int key_at = item.head / GROUP * DIM, value_at = item.head * DIM;
      const int row = thread / 16, piece = thread % 16;
      const f16* keyed = convolved + (first + row) * CHANNELS + key_at + 8 * piece;
      const f16* values = keyed - key_at + VALUES_AT + value_at;
      const f16* square =
          squares + (first + row) * SQUARES_LINE + 2 * CHUNK * item.head + 8 * piece;
#pragma unroll
      for (int down = 0; down < CHUNK; down += 8) {
        const auto copy = [&](Box* boxes, const f16* from, bool wanted = true) {
          copy_16(piece_of(boxes, row, piece) + 64 * down, from, wanted && row + down < left);
        };
        copy(stage.queries, keyed + down * CHANNELS);
        copy(stage.keys, keyed + down * CHANNELS + KEYS_AT);
        if (piece / PIECES == rank()) copy(stage.values, values + down * CHANNELS);
        copy(stage.squares, square + down * SQUARES_LINE, is_stored(down, piece % 8));
      }
      copy_4((u32*)shared.decays[at.stage] + thread, (const u32*)own_decays + thread);
      arrive_when_copied(&shared.filled[at.stage]);
      const bf16* gates = qkv + (first + thread / 2) * line + CHANNELS + value_at;
      if (thread / 2 < left) prefetch_line(gates + thread % 2 * 64);  // for the norm
      own_decays += VALUE_HEADS * 2 * CHUNK;
    };
    // Each head stores a share of the history. A run is longer than that.
    for_each_chunk(work, item, at, fill, [&](Run leg) {
      if (rank()) return;
      const int t = leg.count - WIDTH + thread / 32;
      const uint4* from = (const uint4*)(qkv + u64(leg.first + t) * line);
      uint4* to = (uint4*)slots[leg.slot].history(leg.start + t);
      for (int i = 32 * item.head + thread % 32; i < CHANNELS / 8; i += 32 * VALUE_HEADS)
        to[i] = from[i];
    });
  });
}

using Sums = float[32];  // 16 features of a warp, by 64 tokens or by half of a key
template <class Of>
DEVICE void make_operand(uint4* operand, Of of) {
#pragma unroll
  for (int k = 0; k < 4; ++k) operand[k] = of(k), pin(operand[k]);
}
DEVICE uint4 rounded(const Sums& sums, int k) {
  return halves([&](int i) { return sums[8 * k + i]; });
}
template <int STEPS>
DEVICE void start_product(Sums& sums, const uint4 (&left)[STEPS], const Box* right) {
  add_product<OVERWRITE>(sums, left[0], right[0][0], 0);
#pragma unroll
  for (int k = 1; k < STEPS; ++k) add_product(sums, left[k], right[k / 4][0], k % 4);
  close_products();
}

DEVICE void scan_chunk(Stage& stage, const float* since, Sums (&state)[2]) {
  const int lane = threadIdx.x % 32, piece = 2 * band() + lane / 8 % 2;
  const auto values_at = [&](int k) {
    return piece_of(stage.values, 16 * k + lane / 16 * 8 + lane % 8, piece);
  };
  Sums recalled, results, updates;
  uint4 old[8], surprises[4], plain[4], decayed[4];
#pragma unroll
  for (int half = 0; half < 2; ++half)
    make_operand(old + 4 * half, [&](int k) { return rounded(state[half], k); });
  open_products();
  start_product(recalled, old, stage.keys);
  start_product(results, old, stage.queries);
  const float whole = since[CHUNK - 1];
#pragma unroll
  for (int i = 0; i < 64; ++i) state[i / 32][i % 32] *= whole;
  pin(state[0]), pin(state[1]);
  wait_for_products<0>();
  pin(recalled), pin(results);

  make_operand(surprises, [&](int k) {
    const Eight values = widen_halves(load_matrices_transposed(values_at(k)));
    const Eight decays = by_column(since + 16 * k);
#pragma unroll
    for (int i = 0; i < 8; ++i) results[8 * k + i] *= decays.values[i];
    return halves([&](int i) { return values.values[i] - decays.values[i] * recalled[8 * k + i]; });
  });
  pin(results);
  open_products();
  start_product(updates, surprises, stage.squares);
  wait_for_products<0>();
  pin(updates);

  make_operand(plain, [&](int k) { return rounded(updates, k); });
  make_operand(decayed, [&](int k) {
    const Eight until = by_column(since + CHUNK + 16 * k);
    return halves([&](int i) { return updates[8 * k + i] * until.values[i]; });
  });
  open_products();
#pragma unroll
  for (int k = 0; k < 4; ++k) add_product(results, plain[k], stage.squares[1][0], k);
  close_products();
#pragma unroll
  for (int i = 0; i < 8; ++i)
    add_product<UNTRANSPOSED>(state[i % 2], decayed[i / 2], stage.keys[i % 2][0], i / 2);
  close_products();
  wait_for_products<1>();
  pin(results);
#pragma unroll
  for (int k = 0; k < 4; ++k) store_matrices_transposed(values_at(k), rounded(results, k));
  wait_for_products<0>();
  pin(state[0]), pin(state[1]);
}

DEVICE void scan(Shared& shared, Work work, Slot* slots) {
  Cursor<STAGES> at;
  for_each_item(work, [&](Item item) {
    Sums state[2];
    const auto for_each_pair = [&](int slot, auto visit) {
      float* rows = (float*)slots[slot].matrices[item.head][16 * band()];
#pragma unroll
      for (int i = 0; i < 64; i += 2) {
        float2* cell = (float2*)(rows + row_of(i) * DIM + column_of(i));
        visit(cell, state[i / 32][i % 32], state[i / 32][i % 32 + 1]);
      }
    };
    const Run run = work.chunks[1 + item.chunk];
    for_each_pair(run.slot, [&](float2* cell, float& x, float& y) {
      const float2 pair = run.start ? *cell : float2{};
      x = pair.x, y = pair.y;
    });
    const auto take = [&](u64, int) {
      barrier_wait(&shared.filled[at.stage], at.parity);
      show_to_tensor_cores();
      scan_chunk(shared.ring[at.stage], shared.decays[at.stage], state);
      warp_arrives(&shared.scanned[at.stage]);
    };
    for_each_chunk(work, item, at, take, [&](Run leg) {
      for_each_pair(leg.slot, [](float2* cell, float x, float y) { *cell = {x, y}; });
    });
  });
}

// As silu, with one slow instruction in place of two. Its error is absolute, which suits only a
// result that is rounded at once and never enters the state.
DEVICE float gate(float z) { return fmaf(z / 2, quick_tanh(z / 2), z / 2); }

// Two inboxes are enough, since the other block cannot send again before it has had an answer.
DEVICE void add_other_half(float (&squares)[4], Inbox& inbox, int parity) {
  const int lane = threadIdx.x % 32;
  float4* cell = &inbox.squares[lane / PIECES];
  if (lane == 0) barrier_arrive(&inbox.received, sizeof inbox.squares);
  if (lane % PIECES == 0)
    send(1 - rank(), cell, float4{squares[0], squares[1], squares[2], squares[3]}, &inbox.received);
  barrier_wait(&inbox.received, parity);
  const float4 theirs = *cell;
  squares[0] += theirs.x, squares[1] += theirs.y, squares[2] += theirs.z, squares[3] += theirs.w;
}

// A thread has one piece of every SPANth row. Too few warps norm to hide a shuffle's latency, so
// each takes several rows at once. Unrolled, the compiler would put them one after another again.
DEVICE void norm_chunk(const f16* results, const uint4* gates, Eight weights, int left,
                       u64* emptied, Inbox& inbox, int parity, bf16* out) {
  constexpr int ROWS = 4;
  static_assert(SPLIT == 1 || ROWS == OWN_ROWS, "a chunk has one exchange");
#pragma unroll 1
  for (int base = 0; base < OWN_ROWS; base += ROWS) {
    Eight x[ROWS];
    float squares[ROWS];
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      x[i] = widen_halves(*(const uint4*)(results + SPAN * (base + i) * 64));
      squares[i] = x[i].squares();
    }
    if (base + ROWS == OWN_ROWS) warp_arrives(emptied);
#pragma unroll
    for (int mask = 1; mask < PIECES; mask *= 2)  // upwards, so that SPLIT changes no bit
#pragma unroll
      for (float& each : squares) each += from_lane_xor(each, mask);
    if (SPLIT > 1) add_other_half(squares, inbox, parity);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) {
      // The scan leaves out the queries' scale, so the epsilon is larger by its square.
      const float scale = rsqrtf(squares[i] / DIM + DIM * float(EPS));
      const Eight z(gates[128 * (base + i)]);
      const Eight opened = Eight::each([&](int n) { return gate(z.values[n]); });
      uint4 gated = (x[i] * scale * weights * opened).packed();
      pin(gated);  // Or a branch would skip the row's work, and keep it from the others'.
      if (SPAN * (base + i) < left) *(uint4*)(out + SPAN * (base + i) * VALUE_HEADS * DIM) = gated;
    }
  }
}

// Each thread fetches its own gates a chunk ahead. A run's legs follow one another without a gap.
DEVICE void norm_results(Shared& shared, Work work, const bf16* qkv, int line, const uint4* norm,
                         bf16* out) {
  const int thread = threadIdx.x % 128, row = thread / PIECES;
  const int piece = PIECES * rank() + thread % PIECES;
  const Eight weights(norm[piece]);
  Cursor<STAGES> at;
  Cursor<2> turn;
  for_each_item(work, [&](Item item) {
    const Run last = work.legs[item.last_leg];
    const int column = item.head * DIM + 8 * piece, end = last.first + last.count - row;
    const auto fetch_gates = [&](int first) {
      const bf16* own = qkv + u64(first + row) * line + CHANNELS + column;
#pragma unroll
      for (int i = 0; i < OWN_ROWS; ++i, own += SPAN * line)
        copy_16_if(SPAN * i < end - first, shared.gates[turn.stage] + thread, 128 * i, own);
      close_copy_group();
    };
    const auto take = [&](u64 first, int left) {
      const uint4* gates = shared.gates[turn.stage] + thread;
      Inbox& inbox = shared.inboxes[turn.stage][thread / 32];
      const int parity = turn.parity;
      turn.advance();
      fetch_gates(first + min(left, CHUNK));
      wait_for_copy_groups<1>();
      barrier_wait(&shared.scanned[at.stage], at.parity);
      norm_chunk(piece_of(shared.ring[at.stage].values, row, piece), gates, weights, left - row,
                 &shared.emptied[at.stage], inbox, parity,
                 out + (first + row) * VALUE_HEADS * DIM + column);
    };
    fetch_gates(work.legs[item.first_leg].first);
    for_each_chunk(work, item, at, take, [](Run) {});
  });
}

extern "C" __global__ void __launch_bounds__(32 * SCANNING_WARPS + 2 * 128, 1)
    KERNEL(const int* runs, const Run* legs, const Run* chunks, const bf16* qkv, int line,
           const f16* convolved, const f16* squares, const float* decays, const uint4* norm,
           Slot* slots, bf16* out) {
  Shared& shared = *(Shared*)shared_memory();
  if (threadIdx.x < STAGES) {
    barrier_init(&shared.filled[threadIdx.x], 128);
    barrier_init(&shared.scanned[threadIdx.x], SCANNING_WARPS);
    barrier_init(&shared.emptied[threadIdx.x], 4);
  }
  if (SPLIT > 1 && threadIdx.x < 8)
    barrier_init(&shared.inboxes[threadIdx.x / 4][threadIdx.x % 4].received, 1);
  __syncthreads();
  if (SPLIT > 1) cluster_barrier();
  wait_for_previous_kernel();
  const Work work = {runs, legs, chunks};
  if (warp_index() / 4 == FETCHING) {
    give_up_registers<SPLIT == 1 ? 48 : 128>();
    fetch(shared, work, qkv, line, convolved, squares, decays, slots);
  } else if (warp_index() / 4 == NORMING) {
    give_up_registers<SPLIT == 1 ? 80 : 128>();
    norm_results(shared, work, qkv, line, norm, out);
  } else {
    take_registers<SPLIT == 1 ? 192 : 232>();
    scan(shared, work, slots);
  }
}
