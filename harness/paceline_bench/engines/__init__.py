"""The kinds of server, and how the harness starts, queries, monitors and stops one."""
