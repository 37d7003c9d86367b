"""What a worker does for reinforcement learning (RL): sleep, and take new weights."""
