// For a few tokens, all that comes before the experts: RMSNorm, the router's product, top-k and
// softmax, and joining each token to its experts (routing.py). Padding joins none.
//
// Layout. A cluster of 8 blocks takes 8 tokens. Each block multiplies all of them with its share of
// the router's rows, and sends each token's sums to the block that finishes that token.
//
// Why it is fast. Memory idles until the experts are known, so only latency counts. With PDL the
// router's weights are in registers before x is ready, and nothing returns to global memory on the
// way to the choice. No branch lies between the loads of x and their use: the compiler would move
// each load down to its branch, and they would wait for one another.
#include "ptx.cuh"
#include "eight.cuh"
#include "product.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, BLOCKS = 8;
constexpr int PIECES = INPUTS / 8, ROUNDS = ceil_div(PIECES, THREADS);  // of 16 bytes
constexpr int UNITS = ceil_div(INPUTS / 32, WARPS);                     // of 32 columns, for a warp
constexpr int TILES = ceil_div(COUNT, 16 * BLOCKS);                     // of 16 experts, in a block
constexpr int PAIRS = ceil_div(COUNT, 16) * 8, LANE_PAIRS = ceil_div(PAIRS, 32);
constexpr u32 INDEX_MASK = 0x1ff;
static_assert(INPUTS % 32 == 0 && COUNT <= INDEX_MASK + 1 && CHOSEN <= 32);

struct Shared {
  float2 sums[WARPS][PAIRS];  // of two adjacent experts, over one warp's columns
  float2 own[WARPS];  // of the block's own token: squares, and the shared expert's logit
  u64 received;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE uint4 kept_if(bool wanted, uint4 a) {
  const u32 mask = -u32(wanted);
  return {a.x & mask, a.y & mask, a.z & mask, a.w & mask};
}

// Keys are ordered as their logits are. The lowest bits make way for the expert, so no two are
// equal, even if the logits are NaN.
DEVICE u32 key_of(float logit, int expert) {
  const u32 bits = __float_as_uint(logit);
  return (bits >> 31 ? ~bits : bits | 1u << 31) & ~INDEX_MASK | INDEX_MASK - expert;
}
DEVICE float logit_of(u32 key) { return __uint_as_float(key >> 31 ? key & ~(1u << 31) : ~key); }

// One warp's work. Lane i gets the ith expert and its weight.
DEVICE int choose(const Shared& shared, const bf16 (&biases)[2 * LANE_PAIRS], float scale,
                  float& weight) {
  const int lane = threadIdx.x % 32;
  u32 keys[2 * LANE_PAIRS] = {}, top = 0, own = 0;
#pragma unroll
  for (int i = 0; i < 2 * LANE_PAIRS; ++i) {
    const int pair = i / 2 * 32 + lane, expert = 2 * pair + i % 2;
    if (expert >= COUNT) continue;
    float sum = 0;
    for (const auto& part : shared.sums) sum += i % 2 ? part[pair].y : part[pair].x;
    keys[i] = key_of((sum * scale + low(biases[i])) * float(OUT_SCALE), expert);
  }
  u32 last = 0;
#pragma unroll
  for (int round = 0; round < CHOSEN; ++round) {
    u32 best = 0;
    for (const u32 key : keys) best = max(best, key - last);  // those not yet chosen wrap around
    last += warp_max(best);
    if (round == 0) top = last;
    if (round == lane) own = last;
  }
  const auto mass = [&](u32 key) { return key ? __expf(logit_of(key) - logit_of(top)) : 0; };
  float total = RENORMALIZE ? mass(own) : 0;
  for (const u32 key : keys) total += RENORMALIZE ? 0 : mass(key);
  weight = __fdividef(mass(own), warp_total(total));
  return INDEX_MASK - (own & INDEX_MASK);
}

// Without the 1, the compiler would put loads of x off to save registers.
extern "C" __global__ void __launch_bounds__(THREADS, 1)
    KERNEL(const uint4* x, const uint4* router_norm, const uint4* router, const bf16* bias,
           const uint4* norm, const bf16* expert_scales, const int* places, uint4* normed,
           int* counts, int* members, int* picks, float* weights, uint4* shared_results,
           float* shared_weights, int tokens) {
  Shared& shared = *(Shared*)shared_memory();
  const int thread = threadIdx.x, warp = warp_index(), lane = thread % 32;
  const int g = lane / 4, t = lane % 4;
  const int rank = blockIdx.x % BLOCKS, token = blockIdx.x, first_token = token - rank;
  // Loads that miss L2 go a few at a time, since the small L1 must have room for each.
  if (const int first = 16 * (warp * BLOCKS + rank); first < COUNT && elected())
    bulk_prefetch(router + first * PIECES, min(16, COUNT - first) * PIECES * sizeof(uint4));
  if (EXPERT_SCALES && 64 * thread < COUNT) prefetch_line(expert_scales + 64 * thread);
  if (thread == 0) {
    barrier_init(&shared.received, 1);
    barrier_arrive(&shared.received, sizeof(shared.sums));
  }
  // A unit that the warp lacks repeats another, times zero, so that no load has a condition.
  const auto has = [&](int u) { return u < INPUTS / 32 / WARPS || u * WARPS + warp < INPUTS / 32; };
  const auto piece = [&](int u) { return (has(u) ? 4 * (u * WARPS + warp) : 0) + t; };
  const auto own_piece = [&](int i) { return min(i * THREADS + thread, PIECES - 1); };
  uint4 rows[TILES][2][UNITS], column_norms[UNITS], row_norms[ROUNDS], last_row[ROUNDS];
#pragma unroll
  for (int i = 0; i < 2 * TILES * UNITS; ++i) {
    const int tile = i / (2 * UNITS), half = i / UNITS % 2, u = i % UNITS;
    const int expert = min(16 * (tile * BLOCKS + rank) + 2 * g + half, COUNT - 1);
    rows[tile][half][u] = load_fresh(router + expert * PIECES + piece(u));
  }
#pragma unroll
  for (int u = 0; u < UNITS; ++u)
    column_norms[u] = kept_if(has(u), load_fresh(router_norm + piece(u)));
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    row_norms[i] = load_fresh(norm + own_piece(i));
    if (SHARED_EXPERT) last_row[i] = load_fresh(router + COUNT * PIECES + own_piece(i));
  }
  bf16 biases[2 * LANE_PAIRS] = {};
#pragma unroll
  for (int i = 0; i < 2 * LANE_PAIRS * BIAS; ++i)
    biases[i] = bias[min(2 * (i / 2 * 32 + lane) + i % 2, COUNT - 1)];
  cluster_barrier();  // now each block can be sent to
  wait_for_previous_kernel();
  let_next_kernel_start();

