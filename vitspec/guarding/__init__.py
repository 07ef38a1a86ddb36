"""Keep the user's code from harming their files, by watching what it does. This stops accidents, and is no sandbox."""
