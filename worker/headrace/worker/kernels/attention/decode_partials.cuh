// How decode_attention.cu merges the partials of a run that is cut into parts, and which blocks do.
#pragma once
#include "ptx.cuh"
#include "heads.cuh"

// A softmax-weighted mean of four features, built up from parts. Scores are in units of log 2.
struct Mean {
  float best = NOTHING, mass = 0;
  float4 sum = {};
  DEVICE void add(float part_best, float part_mass, float4 part) {
    const float new_best = fmaxf(best, part_best);
    const float keep = power_of_two(best - new_best), take = power_of_two(part_best - new_best);
    sum = {sum.x * keep + part.x * take, sum.y * keep + part.y * take,
           sum.z * keep + part.z * take, sum.w * keep + part.w * take};
    best = new_best, mass = mass * keep + part_mass * take;
  }
  // Finding the best of all first spares each partial the wait for the one before.
  template <int COUNT>
  DEVICE void add_partials(const float (&log_masses)[COUNT], const float4 (&means)[COUNT]) {
    float top = NOTHING;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) top = fmaxf(top, log_masses[i]);
    add(top, 0, {});
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const float take = power_of_two(log_masses[i] - best);
      sum = {sum.x + means[i].x * take, sum.y + means[i].y * take, sum.z + means[i].z * take,
             sum.w + means[i].w * take};
      mass += take;
    }
  }
  DEVICE float4 value() const {
    const float share = 1 / mass;
    return {sum.x * share, sum.y * share, sum.z * share, sum.w * share};
  }
  DEVICE uint2 packed() const { return {pack(value().x, value().y), pack(value().z, value().w)}; }
};

// Writes the means over all of a run's partials. A thread takes several cells of four features at
// once, since the time goes to waiting for loads.
template <int THREADS, class Item>
DEVICE void merge(const float* means, const float* log_masses, const Item& item, int kv_head,
                  bf16* attended) {
  constexpr int CELLS = (GROUP * DIM / 4 + THREADS - 1) / THREADS;
  constexpr int AT_ONCE = CELLS == 1 ? 16 : 24 / CELLS;  // as many partials as registers hold
  const auto for_each_cell = [](auto take) {
#pragma unroll
    for (int cell = 0; cell < CELLS; ++cell) {
      const int at = 4 * (cell * THREADS + threadIdx.x);
      if ((cell + 1) * THREADS * 4 <= GROUP * DIM || at < GROUP * DIM) take(cell, at);
    }
  };
  Mean merged[CELLS];
  for (int first = 0; first < item.partials; first += AT_ONCE) {
    float4 parts[CELLS][AT_ONCE];
    float logs[CELLS][AT_ONCE];
    for_each_cell([&](int cell, int at) {
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int row = (item.first_partial + first + i) * HEADS + kv_head * GROUP;
        parts[cell][i] = {}, logs[cell][i] = NOTHING;
        if (first + i >= item.partials) continue;
        const uint4 words = load_fresh((const uint4*)(means + u64(row) * DIM + at));
        parts[cell][i] = (const float4&)words;
        logs[cell][i] = __uint_as_float(load_fresh((const u32*)log_masses + row + at / DIM));
      }
    });
    for_each_cell([&](int cell, int) { merged[cell].add_partials(logs[cell], parts[cell]); });
  }
  for_each_cell([&](int cell, int at) { (uint2&)attended[at] = merged[cell].packed(); });
}

// Counts a part as done, and returns a bit for each share of the merge that falls to its block. The
// last so many `mergers` have one each, and wait for the very last. Only speed depends on that wait,
// so it has a limit: the last block takes over from those that have left before it came.
DEVICE int finish_part(int* counter, int parts, int mergers) {
  // The counter's fields: the parts that are done, the mergers that have left, and their shares.
  constexpr int LEFT = 1 << 12, SHARES = 1 << 16;
  const int ticket = take_ticket(counter), later = parts - 1 - ticket % LEFT;
  if (later >= mergers) return 0;
  if (mergers == 1) return *counter = 0, 1;
  for (int tries = 0; later && tries < 50 && *(volatile int*)counter % LEFT < parts; ++tries)
    __nanosleep(50);
  const int seen = take_ticket(counter, LEFT + (SHARES << later));
  if (seen % SHARES / LEFT == mergers - 1) *counter = 0;
  return later ? (seen % LEFT == parts) << later : 1 | ticket / SHARES;
}
