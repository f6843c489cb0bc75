"""The lifetime checker behind `Builder(check=True)`. With it off, none of this code runs."""
