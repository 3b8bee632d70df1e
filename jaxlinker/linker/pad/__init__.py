"""One program for a range of sizes: trace with symbolic sizes, and run that on padded arrays."""
