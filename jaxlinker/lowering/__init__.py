"""All that a lowering may use. Knows no Op class."""
