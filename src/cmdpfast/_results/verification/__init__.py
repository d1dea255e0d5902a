"""The checks of `verify`. Imports no solver."""
