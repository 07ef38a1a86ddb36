"""One small, correct model, called `Net`, for each family of ViTs. `edits` respells them and breaks them."""
