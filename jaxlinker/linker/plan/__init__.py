"""From a graph to stages. Traces and compiles nothing."""
