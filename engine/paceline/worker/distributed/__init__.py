"""One model on several workers, each a process with one device."""
