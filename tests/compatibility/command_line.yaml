# What programs rely on in the commands, besides interface.yaml. Lines are added but never changed.

# Each command's arguments in order, and its flags with their defaults. `run` has torchrun's parser.
arguments:
  demo: []
  analyze: [PATH]
  report: [RUN...]
  top: [RUN]
  serve: [RUN]
  compare: [A, B]
  export: [RUN, "[WHAT]"]
defaults:
  demo:
    {--dir: runs/demo, --steps: 360, --ranks: null, --slow-rank: null, --slow-phase: data, --delay: 50, --no-fault: false}
  analyze: {--json: false, --max-cost: null}
  report: {--output: null, --x: step}
  top: {--once: false}
  serve: {--port: 8321, --host: 127.0.0.1}
  compare: {--json: false, --max-slowdown: null, --x: step}
  export: {"[WHAT]": metrics, --output: null, --format: null, --steps: null}
choices:
  demo --slow-phase: [data, forward, backward, optimizer]
  export RUN: [metrics, timings, trace]
  export RUN --format: [csv, jsonl]

# The type of each field. A list has the form of its items.
json:
  analyze:
    slowdown: number
    thinned_before: integer
    goodput: &goodput
      wall_seconds: number
      productive_seconds: number
      lost_seconds:
        startup: number
        data: number
        straggler: number
        checkpoint: number
        evaluation: number
        hang: number
        downtime: number
        redone: number
        other: number
    findings:
      - &finding
        {kind: string, ranks: [integer], phase: string, step: integer, cost: number, message: string, evidence: {}}
    waiting:
      - {label: string, seconds: number, transfer_seconds: number, late_seconds: number, pipeline_seconds: number}
    phases:
      - {phase: string, seconds: number, host_seconds: number}
  compare:
    summary: string
    x: string
    a: &side
      dir: string
      ranks: integer
      ended: boolean
      thinned: boolean
      first_step: integer
      last_step: integer
      step_seconds: number
      tokens_per_second: number
      goodput: *goodput
    b: *side
    speed: {verdict: string, unit: string, speedup: number}
    phases: &phases
      - {phase: string, a: number, b: number, a_max: number, b_max: number, change: string}
    host_phases: *phases
    findings:
      - {status: string, a: *finding}
    metrics:
      - key: string
        change: string
        a: &point {step: integer, value: number, x: number}
        b: *point
        a_final: {<<: *point, missing_ranks: [integer]}
        b_final: *point
    config:
      - {section: string, key: string}
  metrics:
    - {key: string, step: integer, value: number, wall_time: number, missing_ranks: [integer]}
  timings:
    - step: integer
      rank: integer
      phase: string
      seconds: number
      host_seconds: number
      stage: string
      host: string
      hidden_waits: integer
      groups: string
      pipeline: string
      tokens: number
      gc: number
      lead: number
      batch_bytes: number
      after_data: number
      estimated_wait: number
      all_to_all: number
      tcp_bytes_per_s: number
      tcp_busy_share: number
      tcp_local: number
      tcp_peer: number
      wait/dp: number

# The strings that a field may have.
values:
  speed.verdict: [faster, slower, same, unknown]
  speed.unit: [step, token]
  change: [higher, lower, same, unknown]
  findings.status: [gone, untested, remains, new]
  config.section: [config, setup, environment]
  side: [host, gpu]
  spike.scope: [ranks, all, unknown]
  hang.reason: [not_issued, mismatch, not_completed, cycle, unknown, all_issued]
  lost_rank.cause: [raised, died, silent]

# Every kind of finding, with the keys of `evidence` that interface.yaml does not have.
evidence:
  straggler:
    [side, past_seconds, sync_line, thread, gc_seconds, cpu_wait_percent, swap_in_bytes_per_s, host_iowait_percent,
     busiest_worker_percent, gpu_clock_mhz]
  rotating: [why, gc_seconds]
  stall: [why, line, line_share, thread]
  imbalance: [routing_ratio]
  stage: []
  slowdown: [side]
  communication:
    [label, ranks, seconds, past_seconds, peer_seconds, host, possible_hosts, link_bytes_per_s, peer_link_bytes_per_s]
  input_bound: []
  host_bound: [seconds]
  copy_bound: [seconds, bytes]
  memory: [key, bytes, bytes_per_step]
  gpu_memory: [bytes, total_bytes, retries]
  nonfinite: [module, key_count, other_keys]
  spike: []
  hang: [reason, operations, line]
  lost_rank: [line]
  recovered: [rank, cause]
hang_operations: [ranks, backend, group, description, operation, number, peer]

# The metrics of `distlog serve` without the prefix `distlog_`, each with its labels besides `run`.
prometheus:
  state: [state]
  step: []
  planned_steps: []
  step_seconds: []
  stall_seconds: []
  heartbeat_timestamp_seconds: []
  restarts_total: []
  wall_seconds: []
  productive_seconds: []
  goodput_ratio: []
  lost_seconds: [cause]
  findings_total: [kind]
  open_findings: [kind]
  finding_cost_ratio: [kind]
  ranks: [state]
  phase_seconds: [phase, statistic]
  rank_phase_seconds: [host, phase, rank]
  rank_blamed: [host, rank]
prometheus_states:
  state: [waiting, starting, running, stalled, hung, failed, dead, ended, unreadable]
  ranks: [training, halted, waiting, silent, died, raised, followed, closed, absent]

webhook:
  text: string
  mrkdwn: boolean
  unfurl_links: boolean
  content: string
  allowed_mentions: {}
  event: string
  run: string
  host: string
  skipped: integer
  finding: {kind: string, ranks: [integer], phase: string, step: integer, cost: number, message: string}
