// A position in a ring of stages, each with barriers that say when it is filled and when emptied.
#pragma once

template <int STAGES>
struct Cursor {
  int stage = 0, parity = 0;
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};
