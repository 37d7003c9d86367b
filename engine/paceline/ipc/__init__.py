"""The link between the front ends and the engine process."""
