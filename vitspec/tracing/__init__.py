"""Record one forward pass, operator by operator."""
