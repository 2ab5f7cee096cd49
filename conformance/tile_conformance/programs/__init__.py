"""Random valid tile programs, whose results are whole numbers that no order of summation changes."""
