-- What a node that could not be reached must still let go of.
CREATE TABLE leftovers (id TEXT PRIMARY KEY, record TEXT NOT NULL) STRICT;

-- What a CSI driver that attaches volumes calls each node, for when that node is dead.
CREATE TABLE node_ids (pool TEXT, node TEXT, id TEXT NOT NULL, PRIMARY KEY (pool, node)) STRICT;
