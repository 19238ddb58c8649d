// LoRA inside matvec.cu: each token's sums also get B A x, with the factors of its own adapter.
//
// Layout. The grid's first LORA_BLOCKS blocks read no weights. They share out the batch's adapters,
// and those with one adapter share out its outputs. Each multiplies x by A for itself, and then by
// its rows of B, on the tensor cores. It posts the results as addends in global memory, where the
// other blocks collect them just before their epilogue. The norm's scale is applied after that.
//
// Why it is fast. It adds no launch, and leaves the turns at memory as they are. A few
// multiprocessors do it while the rest keep memory busy with the weights.
//
// An addend is its own flag, so nobody needs a fence: its cell holds 0 until it is posted, and
// whoever collects it puts the 0 back. Both come after the wait for the previous kernel.
//
// Why the wait ends. A posting block needs only a place on the card: earlier kernels end without
// it, and the next cannot start before it has. So only this grid's other blocks could keep it out,
// by filling the card ahead of it. Cards start blocks in order, but CUDA does not promise that, so
// the wait has a limit. It counts tries and not time, of which another process may take any amount.
#pragma once

constexpr int SLAB = 16, OUTPUTS = 2 * PAIRS;
constexpr int MOST_TRIES = 1 << 23;  // seconds, where an addend takes microseconds

// As model/adapters.py lays them out. With this few tokens, each adapter has one tile.
struct Routes {
  int slot_of_token[16], tile_count;
  struct { int slot, tokens[TILE_TOKENS]; } tiles[16];
};
struct Lora {
  const bf16 *a, *b;  // [slots, slabs, PARTS, SLAB, INPUTS], [slots, slabs, OUTPUTS, SLAB]
  const int *used, *bounds;
  const Routes* routes;
  volatile u32* addends;  // float [TOKENS, OUTPUTS]
  int slabs;
};
struct LoraShared {
  uint4 norm[NORM ? INPUTS / 8 : 1];
  float4 by_warp[WARPS][2][32];
  uint4 shrunk[MOST_RANK / SLAB][32];  // A x, as the tensor core's left operand
};
static_assert(sizeof(LoraShared) <= SHARED_BYTES && LORA_BLOCKS >= TOKENS);

// One slab of A times x. A thread has 8 adjacent columns of two tokens, and of two rows of A. Those
// rows are such that it ends with ranks 4t to 4t + 3, which are one load from a row of B.
DEVICE void shrink(LoraShared& shared, const bf16* upper, const bf16* lower, const bf16* a,
                   int slab) {
  constexpr int UNITS = INPUTS / UNIT, AT_ONCE = 5;
  const int warp = warp_index(), lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const bf16* row = a + (g / 2 * 4 + g % 2) * INPUTS;
  float sums[2][4] = {};
#pragma unroll 1
  for (int first = warp; first < UNITS; first += AT_ONCE * WARPS) {
    uint4 x[AT_ONCE][2], w[AT_ONCE][2];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int at = min(first + i * WARPS, UNITS - 1) * 4 + t;
      x[i][0] = load_fresh((const uint4*)upper + at);
      x[i][1] = load_fresh((const uint4*)lower + at);
      for (int j = 0; j < 2; ++j) w[i][j] = load_fresh((const uint4*)(row + 2 * j * INPUTS) + at);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      // Spare units count as zeros, since a branch would let the compiler put off their loads.
      const u32 counts = first + i * WARPS < UNITS ? ~0u : 0;
      const int at = min(first + i * WARPS, UNITS - 1) * 4 + t;
      const uint4 p = NORM ? multiply(x[i][0], shared.norm[at]) : x[i][0];
      const uint4 q = NORM ? multiply(x[i][1], shared.norm[at]) : x[i][1];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        mma(sums[j], {p.x, q.x, p.y, q.y}, w[i][j].x & counts, w[i][j].y & counts);
        mma(sums[j], {p.z, q.z, p.w, q.w}, w[i][j].z & counts, w[i][j].w & counts);
      }
    }
  }
  for (int j = 0; j < 2; ++j)
    shared.by_warp[warp][j][lane] = {sums[j][0], sums[j][1], sums[j][2], sums[j][3]};
  __syncthreads();
  if (warp < 2) {
    float4 sum = {};
    for (const auto& each : shared.by_warp) {
      const float4 part = each[warp][lane];
      sum.x += part.x, sum.y += part.y, sum.z += part.z, sum.w += part.w;
    }
    ((uint2*)&shared.shrunk[slab][lane])[warp] = {pack(sum.x, sum.y), pack(sum.z, sum.w)};
  }
  __syncthreads();
}

