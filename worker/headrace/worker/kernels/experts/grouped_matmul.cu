// Grouped GEMM: each of EXPERTS experts multiplies its own members (routing.py). With GLU, x has a
// row for each token, and is gathered. Otherwise x, like the result, has a row for each member. A
// shared expert may follow the others. Every token is its member, and its rows come last.
//
// Layout. Weights are the tensor cores' left operand (wgmma), so they are widened in registers, and
// tokens come in any multiple of 8. A tile is BANDS bands of weights (tiled.py) for each of
// WARPGROUPS, by up to SLICES slices of COLUMNS tokens. A block goes from tile to tile. One more
// warp keeps a ring in shared memory full of weights by TMA, two add x to it, and one fences x.
//
// Why it is fast. With few tokens the time goes to reading weights, and a band is one stream. An
// expert that nobody chose has no tile. Blocks read at unequal rates, so each claims its next tile
// when it needs one. With PDL the ring fills while the previous product still runs, unless the
// previous kernel is the router's. With many tokens, a tile multiplies only the slices that it has,
// so little is padding, and weights stay in L2 only if another tile needs them. With SHARES_SM,
// which is for a lone token, a block has half an SM, as a GEMV's does, and L2 is filled with the
// next weights while x changes hands.
#include "warpgroup.cuh"
#include "product.cuh"
#include "ring.cuh"
#include "widen.cuh"
#include "operands.cuh"

constexpr bool FIRST = EPILOGUE == GLU;
constexpr int WARPS = 4 * WARPGROUPS, TOKENS = SLICES * COLUMNS;
constexpr int ALL_BANDS = OUTPUTS / 64, TILE_BANDS = WARPGROUPS * BANDS;
constexpr int BAND_TILES = ceil_div(ALL_BANDS, TILE_BANDS);
constexpr int STEPS = INPUTS / 64, SPANS = STEPS / SPAN_STEPS;
constexpr int STAGE_STEPS = STAGE_SPANS * SPAN_STEPS;
constexpr int TILE_STAGES = ceil_div(SPANS, STAGE_SPANS);
constexpr int PER_LANE = ceil_div(EXPERTS + SHARED_EXPERT, 32);

using Inputs = bf16[STAGE_STEPS][TOKENS][64];  // swizzled as boxes are
using Weights = Span[TILE_BANDS][STAGE_SPANS];
// For each expert, the members and the tiles of tokens that those before it have.
struct Totals {
  int members[32 * PER_LANE + 1], tiles[32 * PER_LANE + 1];
};
// The tiles that a block has claimed. No warp lags by more than a ring, so none is lost unread.
constexpr int MOST_STAGES = 16, CLAIMS = MOST_STAGES + 2;
struct Claims {
  u64 posted[CLAIMS];
  int tiles[CLAIMS];
};
constexpr int ROOM = (SHARED_BYTES - sizeof(Totals) - sizeof(Claims)) /
                     (sizeof(Inputs) + sizeof(Weights) + 3 * sizeof(u64));
constexpr int STAGES = ROOM < MOST_STAGES ? ROOM : MOST_STAGES;
struct Shared {
  Inputs inputs[STAGES];
  Weights weights[STAGES];
  u64 gathered[STAGES], filled[STAGES], emptied[STAGES];
  Claims claims;
  Totals before;
  DEVICE int tile_count() const { return before.tiles[32 * PER_LANE] * BAND_TILES; }
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES, "the ring does not fit");

struct Tile {
  int expert, band;
  int member, count, row;  // its first token among the expert's, their number, and its first row
  DEVICE int band_at(int i) const { return min(band + i, ALL_BANDS - 1); }
};

DEVICE void pause(int length) {  // in cycles
  for (const u32 start = cycles(); int(cycles() - start) < length;) __nanosleep(20);
}

DEVICE void add_up(Totals& before, const u32* counts, int* starts, int shared_tokens) {
  const int lane = threadIdx.x % 32, first = lane * PER_LANE;
  int own[PER_LANE];
  float2 sum = {}, earlier = {};  // of members and tiles; small enough to be exact
  // All blocks ask L2 for these few lines at once, so each asks for a line only once.
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    own[i] = SHARED_EXPERT && 32 * i + lane == EXPERTS ? shared_tokens : 0;
    if (32 * i + lane < EXPERTS) own[i] = load_fresh(counts + 32 * i + lane);
  }
  for (int i = 0; i < PER_LANE; ++i) before.members[32 * i + lane + 1] = own[i];
  __syncwarp();
  for (int i = 0; i < PER_LANE; ++i) own[i] = before.members[first + i + 1];
  for (const int each : own) sum.x += each, sum.y += ceil_div(each, TOKENS);
