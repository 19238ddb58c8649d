// Gated DeltaNet, a token at a time: the convolution, the gates, the L2 norms, the delta rule and
// the gated norm. It takes decoding rows and other short runs.
//
// A head's state is its matrix with its log replayed. A run's tokens are appended to the log. If
// they do not fit, the log is first flushed: the state is stored as the matrix, and the log begins
// anew. A replay repeats the same arithmetic, so no result depends on when that happens. A run of
// no tokens only flushes. With `saved`, the runs are drafts, whose positions are in `places`. Their
// inputs are copied there, and their entries do not count until delta_keep.cu says so.
//
// Layout. An item is one value head of one run, and each block takes every gridDim.x-th. The head's
// state is in registers: eight lanes share four of its rows. A thread also brings in two features:
// a quarter of the threads each for Q, K, V and the output's gate Z.
//
// Why it is fast. Most steps write 1 KiB of a head in place of 64. A state does not depend on this
// step, so with PDL the first one arrives by TMA, and is replayed and flushed, while the QKV product
// still runs. Each later one arrives while the one before is computed. The norms and the result all
// follow from products with the old state, so a token takes one round of sums. Half of an SM's
// registers and shared memory is left to the next GEMV.
#include "delta_slot.cuh"
#include "eight.cuh"

constexpr int THREADS = 256, PAIRS = DIM / 2;
constexpr float L2_EPS = 1e-6f;
enum Part { Q, K, V, Z };

struct Item {
  int first, count, slot, start;  // of its run
  int logged;

  DEVICE bool needs_state() const { return slot && (count || logged); }
};

struct Shared {
  Matrix matrix;
  Log logs[2];  // of this item and the next
  Item items[MOST_ITEMS + 1];  // The last stays empty.
  float4 convolved[3][QUADS], results[QUADS];
  float strength, decay;
  int ticket;
  u64 arrived;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && MOST_ITEMS < THREADS);

struct Token {
  u32 features, strengths, steps;  // the last two of this head and a neighbour
};
using State = float4[4][4];  // [r][c] is quad 8c + thread % 8 of row 32r + thread / 8

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
DEVICE float softplus(float x) { return x > 20 ? x : log1pf(__expf(x)); }
DEVICE float add_dot(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}
DEVICE float row_total(float value) {
#pragma unroll
  for (int mask = 4; mask; mask /= 2) value += from_lane_xor(value, mask);
  return value;
}

DEVICE float2 convolve(const u32 (&window)[WIDTH], const u32 (&weights)[WIDTH]) {
  float2 sum = {};
#pragma unroll
  for (int i = 0; i < WIDTH; ++i)
    sum.x += low(window[i]) * low(weights[i]), sum.y += high(window[i]) * high(weights[i]);
  return {silu(sum.x), silu(sum.y)};
}

template <class Visit>
DEVICE void for_each_quad(State& state, Matrix& matrix, Visit visit) {
#pragma unroll
  for (int i = 0; i < 16; ++i)
    visit(state[i / 4][i % 4], matrix[i / 4 * 32 + threadIdx.x / 8][i % 4 * 8 + threadIdx.x % 8]);
}
DEVICE void store(State& state, Matrix& matrix) {
  for_each_quad(state, matrix, [](float4 own, float4& cell) { cell = own; });
}

// The FMA is spelled out, so that a token and its replay round alike.
DEVICE void advance(State& state, float decay, float4 update, const float4* key) {
  const float by_row[] = {update.x, update.y, update.z, update.w};
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float4 k = key[i / 4 * 8 + threadIdx.x % 8], old = state[i % 4][i / 4];
    const float u = by_row[i % 4];
    state[i % 4][i / 4] = {fmaf(u, k.x, decay * old.x), fmaf(u, k.y, decay * old.y),
                           fmaf(u, k.z, decay * old.z), fmaf(u, k.w, decay * old.w)};
  }
}

