// LoRA inside matvec.cu: each token's sums also get B A x, with the factors of its own adapter.
//
// Layout. The grid's first LORA_BLOCKS blocks read no weights. They share out jobs: up to 8 tokens
// of one adapter, one of the stacked parts, one of PLANES slices of the columns, and a range of
// outputs. A job multiplies x by A, and then by its rows of B, on the tensor cores. It posts the
// results as addends in global memory, where the other blocks collect them for their epilogue. The
// norm's scale is applied after that.
//
// Why it is fast. It adds no launch, and a few multiprocessors do it while the rest keep memory
// busy. Behind their weights a load takes microseconds even from L2, so few loads may wait for one
// another. A and B stream through a ring, which is full before x is ready. Slices of the columns
// are summed by the collectors, so no job waits for another. And the addends are asked for just
// behind a block's last weights.
//
// An addend is its own flag, so nobody needs a fence: its cell holds 0 until it is posted, and
// whoever collects it puts the 0 back. Both come after the wait for the previous kernel.
//
// Why the wait ends. A posting block needs only a place on the card: earlier kernels end without
// it, and the next cannot start before it has. So only this grid's other blocks could keep it out,
// by filling the card ahead of it. Cards start blocks in order, but CUDA does not promise that, so
// the wait has a limit. It counts tries and not time, of which another process may take any amount.
#pragma once

constexpr int SLAB = 16, OUTPUTS = 2 * PAIRS, PITCH = ceil_div(OUTPUTS, 4) * 4;
constexpr int MOST_TRIES = 1 << 23;  // seconds, where an addend takes microseconds
// A stage is so many columns of a slab of A, or rows of one of B. Each warp has a unit of them.
constexpr int SPAN = WARPS * UNIT;

// As model/adapters.py lays them out. With this few tokens, a tile has at most 8.
struct Routes {
  int slot_of_token[16], tile_count;
  struct { int slot, tokens[TILE_TOKENS]; } tiles[16];
};
struct Lora {
  const bf16 *a, *b;  // [slots, SLABS, PARTS, SLAB, INPUTS], [slots, SLABS, OUTPUTS, SLAB]
  const int *used, *bounds;
  const Routes* routes;
  u32* addends;  // float [TOKENS, PLANES, PITCH]
};
struct LoraScratch {
  uint4 norm[NORM ? INPUTS / 8 : 1];
  float4 by_warp[WARPS][32];
  uint4 shrunk[SLABS][8][2];  // A x, by slab, token and rank
};
// A thread reads only what it has copied itself, so this ring needs no barrier.
using FactorStage = uint4[2][THREADS];
constexpr int FACTOR_STAGES = (SHARED_BYTES - sizeof(LoraScratch)) / sizeof(FactorStage);
struct LoraShared : LoraScratch {
  FactorStage ring[FACTOR_STAGES];
};
// A round is as many spans as the registers hold of x, and the ring of A.
constexpr int MOST_SPANS = FACTOR_STAGES < 10 ? FACTOR_STAGES : 10;
constexpr int ROUNDS = ceil_div(INPUTS, MOST_SPANS * SPAN * PLANES);
constexpr int ROUND_SPANS = ceil_div(INPUTS, ROUNDS * SPAN * PLANES);
constexpr int PLANE_SPANS = ROUNDS * ROUND_SPANS;
constexpr bool WHOLE_SPANS = PLANES * PLANE_SPANS * SPAN == INPUTS;

struct Job {
  const bf16 *a, *b;  // their first slabs
  int slabs, plane, start, end;
  int token;  // of lanes 4g to 4g + 3
  bool posts;  // if not, the tile has fewer tokens, and they repeat its first

