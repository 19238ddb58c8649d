// GEMV: out[tokens, outputs] = epilogue(x[tokens, INPUTS] weight[outputs, INPUTS]^T) for up to
// TOKENS (8 or 16) tokens. All but the ADD epilogue apply RMSNorm to x first. Weights are BF16, or
// packed in fewer BITS with a scale for each GROUP of columns (0: each row), widened in registers.
//
// Layout. Weight rows come in pairs: two neighbours, or a gate row and its up row. A cluster of
// SPLIT blocks takes a range of pairs, and each of its blocks PASSES slices of the columns
// (split-K). The block keeps a slice of x in registers, dealt to its warps in units of 32 columns.
// It streams the weights by TMA through a ring in shared memory, in tiles of BANDS times 8 rows.
//
// Why it is fast. Time goes to reading weights, so memory must never idle. With PDL, each SM
// holds one block of this kernel and one of the next. They take turns at memory: as this one runs
// out of weights to ask for, the next fills its ring, which keeps memory busy while x changes
// hands. Sums are added in a fixed order.
//
// On the portable target, cp.async fills the ring, and there are no turns. Without clusters SPLIT
// is 1, and each pass adds to the sums of the one before. A block has its SM to itself, and so
// twice the registers for x.
//
// With LORA_BLOCKS, so many more blocks come first, and apply adapters as lora.cuh describes.
//
// x times the norm's weights is rounded before it is scaled down, which needs BF16's range: it
// reaches 15,000 in SmolLM2.
#include "ptx.cuh"
#include "eight.cuh"
#include "widen.cuh"
#include "product.cuh"
#include "turns.cuh"

constexpr bool PACKED = BITS < 16;
constexpr int WARPS = 8, THREADS = 32 * WARPS, UNIT = 32, UNIT_BYTES = UNIT * BITS / 8;
constexpr int TILE_PAIRS = 4 * BANDS, TILE_ROWS = 8 * BANDS, SLICES = SPLIT * PASSES;
constexpr int LAST_SLICE_UNITS = INPUTS / UNIT - (SLICES - 1) * SLICE_UNITS;
constexpr int WARP_UNITS = ceil_div(SLICE_UNITS, WARPS);
constexpr int STAGES_PER_TILE = ceil_div(WARP_UNITS, STAGE_UNITS);
constexpr int STAGE_COLUMNS = STAGE_UNITS * WARPS * UNIT;
constexpr int EIGHTS = TOKENS / 8;
constexpr int CELLS = TOKENS * TILE_PAIRS;  // a tile's results, by band, token and pair
constexpr int MOST_TILES = ceil_div(ceil_div(PAIRS, CLUSTERS), TILE_PAIRS);
constexpr int GROUP_COLUMNS = GROUP ? GROUP : INPUTS, GROUPS = ceil_div(INPUTS, GROUP_COLUMNS);
constexpr int STAGE_GROUPS = GROUP ? STAGE_COLUMNS / GROUP_COLUMNS + 1 : 1;
constexpr bool COPY_GROUPS = PACKED || !HAS_BULK_COPIES;  // if so, each stage closes one
static_assert(HAS_CLUSTERS ? KEPT == SLICES * (SLICES > 1 || LORA_BLOCKS)
                           : SPLIT == 1 && KEPT >= (PASSES > 1) && !LORA_BLOCKS);
static_assert(LAST_SLICE_UNITS > 0 && (PASSES == 1 || !NORM) && CELLS <= THREADS);
static_assert(BANDS == 1 || PACKED);
static_assert(!GROUP || WARPS * UNIT % GROUP_COLUMNS == 0);

