PRAGMA application_id = 1128549953;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE files (folder TEXT, name TEXT, stamp TEXT NOT NULL, problem TEXT, PRIMARY KEY (folder, name)) WITHOUT ROWID;
INSERT INTO "files" VALUES('/var/lib/condor_qacct/exports/pool-ep-385d6023','000000000001-000000000001.jsonl.gz','488 1798186688533253332',NULL);
INSERT INTO "files" VALUES('/var/lib/condor_qacct/exports/pool-ep-385d6023','000000000002-000000000002.jsonl.gz','452 1798186689542232718',NULL);
CREATE TABLE identity(id,last_number);
INSERT INTO "identity" VALUES('c6592d74',2);
CREATE TABLE node_records (run INTEGER NOT NULL, run_id TEXT NOT NULL, slot TEXT, series BLOB);
INSERT INTO "node_records" VALUES(1,'af11873e23','slot1_1@pool',X'789C55C9D10D00210803D085306905056631EEBF86F27189F7D3B4AF6B41D285002B7AC5968B90014C44B54F8C1ECFFC5F690A7B44D3955D1A238CF3F23ED37716BD');
INSERT INTO "node_records" VALUES(2,'44f23ebb02','slot1_2@pool',X'789C8B8E36D03133B1D4313234D33136338BD501F241D0D0DCC000CE31323030B23047481A60B04C0C0D8D8C2D4C80FC5800E32411D0');
CREATE TABLE runs (
    id INTEGER PRIMARY KEY, CompletionDate INTEGER NOT NULL, JobCurrentStartDate INTEGER NOT NULL,
    Owner TEXT NOT NULL, AcctGroup TEXT, Machine TEXT, DockerNetSource TEXT NOT NULL, DockerNetState TEXT,
    RemoteUserCpu REAL, RemoteSysCpu REAL, AdoptedCpuSeconds REAL, NetworkIn INTEGER, NetworkOut INTEGER,
    BlkioReadBytes INTEGER, BlkioWriteBytes INTEGER, MemoryPeakBytes INTEGER,
    StagedInBytes INTEGER, StagedOutBytes INTEGER,
    ClusterId INTEGER NOT NULL, ProcId INTEGER NOT NULL, DockerNetRun INTEGER NOT NULL, GlobalJobId TEXT NOT NULL,
    JobBatchName TEXT, JobUniverse INTEGER, RemoteHost TEXT, CpusProvisioned INTEGER, MemoryProvisioned INTEGER,
    QDate INTEGER, ExitCode INTEGER, ExitSignal INTEGER, VacateReason TEXT, ResidentSetSize INTEGER,
    NetworkPacketsIn INTEGER, NetworkPacketsOut INTEGER, BlkioReads INTEGER, BlkioWrites INTEGER,
    MemoryPeakAnonBytes INTEGER, NetworkMode TEXT, NetworkAddress TEXT, DockerNetGaps TEXT,
    details TEXT, number INTEGER
);
INSERT INTO "runs" VALUES(1,1798186688,1798186685,'alice','physics','pool','ad+node','final',0.0,0.0,NULL,5006080,4178,0,4194304,2146304,225,0,1,0,1,'pool#1.0#1798186684','fit',5,'slot1_1@pool',1,512,1798186684,0,NULL,NULL,3416,92,63,0,8,397312,'nat','198.18.0.1','','{"NetworkPeakInRate":5000338,"NetworkPeakOutRate":4173}',1);
INSERT INTO "runs" VALUES(2,1798186689,1798186687,'bob',NULL,'pool','ad+node','final',0.0,0.0,NULL,1700,2002876,0,0,5406720,152,0,2,0,1,'pool#2.0#1798186684','job.sh',5,'slot1_2@pool',1,512,1798186684,3,NULL,NULL,NULL,26,44,0,0,4112384,'nat','198.18.0.2','','{"NetworkPeakInRate":1700,"NetworkPeakOutRate":2002876}',2);
CREATE INDEX runs_by_job ON runs (ClusterId, ProcId);
CREATE INDEX runs_by_name ON runs (JobBatchName);
CREATE INDEX runs_by_end ON runs (CompletionDate);
CREATE INDEX runs_by_number ON runs (number) WHERE number IS NOT NULL;
CREATE INDEX node_records_by_run ON node_records (run);
COMMIT;