  // Kinds of job differ in tile, plane or part. Where blocks are to spare, they share out its rows.
  DEVICE Job(const Lora& lora, int tiles, int index) {
    const int kinds = tiles * PLANES * PARTS, kind = index % kinds, part = kind / tiles / PLANES;
    const int share = index / kinds, shares = max(LORA_BLOCKS - 1 - kind, 0) / kinds + 1;
    const auto& tile = lora.routes->tiles[kind % tiles];
    const int first = lora.bounds[part], last = lora.bounds[part + 1];
    const int rows = ceil_div(last - first, shares * UNIT) * UNIT;
    start = first + share * rows, end = min(start + rows, last);
    plane = kind / tiles % PLANES, token = tile.tokens[threadIdx.x % 32 / 4];
    if (const int any = tile.tokens[0]; !(posts = token >= 0)) token = any;
    slabs = start < end ? lora.used[tile.slot] : 0;
    a = lora.a + (u64(tile.slot) * SLABS * PARTS + part) * SLAB * INPUTS;
    b = lora.b + u64(tile.slot) * SLABS * OUTPUTS * SLAB;
  }
  DEVICE int first_row() const { return start & ~3; }
  // The first of the 8 columns that this thread has of a span.
  DEVICE int column(int span) const {
    return (plane * PLANE_SPANS + span) * SPAN + threadIdx.x / 32 * UNIT + threadIdx.x % 4 * 8;
  }
};

// A job's factors in the order of their use: A slab by slab, and then all slabs of each span of B.
struct Factors {
  const Job& job;
  LoraShared& shared;
  int stage = 0, slab = 0, span = 0;  // spans from PLANE_SPANS on are B's

  DEVICE int stage_after(int steps) const {
    return stage + steps - (stage + steps < FACTOR_STAGES ? 0 : FACTOR_STAGES);
  }
  DEVICE int first_row() const { return job.first_row() + (span - PLANE_SPANS) * SPAN; }
  DEVICE void fetch() {
    uint4* to = &shared.ring[stage][0][threadIdx.x];
    if (span < PLANE_SPANS) {  // ranks g and g + 8
      const int column = job.column(span), rank = slab * PARTS * SLAB + threadIdx.x % 32 / 4;
      const bf16* from = job.a + rank * INPUTS + min(column, INPUTS - 8);
      for (int i = 0; i < 2; ++i) copy_16(to + i * THREADS, from + 8 * i * INPUTS, column < INPUTS);
      if (++span == PLANE_SPANS) {
        if (++slab < job.slabs) span = 0;
        else slab = 0;
      }
    } else {  // half of a row, twice
      const int row = first_row() + threadIdx.x / 32 * UNIT + threadIdx.x % 32 / 2;
      const bf16* from = job.b + (slab * OUTPUTS + row) * SLAB + threadIdx.x % 2 * 8;
      for (int i = 0; i < 2; ++i)
        copy_16_if(row + 16 * i < job.end, to, i * THREADS, from + 16 * i * SLAB);
      if (++slab == job.slabs) slab = 0, ++span;
    }
    close_copy_group();
    stage = stage_after(1);
  }
  // It stays a loop, since code that runs once must itself be fetched from L2.
  DEVICE void refill(int stages) {
#pragma unroll 1
    for (int i = 0; i < stages; ++i) fetch();
  }
  template <int COUNT, class Use>
  DEVICE void take(Use use) {
    const bool has_more = span < PLANE_SPANS || first_row() < job.end;
    if (has_more) wait_for_copy_groups<FACTOR_STAGES - COUNT>();
    else wait_for_copy_groups<0>();
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const FactorStage& each = shared.ring[stage_after(i)];
      use(i, each[0][threadIdx.x], each[1][threadIdx.x]);
    }
    if (has_more) refill(COUNT);
    else stage = stage_after(COUNT);
  }
};