// The padding puts the rows that are read at once into different banks.
using Stage = char[TILE_ROWS][STAGE_COLUMNS * BITS / 8 + (BITS < 4 ? 16 : UNIT_BYTES)];
using Scales = u32[STAGE_GROUPS][TILE_ROWS];
struct Scratch {
  union {
    uint4 norm[NORM ? WARP_UNITS * WARPS * 4 : 1];
    float2 by_warp[2][WARPS][CELLS];
  };
  // A tile keeps KEPT sums here until the last pass is over; with 0, it is finished at once.
  // Block r of a cluster finishes tiles r, r + SPLIT and so on, from what all blocks send here.
  float2 by_slice[KEPT ? ceil_div(MOST_TILES, SPLIT) * KEPT : 1][KEPT ? CELLS : 1];
  float2 squares[SPLIT * WARPS][8];  // of tokens g and g + 8
  u64 received;
};
constexpr int STAGE_BYTES = sizeof(Stage) + PACKED * sizeof(Scales) + sizeof(u64);
constexpr int STAGES_THAT_FIT = (SHARED_BYTES - sizeof(Scratch) - sizeof(Scales)) / STAGE_BYTES;
constexpr int STAGES = STAGES_THAT_FIT < 32 ? STAGES_THAT_FIT : 32;
constexpr int LEAD_STAGES = LEAD_BYTES / sizeof(Stage);
struct Shared {
  Stage ring[STAGES];
  Scratch scratch;
  u64 filled[STAGES];
  Scales scales[PACKED ? STAGES : 1];
};
static_assert(STAGES >= 2 && sizeof(Shared) <= SHARED_BYTES + 8, "the ring does not fit");

// Walks over a block's weights, stage by stage. Warp w asks for row w of each band.
struct Reader {
  const char* weight;
  const u32* scales;  // [GROUPS, outputs]
  int first_pair, end_pair, rank, warp;
  int pass = 0, tile_pair = first_pair, column = 0;

  DEVICE int columns_of(int pass) const {
    return UNIT * (rank * PASSES + pass == SLICES - 1 ? LAST_SLICE_UNITS : SLICE_UNITS);
  }
  DEVICE int first_column_of(int pass) const { return (rank * PASSES + pass) * SLICE_UNITS * UNIT; }
  DEVICE bool has(int row) const { return tile_pair + row / 2 < end_pair; }
  DEVICE int output_of(int row) const {
    const int pair = tile_pair + row / 2;
    return EPILOGUE == GLU ? pair + row % 2 * PAIRS : 2 * pair + row % 2;
  }
  DEVICE static int bytes_of(int columns) {
    return BITS < 8 ? columns * BITS >> 3 : BITS / 8 * columns;
  }
  DEVICE int bytes(int row) const {
    return has(row) ? bytes_of(max(0, min(STAGE_COLUMNS, columns_of(pass) - column))) : 0;
  }
  DEVICE const char* source(int row) const {
    const char* start = weight + u64(output_of(row)) * bytes_of(INPUTS);
    return start + bytes_of(first_column_of(pass) + column);
  }
  DEVICE void advance() {
    if ((column += STAGE_COLUMNS) < STAGES_PER_TILE * STAGE_COLUMNS) return;
    column = 0;
    if ((tile_pair += TILE_PAIRS) >= end_pair) tile_pair = first_pair, ++pass;
  }
  DEVICE void fetch(Shared& shared, int stage) {
    if constexpr (HAS_BULK_COPIES) fetch_rows(shared, stage);
    else fetch_pieces(shared.ring[stage]);
    if (PACKED) fetch_scales(shared.scales[stage]);
    if (COPY_GROUPS) close_copy_group();  // even an empty one
    advance();
  }
  DEVICE void fetch_rows(Shared& shared, int stage) const {
    if (pass < PASSES && elected()) {
#pragma unroll
      for (int band = 0, row = warp; band < BANDS; ++band, row += 8) {
        u64* filled = &shared.filled[stage];
        barrier_arrive(filled, bytes(row));
        if (bytes(row)) bulk_copy(shared.ring[stage][row], source(row), bytes(row), filled);
      }
    }
  }
  DEVICE void fetch_pieces(Stage& to) const {
#pragma unroll
    for (int band = 0, row = warp; band < BANDS; ++band, row += 8)
      copy_row_once<STAGE_COLUMNS * BITS / 8>(to[row], source(row), pass < PASSES ? bytes(row) : 0);
  }
  // Scales are too short for bulk copies.
  DEVICE void fetch_scales(Scales& to) const {
    const int row = threadIdx.x % TILE_ROWS;
    const int first = GROUP ? u32(first_column_of(pass) + column) / GROUP_COLUMNS : 0;
#pragma unroll
    for (int at = 0; at < STAGE_GROUPS; at += THREADS / TILE_ROWS) {
      const int i = at + threadIdx.x / TILE_ROWS;
      if (pass < PASSES && has(row) && i < STAGE_GROUPS && first + i < GROUPS)
        copy_4(&to[i][row], scales + (first + i) * 2 * PAIRS + output_of(row));
    }
  }
  DEVICE void fill(Shared& shared, int first_stage, int end_stage) {
#pragma unroll 1
    for (int stage = first_stage; stage < end_stage; ++stage) fetch(shared, stage);
  }
  // Asks for the weights that come after the ring's, into L2.
  DEVICE void prefetch() const {
    Reader ahead = *this;
    for (int at = 0; at < L2_BYTES; at += sizeof(Stage), ahead.advance())
      for (int band = 0, row = warp; band < BANDS; ++band, row += 8)
        if (ahead.pass < PASSES && ahead.bytes(row) && elected())
          bulk_prefetch(ahead.source(row), ahead.bytes(row));
  }
};