#pragma unroll
  for (int mask = 1; mask < 32; mask *= 2) {
    const float2 other = {from_lane_xor(sum.x, mask), from_lane_xor(sum.y, mask)};
    if (lane & mask) earlier.x += other.x, earlier.y += other.y;
    sum.x += other.x, sum.y += other.y;
  }
  int members = earlier.x, tiles = earlier.y;
  if (lane == 0) before.members[0] = before.tiles[0] = 0;
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    if (FIRST && blockIdx.x == 0 && first + i < EXPERTS) starts[first + i] = members;
    before.members[first + i + 1] = members += own[i];
    before.tiles[first + i + 1] = tiles += ceil_div(own[i], TOKENS);
  }
}

// Blocks that run at the same time share their tokens, or their weights, in L2.
DEVICE Tile tile_at(const Totals& before, int i) {
  const int index = i / BAND_TILES, lane = threadIdx.x % 32;
  int passed = 0;
#pragma unroll
  for (int j = 0; j < PER_LANE; ++j) passed += before.tiles[1 + 32 * j + lane] <= index;
  const int expert = warp_sum(passed), row = before.members[expert];
  const int members = before.members[expert + 1] - row, own = index - before.tiles[expert];
  // An expert's slices are dealt evenly to its tiles, or some blocks would get only small ones.
  const int slices = ceil_div(members, COLUMNS), tiles = ceil_div(slices, SLICES);
  const int first = tiles == 1 ? 0 : slices * own / tiles * COLUMNS;
  const int end = tiles == 1 ? members : min(slices * (own + 1) / tiles * COLUMNS, members);
  const bool is_shared = SHARED_EXPERT && expert == EXPERTS;
  return {expert, i % BAND_TILES * TILE_BANDS, first, end - first,
          (is_shared ? CHOSEN * members : row) + first};
}

template <class Work>
DEVICE void for_each_tile(Shared& shared, Work work) {
  Cursor<CLAIMS> at;
  for (int i = blockIdx.x; i < shared.tile_count(); at.advance()) {
    work(tile_at(shared.before, i));
    if (shared.tile_count() <= gridDim.x) return;
    barrier_wait(&shared.claims.posted[at.stage], at.parity);
    i = warp_max(shared.claims.tiles[at.stage]);  // tells the compiler that the warp agrees
  }
}

// One claim follows each tile, so the last is known, and clears the count for the next launch.
DEVICE void claim_tile(Shared& shared, int place, int* claimed) {
  if (threadIdx.x % 32 || shared.tile_count() <= gridDim.x) return;
  const int earlier = count_up(claimed);
  if (earlier == shared.tile_count() - 1) *claimed = 0;
  shared.claims.tiles[place] = gridDim.x + earlier;
  barrier_arrive(&shared.claims.posted[place], 0);
}

// Once the previous product has ended, memory has nothing to do until x has come and a stage of the
// full ring is emptied. This asks for what follows the ring.
DEVICE void prefetch_behind_ring(const Span* matrix, Tile tile) {
  constexpr int BYTES = 48 << 10, HELD = STAGES * STAGE_SPANS;
  const int spans = min(SPANS - HELD, ceil_div(BYTES, TILE_BANDS * sizeof(Span)));
  wait_for_previous_kernel();
  pause(400);  // the loads of x go first
  for (int i = 0; i < TILE_BANDS; ++i)
    if (elected()) bulk_prefetch(matrix + tile.band_at(i) * SPANS + HELD, spans * sizeof(Span));
}

DEVICE void fetch_weights(Shared& shared, const Span* weights, const Span* of_shared,
                          int* claimed) {
  // A stage before the last, so that the next tile's x is not late. A product that starts early
  // claims while it waits.
  constexpr bool EARLY = SHARES_SM && !FIRST;
  constexpr int CLAIM_SPAN = (TILE_STAGES > 1 && !EARLY ? TILE_STAGES - 2 : 0) * STAGE_SPANS;
  bool prefetches = EARLY && TILE_STAGES > STAGES;
  Cursor<STAGES> at;
  Cursor<CLAIMS> claim;
  for_each_tile(shared, [&](Tile tile) {
    const Span* matrix = weights + u64(tile.expert) * ALL_BANDS * SPANS;
    if (SHARED_EXPERT && tile.expert == EXPERTS) matrix = of_shared;
    const int* tiles = shared.before.tiles + tile.expert;
    const bool once = SLICES == 1 || tiles[1] - tiles[0] == 1;  // small batches evict little
    for (int span = 0; span < SPANS; span += STAGE_SPANS, at.advance()) {
      const int bytes = min(STAGE_SPANS, SPANS - span) * sizeof(Span);
      if (prefetches && span == STAGES * STAGE_SPANS)
        prefetch_behind_ring(matrix, tile), prefetches = false;
      barrier_wait(&shared.emptied[at.stage], at.parity ^ 1);
      __syncwarp();
      if (elected()) {
        barrier_arrive(&shared.filled[at.stage], TILE_BANDS * bytes);
#pragma unroll
        for (int i = 0; i < TILE_BANDS; ++i) {
          const Span* band = matrix + tile.band_at(i) * SPANS;
          bulk_copy(shared.weights[at.stage][i], band + span, bytes, &shared.filled[at.stage],
                    once);
        }
      }
      if (span == CLAIM_SPAN) claim_tile(shared, claim.stage, claimed), claim.advance();
    }
  });
}

