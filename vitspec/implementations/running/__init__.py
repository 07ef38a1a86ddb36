"""Build and call the user's model within the limits."""
