"""Second-order methods for problems with many constraints."""
