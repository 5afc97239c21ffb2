"""One module per kind of action, each a `Handler`: check, save, do, edited, undo."""
