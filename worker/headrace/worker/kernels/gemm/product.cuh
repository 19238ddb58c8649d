// What the matrix kernels share. Its defines come from Product in model/specs.py.
#pragma once

enum Epilogue { STORE, GLU, ADD, LOGITS };
constexpr bool NORM = EPILOGUE != ADD;
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE float scale_of(float squares) { return rsqrtf(squares * (1.f / INPUTS) + float(NORM_EPS)); }
DEVICE float glu(float gate, float up) {
  if (constexpr float LIMIT = GLU_LIMIT; LIMIT != 0)  // not fminf, which would swallow a NaN
    gate = gate > LIMIT ? LIMIT : gate, up = fabsf(up) > LIMIT ? copysignf(LIMIT, up) : up;
  float slope = GLU_SLOPE;
  if (GLU_CUBIC != 0) slope += float(GLU_CUBIC) * gate * gate;
  if (GLU_UP_OFFSET != 0) up += float(GLU_UP_OFFSET);
  return __fdividef(gate, 1 + __expf(-gate * slope)) * up;
}
DEVICE float capped(float logit) {
  if constexpr (CAP != 0) return float(CAP) * tanhf(logit * float(1 / CAP));
  return logit;
}