// Token g against weight rows 2t and 2t + 1. A thread holds 8 adjacent columns of each operand.
// The tensor core takes x's odd words for its lower rows, so each product is half of use; in return
// x stays in the registers that it was loaded to.
struct Sums {
  float even[4] = {}, odd[4] = {};
  DEVICE void add(uint4 x, uint4 w) { mma(even, x, w.x, w.z), mma(odd, x, w.y, w.w); }
  DEVICE float2 value() const { return {even[0] + odd[2], even[1] + odd[3]}; }
};

// A warp's sums over a tile. `add` takes one unit of a stage.
struct DenseTile {
  Sums sums[EIGHTS];
  DEVICE void add(const uint4 (&x)[EIGHTS], const Stage& stage, const Scales&, int unit, int) {
    const uint4 weights = ((const uint4*)stage[threadIdx.x % 32 / 4])[4 * unit + threadIdx.x % 4];
#pragma unroll
    for (int e = 0; e < EIGHTS; ++e) sums[e].add(x[e], weights);
  }
  DEVICE void store(float2* cells) const {
#pragma unroll
    for (int e = 0; e < EIGHTS; ++e) cells[32 * e + threadIdx.x % 32] = sums[e].value();
  }
};

// Widening can put weights in any register, so here they are the left operand, two bands at once,
// and no half of a product is wasted. A thread has row g of each band, and tokens 2t and 2t + 1.
struct PackedTile {
  float sums[ceil_div(BANDS, 2)][EIGHTS][4] = {};
  DEVICE void add(const uint4 (&x)[EIGHTS], const Stage& stage, const Scales& scales, int unit,
                  int group) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
#pragma unroll
    for (int band = 0; band < BANDS; band += 2) {
      const int upper = 8 * band + g, lower = BANDS > 1 ? upper + 8 : upper;
      const u32 words[] = {scales[group][upper], scales[group][lower]};
      const uint4 a = widen<BITS, FP8>(stage[upper] + unit * UNIT_BYTES, t, words[0]);
      const uint4 b = widen<BITS, FP8>(stage[lower] + unit * UNIT_BYTES, t, words[1]);
#pragma unroll
      for (int e = 0; e < EIGHTS; ++e) {
        float unscaled[4] = {}, (&scaled)[4] = sums[band / 2][e];
        mma(unscaled, {a.x, b.x, a.y, b.y}, x[e].x, x[e].y);
        mma(unscaled, {a.z, b.z, a.w, b.w}, x[e].z, x[e].w);
#pragma unroll
        for (int i = 0; i < 4; ++i) scaled[i] += unscaled[i] * __uint_as_float(words[i / 2]);
      }
    }
  }
  DEVICE void store(float2* cells) const {
    float* first = (float*)cells + threadIdx.x % 4 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2 * BANDS * EIGHTS; ++i) {
      const int band = i / 2 / EIGHTS;
      first[i / 2 * 64 + i % 2 * 8] = sums[band / 2][i / 2 % EIGHTS][band % 2 * 2 + i % 2];
    }
  }
};
#if BITS < 16
using Tile = PackedTile;
#else
using Tile = DenseTile;
#endif

