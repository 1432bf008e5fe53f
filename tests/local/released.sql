-- A dump of the state.db that the first release (dfef38b) wrote under Flux. It is never edited.
PRAGMA user_version = 1;
CREATE TABLE absent (node TEXT PRIMARY KEY) STRICT;
CREATE TABLE clock (latest INTEGER NOT NULL, machine INTEGER NOT NULL) STRICT;
INSERT INTO "clock" VALUES(56,56);
CREATE TABLE disabled (rabbit TEXT PRIMARY KEY, reason TEXT NOT NULL) STRICT;
INSERT INTO "disabled" VALUES('rabbit1','fan');
CREATE TABLE uses (
    workflow TEXT NOT NULL,
    directive INTEGER NOT NULL,
    volume TEXT NOT NULL,
    PRIMARY KEY (workflow, directive)
) STRICT;
INSERT INTO "uses" VALUES('fluxjob-137824829440',0,'899916d3db8afc06');
INSERT INTO "uses" VALUES('fluxjob-165859557376',0,'d2572974f0fa9df1');
CREATE TABLE volumes (
    id TEXT PRIMARY KEY,
    namespace TEXT NOT NULL,
    name TEXT,
    workflow TEXT,
    record TEXT NOT NULL,
    UNIQUE (namespace, name)
) STRICT;
INSERT INTO "volumes" VALUES('d2572974f0fa9df1','default','data',NULL,'{"id":"d2572974f0fa9df1","namespace":"default","name":"data","workflow":null,"kind":"xfs","owner":{"uid":0,"gid":0},"state":"active","bytes":1073741824,"counts":{"rabbit0":1,"rabbit1":1}}');
INSERT INTO "volumes" VALUES('899916d3db8afc06','default',NULL,'fluxjob-137824829440','{"id":"899916d3db8afc06","namespace":"default","name":null,"workflow":"fluxjob-137824829440","kind":"xfs","owner":{"uid":0,"gid":0},"state":"creating","bytes":1073741824,"counts":{"rabbit0":1}}');
CREATE TABLE workflows (
    name TEXT PRIMARY KEY,
    scheduler TEXT NOT NULL,
    revision INTEGER NOT NULL,
    pending INTEGER NOT NULL,
    record TEXT
) STRICT;
INSERT INTO "workflows" VALUES('fluxjob-76906758144','flux',21,0,NULL);
INSERT INTO "workflows" VALUES('fluxjob-109739769856','flux',35,0,NULL);
INSERT INTO "workflows" VALUES('fluxjob-137824829440','flux',47,0,'{"name":"fluxjob-137824829440","scheduler":"flux","namespace":"default","job":"f4cz7H3m","owner":{"uid":0,"gid":0},"directives":["#DW jobdw type=xfs capacity=1GiB name=work","#DW copy_out source=$DW_JOB_work/ destination=/home/blocked/"],"global_roots":null,"seats":[{"node":"compute1","rabbit":"rabbit0","index":0}],"state":"DataOut","deleting":false,"forced":false,"outcome":{"failed":{"directive":1,"message":"cannot make the directory /home/blocked: Not a directory (os error 20)"}},"progress":{"bytes":0,"files":0,"percent":null},"starts":1}');
INSERT INTO "workflows" VALUES('fluxjob-165859557376','flux',52,0,'{"name":"fluxjob-165859557376","scheduler":"flux","namespace":"default","job":"f5MhSawy","owner":{"uid":0,"gid":0},"directives":["#DW persistentdw name=data","#DW copy_out source=$DW_PERSISTENT_data/ destination=/home/out/"],"global_roots":null,"seats":[{"node":"compute0","rabbit":"rabbit0","index":0}],"state":"PreRun","deleting":false,"forced":false,"outcome":"ready","progress":null,"starts":1}');
INSERT INTO "workflows" VALUES('fluxjob-176462757888','flux',53,0,'{"name":"fluxjob-176462757888","scheduler":"flux","namespace":"default","job":"f5drQm3u","owner":{"uid":0,"gid":0},"directives":["#DW persistentdw name=data"],"global_roots":null,"seats":[],"state":"Proposal","deleting":false,"forced":false,"outcome":"ready","progress":null,"starts":0}');
INSERT INTO "workflows" VALUES('fluxjob-184029282304','flux',54,0,'{"name":"fluxjob-184029282304","scheduler":"flux","namespace":"default","job":"f5qP3B9R","owner":{"uid":0,"gid":0},"directives":["#DW jobdw type=raw capacity=1GiB name=raw"],"global_roots":null,"seats":[],"state":"Proposal","deleting":false,"forced":false,"outcome":"ready","progress":null,"starts":0}');
INSERT INTO "workflows" VALUES('fluxjob-191780356096','flux',55,0,'{"name":"fluxjob-191780356096","scheduler":"flux","namespace":"default","job":"f63ByTLj","owner":{"uid":0,"gid":0},"directives":["#DW destroy_persistent name=data"],"global_roots":null,"seats":[],"state":"Proposal","deleting":false,"forced":false,"outcome":"ready","progress":null,"starts":0}');
CREATE INDEX workflows_by_revision ON workflows (revision);
CREATE INDEX workflows_pending ON workflows (name) WHERE pending;
CREATE INDEX workflows_gone ON workflows (revision) WHERE record IS NULL;
CREATE INDEX volumes_by_workflow ON volumes (workflow);
CREATE INDEX uses_by_volume ON uses (volume);
