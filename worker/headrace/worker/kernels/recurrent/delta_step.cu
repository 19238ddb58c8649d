// Gated DeltaNet, a token at a time: the convolution, the gates, the L2 norms, the delta rule and
// the gated norm. It takes decoding rows and other short runs.
//
// With `saved`, the runs are drafts: their inputs are copied there, and their states stay as they
// are. With `accepted`, the inputs are those copies, and only the states are wanted. Both take
// their positions from `places`.
//
// Layout. An item is one value head of one run, and each block takes every gridDim.x-th. The head's
// state is in registers: eight lanes share four of its rows. A thread also brings in two features:
// a quarter of the threads each for Q, K, V and the output's gate Z.
//
// Why it is fast. A state does not depend on this step, so with PDL the first one arrives by TMA
// while the QKV product still runs. Each later one arrives while the one before is computed and
// stored. The norms and the result all follow from products with the old state, so a token takes
// one round of sums. Half of an SM's registers and shared memory is left to the next GEMV.
#include "ptx.cuh"
#include "eight.cuh"

constexpr int DIM = 128, WIDTH = 4, THREADS = 256, PAIRS = DIM / 2, QUADS = DIM / 4;
constexpr int GROUP = VALUE_HEADS / KEY_HEADS;
// In words of two features.
constexpr int CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * PAIRS;
constexpr int GATES_AT = CHANNELS + VALUE_HEADS * PAIRS, WHOLE_ROW = GATES_AT + VALUE_HEADS;
constexpr u64 SLOT_BYTES = 4 * (VALUE_HEADS * DIM * DIM + WIDTH * CHANNELS);
constexpr float L2_EPS = 1e-6f;
enum Part { Q, K, V, Z };

struct alignas(16) Run {
  int first, count, slot, start;
};
static_assert(sizeof(Run) == RUN_FIELDS * sizeof(int), "work.py lays out another record");

