"""From one result to the terminal, JSON, GitHub and HTML."""
