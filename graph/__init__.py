"""A graph executor whose nodes save for backward through pins on an arena."""
