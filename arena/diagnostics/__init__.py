"""Who holds an arena's memory: reports, balance checks, recordings and their pictures."""
