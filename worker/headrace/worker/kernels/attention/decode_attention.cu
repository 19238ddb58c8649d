// Paged attention of one new token a run (flash-decoding). If FUSED, it also norms and rotates Q
// and K and stores K and V; otherwise an earlier kernel has done that. The pool is BF16 or FP8.
// With a WINDOW, only so many of the newest tokens count. With SINKS, a head's learned score joins
// the softmax of a run's first own part, and so counts once.
//
// With DRAFTS, each `width` adjacent runs are successive tokens of one history, and their positions
// come from `places`: the host knows only a lower bound. A block makes the keys and values of the
// runs before its own again, so that no block waits for another. Up to READERS of a history's runs
// share an item, which then reads it once for all their queries. Unless CAUSAL, each of the `width`
// sees all of them.
//
// Layout. The host cuts the runs into items (work.py). A block takes one item for one KV head, with
// that head's GQA GROUP of query heads as the 8 columns of the tensor core's product. Its warps
// take turns at tiles of 16 tokens, each through a ring of its own. A head too wide for one warp's
// registers is cut into SLICES: a squad of so many warps shares each tile, and adds up its scores.
// Several readers' heads are further columns, the newest run's first. Squads then form crews: each
// takes 8 of the columns through the tiles that all of its crew have fetched.
//
// Why it is fast. Old keys and values do not depend on this step, so with PDL the rings fill while
// the QKV product still runs. A run that is cut into parts (split-KV) needs no second launch: the
// block that finishes last merges their partials, in a fixed order. Several readers have too many
// for one block, so the last few blocks take a reader each.
#include "ptx.cuh"
#include "heads.cuh"
#include "decode_partials.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, TILE = 16;
constexpr int VECTORS = READERS * GROUP + 2 + 2 * DRAFTS;  // the queries, then K and V by age
constexpr int ROUNDS = (VECTORS + WARPS - 1) / WARPS;
constexpr int WIDTH = DIM / SLICES, SQUADS = WARPS / SLICES;
constexpr int STEPS = WIDTH / 16, PADDED = DIM + 8;  // padded against bank conflicts

struct Item {
  int run, blocks_at, length;   // the run's block table is at work[blocks_at]
  int start, end;               // of this item's tokens
  int first_partial, partials;  // the run's, with those of a shared prefix first
  int part, parts;              // this item among the run's own
};
static_assert(sizeof(Item) == ITEM_FIELDS * sizeof(int), "work.py lays out another record");

// An item's runs. Ages count back from the last token that any of them sees.
struct Readers {
  int last_run, first_age = 0, count = 1;

  // With several `readers`, item.run numbers the groups of runs.
  DEVICE Readers(int run, int width, int readers) : last_run(run) {
    if (READERS > 1) {
      const int groups = (width + readers - 1) / readers, before = run % groups * readers;
      count = min(readers, width - before);
      last_run = run / groups * width + before + count - 1;
    }
    if (!CAUSAL) first_age = width - 1 - last_run % width, last_run += first_age;
  }
  DEVICE int columns() const { return READERS > 1 ? count * GROUP : GROUP; }
  DEVICE int crew() const { return columns() > 16 ? 4 : columns() > 8 ? 2 : 1; }  // its squads
  DEVICE static int of_column(int column) { return READERS > 1 ? column / GROUP : 0; }
  DEVICE static int head_of(int column) { return READERS > 1 ? column % GROUP : column; }
};
static_assert(READERS * GROUP <= 8 * SQUADS);

using Tile = Stored[2][TILE][WIDTH + PIECE];
struct WarpResult {
  float weighted[8][WIDTH + 4], best[8], mass[8];
};
struct Shared {
  union {
    Tile ring[STAGES];
    WarpResult result;
  } warps[WARPS];
  bf16 fresh[VECTORS][PADDED];
  int shares;
};
static_assert(sizeof(Shared) <= SHARED_BYTES && GROUP <= 8 && WIDTH % 32 == 0 && WIDTH <= 128);
static_assert(STAGES >= 2, "a stage's scores must outlast the squad's next barrier");

// Where no other kernel takes shared prefixes, each run reads them here, and L2 should keep them.
DEVICE void copy_piece(Stored* to, const Stored* from, bool valid) {
  if (READ_ONCE) copy_16_once(to, from, valid);
  else copy_16(to, from, valid);
}