struct Shared {
  float4 state[DIM][QUADS];
  float4 convolved[3][QUADS], results[QUADS];
  float strength, decay;
  int ticket;
  u64 arrived;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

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

// Takes the token in shared memory into the state, and leaves its results there.
DEVICE void apply_delta_rule(Shared& shared, State& state) {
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
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    const float4 k = shared.convolved[K][i / 4 * 8 + quad], old = state[i % 4][i / 4];
    const float update = updates[i % 4];
    state[i % 4][i / 4] = {decay * old.x + update * k.x, decay * old.y + update * k.y,
                           decay * old.z + update * k.z, decay * old.w + update * k.w};
  }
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
           const u32* step_bias, const u32* norm, const int* places, char* states, int* tickets,
           u32* out, u32* saved, const u64* accepted) {
  Shared& shared = *(Shared*)shared_memory();
  const int thread = threadIdx.x, part = warp_index() / 2, pair = thread % PAIRS;
  let_next_kernel_start();
  if (thread == 0) barrier_init(&shared.arrived, 1);
  __syncthreads();

  const int items = runs[0].first * VALUE_HEADS;
  const auto run_of = [&](int item) { return item < items ? runs[1 + item / VALUE_HEADS] : Run{}; };
  const auto matrix_of = [&](Run run, int item) {
    return (float4*)(states + run.slot * SLOT_BYTES) + item % VALUE_HEADS * DIM * QUADS;
  };
  const auto fetch = [&](Run run, int item) {
    if (thread || !run.slot) return;
    barrier_arrive(&shared.arrived, sizeof shared.state);
    bulk_copy(shared.state, matrix_of(run, item), sizeof shared.state, &shared.arrived);
  };
  Run next = run_of(blockIdx.x);
  fetch(next, blockIdx.x);

  for (int item = blockIdx.x, parity = 0; item < items; item += gridDim.x) {
    Run run = next;
    next = run_of(item + gridDim.x);
    const int head = item % VALUE_HEADS;
    const auto result_at = [&](int t) { return (u64(run.first + t) * VALUE_HEADS + head) * PAIRS + pair; };
    if (!run.slot) {  // padding
      fetch(next, item + gridDim.x);
      wait_for_previous_kernel();
      for (int t = part; out && t < run.count; t += 4) out[result_at(t)] = 0;
      continue;
    }
    if (saved || accepted) run.start = places[run.first * PLACE_FIELDS + POSITION];
    const int column = pair + PAIRS * (part < V ? part * KEY_HEADS + head / GROUP
                                                : 2 * KEY_HEADS + (part - V) * VALUE_HEADS + head);
    const auto history = [&](int position) {
      u32* rows = (u32*)(states + (run.slot + 1) * SLOT_BYTES) - WIDTH * CHANNELS;
      return rows + (position & (WIDTH - 1)) * CHANNELS + column;
    };
    // Z has no convolution, so its threads hold the other weights in the same registers.
    u32 window[WIDTH] = {}, weights[WIDTH] = {};
    u32 &norm_weights = weights[0], &log_rate = weights[1], &bias = weights[2];
    if (part == Z) {
      norm_weights = load_fresh(norm + pair);
      log_rate = load_fresh(log_rates + head), bias = load_fresh(step_bias + head);
    } else {
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        weights[i] = load_fresh(conv + i * CHANNELS + column);
        if (i && run.start + i >= WIDTH) window[i] = load_fresh(history(run.start + i));
      }
    }

    wait_for_previous_kernel();
    const auto read = [&](int t) {
      const u64 index = run.first + t;
      const u32* row = qkv + index * (gates ? GATES_AT : WHOLE_ROW);
      const u32* own = (gates ? gates + index * VALUE_HEADS : row + GATES_AT) + head / 2;
      return Token{load_fresh(row + column), load_fresh(own), load_fresh(own + VALUE_HEADS / 2)};
    };
    Token token = read(0);
    if (accepted) run.count = 1 + load_fresh((const u32*)(accepted + item / VALUE_HEADS));

    State state;
    barrier_wait(&shared.arrived, parity), parity ^= 1;
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      state[i / 4][i % 4] = {};
      if (run.start) state[i / 4][i % 4] = shared.state[i / 4 * 32 + thread / 8][i % 4 * 8 + thread % 8];
    }

#pragma unroll 1
    for (int t = 0; t < run.count; ++t) {
      if (saved) {
        u32* row = saved + (run.first + t) * WHOLE_ROW;
        row[column] = token.features;
        if (thread < 2) row[GATES_AT + (thread * VALUE_HEADS + head) / 2] = thread ? token.steps : token.strengths;
      }
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) window[i] = i + 1 < WIDTH ? window[i + 1] : token.features;
      if (part != Z) {
        ((float2*)shared.convolved)[thread] = convolve(window, weights);
      } else if (thread == THREADS - 1) {
        const auto own = [&](u32 both) { return head % 2 ? high(both) : low(both); };
        const float step = softplus(own(token.steps) + __uint_as_float(bias));
        shared.decay = expf(-__expf(__uint_as_float(log_rate)) * step);
        shared.strength = sigmoid(own(token.strengths));
      }
      if (t + 1 < run.count) token = read(t + 1);
      __syncthreads();
      if (t == 0) fetch(next, item + gridDim.x);
      apply_delta_rule(shared, state);
      __syncthreads();
      if (part == Z && out) {
        const u32 z = window[WIDTH - 1];
        out[result_at(t)] = gated_norm(shared, norm_weights, {silu(low(z)), silu(high(z))});
      }
    }
    if (saved) continue;

    const bool is_last = stores_shared_history(shared, run.count, head, tickets + item / GROUP);
    float4* matrix = matrix_of(run, item) + thread / 8 * QUADS + thread % 8;
#pragma unroll
    for (int i = 0; i < 16; ++i) matrix[i / 4 * 32 * QUADS + i % 4 * 8] = state[i / 4][i % 4];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i)
      if (part == V || (part < V && is_last)) *history(run.start + run.count + i) = window[i];
  }
  wait_for_previous_kernel();
}
