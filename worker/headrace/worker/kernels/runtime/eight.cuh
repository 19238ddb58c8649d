// Eight adjacent features, one load of 16 bytes, in float32. Include it after ptx.cuh.
#pragma once

struct Eight {
  float values[8] = {};
  Eight() = default;
  DEVICE explicit Eight(uint4 a)
      : values{low(a.x), high(a.x), low(a.y), high(a.y),
               low(a.z), high(a.z), low(a.w), high(a.w)} {}

  template <class Of>
  DEVICE static Eight each(Of of) {
    Eight made;
#pragma unroll
    for (int i = 0; i < 8; ++i) made.values[i] = of(i);
    return made;
  }
  DEVICE Eight operator+(Eight b) const {
    return each([&](int i) { return values[i] + b.values[i]; });
  }
  DEVICE Eight operator*(Eight b) const {
    return each([&](int i) { return values[i] * b.values[i]; });
  }
  DEVICE Eight operator*(float factor) const {
    return each([&](int i) { return values[i] * factor; });
  }
  DEVICE float sum() const {
    float total = 0;
    for (const float value : values) total += value;
    return total;
  }
  DEVICE float squares() const { return (*this * *this).sum(); }
  DEVICE uint4 packed() const {
    const float* v = values;
    return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])};
  }
};

// The same in BF16.
DEVICE uint4 multiply(uint4 a, uint4 b) {
  return {multiply(a.x, b.x), multiply(a.y, b.y), multiply(a.z, b.z), multiply(a.w, b.w)};
}

DEVICE float warp_total(float value) {
#pragma unroll
  for (int mask = 16; mask; mask /= 2) value += from_lane_xor(value, mask);
  return value;
}
