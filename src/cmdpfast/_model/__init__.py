"""The model, its signals, and the constructors that validate them."""