// One slab of A times x.
DEVICE void shrink(const Job& job, Factors& factors, const bf16* x, int slab) {
  LoraShared& shared = factors.shared;
  const int thread = threadIdx.x;
  const uint4* row = (const uint4*)(x + job.token * INPUTS);
  float sums[2][4] = {};
#pragma unroll 1
  for (int first = 0; first < PLANE_SPANS; first += ROUND_SPANS) {
    const auto at = [&](int i) {  // past the end, A is zeros
      const u32 column = job.column(first + i);
      return (WHOLE_SPANS ? column : min(column, INPUTS - 8u)) / 8;
    };
    uint4 given[ROUND_SPANS];
#pragma unroll
    for (int i = 0; i < ROUND_SPANS; ++i) given[i] = load_fresh(row + at(i));
    factors.take<ROUND_SPANS>([&](int i, uint4 p, uint4 q) {
      const uint4 v = NORM ? multiply(given[i], shared.norm[at(i)]) : given[i];
      mma(sums[0], {p.x, q.x, p.y, q.y}, v.x, v.y), mma(sums[1], {p.z, q.z, p.w, q.w}, v.z, v.w);
    });
  }
  const auto both = [&](int i) { return sums[0][i] + sums[1][i]; };
  shared.by_warp[thread / 32][thread % 32] = {both(0), both(1), both(2), both(3)};
  __syncthreads();
  if (thread < 8 * SLAB) {
    float sum = 0;
    for (const auto& each : shared.by_warp) sum += ((const float*)each)[thread];
    const int token = thread / 4 % 4 * 2 + thread % 2, rank = thread / 16 + thread % 4 / 2 * 8;
    ((bf16*)shared.shrunk[slab][token])[rank] = pack(sum, 0);
  }
  __syncthreads();
}

// The job's rows of B times what was shrunk. A column of the right operand holds two rows of B. The
// left one's upper half picks out the first, and its lower half the second. So a thread ends with
// four adjacent outputs of token g.
DEVICE void expand(const Job& job, Factors& factors, u32* addends) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const u32 upper = t < 2 ? ~0u : 0, lower = ~upper;
  u32* line = addends + (job.token * PLANES + job.plane) * PITCH;
#pragma unroll 1
  for (int first = job.first_row(); first < job.end; first += SPAN) {
    const int row = first + threadIdx.x / 32 * UNIT;
    float sums[2][4] = {};
#pragma unroll 1
    for (int slab = 0; slab < job.slabs; ++slab) {
      const uint4 s = factors.shared.shrunk[slab][g][t % 2];
      const auto add = [&](int i, uint4 w) {
        if (row + 16 * i + threadIdx.x % 32 / 2 >= job.end) w = {};  // it was not copied
        mma(sums[i], {s.x & upper, s.x & lower, s.y & upper, s.y & lower}, w.x, w.y);
        mma(sums[i], {s.z & upper, s.z & lower, s.w & upper, s.w & lower}, w.z, w.w);
      };
      factors.take<1>([&](int, uint4 p, uint4 q) { add(0, p), add(1, q); });
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto bits = [&](int c) {
        const u32 word = __float_as_uint(sums[i][c / 2 + c % 2 * 2]);
        return word ? word : 1u << 31;  // 0 goes as -0
      };
      const int at = row + 16 * i + 4 * t;
      if (!job.posts || at >= job.end) continue;
      if (job.start <= at && at + 4 <= job.end) {
        store_fresh((uint4*)(line + at), {bits(0), bits(1), bits(2), bits(3)});
      } else {
#pragma unroll
        for (int c = 0; c < 4; ++c)
          if (job.start <= at + c && at + c < job.end) ((volatile u32*)line)[at + c] = bits(c);
      }
    }
  }
}

// All that one of the first blocks does. No kernel writes the routes or the factors.
DEVICE void post_addends(const Lora& lora, const bf16* x, const bf16* norm, volatile u64* turn,
                         u64 ours) {
  const int tiles = lora.routes->tile_count;
  const int jobs = tiles > 0 ? max(tiles * PLANES * PARTS, LORA_BLOCKS) : 0;
  LoraShared& shared = *(LoraShared*)shared_memory();
#pragma unroll 1
  for (int i = threadIdx.x; NORM && i < INPUTS / 8; i += THREADS)
    shared.norm[i] = ((const uint4*)norm)[i];
  bool waited = false;
#pragma unroll 1
  for (int index = blockIdx.x; index < jobs; index += LORA_BLOCKS) {
    const Job job(lora, tiles, index);
    if (!job.slabs) continue;
    Factors factors = {job, shared};
    // Filling the ring must not slow a block of the previous kernel on this multiprocessor.
    if (!waited && threadIdx.x == 0) take_turn(turn, ours), *turn = 0;
    __syncthreads();
    factors.refill(FACTOR_STAGES);
    if (!waited) wait_for_previous_kernel(), let_next_kernel_start(), waited = true;
#pragma unroll 1
    for (int slab = 0; slab < job.slabs; ++slab) shrink(job, factors, x, slab);
    expand(job, factors, lora.addends);
  }
  if (!waited) wait_for_previous_kernel();
}

