// The activations that a GEMM's epilogue applies.

enum { NO_ACTIVATION, SILU, GELU_TANH, CLAMPED_SILU, RELU2 };

// As activation.py's `_gate`.
DEVICE float apply_gate(float gate, float up) {
    float logit = gate;
    if (ACTIVATION == GELU_TANH) logit = 1.5957691216f * gate * (1 + 0.044715f * gate * gate);
    if (ACTIVATION == CLAMPED_SILU) gate = fminf(gate, 7), up = fminf(fmaxf(up, -7), 7) + 1, logit = 1.702f * gate;
    return __fdividef(gate, 1 + __expf(-logit)) * up;
}