// Tokens from `end` on become zeros.
DEVICE void fetch(Tile& tile, const Stored* kv, const int* blocks, int kv_head, int first,
                  int end) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < TILE; half += 8) {
    const auto keys = kv + key_offset(blocks, kv_head, first + half < end ? first + half : first);
#pragma unroll
    for (int i = 0; i * 32 * PIECE < 8 * WIDTH; ++i) {
      const int at = (i * 32 + lane) * PIECE, row = half + at / WIDTH;
      if (8 * WIDTH % (32 * PIECE) && at >= 8 * WIDTH) break;
      const Stored* from = keys + at + at / WIDTH * (DIM - WIDTH);
      copy_piece(&tile[0][row][at % WIDTH], from, first + row < end);
      copy_piece(&tile[1][row][at % WIDTH], from + VALUE_OFFSET, first + row < end);
    }
  }
}

DEVICE void store_8(Stored* to, uint4 features) {
  const auto four = [](u32 first, u32 second) { return to_fp8(first) | to_fp8(second) << 16; };
  if (FP8) *(uint2*)to = {four(features.x, features.y), four(features.z, features.w)};
  else *(uint4*)to = features;
}

// Puts the readers' queries for this KV head into `fresh`, and the keys and values of their last
// token and of so many `earlier` ones. Waits for the QKV product.
DEVICE void prepare(Shared& shared, const u32* qkv, const u32* q_norm, const u32* k_norm,
                    const float* rope, int position, int kv_head, int earlier, Readers readers) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const auto queries = [&] { return readers.columns(); };
  const int count = queries() + 2 + 2 * earlier;
  const auto age = [&](int v) {
    if ((READERS > 1 || !CAUSAL) && v < queries()) return readers.first_age + Readers::of_column(v);
    return DRAFTS && v >= queries() && v < count ? (v - queries()) / 2 : 0;
  };
  const auto is_value = [&](int v) { return v >= queries() && (v - queries()) % 2; };
  constexpr int MOST = DIM > 256 ? 3 : 6;  // as many as registers hold
  constexpr int AT_ONCE = ROUNDS < MOST ? ROUNDS : MOST;
#pragma unroll 1
  for (int first = 0; first < (AT_ONCE * WARPS < VECTORS ? count : 1); first += AT_ONCE * WARPS) {
    Angles angles[AT_ONCE];
    Vector weights[AT_ONCE], vectors[AT_ONCE];
    const u32* from[AT_ONCE];
#pragma unroll
    for (int round = 0; round < AT_ONCE; ++round) {
      const int v = first + round * WARPS + warp;
      angles[round].load(rope, position - age(v));
      if (FUSED && QK_NORM) weights[round].load(v < queries() ? q_norm : k_norm);
      const int head = v < queries() ? kv_head * GROUP + Readers::head_of(v)
                                     : HEADS + is_value(v) * KV_HEADS + kv_head;
      from[round] = qkv - age(v) * QKV_WORDS + head * 2 * HALF;
    }
    wait_for_previous_kernel();
    // All loads must be in flight at once, so spare ones repeat the newest key or value, and the
    // barrier keeps the compiler from moving any to its use.
#pragma unroll
    for (int round = 0; round < AT_ONCE; ++round)
      if (lane < HALF) vectors[round].load_fresh(from[round]);
    __syncwarp();
#pragma unroll
    for (int round = 0; round < AT_ONCE; ++round) {
      const int v = first + round * WARPS + warp;
      if (v >= count) continue;
      if (FUSED && !is_value(v)) vectors[round].rotate(weights[round], angles[round]);
      else if (FUSED && V_NORM) vectors[round].norm();
      if (lane < HALF) vectors[round].store((u32*)shared.fresh[v]);
    }
  }
  __syncthreads();
}

