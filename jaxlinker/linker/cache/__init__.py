"""What is cached for later calls and later processes."""