// Leaves the results of the token in shared memory there, and returns its update of the state.
DEVICE float4 apply_delta_rule(Shared& shared, const State& state) {
  const int row = threadIdx.x / 8, quad = threadIdx.x % 8;
  float qq = 0, kk = 0, qk = 0, by_q[4] = {}, by_k[4] = {}, updates[4];
#pragma unroll
  for (int c = 0; c < 4; ++c) {
    const float4 q = shared.convolved[Q][8 * c + quad], k = shared.convolved[K][8 * c + quad];
    qq = add_dot(qq, q, q), kk = add_dot(kk, k, k), qk = add_dot(qk, q, k);
#pragma unroll
    for (int r = 0; r < 4; ++r)
      by_q[r] = add_dot(by_q[r], state[r][c], q), by_k[r] = add_dot(by_k[r], state[r][c], k);
  }
  const float q_scale = rsqrtf(DIM * (row_total(qq) + L2_EPS));
  const float k_scale = rsqrtf(row_total(kk) + L2_EPS), decay = shared.decay;
  qk = row_total(qk);
#pragma unroll
  for (int r = 0; r < 4; ++r) {
    const float value = ((const float*)shared.convolved[V])[32 * r + row];
    updates[r] = shared.strength * k_scale * (value - decay * k_scale * row_total(by_k[r]));
    by_q[r] = q_scale * (decay * row_total(by_q[r]) + updates[r] * qk);
  }
#pragma unroll
  for (int r = 0; r < 4; ++r)
    if (quad == 0) ((float*)shared.results)[32 * r + row] = by_q[r];
  return {updates[0], updates[1], updates[2], updates[3]};
}

DEVICE u32 gated_norm(const Shared& shared, u32 weights, float2 gates) {
  const float4 some = shared.results[threadIdx.x % 32];
  const float scale = rsqrtf(warp_total(add_dot(0, some, some)) / DIM + float(EPS));
  const float2 own = ((const float2*)shared.results)[threadIdx.x % PAIRS];
  return pack(own.x * scale * low(weights) * gates.x, own.y * scale * high(weights) * gates.y);
}

