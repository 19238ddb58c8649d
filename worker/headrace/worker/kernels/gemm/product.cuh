// What matvec.cu and matmul.cu share. Its defines come from Product in model/specs.py.
#pragma once

enum Epilogue { STORE, GLU, ADD, LOGITS };
constexpr bool NORM = EPILOGUE != ADD;
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

DEVICE float scale_of(float squares) { return rsqrtf(squares * (1.f / INPUTS) + float(NORM_EPS)); }
DEVICE float glu(float gate, float up) { return __fdividef(gate, 1 + __expf(-gate)) * up; }
