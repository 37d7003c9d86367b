"""How many draft tokens each step verifies. The drafters themselves are in worker/speculation/."""
