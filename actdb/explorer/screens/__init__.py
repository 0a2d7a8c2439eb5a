"""Each screen is a function of an address. It reads records alone, and leaves all queries to its panels."""
