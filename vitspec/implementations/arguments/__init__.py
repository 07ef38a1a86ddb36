"""Work out what a constructor's arguments mean, and spell a drawn size in them."""