template <int COUNT, int WIDTH>
DEVICE float2 total(const float2 (*parts)[WIDTH], int at) {
  float2 sum = parts[0][at];
#pragma unroll
  for (int i = 1; i < COUNT; ++i) sum.x += parts[i][at].x, sum.y += parts[i][at].y;
  return sum;
}

DEVICE void accumulate(float2& kept, float2 sum, int pass) {
  kept = pass ? float2{kept.x + sum.x, kept.y + sum.y} : sum;
}

DEVICE float norm_scale(const Scratch& scratch, int token) {
  if (!NORM) return 1;
  const float2 squares = total<SPLIT * WARPS>(scratch.squares, token % 8);
  return scale_of(token < 8 ? squares.x : squares.y);
}

DEVICE void finish(void* out, const bf16* bias, int token, int pair, float2 sum, float scale) {
  float a = sum.x * scale, b = sum.y * scale;
  if (BIAS && EPILOGUE == GLU) a += low(bias[pair]), b += low(bias[PAIRS + pair]);
  else if (BIAS) a += low(bias[2 * pair]), b += low(bias[2 * pair + 1]);
  a *= float(OUT_SCALE), b *= float(OUT_SCALE);
  const int at = token * PAIRS + pair;
  if (EPILOGUE == STORE) ((u32*)out)[at] = pack(a, b);
  if (EPILOGUE == GLU) ((bf16*)out)[at] = pack(glu(a, b), 0);
  if (EPILOGUE == ADD) add_to((u32*)out + at, pack(a, b));  // one add a cell, so repeatable
  if (EPILOGUE == LOGITS) ((float2*)out)[at] = {capped(a), capped(b)};
}

#if LORA_BLOCKS
#include "lora.cuh"
#endif

