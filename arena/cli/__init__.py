"""`python -m arena`: runs an unchanged program, with its threads and workers, on arenas."""
