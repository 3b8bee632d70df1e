"""What a call computes, what is fixed at compile time, and what that costs."""