// The tensor core's operands for step i of 16 features. In FP8 one load serves two steps, and a
// lane gets other features than in BF16; the queries and the result are permuted to match.
DEVICE uint4 load_keys(const Tile& tile, int i, int lane) {
  const int first = FP8 ? i / 2 * 32 : 16 * i;
  const uint4 m = load_matrices((const bf16*)&tile[0][lane % 16][first + lane / 16 * PIECE]);
  if (!FP8) return m;
  const u32 upper = i % 2 ? m.z : m.x, lower = i % 2 ? m.w : m.y;
  return {fp8_pair<0, 1>(upper), fp8_pair<0, 1>(lower),
          fp8_pair<2, 3>(upper), fp8_pair<2, 3>(lower)};
}
DEVICE uint4 load_values(const Tile& tile, int i, int lane) {
  const int first = FP8 ? i / 2 * 32 : 16 * i;
  const auto row = &tile[1][lane % 8 + lane / 16 * 8][first + lane / 8 % 2 * PIECE];
  const uint4 m = load_matrices_transposed((const bf16*)row);
  if (!FP8) return m;
  const u32 early = i % 2 ? m.y : m.x, late = i % 2 ? m.w : m.z;
  return {fp8_pair<0, 2>(early), fp8_pair<1, 3>(early),
          fp8_pair<0, 2>(late), fp8_pair<1, 3>(late)};
}

// Each warp of a squad gets the same sums. They pass through the padding of the tiles' 32 rows.
DEVICE void add_up_slices(Shared& shared, int stage, float (&scores)[4]) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, squad = warp / SLICES;
  const auto padding = [&](int of) {
    return (float4*)&shared.warps[of].ring[stage][lane / 16][lane % 16][WIDTH];
  };
  if (READERS > 1) sync_warps(1 + squad, SLICES);  // all have read those of the crew's last tile
  *padding(warp) = {scores[0], scores[1], scores[2], scores[3]};
  sync_warps(1 + squad, SLICES);
  scores[0] = scores[1] = scores[2] = scores[3] = 0;
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    const float4 part = *padding(squad * SLICES + slice);
    scores[0] += part.x, scores[1] += part.y, scores[2] += part.z, scores[3] += part.w;
  }
}

// One warp's online softmax. Lane 4g + t has its columns 2t and 2t + 1.
struct Attender {
  u32 queries[STEPS][2];
  float weighted[STEPS][4] = {}, best[2] = {NOTHING, NOTHING}, mass[2] = {};
  int ages[2];  // by which those columns' tokens are older than the last

  // `column` is the warp's first.
  DEVICE Attender(const Shared& shared, int column, int columns, int feature, int g, int t) {
    for (int h = 0; h < 2; ++h) ages[h] = CAUSAL ? Readers::of_column(column + 2 * t + h) : 0;
    g += column;
#pragma unroll
    for (int i = 0; i < 2 * STEPS; ++i) {
      const int word = FP8 ? i / 2 * 8 + 2 * t + i % 2 : 4 * i + t;
      queries[i / 2][i % 2] = g < columns ? ((const u32*)&shared.fresh[g][feature])[word] : 0;
    }
  }

  // Call it before any tile. The lanes' masses are added up later, so only the first row has one.
  DEVICE void add_sinks(const float (&sinks)[2], int g) {
    for (int h = 0; h < 2; ++h) best[h] = sinks[h] * LOG2_E, mass[h] = g == 0;
  }

  // Attends to the tokens from `first` up to `end`, in the ring of the squad so many `further`
  // on. For an older reader, `first` and the history's `length` come earlier.
  DEVICE void attend(Shared& shared, int further, int stage, int first, int end, int length) {
    const Tile& tile = shared.warps[threadIdx.x / 32 + further * SLICES].ring[stage];
    const int lane = threadIdx.x % 32, g = lane / 4;
    const auto sees = [&](int token, int h) {
      if (READERS == 1) return token < end && (!WINDOW || token >= first);
      return token < min(end, length - ages[h]) && (!WINDOW || token >= first - ages[h]);
    };
    float scores[4] = {}, odd[4] = {};  // [token, head]
#pragma unroll
    for (int i = 0; i < STEPS; ++i)
      mma(i % 2 ? odd : scores, load_keys(tile, i, lane), queries[i][0], queries[i][1]);
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] += odd[i];
    if (SLICES > 1) add_up_slices(shared, stage, scores);
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float upper = sees(g, h) ? capped(scores[h]) * float(SCALE) : NOTHING;
      const float lower = sees(g + 8, h) ? capped(scores[2 + h]) * float(SCALE) : NOTHING;
      float top = fmaxf(best[h], fmaxf(upper, lower));
      for (int mask = 4; mask < 32; mask *= 2) top = fmaxf(top, from_lane_xor(top, mask));
      const float keep = exp2f(best[h] - top);
      scores[h] = exp2f(upper - top), scores[2 + h] = exp2f(lower - top);
      best[h] = top, mass[h] = mass[h] * keep + scores[h] + scores[2 + h];
#pragma unroll
      for (int i = 0; i < STEPS; ++i) weighted[i][h] *= keep, weighted[i][2 + h] *= keep;
    }
    const u32 upper = transpose(pack(scores[0], scores[1]));
    const u32 lower = transpose(pack(scores[2], scores[3]));
