"""What `python -m arena` does to cover an unchanged program, its threads and its workers."""
