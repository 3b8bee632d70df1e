"""From ATen operators to native Ops."""