// A cluster's addends, in lines by token, plane and, with a GLU, half. They land where the ring is
// free, behind the stage of the last weights.
struct Collector {
  static constexpr int HALVES = EPILOGUE == GLU ? 2 : 1, LINES = TOKENS * PLANES * HALVES;
  static constexpr int LINE_QUADS = ceil_div(ceil_div(PAIRS, CLUSTERS) * 2 / HALVES + 3, 4) | 1;
  using Line = uint4[LINE_QUADS];  // an odd length spreads the tokens over the banks
  static constexpr int RING_LINES = STAGES * sizeof(Stage) / sizeof(Line);
  // The stages that have yet to be used when it asks. Any earlier, and a small product's jobs
  // would not have posted. A line is lost at the ring's end, and one at the stage's.
  static constexpr int MOST_LEAD = STAGES - ceil_div((LINES + 2) * sizeof(Line), sizeof(Stage));
  static constexpr int LEAD = MOST_LEAD < 3 ? MOST_LEAD : 3;
  static_assert(LEAD >= 0, "the addends do not fit");

  u32* addends;
  int first_pair, steps;

  DEVICE int start_of(u32 line) const {
    return line / HALVES * PITCH + line % HALVES * PAIRS + first_pair * (2 / HALVES);
  }
  DEVICE uint4* landing(int line) const {
    const u32 at = (u32(steps) % STAGES * u32(sizeof(Stage))) / u32(sizeof(Line)) + 1 + line;
    return ((Line*)shared_memory())[at % RING_LINES];
  }
  DEVICE void ask() const {
    constexpr int LANES = THREADS / LINES;  // for each line
    static_assert(THREADS % LINES == 0);
    const int line = threadIdx.x / LANES, first = start_of(line) / 4;
    uint4 *from = (uint4*)addends + first, *to = landing(line);
#pragma unroll 1
    for (int quad = threadIdx.x % LANES; quad < LINE_QUADS; quad += LANES)
      copy_16_if(first + quad < TOKENS * PLANES * PITCH / 4, to, quad, from + quad);
  }
  // One token's sums for every STEP-th pair from `first` to `end`. It polls for any that are late.
  template <int STEP, int MOST>
  DEVICE void collect(int token, int first, int end, float2 (&sums)[MOST]) const {
    constexpr int WORDS = 2 * PLANES, STRIDE = STEP * 2 / HALVES;
    u32 bits[MOST][WORDS];
    volatile u32* cells[WORDS];
    const auto for_each = [&](auto work) {
#pragma unroll
      for (int i = 0; i < MOST; ++i)
        for (int j = 0; j < WORDS; ++j)
          if (first + i * STEP < end) work(i, j);
    };
    const u32* landed[WORDS];
#pragma unroll
    for (int j = 0; j < WORDS; ++j) {
      const int line = (token * PLANES + j / 2) * HALVES + j % HALVES, start = start_of(line);
      const int into = HALVES == 2 ? first - first_pair : 2 * (first - first_pair) + j % 2;
      cells[j] = addends + start + into, landed[j] = (u32*)landing(line) + (start & 3) + into;
      for (auto& each : bits) each[j] = 1u << 31;
    }
    close_copy_group(), wait_for_copy_groups<0>(), __syncthreads();
    for_each([&](int i, int j) { bits[i][j] = landed[j][i * STRIDE]; });
#pragma unroll 1
    for (int tries = 0;; ++tries) {
      u32 least = ~0u;
      for (const auto& each : bits)
        for (const u32 word : each) least = min(least, word);
      if (least) break;
      if (tries == MOST_TRIES) __trap();
      if (tries) __nanosleep(100);
      for_each([&](int i, int j) { bits[i][j] = cells[j][i * STRIDE]; });
    }
    for_each([&](int i, int j) { cells[j][i * STRIDE] = 0; });
#pragma unroll
    for (int i = 0; i < MOST; ++i)
      for (int j = 0; j < WORDS; ++j)
        (j % 2 ? sums[i].y : sums[i].x) += __uint_as_float(bits[i][j]);
  }
};
