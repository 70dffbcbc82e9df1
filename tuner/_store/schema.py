"""The schema, as migrations. One that has been released is never edited: add another."""

from sqlite_utils import Database, Migrations

APPLICATION_ID = int.from_bytes(b"GEMM")
MIGRATIONS = Migrations("gemm-tuner")


@MIGRATIONS(name="001_initial")
def _initial(db: Database) -> None:
    db.executescript("""
CREATE TABLE gpus (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    arch TEXT NOT NULL,
    sm_count INTEGER NOT NULL,
    properties TEXT NOT NULL, -- JSON: limits, clock and memory
    UNIQUE (name, arch, sm_count)
);
CREATE TABLE problems (
    id INTEGER PRIMARY KEY,
    m INTEGER NOT NULL,
    n INTEGER NOT NULL,
    k INTEGER NOT NULL,
    dtype TEXT NOT NULL,
    layout TEXT NOT NULL,
    out_dtype TEXT NOT NULL,
    acc_dtype TEXT NOT NULL,
    epilogue TEXT NOT NULL,
    batch INTEGER NOT NULL,
    UNIQUE (m, n, k, dtype, layout, out_dtype, acc_dtype, epilogue, batch)
);
CREATE TABLE runs (
    id INTEGER PRIMARY KEY,
    gpu_id INTEGER NOT NULL REFERENCES gpus (id),
    problem_id INTEGER NOT NULL REFERENCES problems (id),
    scope TEXT NOT NULL, -- JSON: what was restricted or replaced; {} for a plain search
    search_id INTEGER REFERENCES runs (id), -- set if this run only timed that search's winner again
    seed INTEGER NOT NULL,
    started_at TEXT NOT NULL,
    finished_at TEXT, -- null if the run was interrupted, or found no correct kernel
    search_s REAL NOT NULL DEFAULT 0,
    driver_version TEXT NOT NULL,
    nvrtc_version TEXT NOT NULL,
    cublaslt_version TEXT,
    tuner_version TEXT NOT NULL,
    protocol TEXT NOT NULL, -- JSON
    operand_sets INTEGER NOT NULL,
    pruned TEXT NOT NULL -- JSON: configs pruned before compiling, by reason
);
CREATE INDEX runs_by_key ON runs (problem_id, gpu_id);
CREATE TABLE trials (
    id INTEGER PRIMARY KEY,
    run_id INTEGER NOT NULL REFERENCES runs (id),
    family TEXT NOT NULL,
    config TEXT NOT NULL, -- JSON
    template_hash TEXT NOT NULL,
    status TEXT NOT NULL,
    detail TEXT NOT NULL,
    registers INTEGER,
    shared_bytes INTEGER,
    spill_bytes INTEGER,
    time_us REAL, -- from a short window: it ranks candidates, and flatters those bound by power
    error REAL
);
CREATE INDEX trials_by_run ON trials (run_id);
CREATE TABLE kernels (
    id INTEGER PRIMARY KEY,
    digest TEXT NOT NULL UNIQUE,
    family TEXT NOT NULL,
    config TEXT NOT NULL, -- JSON
    template_hash TEXT NOT NULL,
    nvrtc_version TEXT NOT NULL,
    registers INTEGER NOT NULL,
    shared_bytes INTEGER NOT NULL,
    spill_bytes INTEGER NOT NULL,
    -- The rest is kept only for a kernel that has won.
    source_zlib BLOB,
    options TEXT, -- JSON
    cubin_zlib BLOB,
    plan TEXT -- JSON
);
CREATE TABLE finalists (
    id INTEGER PRIMARY KEY,
    run_id INTEGER NOT NULL REFERENCES runs (id),
    kernel_id INTEGER NOT NULL REFERENCES kernels (id),
    in_scope INTEGER NOT NULL, -- 0 for the standing winner, defending its place against a restricted search
    disqualified INTEGER NOT NULL DEFAULT 0, -- 1 once the kernel has failed on this problem
    error REAL NOT NULL,
    time_us REAL NOT NULL,
    spread REAL NOT NULL,
    sm_clock_mhz INTEGER,
    throttle_reasons TEXT NOT NULL -- JSON
);
CREATE INDEX finalists_by_run ON finalists (run_id);
CREATE TABLE baselines (
    run_id INTEGER PRIMARY KEY REFERENCES runs (id),
    heuristic_rank INTEGER NOT NULL,
    algorithm BLOB NOT NULL, -- a cublasLtMatmulAlgo_t, good for the run's cublaslt_version
    workspace_bytes INTEGER NOT NULL,
    time_us REAL NOT NULL,
    spread REAL NOT NULL,
    sm_clock_mhz INTEGER,
    throttle_reasons TEXT NOT NULL -- JSON
);
CREATE TABLE winners (
    gpu_id INTEGER NOT NULL REFERENCES gpus (id),
    problem_id INTEGER NOT NULL REFERENCES problems (id),
    finalist_id INTEGER NOT NULL REFERENCES finalists (id),
    PRIMARY KEY (gpu_id, problem_id)
);
""")


