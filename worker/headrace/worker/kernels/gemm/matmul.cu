// GEMM: out[tokens, OUTPUTS] = epilogue(x[tokens, INPUTS] weight^T) in BF16, by wgmma. All but the
// ADD epilogue apply RMSNorm to x first.
//
// Layout. A tile is TOKENS by COLUMNS outputs, with a warpgroup for each 64 tokens, and a block
// goes from tile to tile. One more warpgroup only keeps a ring in shared memory full by TMA, 64
// inputs a stage (warp specialization). Where there are too few outputs to fill the card, SPLIT
// blocks take one tile, a part of its inputs each (split-K). With PDL, weights arrive before x is
// ready.
//
// Why it is fast. COLUMNS is any multiple of 8, so tiles can be cut to fill the card evenly. x
// reaches the tensor cores through registers, where it takes the norm's weights and leaves its
// squares; the norm's scale is applied to the sums, which needs BF16's range, as in matvec.cu.
// Without a norm, they can read x from the ring (DIRECT). Sums are added in a fixed order, which
// depends on SPLIT, but on neither the tile nor the number of tokens. So with --deterministic this
// kernel takes every product, from one token on, and the head's too.
//
// A SHORT tile has 16 tokens, and the results of all warps but the first are dropped. Its block
// takes one tile and half of an SM, and takes turns with the next kernel's, as in matvec.cu. Short
// blocks always come in clusters of two. Single ones would leave some groups of SMs an odd number
// of places, and there a later kernel's cluster would have to wait until they end.
#include "warpgroup.cuh"
#include "product.cuh"
#include "ring.cuh"
#include "turns.cuh"

constexpr bool SHORT = TOKENS < 64;
constexpr int MATRICES = EPILOGUE == GLU ? 2 : 1;  // gate rows, and their up rows
constexpr int WARPGROUPS = ceil_div(TOKENS, 64), WARPS = 4 * WARPGROUPS, USED_WARPS = TOKENS / 16;
constexpr int DEPTH = 64, EIGHTS = COLUMNS / 8;
constexpr int STEPS = ceil_div(INPUTS / DEPTH, SPLIT), COLUMN_TILES = ceil_div(OUTPUTS, COLUMNS);
constexpr int BAND = 12;  // tiles of tokens that pass over the weights together, and stay in L2
static_assert(INPUTS % DEPTH == 0 && COLUMNS <= OUTPUTS && !(DIRECT && NORM));
static_assert(EPILOGUE == LOGITS ? !BIAS : OUTPUTS % 8 == 0);

using Sums = float[MATRICES][4 * EIGHTS];
using Row = bf16[DEPTH];
struct Stage {
  Row x[TOKENS], weights[MATRICES][COLUMNS];
};
constexpr int SUM_CELLS = MATRICES * EIGHTS, CELLS = SUM_CELLS + NORM;  // the last holds squares
using Inbox = float4[SPLIT > 1 ? SPLIT - 1 : 1][SPLIT > 1 ? CELLS : 1][32];
struct Scratch {
  uint4 outgoing[USED_WARPS][32];
  // Block w % SPLIT of a cluster finishes warp w, with what the others send here.
  Inbox inbox[SPLIT > 1 ? ceil_div(USED_WARPS, SPLIT) : 1];
  u64 received;
};
constexpr int STAGES = (SHARED_BYTES - sizeof(Scratch)) / (sizeof(Stage) + sizeof(Row) + 16);
struct Shared {
  Stage ring[STAGES];
  Row norm[STAGES];
  u64 filled[STAGES], emptied[STAGES];
  Scratch scratch;
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES, "the ring does not fit");
static_assert((STAGES - 1) * sizeof(Stage) + 64 * sizeof(Row) <= SHARED_BYTES,
              "the tensor cores read 64 rows of x, even of a short tile");

// A short tile hands on the turn when this much of its weights has yet to arrive.
constexpr int LEAD_STAGES = (25 << 10) / sizeof(Stage::weights);
// It first fills its ring at 9 bytes a cycle, so as not to hold up the kernel that is ending.
constexpr int CYCLES_PER_STAGE = sizeof(Stage::weights) / 9, HEAD_START_CYCLES = 2500;
// While x arrives, it keeps memory busy by asking for so many more stages, into L2.
constexpr int L2_STAGES = SHORT ? (40 << 10) / sizeof(Stage::weights) : 0;
static_assert(!SHORT || LEAD_STAGES < STAGES);

// Copies that cross an edge are slow, so a tile there moves back, and writes only from `own_*` on.
struct Tile {
  int own_token, own_column, token, column;
};

