"""The server's processes: front ends, and one engine process for each replica."""
