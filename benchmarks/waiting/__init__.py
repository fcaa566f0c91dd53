"""What waiting at a ceiling costs in time, and how fairly the money is shared."""