template <class Work>
DEVICE void for_each_tile(int tokens, Work work) {
  const int token_tiles = ceil_div(tokens, TOKENS);
  for (int i = blockIdx.x / SPLIT; i < token_tiles * COLUMN_TILES; i += gridDim.x / SPLIT) {
    const int first = i / (BAND * COLUMN_TILES) * BAND, inside = i % (BAND * COLUMN_TILES);
    const int height = min(token_tiles - first, BAND);
    const int token = (first + inside % height) * TOKENS, column = inside / height * COLUMNS;
    work(Tile{token, column, min(token, max(tokens - TOKENS, 0)), min(column, OUTPUTS - COLUMNS)});
  }
}

DEVICE void fill_ring(Shared& shared, const TensorMap& x, const bf16* norm, const TensorMap& weight,
                      int tokens, u64* turns) {
  const u32 start = SHORT ? cycles() : 0;
  // Stages whose weights are asked for before x is ready. The first x queues behind them all.
  const int early = min(WARPGROUPS == 1 ? STAGES : 2, STEPS);
  const int first_input = blockIdx.x % SPLIT * STEPS * DEPTH;
  const int bytes = (min(tokens, TOKENS) + MATRICES * COLUMNS + NORM) * sizeof(Row);
  Cursor<STAGES> at;
  bool waited = false;
  for_each_tile(tokens, [&](Tile tile) {
    const auto copy_x = [&](int stage, int step) {
      const int input = first_input + step * DEPTH;
      copy_box(shared.ring[stage].x, x, tile.token, input, &shared.filled[stage]);
    };
    for (int step = 0; step < STEPS; ++step, at.advance()) {
      const int input = first_input + step * DEPTH;
      u64* filled = &shared.filled[at.stage];
      barrier_wait(&shared.emptied[at.stage], at.parity ^ 1);
      if (SHORT && !waited)
        while (int(cycles() - start) < step * CYCLES_PER_STAGE - HEAD_START_CYCLES) {}
      barrier_arrive(filled, bytes);
      auto& weights = shared.ring[at.stage].weights;
      for (int m = 0; m < MATRICES; ++m)
        copy_box_once(weights[m], weight, tile.column + m * OUTPUTS, input, filled);
      // The last part may pass the edge. Boxes are zero there, but this copy has to stay inside.
      const int inside = STEPS * SPLIT * DEPTH > INPUTS ? min(input, INPUTS - DEPTH) : input;
      if (NORM) bulk_copy(shared.norm[at.stage], norm + inside, sizeof(Row), filled);
      if (waited) {
        copy_x(at.stage, step);
      } else if (step == early - 1) {
        wait_for_previous_kernel();
        let_next_kernel_start();
        waited = true;
        for (int each = 0; each < early; ++each) copy_x(each, each);
        for (int later = STAGES; later < min(STAGES + L2_STAGES, STEPS); ++later)
          for (int m = 0; m < MATRICES; ++m)
            prefetch_box(weight, tile.column + m * OUTPUTS, first_input + later * DEPTH);
      }
    }
  });
  if constexpr (SHORT) {
    const int last = max(0, STEPS - 1 - LEAD_STAGES);
    barrier_wait(&shared.filled[last % STAGES], last / STAGES % 2);
    *turn_here(turns) = 0;
  }
}

DEVICE u32 weigh(u32 pair, u32 weights, float& squares) {
  squares += low(pair) * low(pair), squares += high(pair) * high(pair);
  return multiply(pair, weights);
}

// A warp's 16 tokens of one stage. `squares` are of tokens g and g + 8.
DEVICE void read_x(Shared& shared, Cursor<STAGES> at, uint4 (&x)[4], float (&squares)[2]) {
  const int warp = SHORT ? 0 : threadIdx.x / 32;
  const int lane = threadIdx.x % 32, token = warp * 16 + lane % 16;
  barrier_wait(&shared.filled[at.stage], at.parity);
#pragma unroll
  for (int k = 0; k < 4; ++k)
    x[k] = load_matrices(&shared.ring[at.stage].x[token][((2 * k + lane / 16) ^ lane % 8) * 8]);
  const auto weighed = [&](uint4 a, u32 left, u32 right) -> uint4 {
    return {weigh(a.x, left, squares[0]), weigh(a.y, left, squares[1]),
            weigh(a.z, right, squares[0]), weigh(a.w, right, squares[1])};
  };
#pragma unroll
  for (int k = 0; k < 4 * NORM; k += 2) {
    const uint4 w = load_matrices(&shared.norm[at.stage][16 * k + lane / 8 * 8]);
    x[k] = weighed(x[k], w.x, w.y), x[k + 1] = weighed(x[k + 1], w.z, w.w);
  }
}

