-- A dump of the study that commit 0a8e807 wrote with Optuna 2.10.1, in five trials of the search in
-- test_hydra_groups.py. Three of them diverged: 9e999 is how SQL writes infinity.
BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('v2.6.0.a');
CREATE TABLE studies (
	study_id INTEGER NOT NULL, 
	study_name VARCHAR(512) NOT NULL, 
	PRIMARY KEY (study_id)
);
INSERT INTO "studies" VALUES(1,'s');
CREATE TABLE study_directions (
	study_direction_id INTEGER NOT NULL, 
	direction VARCHAR(8) NOT NULL, 
	study_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	PRIMARY KEY (study_direction_id), 
	UNIQUE (study_id, objective), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "study_directions" VALUES(1,'MINIMIZE',1,0);
CREATE TABLE study_system_attributes (
	study_system_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_system_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE study_user_attributes (
	study_user_attribute_id INTEGER NOT NULL, 
	study_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (study_user_attribute_id), 
	UNIQUE (study_id, "key"), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
CREATE TABLE trial_heartbeats (
	trial_heartbeat_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	heartbeat DATETIME NOT NULL, 
	PRIMARY KEY (trial_heartbeat_id), 
	UNIQUE (trial_id), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_intermediate_values (
	trial_intermediate_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	step INTEGER NOT NULL, 
	intermediate_value FLOAT NOT NULL, 
	PRIMARY KEY (trial_intermediate_value_id), 
	UNIQUE (trial_id, step), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_params (
	param_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	param_name VARCHAR(512), 
	param_value FLOAT, 
	distribution_json TEXT, 
	PRIMARY KEY (param_id), 
	UNIQUE (trial_id, param_name), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_params" VALUES(1,1,'optimizer.lr',4.74915267758232235908e+08,'{"name": "LogUniformDistribution", "attributes": {"low": 0.001, "high": 1e+25}}');
INSERT INTO "trial_params" VALUES(2,1,'seed',3.0,'{"name": "IntUniformDistribution", "attributes": {"low": 0, "high": 4, "step": 1}}');
INSERT INTO "trial_params" VALUES(3,1,'model.dropout',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0, 0.1]}}');
INSERT INTO "trial_params" VALUES(4,2,'optimizer.lr',1.2857748981189452309e+01,'{"name": "LogUniformDistribution", "attributes": {"low": 0.001, "high": 1e+25}}');
INSERT INTO "trial_params" VALUES(5,2,'seed',0.0,'{"name": "IntUniformDistribution", "attributes": {"low": 0, "high": 4, "step": 1}}');
INSERT INTO "trial_params" VALUES(6,2,'model.dropout',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0, 0.1]}}');
INSERT INTO "trial_params" VALUES(7,3,'optimizer.lr',1.28673548666271671649e+08,'{"name": "LogUniformDistribution", "attributes": {"low": 0.001, "high": 1e+25}}');
INSERT INTO "trial_params" VALUES(8,3,'seed',2.0,'{"name": "IntUniformDistribution", "attributes": {"low": 0, "high": 4, "step": 1}}');
INSERT INTO "trial_params" VALUES(9,3,'model.dropout',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0, 0.1]}}');
INSERT INTO "trial_params" VALUES(10,4,'optimizer.lr',5.30472643811698731054e+02,'{"name": "LogUniformDistribution", "attributes": {"low": 0.001, "high": 1e+25}}');
INSERT INTO "trial_params" VALUES(11,4,'seed',4.0,'{"name": "IntUniformDistribution", "attributes": {"low": 0, "high": 4, "step": 1}}');
INSERT INTO "trial_params" VALUES(12,4,'model.dropout',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0, 0.1]}}');
INSERT INTO "trial_params" VALUES(13,5,'optimizer.lr',4.83653646277925729733e+08,'{"name": "LogUniformDistribution", "attributes": {"low": 0.001, "high": 1e+25}}');
INSERT INTO "trial_params" VALUES(14,5,'seed',2.0,'{"name": "IntUniformDistribution", "attributes": {"low": 0, "high": 4, "step": 1}}');
INSERT INTO "trial_params" VALUES(15,5,'model.dropout',1.0,'{"name": "CategoricalDistribution", "attributes": {"choices": [0, 0.1]}}');
CREATE TABLE trial_system_attributes (
	trial_system_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_system_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_user_attributes (
	trial_user_attribute_id INTEGER NOT NULL, 
	trial_id INTEGER, 
	"key" VARCHAR(512), 
	value_json TEXT, 
	PRIMARY KEY (trial_user_attribute_id), 
	UNIQUE (trial_id, "key"), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
CREATE TABLE trial_values (
	trial_value_id INTEGER NOT NULL, 
	trial_id INTEGER NOT NULL, 
	objective INTEGER NOT NULL, 
	value FLOAT NOT NULL, 
	PRIMARY KEY (trial_value_id), 
	UNIQUE (trial_id, objective), 
	FOREIGN KEY(trial_id) REFERENCES trials (trial_id)
);
INSERT INTO "trial_values" VALUES(1,1,0,9e999);
INSERT INTO "trial_values" VALUES(2,2,0,4.36612386288850196081e+00);
INSERT INTO "trial_values" VALUES(3,3,0,9e999);
INSERT INTO "trial_values" VALUES(4,4,0,2.1946792204483696765e+02);
INSERT INTO "trial_values" VALUES(5,5,0,9e999);
CREATE TABLE trials (
	trial_id INTEGER NOT NULL, 
	number INTEGER, 
	study_id INTEGER, 
	state VARCHAR(8) NOT NULL, 
	datetime_start DATETIME, 
	datetime_complete DATETIME, 
	PRIMARY KEY (trial_id), 
	FOREIGN KEY(study_id) REFERENCES studies (study_id)
);
INSERT INTO "trials" VALUES(1,0,1,'COMPLETE','2026-12-26 09:30:19.795153','2026-12-26 09:30:45.915403');
INSERT INTO "trials" VALUES(2,1,1,'COMPLETE','2026-12-26 09:30:19.839726','2026-12-26 09:30:45.963202');
INSERT INTO "trials" VALUES(3,2,1,'COMPLETE','2026-12-26 09:30:46.002395','2026-12-26 09:30:49.601648');
INSERT INTO "trials" VALUES(4,3,1,'COMPLETE','2026-12-26 09:30:46.047930','2026-12-26 09:30:49.623136');
INSERT INTO "trials" VALUES(5,4,1,'COMPLETE','2026-12-26 09:30:49.640070','2026-12-26 09:30:50.647525');
CREATE TABLE version_info (
	version_info_id INTEGER NOT NULL, 
	schema_version INTEGER, 
	library_version VARCHAR(256), 
	PRIMARY KEY (version_info_id), 
	CHECK (version_info_id=1)
);
INSERT INTO "version_info" VALUES(1,12,'2.10.1');
CREATE UNIQUE INDEX ix_studies_study_name ON studies (study_name);
COMMIT;
