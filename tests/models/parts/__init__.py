"""The layers of `variants.Variant`. Each takes `o`, the namespace of all that model's options."""