DEVICE void multiply_tile(Shared& shared, Cursor<STAGES>& at, Sums& sums, float (&squares)[2]) {
  const int first_token = WARPGROUPS > 1 ? warp_index() / 4 * 64 : 0;
  int in_use = -1;  // the stage that the tensor cores may still be reading
  const auto give_back = [&] {
    if (in_use >= 0 && threadIdx.x % 32 == 0) barrier_arrive(&shared.emptied[in_use], 0);
  };
  const auto take_stage = [&](uint4 (&x)[4]) {
    if constexpr (DIRECT) {
      barrier_wait(&shared.filled[at.stage], at.parity);
    } else {
      read_x(shared, at, x, squares);
      for (auto& each : x) pin(each);
    }
    const Stage& stage = shared.ring[at.stage];
    open_products();
#pragma unroll
    for (int k = 0; k < 4; ++k)
#pragma unroll
      for (int m = 0; m < MATRICES; ++m)
        if constexpr (DIRECT) add_product(sums[m], stage.x[first_token], stage.weights[m][0], k);
        else add_product(sums[m], x[k], stage.weights[m][0], k);
    close_products();
    wait_for_products<1>();
    give_back();
    in_use = at.stage;
    at.advance();
  };
  // Two sets by turns: a copy from one to the other would make the compiler wait for each product.
  uint4 even[4], odd[4];
  for (auto& each : sums) pin(each);
#pragma unroll 1
  for (int pairs = 0; pairs < STEPS / 2; ++pairs) take_stage(even), take_stage(odd);
  if (STEPS % 2) wait_for_products<0>(), take_stage(even);  // else ptxas serializes all
  wait_for_products<0>();
  for (auto& each : sums) pin(each);
  give_back();
}

// False if another block finishes this warp's tokens.
DEVICE bool join_parts(Scratch& scratch, Sums& sums, float (&squares)[2]) {
  const int warp = warp_index(), lane = threadIdx.x % 32;
  const int rank = blockIdx.x % SPLIT, owner = warp % SPLIT;
  Inbox& inbox = scratch.inbox[warp / SPLIT];
  float last[4] = {squares[0], squares[1]};
  if (rank != owner) {
#pragma unroll
    for (int i = 0; i < CELLS; ++i) {
      const float* four = i < SUM_CELLS ? &sums[i / EIGHTS][i % EIGHTS * 4] : last;
      const float4 cell = {four[0], four[1], four[2], four[3]};
      send(owner, &inbox[rank - (rank > owner)][i][lane], cell, &scratch.received);
    }
    return false;
  }
  barrier_wait(&scratch.received, 0);
#pragma unroll
  for (int i = 0; i < CELLS; ++i) {
    float* four = i < SUM_CELLS ? &sums[i / EIGHTS][i % EIGHTS * 4] : last;
#pragma unroll
    for (int other = 0; other < SPLIT - 1; ++other) {
      const float4 cell = inbox[other][i][lane];
      four[0] += cell.x, four[1] += cell.y, four[2] += cell.z, four[3] += cell.w;
    }
  }
  squares[0] = last[0], squares[1] = last[1];
  return true;
}

// A vocabulary may have any size, so a tile at its edge may begin at any column.
DEVICE void write_logits(Tile tile, int half, const Sums& sums, float scale, float* out,
                         int tokens) {
  const int lane = threadIdx.x % 32, token = tile.token + 16 * warp_index() + 8 * half + lane / 4;
  if (token < tile.own_token || token >= tokens) return;
  float* line = out + u64(token) * OUTPUTS;
#pragma unroll
  for (int eight = 0; eight < EIGHTS; ++eight) {
    const int column = tile.column + 8 * eight + lane % 4 * 2;
    const auto logit = [&](int i) {
      return capped(sums[0][4 * eight + 2 * half + i] * scale * float(OUT_SCALE));
    };
    if constexpr (OUTPUTS % 2 == 0) {
      if (column >= tile.own_column) (float2&)line[column] = {logit(0), logit(1)};
    } else {
      if (column >= tile.own_column) line[column] = logit(0);
      if (column + 1 >= tile.own_column) line[column + 1] = logit(1);
    }
  }
}

