"""A node list becomes a replay: trace, passes, plan."""