// Value heads share their key head's history. One token overwrites only what none of them reads,
// but several must be stored by the block that has read it last.
DEVICE bool stores_shared_history(Shared& shared, int count, int head, int* ticket) {
  if (count == 1) return head % GROUP == 0;
  if (threadIdx.x == 0 && (shared.ticket = count_up(ticket)) == GROUP - 1) *ticket = 0;
  __syncthreads();
  return shared.ticket == GROUP - 1;
}

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    KERNEL(const Run* runs, const u32* qkv, const u32* gates, const u32* conv, const u32* log_rates,
           const u32* step_bias, const u32* norm, const int* places, Slot* slots, int* tickets,
           u32* out, u32* saved) {
  Shared& shared = *(Shared*)shared_memory();
  const int thread = threadIdx.x, part = warp_index() / 2, pair = thread % PAIRS;
  let_next_kernel_start();
  const int items = runs[0].first * VALUE_HEADS;
  // The block's nth item, among those of all blocks.
  const auto index_of = [](int n) -> int { return blockIdx.x + n * gridDim.x; };
  if (thread == 0) barrier_init(&shared.arrived, 1);
  if (thread <= MOST_ITEMS) {
    const int index = index_of(thread);
    Run run = index < items ? runs[1 + index / VALUE_HEADS] : Run{};
    if (saved && run.slot) run.start = places[run.first * PLACE_FIELDS + POSITION];
    const int logged = run.start ? load_fresh(&slots[run.slot].logs[index % VALUE_HEADS].count) : 0;
    shared.items[thread] = {run.first, run.count, run.slot, run.start, logged};
  }
  __syncthreads();

  // In words of two features.
  const auto column_of = [&](int head) {
    return pair + PAIRS * (part < V ? part * KEY_HEADS + head / GROUP
                                    : 2 * KEY_HEADS + (part - V) * VALUE_HEADS + head);
  };
  int parity = 0;
  const auto fetch = [&](int n) {
    const Item& item = shared.items[n];
    if (thread || !item.needs_state()) return;
    const Slot& slot = slots[item.slot];
    const int head = index_of(n) % VALUE_HEADS, log_bytes = Log::bytes(item.logged);
    barrier_arrive(&shared.arrived, sizeof(Matrix) + log_bytes);
    bulk_copy(&shared.logs[parity], &slot.logs[head], log_bytes, &shared.arrived);
    bulk_copy(shared.matrix, slot.matrices[head], sizeof(Matrix), &shared.arrived);
  };
  fetch(0);

  for (int n = 0; index_of(n) < items; ++n) {
    const Item item = shared.items[n];
    const int head = index_of(n) % VALUE_HEADS, column = column_of(head);
    Slot& slot = slots[item.slot];
    Log& log = slot.logs[head];
    const auto result_at = [&](int t) { return (u64(item.first + t) * VALUE_HEADS + head) * PAIRS + pair; };
    if (!item.needs_state()) {  // padding, or nothing to flush
      fetch(n + 1);
      if (thread == 0 && item.slot) log.count = 0;
      if (item.count) wait_for_previous_kernel();
      for (int t = part; t < item.count; t += 4) out[result_at(t)] = 0;
      continue;
    }

    const auto history = [&](int position) { return (u32*)slot.history(position) + column; };
    // Z has no convolution, so its threads hold the other weights in the same registers.
    u32 window[WIDTH] = {}, weights[WIDTH] = {};
    u32 &norm_weights = weights[0], &log_rate = weights[1], &bias = weights[2];
    if (part == Z) {
      norm_weights = load_fresh(norm + pair);
      log_rate = load_fresh(log_rates + head), bias = load_fresh(step_bias + head);
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        weights[i] = load_fresh(conv + i * CHANNELS / 2 + column);
        if (i && item.start + i >= WIDTH) window[i] = load_fresh(history(item.start + i));
      }
    }
    const auto read = [&](int t) {
      const u64 index = item.first + t;
      const u32* line = qkv + index * (gates ? GATES_AT / 2 : WHOLE_LINE / 2);
      const u32* own = (gates ? gates + index * VALUE_HEADS : line + GATES_AT / 2) + head / 2;
      return Token{load_fresh(line + column), load_fresh(own), load_fresh(own + VALUE_HEADS / 2)};
    };
    // The first item's state can be ready before its token exists. The others' tokens load meanwhile.
    Token token;
    if (n > 0) wait_for_previous_kernel(), token = read(0);

    State state;
    barrier_wait(&shared.arrived, parity);
    for_each_quad(state, shared.matrix, [&](float4& own, float4& cell) {
      own = {};
      if (item.start) own = cell;
    });
    const Log& earlier = shared.logs[parity];
    parity ^= 1;
    __syncthreads();
    fetch(n + 1);
    int logged = item.logged;
#pragma unroll 1
    for (int i = 0; i < logged; ++i)
      advance(state, earlier.decays[i], earlier.entries[i].update[thread / 8], earlier.entries[i].key);

    // A run that is longer than any log is stored at its end.
    const bool appends = item.count <= LOG_TOKENS;
    if (appends && (!item.start || !item.count || logged + item.count > LOG_TOKENS))
      store(state, slot.matrices[head]), logged = 0;
    if (thread == 0) log.count = !appends ? 0 : saved ? logged : logged + item.count;
    if (!item.count) continue;
    if (n == 0) wait_for_previous_kernel(), token = read(0);

#pragma unroll 1
    for (int t = 0; t < item.count; ++t, ++logged) {
      if (saved && part != Z) saved[(item.first + t) * (WHOLE_LINE / 2) + column] = token.features;
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) window[i] = i + 1 < WIDTH ? window[i + 1] : token.features;
      if (part != Z) {
        const float2 features = convolve(window, weights);
        ((float2*)shared.convolved)[thread] = features;
        if (appends && part == K) ((float2*)log.entries[logged].key)[pair] = features;
      } else if (thread == THREADS - 1) {
        const auto own = [&](u32 both) { return head % 2 ? high(both) : low(both); };
        const float step = softplus(own(token.steps) + __uint_as_float(bias));
        const float decay = expf(-__expf(__uint_as_float(log_rate)) * step);
        shared.decay = decay, shared.strength = sigmoid(own(token.strengths));
        if (appends) log.decays[logged] = decay;
      }
      if (t + 1 < item.count) token = read(t + 1);
      __syncthreads();
      const float4 update = apply_delta_rule(shared, state);
      if (appends && thread % 8 == 0) log.entries[logged].update[thread / 8] = update;
      if (!appends || t + 1 < item.count) advance(state, shared.decay, update, shared.convolved[K]);
      __syncthreads();
      if (part == Z) {
        const u32 z = window[WIDTH - 1];
        out[result_at(t)] = gated_norm(shared, norm_weights, {silu(low(z)), silu(high(z))});
      }
    }
    if (saved) continue;

    const bool is_last = stores_shared_history(shared, item.count, head, tickets + index_of(n) / GROUP);
    if (!appends) store(state, slot.matrices[head]);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) {
      const int position = item.start + item.count - WIDTH + i;
      if ((part == V || (part < V && is_last)) && is_new(position, item.start))
        *history(position) = window[i];
    }
  }
  wait_for_previous_kernel();
}
