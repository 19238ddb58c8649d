// A run, and a layer's state, as the CUDA kernels of Gated DeltaNet see them.
#pragma once
#include "ptx.cuh"

constexpr int DIM = 128, WIDTH = 4, QUADS = DIM / 4, GROUP = VALUE_HEADS / KEY_HEADS;
// In a token's line, Q, K and V are the convolution's channels. Z follows, and then the gates.
constexpr int CHANNELS = (2 * KEY_HEADS + VALUE_HEADS) * DIM;
constexpr int GATES_AT = CHANNELS + VALUE_HEADS * DIM, WHOLE_LINE = GATES_AT + 2 * VALUE_HEADS;

struct alignas(16) Run {  // or a leg, or a chunk
  int first, count, slot, start;
};
static_assert(sizeof(Run) == RUN_FIELDS * sizeof(int), "work.py lays out another record");

using Matrix = float4[DIM][QUADS];

// A head's latest tokens, which its matrix lacks. Each makes it decay * matrix + update key^T.
struct Log {
  struct Entry {
    float4 key[QUADS], update[QUADS];  // update[i] is for rows i, 32 + i, 64 + i and 96 + i
  };
  u32 count;
  float decays[LOG_TOKENS];
  alignas(128) Entry entries[LOG_TOKENS];

  // Of a log up to so many entries.
  static DEVICE int bytes(int count) { return sizeof(Log) - (LOG_TOKENS - count) * sizeof(Entry); }
};

struct Slot {
  Matrix matrices[VALUE_HEADS];
  bf16 inputs[WIDTH][CHANNELS];
  Log logs[VALUE_HEADS];

  DEVICE bf16* history(int position) { return inputs[position & (WIDTH - 1)]; }
};
static_assert(sizeof(Slot) == SLOT_BYTES, "specs.py sizes another slot");

// Whether a run stores its input at `position`. Those before the first are zeros.
DEVICE bool is_new(int position, int start) { return position >= start || position < 0; }