// Eight threads take a token. Rows without one keep what they held, and their sums are dropped.
DEVICE void gather(Shared& shared, const uint4* x, const u32* members, int tokens) {
  const int first = threadIdx.x / 8 % 8, piece = threadIdx.x % 8;
  Cursor<STAGES> at;
  for_each_tile(shared, [&](Tile tile) {
    const u32* listed = members + tile.expert * tokens + tile.member + first;
    const int left = tile.count - first;
    u32 rows[TOKENS / 8] = {};
#pragma unroll
    for (int i = 0; i < TOKENS / 8 * FIRST; ++i) {
      if (SHARED_EXPERT) rows[i] = tile.member + first + 8 * i;
      if (8 * i < left && tile.expert < EXPERTS) rows[i] = load_fresh(listed + 8 * i);
    }
    const uint4* from = x + u64(FIRST ? 0 : tile.row + first) * 8 * STEPS + piece;
#pragma unroll 1
    for (int step = 0; step < STEPS; step += STAGE_STEPS, from += 8 * STAGE_STEPS, at.advance()) {
      uint4* to = (uint4*)shared.inputs[at.stage][0][first] + (piece ^ first);
      barrier_wait(&shared.emptied[at.stage], at.parity ^ 1);
#pragma unroll
      for (int i = 0; i < TOKENS / 8 * STAGE_STEPS; ++i) {
        const int eight = i / STAGE_STEPS, within = i % STAGE_STEPS;
        const uint4* row = from + u64(FIRST ? rows[eight] : 8 * eight) * (8 * STEPS);
        // The same address, spelled so that the compiler does not keep one for each copy and spill.
        if (FIRST && STAGE_STEPS > 1 && TOKENS > 64)
          row = x + (rows[eight] * (8 * STEPS) + 8 * step + piece);
        const bool inside = within < (STEPS - 1) % STAGE_STEPS + 1 || step + within < STEPS;
        copy_16_if(8 * eight < left && inside, to, 8 * (within * TOKENS + 8 * eight),
                   row + 8 * within);
      }
      arrive_when_copied(&shared.gathered[at.stage]);
    }
  });
  close_copy_group(), wait_for_copy_groups<0>();
}

// The fence is slow, so the warps that multiply leave it to this one.
DEVICE void pass_on_inputs(Shared& shared) {
  Cursor<STAGES> at;
  for_each_tile(shared, [&](Tile) {
#pragma unroll 1
    for (int i = 0; i < TILE_STAGES; ++i, at.advance()) {
      barrier_wait(&shared.gathered[at.stage], at.parity);
      show_to_tensor_cores();
      __syncwarp();
      if (elected()) barrier_arrive(&shared.filled[at.stage], 0);
    }
  });
}

// Lane 4g + t has rows g and g + 8 of its warp's 16, and tokens 2t and 2t + 1 of every eight.
using Sums = float[BANDS][SLICES][COLUMNS / 2];

template <int USED>
DEVICE void multiply_tile(Shared& shared, Cursor<STAGES>& at, Sums& sums, int tokens) {
  if constexpr (USED > 1)
    if (tokens <= (USED - 1) * COLUMNS) return multiply_tile<USED - 1>(shared, at, sums, tokens);
  const int first_band = warp_index() / 4 * BANDS;
  int finished = -1;  // a stage whose last products may still be running
  const auto give_back = [&] {
    if (finished >= 0 && threadIdx.x % 32 == 0) barrier_arrive(&shared.emptied[finished], 0);
    finished = -1;
  };
  uint4 operands[2][4];  // one band's are widened while the previous band's are multiplied
  const auto take_steps = [&](int count) {
#pragma unroll
    for (int i = 0; i < count * BANDS; ++i) {
      const int step = i / BANDS, within = step % STAGE_STEPS, b = i % BANDS;
      if (within == 0 && b == 0) barrier_wait(&shared.filled[at.stage], at.parity);
      const Span& span = shared.weights[at.stage][first_band + b][within / SPAN_STEPS];
      load_operands(span, within % SPAN_STEPS, operands[i % 2]);
      for (auto& each : operands[i % 2]) pin(each);
      open_products();
#pragma unroll
      for (int j = 0; j < 4 * USED; ++j) {
        const int k = j / USED, slice = j % USED;
        add_product(sums[b][slice], operands[i % 2][k],
                    shared.inputs[at.stage][within][slice * COLUMNS], k);
      }
      close_products();
      wait_for_products<1>();
      give_back();
      if (b == BANDS - 1 && (within == STAGE_STEPS - 1 || step == count - 1))
        finished = at.stage, at.advance();
    }
  };
  const auto pin_sums = [&] {
    for (auto& band : sums)
      for (auto& each : band) pin(each);
  };
  // A round is whole stages, and ends with the second set of operands.
  constexpr int ROUND = STAGE_STEPS * BANDS % 2 ? 2 * STAGE_STEPS : STAGE_STEPS;
  pin_sums();
#pragma unroll 1
  for (int round = 0; round < STEPS / ROUND; ++round) take_steps(ROUND);
  if (STEPS % ROUND) wait_for_products<0>(), give_back(), take_steps(STEPS % ROUND);
  wait_for_products<0>();
  pin_sums();
  give_back();
}

