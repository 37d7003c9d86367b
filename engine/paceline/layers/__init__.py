"""The layers that models are built from: attention, linear, MLP, MoE, embedding, norm and RoPE."""
