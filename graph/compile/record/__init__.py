"""Records a graph's forward and backward as a trace."""