DEVICE void take_tile(Shared& shared, Cursor<STAGES>& at, Tile tile, const bf16* bias, bf16* out) {
  const int warp = warp_index(), g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  constexpr int WIDTH = FIRST ? OUTPUTS / 2 : OUTPUTS, PER_WARP = FIRST ? 8 : 16;
  const auto first_output = [&](int b) {
    return (4 * tile.band_at(warp / 4 * BANDS + b) + warp % 4) * PER_WARP;
  };
  bf16 biases[BANDS][2] = {};
#pragma unroll
  for (int i = 0; i < 2 * BANDS * BIAS; ++i) {
    const int row = FIRST ? i % 2 * WIDTH + g : g / 2 * 4 + i % 2 * 2 + g % 2;
    biases[i / 2][i % 2] = bias[tile.expert * OUTPUTS + first_output(i / 2) + row];
  }
  Sums sums = {};
  multiply_tile<SLICES>(shared, at, sums, tile.count);
#pragma unroll
  for (int i = 0; i < BANDS * TOKENS / 8; ++i) {
    const int b = i % BANDS, first = i / BANDS * 8;
    if (first % COLUMNS == 0 && first >= tile.count) return;
    const auto sum = [&](int cell) {
      const float whole = sums[b][first / COLUMNS][first % COLUMNS / 2 + cell] * SHORTFALL;
      return BIAS ? whole + low(biases[b][cell / 2]) : whole;
    };
    const bool wanted = first + g < tile.count && tile.band + warp / 4 * BANDS + b < ALL_BANDS;
    bf16* to = out + u64(tile.row + first + g) * WIDTH + first_output(b);
    if constexpr (FIRST) {
      const u32 two = transpose(pack(glu(sum(0), sum(2)), glu(sum(1), sum(3))));
      if (wanted) ((u32*)to)[t] = two;
    } else {
      const uint2 four = {transpose(pack(sum(0), sum(1))), transpose(pack(sum(2), sum(3)))};
      if (wanted) ((uint2*)to)[t] = four;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    KERNEL(const uint4* x, const Span* weights, const Span* of_shared, const bf16* bias,
           const u32* counts, const u32* members, int* starts, int* claimed, bf16* out, int tokens,
           int just_routed) {
  Shared& shared = *(Shared*)shared_memory();
  const int thread = threadIdx.x, warp = warp_index();
  if (thread < STAGES)
    barrier_init(&shared.gathered[thread], 64), barrier_init(&shared.filled[thread], 2),
        barrier_init(&shared.emptied[thread], WARPS);
  if (thread < CLAIMS) barrier_init(&shared.claims.posted[thread], 1);
  if (just_routed) wait_for_previous_kernel(), let_next_kernel_start();
  if (warp == WARPS) add_up(shared.before, counts, starts, of_shared ? tokens : 0);
  __syncthreads();

  constexpr bool TRADES_REGISTERS = WARPGROUPS > 1 && BANDS * TOKENS > 128;
  if (warp >= WARPS) {
    if constexpr (TRADES_REGISTERS) give_up_registers<56>();
    if (warp == WARPS + 2) fetch_weights(shared, weights, of_shared, claimed);
    if (warp == WARPS + 3) pass_on_inputs(shared);
    if (warp >= WARPS + 2) return;
    // The results are written only once x has come, so this wait covers them too.
    if (!just_routed) wait_for_previous_kernel(), let_next_kernel_start();
    gather(shared, x, members, tokens);
  } else {
    if constexpr (TRADES_REGISTERS) take_registers<WARPGROUPS == 2 ? 224 : 152>();
    Cursor<STAGES> at;
    for_each_tile(shared, [&](Tile tile) { take_tile(shared, at, tile, bias, out); });
  }
}