// Of a warp's 16 tokens, the first or the second 8.
DEVICE void write_half(Scratch& scratch, Tile tile, int half, const Sums& sums, float squares,
                       const u32* bias, bf16* out, int tokens) {
  const int warp = warp_index(), lane = threadIdx.x % 32;
  squares += from_lane_xor(squares, 1), squares += from_lane_xor(squares, 2);
  const float scale = NORM ? scale_of(squares) : 1;
  if constexpr (EPILOGUE == LOGITS)
    return write_logits(tile, half, sums, scale, (float*)out, tokens);
  const auto result = [&](int eight) -> u32 {
    if (eight >= EIGHTS) return 0;
    const auto sum = [&](int m, int i) {
      const float scaled = sums[m][4 * eight + 2 * half + i] * scale;
      if (!BIAS) return scaled;
      const u32 added = bias[(m * OUTPUTS + tile.column) / 2 + 4 * eight + lane % 4];
      return scaled + (i ? high(added) : low(added));
    };
    if constexpr (EPILOGUE == GLU)
      return pack(glu(sum(0, 0), sum(1, 0)), glu(sum(0, 1), sum(1, 1)));
    return pack(sum(0, 0) * float(OUT_SCALE), sum(0, 1) * float(OUT_SCALE));
  };
  const int token = tile.token + 16 * warp + 8 * half + lane / 4;
#pragma unroll
  for (int first = 0; first < EIGHTS; first += 4) {
    // A trip through shared memory gives each lane 16 adjacent bytes. The XOR spreads the banks.
    const uint4 results = {result(first), result(first + 1), result(first + 2), result(first + 3)};
    __syncwarp();
    store_matrices(&scratch.outgoing[warp][lane % 8 * 4 + (lane / 8 ^ lane % 8 / 2)], results);
    __syncwarp();
    const int eight = first + (lane % 4 ^ lane / 8), column = tile.column + 8 * eight;
    if (token < tile.own_token || token >= tokens || column < tile.own_column || eight >= EIGHTS)
      continue;
    uint4* target = (uint4*)(out + u64(token) * OUTPUTS + column);
    if (EPILOGUE == ADD) add_to(target, scratch.outgoing[warp][lane]);  // one add a cell
    else *target = scratch.outgoing[warp][lane];
  }
}

// With SPLIT or SHORT, a block takes only one tile. `ours` is the address of the weights.
extern "C" __global__ void __launch_bounds__(32 * WARPS + 128, 1 + SHORT)
    KERNEL(const __grid_constant__ TensorMap x, const bf16* norm,
           const __grid_constant__ TensorMap weight, const u32* bias, bf16* out, int tokens,
           u64* turns, u64 ours) {
  Shared& shared = *(Shared*)shared_memory();
  const int thread = threadIdx.x, warp = warp_index();
  if (SHORT && blockIdx.x >= COLUMN_TILES * SPLIT)  // It only completes the last cluster.
    return wait_for_previous_kernel();
  if (thread == 32 * WARPS) prefetch_map(x), prefetch_map(weight);
  if (thread < STAGES)
    barrier_init(&shared.filled[thread], 1), barrier_init(&shared.emptied[thread], WARPS);
  if (SPLIT > 1 && thread == 0) {
    barrier_init(&shared.scratch.received, 1);
    const int own_warps = ceil_div(USED_WARPS - blockIdx.x % SPLIT, SPLIT);
    barrier_arrive(&shared.scratch.received, own_warps * sizeof(Inbox));
  }
  __syncthreads();
  if (SPLIT > 1) cluster_barrier();

  if (warp >= WARPS) {
    if constexpr (SHORT || WARPGROUPS > 1) give_up_registers<40>();
    if constexpr (SHORT) {
      if (thread == 32 * WARPS) take_turn(turn_here(turns), ours);
      __syncwarp();
    }
    if (warp == WARPS && elected()) fill_ring(shared, x, norm, weight, tokens, turns);
  } else {
    if constexpr (SHORT) take_registers<216>();
    if constexpr (WARPGROUPS > 1) take_registers<WARPGROUPS == 2 ? 232 : 152>();
    Cursor<STAGES> at;
    for_each_tile(tokens, [&](Tile tile) {
      Sums sums = {};
      float squares[2] = {};
      multiply_tile(shared, at, sums, squares);
      if (SHORT && warp >= USED_WARPS) return;
      if (SPLIT > 1 && !join_parts(shared.scratch, sums, squares)) return;
      write_half(shared.scratch, tile, 0, sums, squares[0], bias, out, tokens);
      write_half(shared.scratch, tile, 1, sums, squares[1], bias, out, tokens);
    });
  }
}