@MIGRATIONS(name="002_retunes")
def _retunes(db: Database) -> None:
    db.execute("""
CREATE TABLE retunes (
    workload TEXT PRIMARY KEY, -- a digest of the GPU, scope and problems; the row lasts until all are tuned again
    last_run_id INTEGER NOT NULL -- searches up to this run are those to be replaced
)""")


@MIGRATIONS(name="003_precisions")
def _precisions(db: Database) -> None:
    """SQLite cannot widen a UNIQUE constraint, so `problems` is made again."""
    db.executescript("""
PRAGMA defer_foreign_keys = ON;
CREATE TEMP TABLE unscaled AS SELECT * FROM problems;
DROP TABLE problems;
CREATE TABLE problems (
    id INTEGER PRIMARY KEY,
    m INTEGER NOT NULL,
    n INTEGER NOT NULL,
    k INTEGER NOT NULL,
    dtype TEXT NOT NULL,
    layout TEXT NOT NULL,
    out_dtype TEXT NOT NULL,
    acc_dtype TEXT NOT NULL,
    epilogue TEXT NOT NULL,
    batch INTEGER NOT NULL,
    scaling TEXT NOT NULL,
    UNIQUE (m, n, k, dtype, layout, out_dtype, acc_dtype, epilogue, batch, scaling)
);
INSERT INTO problems SELECT *, 'none' FROM unscaled;
DROP TABLE unscaled;
ALTER TABLE baselines ADD COLUMN separate_pass INTEGER NOT NULL DEFAULT 0 /* 1 if an elementwise kernel followed */;
ALTER TABLE baselines ADD COLUMN conversion_us REAL /* of a kernel that only converts to the fp8 output */;
""")


@MIGRATIONS(name="004_provenance_and_views")
def _provenance_and_views(db: Database) -> None:
    """An older run's `uid` comes from its contents, so that copies of one database agree on it."""
    db.executescript("""
ALTER TABLE runs ADD COLUMN uid TEXT /* names the run in any database */;
ALTER TABLE runs ADD COLUMN origin TEXT /* the database that it was first merged from; null if it was made here */;
UPDATE runs SET uid = printf('%s/%d/%d/%!.15g/%!.15g', started_at, id, problem_id, search_s,
    (SELECT total(time_us) FROM finalists WHERE run_id = runs.id));
CREATE UNIQUE INDEX runs_by_uid ON runs (uid);
CREATE VIEW run_log AS -- one row for each search, or fresh timing of a search's winner
SELECT runs.id AS run_id, name AS gpu, m || 'x' || n || 'x' || k AS shape, dtype, layout, out_dtype, acc_dtype,
    scaling, epilogue, batch, CASE WHEN search_id THEN 'timing' ELSE 'search' END AS kind, scope,
    json_extract(protocol, '$.l2') AS l2, started_at, finished_at, driver_version, nvrtc_version, cublaslt_version,
    origin, m, n, k
FROM runs JOIN gpus ON gpus.id = gpu_id JOIN problems ON problems.id = problem_id;
CREATE VIEW results AS -- one row for each winner, beside cuBLASLt in the same race
SELECT gpu, shape, dtype, layout, out_dtype, acc_dtype, scaling, epilogue, batch, family,
    round(finalists.time_us, 2) AS time_us, round(baselines.time_us, 2) AS cublaslt_us,
    round(baselines.time_us / finalists.time_us, 3) AS speedup,
    round(2e-6 * batch * m * n * k / finalists.time_us, 1) AS tflops, registers, shared_bytes, config, l2,
    finished_at AS measured_at, driver_version, origin, run_id, m, n, k
FROM winners JOIN finalists ON finalists.id = finalist_id JOIN kernels ON kernels.id = kernel_id
JOIN run_log USING (run_id) LEFT JOIN baselines USING (run_id);
CREATE VIEW trial_log AS -- one row for each compiled candidate
SELECT gpu, shape, dtype, layout, out_dtype, acc_dtype, scaling, epilogue, batch, family, status, detail,
    round(time_us, 2) AS screening_us, registers, shared_bytes, spill_bytes, config, run_id, trials.id AS trial_id
FROM trials JOIN run_log USING (run_id);
""")