  uint4 columns[UNITS], own[ROUNDS];
#pragma unroll
  for (int u = 0; u < UNITS; ++u)
    columns[u] = load_fresh(x + min(first_token + g, tokens - 1) * PIECES + piece(u));
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i)
    own[i] = load_fresh(x + min(token, tokens - 1) * PIECES + own_piece(i));
  const u32* row = (const u32*)places + min(token, tokens - 1) * PLACE_FIELDS + ROW;
  const bool is_padding = load_fresh(row) == SPARE_ROW;
  float sums[TILES][4] = {}, odd[TILES][4] = {};
#pragma unroll
  for (int i = 0; i < UNITS * TILES; ++i) {
    const int u = i / TILES, tile = i % TILES;
    const uint4 a = rows[tile][0][u], b = rows[tile][1][u];
    const uint4 weighed = multiply(columns[u], column_norms[u]);
    mma(sums[tile], {a.x, b.x, a.y, b.y}, weighed.x, weighed.y);
    mma(odd[tile], {a.z, b.z, a.w, b.w}, weighed.z, weighed.w);
  }
  float squares = 0, logit = 0;
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    const Eight eight(kept_if(i < PIECES / THREADS || i * THREADS + thread < PIECES, own[i]));
    squares += eight.squares();
    if (SHARED_EXPERT) logit += (eight * Eight(row_norms[i]) * Eight(last_row[i])).sum();
  }
#pragma unroll
  for (int i = 0; i < 2 * TILES; ++i) {
    const int tile = i / 2, cell = i % 2, pair = 8 * (tile * BLOCKS + rank) + g, to = 2 * t + cell;
    const float2 two = {sums[tile][cell] + odd[tile][cell],
                        sums[tile][2 + cell] + odd[tile][2 + cell]};
    if (pair < PAIRS && first_token + to < tokens)
      send(to, &shared.sums[warp][pair], two, &shared.received);
  }
  const float2 of_warp = {warp_total(squares), SHARED_EXPERT ? warp_total(logit) : 0};
  if (lane == 0) shared.own[warp] = of_warp;
  __syncthreads();
  squares = logit = 0;
  for (const float2 part : shared.own) squares += part.x, logit += part.y;
  const float scale = scale_of(squares);
#pragma unroll
  for (int i = 0; i < ROUNDS; ++i) {
    if (token >= tokens || i * THREADS + thread >= PIECES) continue;
    const int at = token * PIECES + own_piece(i);
    normed[at] = (Eight(own[i]) * scale * Eight(row_norms[i])).packed();
    if (SHARED_EXPERT && shared_results) shared_results[at] = {};
  }
  if (SHARED_EXPERT && thread == THREADS - 1 && token < tokens)
    shared_weights[token] = __fdividef(1, 1 + __expf(-logit * scale));

  if (warp || token >= tokens) return;
  barrier_wait(&shared.received, 0);
  float weight;
  const int expert = choose(shared, biases, scale, weight), held = expert - FIRST_HELD;
  if (lane >= CHOSEN) return;
  int pick = -1;
  if (!is_padding && held >= 0 && held < EXPERTS) {
    // A lone token need not wait to hear that it is the first.
    const int member = tokens == 1 ? (counts[held] = 1) - 1 : count_up(counts + held);
    members[held * tokens + member] = token;
    pick = member * EXPERTS + held;
  }
  picks[token * CHOSEN + lane] = pick;
  weights[token * CHOSEN + lane] = EXPERT_SCALES ? weight * low(expert_scales[expert]) : weight;
}
