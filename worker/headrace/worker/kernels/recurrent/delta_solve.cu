// Gated DeltaNet over prompts, all that needs no state: the convolution, the L2 norms, the decays,
// and each chunk's two squares, `solved` and the scores.
//
// Layout. A block takes one key head of one chunk. It has a warp for Q, one for K, and one for each
// value head of that key head. Each convolves its own head, and then makes a square.
//
// Why it is fast. The inputs are read once, and Q and K stay in shared memory for the squares. A
// square is ten tiles of 16 x 16 in one warp's registers, so the inversion needs no barrier.
#include "delta_chunks.cuh"

constexpr int WARPS = 2 + GROUP, BEFORE = WIDTH - 1, TILES = CHUNK / 16;
constexpr float L2_EPS = 1e-6f, LOG2_E = 1.44269504f;
constexpr u32 HALF_ONE = 0x3c00;
enum Part { Q, K, V };

using Line = bf16[DIM + 8];  // The gap spreads the rows over the banks.
struct Shared {
  Line heads[WARPS][BEFORE + CHUNK];  // Those of V later hold the squares, two each.
  float log_decays[GROUP][CHUNK], strengths[GROUP][CHUNK];  // The first are summed, in base 2.
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE float sigmoid(float x) { return reciprocal(1 + power_of_two(-LOG2_E * x)); }
DEVICE float silu(float x) { return x * sigmoid(x); }
// Sixteen lanes hold one token's features of a head.
DEVICE float head_total(float value) {
#pragma unroll
  for (int mask = 8; mask; mask /= 2) value += from_lane_xor(value, mask);
  return value;
}

// A lane takes two tokens. `gates` is the first token's strength for this head.
DEVICE void find_decays(Shared& shared, int member, const bf16* gates, int line, int count,
                        float log_rate, float bias, float* decays) {
  const int lane = threadIdx.x % 32;
  float logs[2] = {};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const bf16* own = gates + min(2 * lane + i, count - 1) * line;
    const float step = low(own[VALUE_HEADS]) + bias;
    const float log = -__expf(log_rate) * (step > 20 ? step : log1pf(__expf(step)));
    if (2 * lane + i < count) logs[i] = LOG2_E * (log < LEAST_LOG_DECAY ? LEAST_LOG_DECAY : log);
    shared.strengths[member][2 * lane + i] = sigmoid(low(own[0]));
  }
  float before = 0, total = logs[0] + logs[1];
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) {
    const float others = from_lane_xor(total, mask);
    if (lane & mask) before += others;
    total += others;
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    shared.log_decays[member][2 * lane + i] = before += logs[i];
    decays[2 * lane + i] = power_of_two(before);
    decays[CHUNK + 2 * lane + i] = power_of_two(total - before);
  }
}

// Each half of the warp takes half of the tokens. Q and K also replace their inputs in `lines`.
template <bool IS_VALUE>
DEVICE void convolve(Line* lines, const Eight (&weights)[WIDTH], int count, f16* out) {
  const int share = (count + 1) / 2, first = threadIdx.x % 32 / 16 * share;
  const auto cell = [&](int t) { return (uint4*)lines[first + BEFORE + t] + threadIdx.x % 16; };
  Eight window[WIDTH];
#pragma unroll
  for (int i = 1; i < WIDTH; ++i) window[i] = Eight(*cell(i - WIDTH));
  __syncwarp();
#pragma unroll 1
  for (int base = 0; base < share; base += WIDTH) {
    // Loading first lets the tokens' work interleave, which the stores between would forbid.
    uint4 tokens[WIDTH];
#pragma unroll
    for (int u = 0; u < WIDTH; ++u) tokens[u] = base + u < share ? *cell(base + u) : uint4{};
#pragma unroll
    for (int u = 0; u < WIDTH; ++u) {
      window[u] = Eight(tokens[u]);
      const Eight x = Eight::each([&](int i) {
        float sum = 0;
#pragma unroll
        for (int tap = 0; tap < WIDTH; ++tap)
          sum = fmaf(window[(u + 1 + tap) % WIDTH].values[i], weights[tap].values[i], sum);
        return silu(sum);
      });
      const float scale = IS_VALUE ? 1 : rsqrtf(head_total(x.squares()) + L2_EPS);
      tokens[u] = halves([&](int i) { return x.values[i] * scale; });
    }
#pragma unroll
    for (int u = 0; u < WIDTH; ++u) {
      const int t = base + u;
      if (t >= share || first + t >= count) continue;
      *(uint4*)(out + (first + t) * CHANNELS) = tokens[u];
      if (!IS_VALUE) *cell(t) = tokens[u];
    }
  }
}

