-- A database as the first release wrote it. This file never changes.
PRAGMA user_version = 1;
CREATE TABLE clock (latest INTEGER NOT NULL, machine INTEGER NOT NULL) STRICT;
CREATE TABLE workflows (
    name TEXT PRIMARY KEY, scheduler TEXT NOT NULL, revision INTEGER NOT NULL, pending INTEGER NOT NULL, record TEXT
) STRICT;
CREATE INDEX workflows_by_revision ON workflows (revision);
CREATE INDEX workflows_pending ON workflows (name) WHERE pending;
CREATE INDEX workflows_gone ON workflows (revision) WHERE record IS NULL;
CREATE TABLE volumes (
    id TEXT PRIMARY KEY, namespace TEXT NOT NULL, name TEXT, workflow TEXT, record TEXT NOT NULL, UNIQUE (namespace, name)
) STRICT;
CREATE INDEX volumes_by_workflow ON volumes (workflow);
CREATE TABLE uses (
    workflow TEXT NOT NULL, directive INTEGER NOT NULL, volume TEXT NOT NULL, PRIMARY KEY (workflow, directive)
) STRICT;
CREATE INDEX uses_by_volume ON uses (volume);
CREATE TABLE disabled (rabbit TEXT PRIMARY KEY, reason TEXT NOT NULL) STRICT;
CREATE TABLE absent (node TEXT PRIMARY KEY) STRICT;

INSERT INTO clock VALUES (30, 18);
INSERT INTO workflows VALUES ('fluxjob-6', 'flux', 14, 0, NULL);
INSERT INTO workflows VALUES ('fluxjob-7', 'flux', 30, 0, '{
    "name": "fluxjob-7", "scheduler": "flux", "namespace": "default", "job": "f8", "owner": {"uid": 1000, "gid": 1000},
    "directives": ["#DW persistentdw name=db", "#DW copy_out source=$DW_PERSISTENT_db destination=/out"],
    "global_roots": ["/out"], "seats": [{"node": "n1", "rabbit": "rabbit0", "index": 0}],
    "state": "DataOut", "deleting": false, "forced": false,
    "outcome": {"failed": {"directive": 1, "message": "the disk is full"}},
    "progress": {"bytes": 4096, "files": 3, "percent": null}, "starts": 1}');
INSERT INTO volumes VALUES ('0123456789abcdef', 'default', 'db', NULL, '{
    "id": "0123456789abcdef", "namespace": "default", "name": "db", "workflow": null, "kind": "gfs2",
    "owner": {"uid": 1000, "gid": 1000}, "state": "active", "bytes": 1073741824, "counts": {"rabbit0": 2}}');
INSERT INTO uses VALUES ('fluxjob-7', 0, '0123456789abcdef');
INSERT INTO disabled VALUES ('rabbit1', 'fan');
INSERT INTO absent VALUES ('n3');
