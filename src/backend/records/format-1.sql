-- `latest` counts every change. `machine` is its value when a volume or a mark last changed.
CREATE TABLE clock (latest INTEGER NOT NULL, machine INTEGER NOT NULL) STRICT;
INSERT INTO clock VALUES (0, 0);

-- A row with no record tells observers that the workflow is gone.
CREATE TABLE workflows (
    name TEXT PRIMARY KEY,
    scheduler TEXT NOT NULL,
    revision INTEGER NOT NULL,
    pending INTEGER NOT NULL,
    record TEXT
) STRICT;
CREATE INDEX workflows_by_revision ON workflows (revision);
CREATE INDEX workflows_pending ON workflows (name) WHERE pending;
CREATE INDEX workflows_gone ON workflows (revision) WHERE record IS NULL;

CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    namespace TEXT NOT NULL,
    name TEXT,
    workflow TEXT,
    record TEXT NOT NULL,
    UNIQUE (namespace, name)
) STRICT;
CREATE INDEX volumes_by_workflow ON volumes (workflow);

CREATE TABLE uses (
    workflow TEXT NOT NULL,
    directive INTEGER NOT NULL,
    volume TEXT NOT NULL,
    PRIMARY KEY (workflow, directive)
) STRICT;
CREATE INDEX uses_by_volume ON uses (volume);

CREATE TABLE disabled (rabbit TEXT PRIMARY KEY, reason TEXT NOT NULL) STRICT;
CREATE TABLE absent (node TEXT PRIMARY KEY) STRICT;
