-- What a node that could not be reached must still let go of.
CREATE TABLE leftovers (id TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;
