"""Speculative decoding: a drafter proposes tokens before the forward pass, and the sampler verifies them."""
