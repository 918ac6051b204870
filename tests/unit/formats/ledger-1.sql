PRAGMA application_id = 1128549964;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE open_runs (
    run_id TEXT NOT NULL UNIQUE, global_id TEXT NOT NULL, cluster INTEGER NOT NULL, proc INTEGER NOT NULL,
    run_number INTEGER NOT NULL, owner TEXT NOT NULL, uid INTEGER NOT NULL, accounting_group TEXT NOT NULL,
    name TEXT NOT NULL, universe INTEGER NOT NULL, slot TEXT NOT NULL, cpus INTEGER NOT NULL,
    started REAL NOT NULL, ended REAL NOT NULL, mode TEXT, address TEXT,
    network_in INTEGER, network_out INTEGER, packets_in INTEGER, packets_out INTEGER,
    read_bytes INTEGER, write_bytes INTEGER, reads INTEGER, writes INTEGER,
    memory_peak INTEGER, memory_peak_anon INTEGER, gaps TEXT NOT NULL, details TEXT NOT NULL
);
CREATE TABLE runs (id INTEGER PRIMARY KEY AUTOINCREMENT, 
    run_id TEXT NOT NULL UNIQUE, global_id TEXT NOT NULL, cluster INTEGER NOT NULL, proc INTEGER NOT NULL,
    run_number INTEGER NOT NULL, owner TEXT NOT NULL, uid INTEGER NOT NULL, accounting_group TEXT NOT NULL,
    name TEXT NOT NULL, universe INTEGER NOT NULL, slot TEXT NOT NULL, cpus INTEGER NOT NULL,
    started REAL NOT NULL, ended REAL NOT NULL, mode TEXT, address TEXT,
    network_in INTEGER, network_out INTEGER, packets_in INTEGER, packets_out INTEGER,
    read_bytes INTEGER, write_bytes INTEGER, reads INTEGER, writes INTEGER,
    memory_peak INTEGER, memory_peak_anon INTEGER, gaps TEXT NOT NULL, details TEXT NOT NULL
);
INSERT INTO "runs" VALUES(1,'b2507c2ea5','pool#1.0#1798177752',1,0,1,'alice',1000,'','job.sh',5,'slot1_1@pool',1,1798177758.1717467,1798177771.8348653,'nat','198.18.0.1',2004042,2812,61,42,49152,0,2,0,5636096,389120,'','{}');
INSERT INTO "runs" VALUES(2,'858e77db37','pool#2.0#1798177794',2,0,1,'alice',1000,'','job.sh',5,'slot1_1@pool',1,1798177798.2633076,1798177816.7539284,'nat','198.18.0.2',0,84,0,2,0,0,0,0,7065600,6225920,'','{}');
INSERT INTO "runs" VALUES(3,'a3b95181d7','pool#4.0#1798177824',4,0,1,'alice',1000,'','job.sh',5,'slot1_2@pool',1,1798177828.8976288,1798177864.7441175,'nat','198.18.0.3',10014244,7258,206,109,0,5242880,0,10,5648384,3751936,'','{}');
CREATE INDEX runs_by_job ON runs (cluster, proc);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('runs',13);
COMMIT;
