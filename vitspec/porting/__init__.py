"""Compare two implementations, and move weights between them."""