struct Sums {
  float values[2][4] = {};
  // Adds a times the transpose of b.
  DEVICE Sums& add(uint4 a, uint4 b) {
    mma_of_halves(values[0], a, b.x, b.z), mma_of_halves(values[1], a, b.y, b.w);
    return *this;
  }
  DEVICE float operator()(int i) const { return values[i / 4][i % 4]; }
};
DEVICE uint4 times_transposed(uint4 a, uint4 b) { return halves(Sums().add(a, b)); }
DEVICE uint4 transposed(uint4 a) {
  return {transpose(a.x), transpose(a.z), transpose(a.y), transpose(a.w)};
}

using Square = uint4[TILES][TILES];
template <class Visit>
DEVICE void for_each_lower_tile(Visit visit) {
#pragma unroll
  for (int i = 0; i < TILES; ++i)
#pragma unroll
    for (int j = 0; j <= i; ++j) visit(i, j);
}

// D * Q K^T up to the diagonal. With `strengths`, -b (D * K K^T) below it.
DEVICE void multiply_by_keys(Square& square, const Line* left, const Line* keys,
                             const float* log_decays, const float* strengths) {
  const int lane = threadIdx.x % 32;
  Sums sums[TILES][TILES];
#pragma unroll 2
  for (int k = lane / 16 * 8; k < DIM; k += 16) {
    uint4 a[TILES], b[TILES];
#pragma unroll
    for (int i = 0; i < TILES; ++i) {
      a[i] = load_matrices(left[16 * i + lane % 16] + k);
      b[i] = load_matrices(keys[16 * i + lane % 16] + k);
    }
    for_each_lower_tile([&](int i, int j) { sums[i][j].add(a[i], b[j]); });
  }
  for_each_lower_tile([&](int i, int j) {
    const Eight earlier = by_column(log_decays + 16 * j);
    square[i][j] = halves([&](int n) {
      const int row = 16 * i + row_of(n);
      const float decay = power_of_two(log_decays[row] - earlier.values[n]);
      const float value = sums[i][j](n) * decay * (strengths ? -strengths[row] : 1);
      return i > j || row_of(n) >= column_of(n) + (strengths != nullptr) ? value : 0;
    });
  });
}

// (I - tile)^-1, by doubling the diagonal blocks that are inverted.
DEVICE uint4 invert(uint4 tile) {
  const int apart = (row_of(0) ^ column_of(0)) / 2;  // in x and w, which hold the diagonal
  const u32 one = HALF_ONE << row_of(0) % 2 * 16;
  uint4 inverse = {apart ? 0 : tile.x | one, 0, 0, apart ? 0 : tile.w | one};
  const uint4 flipped = transposed(tile);
#pragma unroll
  for (int level = 0; level < 3; ++level) {
    const uint4 corners = times_transposed(times_transposed(inverse, flipped), transposed(inverse));
    if (level == 2) inverse.y = corners.y;
    else if (apart >> level == 1) inverse.x = corners.x, inverse.w = corners.w;
  }
  return inverse;
}

// Makes (I - square)^-1 b of it, by forward substitution of whole tiles.
DEVICE void solve(Square& square, const float* strengths) {
#pragma unroll
  for (int i = 0; i < TILES; ++i) square[i][i] = invert(square[i][i]);
#pragma unroll
  for (int j = 0; j < TILES; ++j) {
    uint4 flipped[TILES];  // the solved tiles of this column
#pragma unroll
    for (int i = j; i < TILES; ++i) {
      Sums sums;
#pragma unroll
      for (int m = j; m < i; ++m) sums.add(flipped[m], square[i][m]);
      if (i > j) square[i][j] = times_transposed(square[i][i], halves(sums));
      if (i + 1 < TILES) flipped[i] = transposed(square[i][j]);
    }
  }
  for_each_lower_tile([&](int i, int j) {
    const Eight scaled = widen_halves(square[i][j]) * by_column(strengths + 16 * j);
    square[i][j] = halves([&](int n) { return scaled.values[n]; });
  });
}

