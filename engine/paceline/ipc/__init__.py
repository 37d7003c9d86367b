"""Inter-process communication between the engine core and its clients, which are the front ends."""