#pragma unroll
    for (int i = 0; i < STEPS; ++i)
      mma(weighted[i], load_values(tile, i, lane), upper, lower);  // [feature, head]
  }

  DEVICE void store(WarpResult& result, int g, int t) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      for (int mask = 4; mask < 32; mask *= 2) mass[h] += from_lane_xor(mass[h], mask);
      if (g == 0) result.best[2 * t + h] = best[h], result.mass[2 * t + h] = mass[h];
#pragma unroll
      for (int i = 0; i < 2 * STEPS; ++i) {
        const int feature = FP8 ? i / 2 * 16 + 2 * g + i % 2 : 8 * i + g;
        result.weighted[2 * t + h][feature] = weighted[i / 2][i % 2 * 2 + h];
      }
    }
  }
};

// work: the number of items, the items, and their tables. tickets: zeros, [runs, KV_HEADS].
// With several READERS, a word before those says how many share an item in this step.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    KERNEL(const int* work, const bf16* qkv, const u32* q_norm, const u32* k_norm,
           const float* rope, const int* places, Stored* kv, float* means, float* log_masses,
           int* tickets, bf16* out, int width, const bf16* sinks) {
  Shared& shared = *(Shared*)shared_memory();
  const int thread = threadIdx.x, warp = thread / 32, lane = thread % 32;
  const int kv_head = blockIdx.x % KV_HEADS;
  const int squad = warp / SLICES, feature = warp % SLICES * WIDTH;
  auto& ring = shared.warps[warp].ring;
  let_next_kernel_start();
  if (!FUSED) wait_for_previous_kernel();

  const int most_readers = READERS > 1 ? *work++ : 1;
  const int team = blockIdx.x / KV_HEADS, teams = gridDim.x / KV_HEADS;
  const int items = team < teams ? work[0] : 0;  // or the kernel would end on loading it again
  for (int index = team; index < items; index += teams) {
    Item item = ((const Item*)(work + 1))[index];
    const Readers readers(item.run, width, most_readers);
    const int columns = readers.columns(), crew = readers.crew(), member = squad % crew;
    if (DRAFTS) {
      item.length = places[readers.last_run * PLACE_FIELDS + POSITION] + 1;
      if (item.part == item.parts - 1) item.end = item.length;
    }
    const int* blocks = work + item.blocks_at;
    const int position = item.length - 1, earlier = DRAFTS ? readers.last_run % width : 0;
    const int stored = FUSED ? min(item.end, position - earlier) : item.end;
    const auto fetch_into = [&](int stage, int first) {
      if (first < item.end) fetch(ring[stage], kv + feature, blocks, kv_head, first, stored);
      close_copy_group();
    };
    const int start = item.start + squad * TILE;
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) fetch_into(stage, start + stage * SQUADS * TILE);
    Stored* new_key = kv + key_offset(blocks, kv_head, position) + feature;
    float sink_scores[2];
    for (int h = 0; SINKS && h < 2; ++h) {
      const int head = Readers::head_of(8 * member + lane % 4 * 2 + h);
      sink_scores[h] = low(sinks[kv_head * GROUP + min(head, GROUP - 1)]);
    }
    prepare(shared, (const u32*)qkv + u64(readers.last_run) * QKV_WORDS, q_norm, k_norm, rope,
            position, kv_head, earlier, readers);

    Attender attender(shared, 8 * member, columns, feature, lane / 4, lane % 4);
    if (SINKS && item.part == 0 && squad == member) attender.add_sinks(sink_scores, lane / 4);
    const auto sync_crew = [&] {
      if (READERS > 1) sync_warps(1 + SQUADS + squad / crew, crew * SLICES);
      else __syncwarp();
    };
    const int end = item.end + member * TILE;  // a crew goes on while its first squad has a tile
    for (int first = start, stage = 0; first < end; first += SQUADS * TILE) {
      wait_for_copy_groups<STAGES - 1>();
      __syncwarp();
      if (FUSED && position - earlier < min(first + TILE, item.end)) {
        const int which = lane / 16, at = lane % 16 * 8;
        for (int age = 0; age <= earlier && at < WIDTH; ++age) {
          const int row = position - age - first;
          if (DRAFTS && (row < 0 || row >= TILE)) continue;
          const uint4 piece = (uint4&)shared.fresh[columns + 2 * age + which][feature + at];
          store_8(&ring[stage][which][row][at], piece);
          if (READERS == 1 && CAUSAL) {
            if (age == 0) store_8(&new_key[which * VALUE_OFFSET + at], piece);
          } else if (age >= readers.first_age && age < readers.first_age + readers.count) {
            Stored* key = kv + key_offset(blocks, kv_head, position - age) + feature;
            store_8(&key[which * VALUE_OFFSET + at], piece);
          }
        }
        __syncwarp();
      }
      if (READERS > 1) sync_crew();
      for (int other = -member; other < crew - member; ++other) {
        const int from = first + other * TILE;
        if (READERS > 1 && (from >= item.end || 8 * member >= columns)) break;
        attender.attend(shared, other, stage, item.length - WINDOW - from, item.end - from,
                        item.length - from);
      }
      sync_crew();
      fetch_into(stage, first + STAGES * SQUADS * TILE);
      if (++stage == STAGES) stage = 0;
    }
    if (SLICES > 1) sync_warps(1 + squad, SLICES);  // the result lies over the last scores
    attender.store(shared.warps[warp].result, lane / 4, lane % 4);
    __syncthreads();

    // Each reader has partials of its own, one after the other.
    item.first_partial *= most_readers;
    const int newest = readers.last_run - readers.first_age;
    bf16* attended = out + (u64(newest) * HEADS + kv_head * GROUP) * DIM;
    const int partial = item.first_partial + item.partials - item.parts + item.part;
    for (int at = 4 * thread; at < columns * DIM; at += 4 * THREADS) {
      const int column = at / DIM, reader = Readers::of_column(column);
      const int taker = READERS > 1 ? column / 8 : 0, h = column - 8 * taker;  // in each crew
      const int own = partial + reader * item.partials;
      const int row = own * HEADS + kv_head * GROUP + Readers::head_of(column);
      Mean mean;
#pragma unroll
      for (int w = 0; w < WARPS; w += SLICES) {
        if (w / SLICES % crew != taker) continue;
        const WarpResult& result = shared.warps[w + at % DIM / WIDTH].result;
        mean.add(result.best[h], result.mass[h], (const float4&)result.weighted[h][at % WIDTH]);
      }
      if (item.partials == 1) {
        (uint2&)attended[at - reader * (HEADS + GROUP) * DIM] = mean.packed();
      } else {
        (float4&)means[u64(row) * DIM + at % DIM] = mean.value();
        if (at % DIM == 0) log_masses[row] = mean.best + log2f(mean.mass);
      }
    }
    __syncthreads();
    if (item.partials == 1) continue;
    // Beyond one wave, a block that waits may keep another part from starting.
    const int mergers = READERS > 1 && items <= WAVE ? min(readers.count, item.parts) : 1;
    int shares = 1;
    if (item.parts > 1) {
      int* counter = tickets + item.run * KV_HEADS + kv_head;
      if (thread == 0) shared.shares = finish_part(counter, item.parts, mergers);
      __syncthreads();
      shares = shared.shares;
    }
    for (int reader = 0; reader < readers.count; ++reader) {
      if (shares >> reader % mergers & 1)
        merge<THREADS>(means, log_masses, item, kv_head, attended - reader * HEADS * DIM);
      item.first_partial += item.partials;
    }
  }
  wait_for_previous_kernel();  // even with no item, so that this kernel never ends before that one
}