// Through `room` in shared memory, so that each row is written at once.
DEVICE void store(const Square& square, uint4* room, int count, f16* out) {
  const int lane = threadIdx.x % 32;
  const auto cell = [&](int row, int piece) { return room + 8 * row + (piece ^ row % 8); };
  for_each_lower_tile([&](int i, int j) {
    store_matrices(cell(16 * i + lane % 16, 2 * j + lane / 16), square[i][j]);
  });
  __syncwarp();
#pragma unroll 4
  for (int row = lane / 8; row < CHUNK; row += 4)
    if (row < count && is_stored(row, lane % 8))
      ((uint4*)(out + row * SQUARES_LINE))[lane % 8] = *cell(row, lane % 8);
}

extern "C" __global__ void __launch_bounds__(32 * WARPS, BLOCKS_PER_SM)
    KERNEL(const Run* chunks, const bf16* qkv, const bf16* gates, const bf16* conv,
           const float* log_rates, const float* step_bias, Slot* slots, f16* convolved,
           f16* squares, float* decays) {
  Shared& shared = *(Shared*)shared_memory();
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const int index = blockIdx.x / KEY_HEADS, key_head = blockIdx.x % KEY_HEADS;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (index >= chunks[0].first) return;
  const Run chunk = chunks[1 + index];
  const int count = min(chunk.count, CHUNK), line = gates ? GATES_AT : WHOLE_LINE;
  const int head = key_head * GROUP + warp - V;
  const int column =
      lane % 16 * 8 + (warp < V ? warp * KEYS_AT + key_head * DIM : VALUES_AT + head * DIM);

  const u64 first = chunk.first;
  const bf16* inputs = qkv + first * line;
  Line* lines = shared.heads[warp];
  for (int t = lane / 16 - BEFORE; t < 0; t += 2) {
    const bool continued = chunk.slot == CONTINUED;
    const int position = chunk.start + t;
    const bf16* row = continued ? inputs + t * line : slots[chunk.slot].history(position);
    copy_16(lines[BEFORE + t] + lane % 16 * 8, row + column, continued || position >= 0);
  }
  const bf16* from = inputs + lane / 16 * line + column;
#pragma unroll 8
  for (int t = 0; t < CHUNK; t += 2, from += 2 * line)
    copy_16(lines[BEFORE + lane / 16 + t] + lane % 16 * 8, from, lane / 16 + t < count);
  close_copy_group();

  Eight weights[WIDTH];
#pragma unroll
  for (int tap = 0; tap < WIDTH; ++tap)
    weights[tap] = Eight(*(const uint4*)(conv + tap * CHANNELS + column));
  if (warp >= V) {
    const bf16* own = gates ? gates + first * 2 * VALUE_HEADS : inputs + GATES_AT;
    float* own_decays = decays + (index * VALUE_HEADS + head) * 2 * CHUNK;
    find_decays(shared, warp - V, own + head, gates ? 2 * VALUE_HEADS : line, count,
                log_rates[head], step_bias[head], own_decays);
  }
  wait_for_copy_groups<0>();
  __syncwarp();
  f16* out = convolved + first * CHANNELS + column;
  if (warp < V) convolve<false>(lines, weights, count, out);
  else convolve<true>(lines, weights, count, out);
  __syncthreads();

#pragma unroll 1
  for (int job = warp; job < 2 * GROUP; job += WARPS) {
    const int member = job % GROUP, is_scores = job / GROUP;
    const Line *left = shared.heads[is_scores ? Q : K] + BEFORE, *keys = shared.heads[K] + BEFORE;
    const float* strengths = is_scores ? nullptr : shared.strengths[member];
    Square square;
    multiply_by_keys(square, left, keys, shared.log_decays[member], strengths);
    if (!is_scores) solve(square, strengths);
    const int at = ((key_head * GROUP + member) * 2 + is_scores) * CHUNK;
    uint4* room = (uint4*)shared.heads[V + member] + is_scores * CHUNK * 8;
    store(square, room, count, squares + first * SQUARES_LINE + at);
  }
}