@MIGRATIONS(name="005_evidence")
def _evidence(db: Database) -> None:
    """The kernels stored so far get the summations that their families then had."""
    db.executescript("""
CREATE TABLE profiles ( -- from Nsight Compute; shares run from 0 to 1, and a counter that the card lacks is null
    gpu_id INTEGER NOT NULL REFERENCES gpus (id),
    problem_id INTEGER NOT NULL REFERENCES problems (id),
    kernel_id INTEGER NOT NULL REFERENCES kernels (id),
    measured_at TEXT NOT NULL,
    ncu_version TEXT NOT NULL,
    driver_version TEXT NOT NULL,
    time_us REAL,
    tensor_pipe REAL,
    occupancy REAL,
    dram_share REAL,
    dram_gbps REAL,
    l2_share REAL,
    l2_gbps REAL,
    bank_conflicts REAL,
    shared_wavefronts REAL,
    PRIMARY KEY (gpu_id, problem_id, kernel_id)
);
CREATE TABLE numerics (
    gpu_id INTEGER NOT NULL REFERENCES gpus (id),
    instruction TEXT NOT NULL,
    measured_at TEXT NOT NULL,
    driver_version TEXT NOT NULL,
    accumulator_bits INTEGER NOT NULL,
    aligned_bits INTEGER,
    rounding TEXT NOT NULL,
    products_at_once INTEGER,
    subnormal_inputs INTEGER,
    subnormal_sums INTEGER,
    PRIMARY KEY (gpu_id, instruction)
);
ALTER TABLE kernels ADD COLUMN instruction TEXT;
ALTER TABLE kernels ADD COLUMN accumulation TEXT;
ALTER TABLE kernels ADD COLUMN k_split TEXT /* none, shares, turns or schedule */;
ALTER TABLE kernels ADD COLUMN k_parts INTEGER;
ALTER TABLE kernels ADD COLUMN k_slice INTEGER;
CREATE TEMP TABLE summed (id INTEGER PRIMARY KEY, opcode, dtype, acc_dtype, bk, split, parts);
INSERT OR IGNORE INTO summed
SELECT kernels.id, CASE WHEN family IN ('wgmma', 'skinny') THEN 'wgmma' WHEN family = 'simt' THEN 'fma'
        ELSE 'mma.sync' END,
    iif(family = 'simt', 'fp32', dtype), acc_dtype, json_extract(config, '$.bk'),
    CASE WHEN family = 'gemv' THEN 'turns' WHEN json_extract(config, '$.split') > 1 THEN 'shares'
        WHEN json_extract(config, '$.split_k') != 'none' THEN 'schedule' ELSE 'none' END,
    coalesce(json_extract(config, '$.warps'), json_extract(config, '$.split'), 1)
FROM kernels JOIN finalists ON kernel_id = kernels.id JOIN runs ON runs.id = run_id
JOIN problems ON problems.id = problem_id;
UPDATE kernels SET (instruction, accumulation, k_split, k_parts, k_slice) = (
    SELECT opcode || ' ' || dtype,
        CASE WHEN dtype = 'int8' THEN 'exact' WHEN dtype NOT IN ('e4m3', 'e5m2') OR acc_dtype = 'fast' THEN 'chained'
            WHEN opcode = 'mma.sync' THEN 'promoted every 32' WHEN bk % 128 = 0 THEN 'promoted every 128'
            WHEN bk < 128 THEN 'promoted every ' || bk ELSE 'promoted every 128 within ' || bk END,
        split, parts, iif(split = 'none', 0, bk)
    FROM summed WHERE summed.id = kernels.id
);
DROP TABLE summed;
""")


