// Merges the partials of the items that were split along their keys (split_attention.py), from the
// first piece to the last. A thread takes four features of a head.
//
// A GEMM is next, which must not start early: its blocks would crowd onto the first free SMs.
#include "ptx.cuh"
#include "heads.cuh"

struct Split {
  int first, count;           // of the tokens
  int first_partial, pieces;  // each piece has a partial for each token
};
static_assert(sizeof(Split) == SPLIT_FIELDS * sizeof(int), "the host lays out another record");
constexpr int TOKEN_CELLS = HEADS * DIM / 4, ITEM_CELLS = QUERIES * TOKEN_CELLS, AT_ONCE = 4;

// work: the number of splits, and the splits. The means follow the log masses.
extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const int* work, const u32* log_masses, uint2* out) {
  const uint4* means = (const uint4*)(log_masses + PARTIALS * HEADS);
  const int cells = work[0] * ITEM_CELLS;
  wait_for_previous_kernel();
  for (int at = blockIdx.x * THREADS + threadIdx.x; at < cells; at += gridDim.x * THREADS) {
    const Split split = ((const Split*)(work + 1))[at / ITEM_CELLS];
    const int cell = at % ITEM_CELLS;
    if (cell >= split.count * TOKEN_CELLS) continue;
    float best = NOTHING, mass = 0, sums[4] = {};
    for (int first = 0; first < split.pieces; first += AT_ONCE) {
      uint4 loaded[AT_ONCE];
      u32 logs[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int piece = min(first + i, split.pieces - 1);
        const int from = (split.first_partial + piece * split.count) * TOKEN_CELLS + cell;
        loaded[i] = load_fresh(means + from), logs[i] = load_fresh(log_masses + from / (DIM / 4));
      }
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const float log_mass = first + i < split.pieces ? __uint_as_float(logs[i]) : NOTHING;
        const float top = fmaxf(best, log_mass);
        const float keep = power_of_two(best - top), take = power_of_two(log_mass - top);
        const u32 words[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[j] = sums[j] * keep + __uint_as_float(words[j]) * take;
        best = top, mass = mass * keep + take;
      }
    }
    const float share = 1 / mass;
    out[u64(split.first) * TOKEN_CELLS + cell] = {pack(sums[0] * share, sums[1] * share),
                                                  pack(sums[2] * share, sums[3] * share)};
  }
}