// Rows `start` to `end` of B times what was shrunk. `posts` is of tokens g and g + 8.
DEVICE void expand(const LoraShared& shared, const bf16* b, int slabs, int start, int end,
                   const bool (&posts)[2], volatile u32* addends) {
  constexpr int AT_ONCE = 10;
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
#pragma unroll 1
  for (int first = start + 8 * warp_index(); first < end; first += 8 * WARPS * AT_ONCE) {
    float sums[AT_ONCE][4] = {};
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
      const uint2* rows = (const uint2*)(b + slab * OUTPUTS * SLAB) + t;
      uint2 w[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) w[i] = rows[min(first + 8 * WARPS * i + g, end - 1) * 4];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) mma(sums[i], shared.shrunk[slab][lane], w[i].x, w[i].y);
    }
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const int row = first + 8 * WARPS * i + 2 * t + c % 2;
        const u32 bits = __float_as_uint(sums[i][c]);
        if (posts[c / 2] && row < end)
          addends[(g + c / 2 * 8) * OUTPUTS + row] = bits ? bits : 1u << 31;  // 0 goes as -0
      }
  }
}

DEVICE void prefetch_by_all(const bf16* from, int count) {
  constexpr int PIECE = 2048;
  for (int at = threadIdx.x * PIECE; at < count; at += THREADS * PIECE)
    bulk_prefetch(from + at, min(PIECE, count - at) * sizeof(bf16));
}

// All that one of the first blocks does. No kernel writes the routes or the factors.
DEVICE void post_addends(const Lora& lora, const bf16* x, const bf16* norm) {
  LoraShared& shared = *(LoraShared*)shared_memory();
  const Routes& routes = *lora.routes;
  const int g = threadIdx.x % 32 / 4, adapters = max(routes.tile_count, 1);
  const int tile = int(blockIdx.x) % adapters, share = int(blockIdx.x) / adapters;
  const int shares = (LORA_BLOCKS - 1 - tile) / adapters + 1;
  const int slot = routes.tiles[tile].slot, slabs = slot < 0 ? 0 : lora.used[slot];
  const auto row_of = [&](int share) {
    return min(ceil_div(OUTPUTS, 8) * share / shares * 8, OUTPUTS);
  };
  const bf16* a = lora.a + u64(max(slot, 0)) * lora.slabs * PARTS * SLAB * INPUTS;
  const bf16* b = lora.b + u64(max(slot, 0)) * lora.slabs * OUTPUTS * SLAB;
  const auto for_own_parts = [&](auto work) {
#pragma unroll 1
    for (int part = 0; part < PARTS && slabs; ++part) {
      const int start = max(row_of(share), lora.bounds[part]);
      const int end = min(row_of(share + 1), lora.bounds[part + 1]);
      if (start < end) work(a + part * SLAB * INPUTS, start, end);
    }
  };

  for_own_parts([&](const bf16* of_part, int start, int end) {
    for (int slab = 0; slab < slabs; ++slab) {
      prefetch_by_all(of_part + slab * PARTS * SLAB * INPUTS, SLAB * INPUTS);
      prefetch_by_all(b + (slab * OUTPUTS + start) * SLAB, (end - start) * SLAB);
    }
  });
  for (int i = threadIdx.x; NORM && i < INPUTS / 8; i += THREADS)
    shared.norm[i] = ((const uint4*)norm)[i];
  // Tokens of other adapters are read as one of ours, which costs no further bytes.
  const bool posts[2] = {routes.slot_of_token[g] == slot, routes.slot_of_token[g + 8] == slot};
  const bf16* upper = x + (posts[0] ? g : routes.tiles[tile].tokens[0]) * INPUTS;
  const bf16* lower = x + (posts[1] ? g + 8 : routes.tiles[tile].tokens[0]) * INPUTS;
  __syncthreads();
  wait_for_previous_kernel();
  let_next_kernel_start();

  for_own_parts([&](const bf16* of_part, int start, int end) {
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab)
      shrink(shared, upper, lower, of_part + slab * PARTS * SLAB * INPUTS, slab);
    expand(shared, b, slabs, start, end, posts, lora.addends);
  });
}

// The addends of one token, for every `step`-th pair of rows. All are asked for at once.
template <int MOST>
struct Collector {
  volatile u32* line;
  int first, step, end;
  u32 bits[MOST][2];

  DEVICE volatile u32& cell(int i, int half) const {
    const int pair = first + i * step;
    return line[EPILOGUE == GLU ? pair + half * PAIRS : 2 * pair + half];
  }
  DEVICE void ask() {
#pragma unroll
    for (int i = 0; i < MOST; ++i)
      for (int half = 0; half < 2; ++half)
        bits[i][half] = first + i * step < end ? cell(i, half) : 1;
  }
  DEVICE bool lacks_any() const {
    bool lacks = false;
#pragma unroll
    for (int i = 0; i < MOST; ++i) lacks |= !bits[i][0] || !bits[i][1];
    return lacks;
  }
  template <class Sum>
  DEVICE void add_to(Sum sum_of) {
#pragma unroll 1
    for (int tries = 0; lacks_any(); ++tries, __nanosleep(100), ask())
      if (tries == MOST_TRIES) __trap();
#pragma unroll
    for (int i = 0; i < MOST; ++i) {
      if (first + i * step >= end) break;
      float2& sum = sum_of(i);
      sum.x += __uint_as_float(bits[i][0]), sum.y += __uint_as_float(bits[i][1]);
      cell(i, 0) = 0, cell(i, 1) = 0;
    }
  }
};