@MIGRATIONS(name="006_packed_weights_and_experts")
def _packed_weights_and_experts(db: Database) -> None:
    """`problems` is made again with its key as an index, which can be widened in place. The views gain its columns."""
    views = {view.name: view.schema for view in db.views if view.name in ("run_log", "results", "trial_log")}
    for name in views:
        db.execute(f"DROP VIEW {name}")
    db.executescript("""
PRAGMA defer_foreign_keys = ON;
CREATE TEMP TABLE dense AS SELECT * FROM problems;
DROP TABLE problems;
CREATE TABLE problems (
    id INTEGER PRIMARY KEY,
    m INTEGER NOT NULL,
    n INTEGER NOT NULL,
    k INTEGER NOT NULL,
    dtype TEXT NOT NULL,
    layout TEXT NOT NULL,
    out_dtype TEXT NOT NULL,
    acc_dtype TEXT NOT NULL,
    epilogue TEXT NOT NULL,
    batch INTEGER NOT NULL,
    scaling TEXT NOT NULL,
    weights TEXT NOT NULL, -- dense, int4, int8, e4m3 or 2:4
    group_size INTEGER NOT NULL, -- 0 unless the weights are quantised
    zero_points INTEGER NOT NULL,
    experts INTEGER NOT NULL -- 0 unless it is a grouped product
);
CREATE UNIQUE INDEX problems_by_key ON problems (
    m, n, k, dtype, layout, out_dtype, acc_dtype, epilogue, batch, scaling, weights, group_size, zero_points, experts
);
INSERT INTO problems SELECT *, 'dense', 0, 0, 0 FROM dense;
DROP TABLE dense;
""")
    for schema in views.values():
        db.execute(schema.replace("epilogue, batch,", "epilogue, batch, weights, group_size, zero_points, experts,"))


@MIGRATIONS(name="007_ranges")
def _ranges(db: Database) -> None:
    """A range is a run at its last M. Each of its races is a run whose `search_id` is that one."""
    db.executescript("""
ALTER TABLE runs ADD COLUMN first_m INTEGER /* set if the run tunes a range, which ends at its problem's M */;
ALTER TABLE finalists ADD COLUMN margin REAL /* half the 90% interval of the logarithm of its speed-up */;
ALTER TABLE finalists ADD COLUMN back_to_back_us REAL /* with no other kernel between its calls */;
ALTER TABLE baselines ADD COLUMN back_to_back_us REAL;
CREATE INDEX runs_by_search ON runs (search_id);
CREATE TABLE intervals (
    range_id INTEGER NOT NULL REFERENCES runs (id),
    first_m INTEGER NOT NULL,
    last_m INTEGER NOT NULL,
    backend TEXT NOT NULL, -- kernel or cublaslt
    finalist_id INTEGER NOT NULL REFERENCES finalists (id), -- its kernel, and its figures at one M
    PRIMARY KEY (range_id, first_m)
);
CREATE VIEW interval_log AS -- one row for each interval of each finished range, superseded ones included
SELECT gpu, intervals.first_m || '..' || last_m || 'x' || n || 'x' || k AS shape, dtype, layout, out_dtype, acc_dtype,
    scaling, epilogue, batch, weights, group_size, zero_points, experts, backend, family,
    round(finalists.time_us, 2) AS time_us, round(baselines.time_us, 2) AS cublaslt_us,
    round(baselines.time_us / finalists.time_us, 3) AS speedup, config, range_id, run_id, intervals.first_m, last_m,
    m, n, k
FROM intervals JOIN finalists ON finalists.id = finalist_id JOIN kernels ON kernels.id = kernel_id
JOIN run_log USING (run_id) LEFT JOIN baselines USING (run_id);
""")


@MIGRATIONS(name="008_prologues")
def _prologues(db: Database) -> None:
    """The key gains a column, and so does each view of a problem."""
    views = {view.name: view.schema for view in db.views if "zero_points, experts," in view.schema}
    for name in views:
        db.execute(f"DROP VIEW {name}")
    db.executescript("""
ALTER TABLE problems ADD COLUMN prologue TEXT NOT NULL DEFAULT 'none' /* none or rms_norm */;
DROP INDEX problems_by_key;
CREATE UNIQUE INDEX problems_by_key ON problems (
    m, n, k, dtype, layout, out_dtype, acc_dtype, epilogue, batch, scaling, weights, group_size, zero_points, experts,
    prologue
);
""")
    for schema in views.values():
        db.execute(schema.replace("zero_points, experts,", "zero_points, experts, prologue,"))