extern "C" __global__ void __launch_bounds__(THREADS, 1 + HAS_DEPENDENT_LAUNCH)
    KERNEL(const bf16* x, const bf16* norm, const char* weight, const bf16* bias, void* out,
           u64* turns, int tokens, const u32* scales
#if LORA_BLOCKS
           , const bf16* a, const bf16* b, const int* used, const int* bounds,
           const Routes* routes, u32* addends
#endif
    ) {
#if LORA_BLOCKS
  if (blockIdx.x < LORA_BLOCKS)
    return post_addends({a, b, used, bounds, routes, addends}, x, norm, turn_here(turns),
                        u64(weight));
#endif
  Shared& shared = *(Shared*)shared_memory();
  Scratch& scratch = shared.scratch;
  const int thread = threadIdx.x, warp = warp_index(), lane = thread % 32;
  const int g = lane / 4, t = lane % 4, cell = thread % CELLS;
  const int token = cell / 4 % TOKENS, pair_in_tile = cell / (4 * TOKENS) * 4 + t;
  const int cluster = (blockIdx.x - LORA_BLOCKS) / SPLIT, rank = blockIdx.x % SPLIT;
  const int first_pair = u64(PAIRS) * cluster / CLUSTERS;
  const int end_pair = u64(PAIRS) * (cluster + 1) / CLUSTERS;
  const int tiles = (end_pair - first_pair + TILE_PAIRS - 1) / TILE_PAIRS;
  volatile u64* turn = turn_here(turns);
  Reader reader = {weight, scales, first_pair, end_pair, rank, warp};
#if LORA_BLOCKS
  const int slot = routes->slot_of_token[token];
#endif

  if (HAS_BULK_COPIES && thread < STAGES) barrier_init(&shared.filled[thread], WARPS * BANDS);
  if (SPLIT > 1 && thread == 0) {
    const int sums = (tiles - rank + SPLIT - 1) / SPLIT * SLICES * CELLS * sizeof(float2);
    barrier_init(&scratch.received, 1);
    barrier_arrive(&scratch.received, sums + NORM * sizeof(scratch.squares));
  }
  if (SPLIT > 1) cluster_barrier();  // now each block can be sent to
  if constexpr (HAS_BULK_COPIES) {
    for (int i = thread; NORM && i < reader.columns_of(0) / 8; i += THREADS)
      scratch.norm[i] = ((const uint4*)(norm + reader.first_column_of(0)))[i];
    if (thread == 0) take_turn(turn, u64(weight));
    __syncthreads();
    int fetched = 0;
    for (; fetched < STAGES && reader.pass < PASSES; ++fetched) {
      // Two stages in flight keep memory busy. More would only queue in front of the loads of x.
      if (fetched >= 2) barrier_wait(&shared.filled[fetched - 2], 0);
      reader.fetch(shared, fetched);
    }
    for (; PACKED && fetched < STAGES; ++fetched) close_copy_group();
  } else {
    // The norm lands with the first stage. Half of the ring is asked for before x, and half after.
    for (int i = thread; NORM && i < INPUTS / 8; i += THREADS)
      copy_16(&scratch.norm[i], norm + 8 * i, true);
    reader.fill(shared, 0, STAGES / 2);
  }
#if LORA_BLOCKS
  const int own_slabs = slot < 0 ? 0 : used[slot];
  const Collector collector = {addends, first_pair, PASSES * tiles * STAGES_PER_TILE};
  int steps_to_ask = max(1, collector.steps - Collector::LEAD);
#endif
  wait_for_previous_kernel();
  let_next_kernel_start();

  const auto finish_tile = [&](int tile, float2 sum, float scale) {
    const int pair = first_pair + tile * TILE_PAIRS + pair_in_tile;
    if (pair < end_pair && token < tokens) finish(out, bias, token, pair, sum, scale);
  };
  int stage = 0, parity = 0, buffer = 0;
  int steps_to_handover = max(1, PASSES * tiles * STAGES_PER_TILE - LEAD_STAGES);
#pragma unroll 1
  for (int pass = 0; pass < PASSES; ++pass) {
    const int columns = reader.columns_of(pass);
    const auto holds = [&](int u) {
      return u < LAST_SLICE_UNITS / WARPS || (u * WARPS + warp) * UNIT < columns;
    };
    // All loads must be in flight at once, so none has a condition. Spare ones repeat another.
    uint4 units[WARP_UNITS][EIGHTS];
#pragma unroll
    for (int e = 0; e < EIGHTS; ++e) {
      const bf16* row = x + min(8 * e + g, tokens - 1) * INPUTS + reader.first_column_of(pass);
      const uint4* from = (const uint4*)row + warp * 4 + t;
#pragma unroll
      for (int u = 0; u < WARP_UNITS; ++u)
        units[u][e] = load_fresh(from + (holds(u) ? u * WARPS * 4 : -warp * 4));
    }
    if (HAS_BULK_COPIES && pass == 0) reader.prefetch();
    if (!HAS_BULK_COPIES && pass == 0) reader.fill(shared, STAGES / 2, STAGES);
    if (COPY_GROUPS && pass == 0) wait_for_copy_groups<STAGES - 1>(), __syncthreads();
    // Which of a stage's scale groups holds this warp's first unit.
    const int into_groups = reader.first_column_of(pass) % GROUP_COLUMNS + warp * UNIT;
    const int group = GROUP ? into_groups / GROUP_COLUMNS : 0;

    if (NORM) {
      // The sums of squares are the diagonal of x x^T. Dividing by their root can wait.
      // The compiler would hold x twice, before and after the norm's weights. Where that spills,
      // a barrier parts the two.
      constexpr bool WIDE = WARP_UNITS * EIGHTS > 24;
      Sums sums[2];
#pragma unroll
      for (int u = 0; u < WARP_UNITS; ++u) {
        if (!holds(u)) continue;
        const uint4 scale = scratch.norm[(u * WARPS + warp) * 4 + t];
#pragma unroll
        for (int e = 0; e < EIGHTS; ++e) {
          sums[e].add(units[u][e], units[u][e]);
          if (!WIDE) units[u][e] = multiply(units[u][e], scale);
        }
      }
      const float2 a = sums[0].value(), b = sums[1].value();
      const float2 squares = g % 2 ? float2{a.y, b.y} : float2{a.x, b.x};
      float2* ours = &scratch.squares[rank * WARPS + warp][g];
      for (int to = 0; to < SPLIT && t == g / 2; ++to) {
        if (SPLIT > 1) send(to, ours, squares, &scratch.received);
        else *ours = squares;
      }
      __syncthreads();
      if constexpr (WIDE) {
#pragma unroll
        for (int u = 0; u < WARP_UNITS; ++u)
          for (int e = 0; e < EIGHTS && holds(u); ++e)
            units[u][e] = multiply(units[u][e], scratch.norm[(u * WARPS + warp) * 4 + t]);
        __syncthreads();  // the tiles' sums lie over the norm
      }
    }

    const float scale = KEPT ? 0 : norm_scale(scratch, token);
    for (int tile = 0; tile < tiles; ++tile, buffer ^= 1) {
      Tile sums;
      auto& by_warp = scratch.by_warp[buffer];
#pragma unroll
      for (int step = 0; step < STAGES_PER_TILE; ++step) {
        if constexpr (HAS_BULK_COPIES) {
          if (--steps_to_handover == 0 && thread == THREADS - 1) *turn = 0;
          barrier_wait(&shared.filled[stage], parity);
        }
#pragma unroll
        for (int i = 0, u = step * STAGE_UNITS; i < STAGE_UNITS && u < WARP_UNITS; ++i, ++u) {
          const int groups_on = GROUP ? i * WARPS * UNIT / GROUP_COLUMNS : 0;
          const Scales& scales = shared.scales[PACKED ? stage : 0];
          if (holds(u))
            sums.add(units[u], shared.ring[stage], scales, i * WARPS + warp, group + groups_on);
        }
        if (step == STAGES_PER_TILE - 1) sums.store(by_warp[warp]);
        if (COPY_GROUPS) wait_for_copy_groups<STAGES - 2>();  // the next stage's
        __syncthreads();
        reader.fetch(shared, stage);
#if LORA_BLOCKS
        if (--steps_to_ask == 0) collector.ask();
#endif
        if (++stage == STAGES) stage = 0, parity ^= 1;
      }
      if (warp >= BANDS * EIGHTS) continue;
      const float2 sum = total<WARPS>(by_warp, cell);
      const int at = tile / SPLIT * SLICES + rank * PASSES + pass;
      if constexpr (!KEPT) finish_tile(tile, sum, scale);
      else if (KEPT < SLICES) accumulate(scratch.by_slice[tile][cell], sum, pass);
      else if (SPLIT == 1) scratch.by_slice[at][cell] = sum;
      else send(tile % SPLIT, &scratch.by_slice[at][cell], sum, &scratch.received);
    }
  }

  if constexpr (KEPT > 0) {
#if LORA_BLOCKS
    constexpr int AT_ONCE = THREADS / CELLS;  // tiles
    const int first = first_pair + (thread / CELLS * SPLIT + rank) * TILE_PAIRS + pair_in_tile;
    float2 added[ceil_div(MOST_TILES, SPLIT * AT_ONCE)] = {};
    collector.collect<AT_ONCE * SPLIT * TILE_PAIRS>(token, first, own_slabs ? end_pair : 0, added);
#endif
    if (SPLIT > 1) barrier_wait(&scratch.received, 0);
    else __syncthreads();
#if LORA_BLOCKS
#pragma unroll
    for (int i = 0; i < sizeof(added) / sizeof(float2); ++i) {
      const int own = thread / CELLS + i * AT_ONCE;
      if (own * SPLIT + rank >= tiles) break;
      const float2 sum = total<KEPT>(&scratch.by_slice[own * KEPT], cell);
      const float2 adapted = {sum.x + added[i].x, sum.y + added[i].y};
      finish_tile(own * SPLIT + rank, adapted, norm_scale(scratch, token));
    }
#else
    for (int own = thread / CELLS; own * SPLIT + rank < tiles; own += THREADS / CELLS) {
      const float2 sum = total<KEPT>(&scratch.by_slice[own * KEPT], cell);
      finish_tile(own * SPLIT + rank, sum, norm_scale(scratch, token));
    }
#endif
  }
}
