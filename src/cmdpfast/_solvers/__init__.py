"""Column generation, the occupancy LP and their oracles. Every result is certified afterwards."""
