"""Read a stem, neck, merger or dense head as known steps, with each element's place followed through them."""
