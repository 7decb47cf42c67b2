# The interface that distlog 0.1.0 documents. Programs rely on each line, so lines are added but never changed.

# By module. Methods are given without `self`. `Run` has no public constructor.
signatures:
  distlog:
    AverageMeter: "()"
    AverageMeter.update: "(val, n=1)"
    AverageMeter.reset: "()"
    AverageMeter.tb_log: "(tb_logger, name, step=None)"
    AverageMeter.all_reduce: "(group=None)"
    DictWrapper: "(d)"
    EvalSampler: "(dataset, num_replicas=None, rank=None)"
    Finding: "(kind, ranks, phase, step, cost, message)"
    LogCollector: "(opt=None)"
    LogCollector.update: "(k, v, n=None, log_scale=False, bins=100)"
    LogCollector.reset: "()"
    LogCollector.tb_log: "(tb_logger, prefix='', step=None)"
    LogCollector.all_reduce: "(group=None)"
    LogHandler: "(run, level=30)"
    Logger: "(base_dir, exp_name, rank_id=None)"
    Logger.print: "(*args, sep=' ', end='\\n', file=None, flush=False)"
    Logger.log_for_env: "(env_info=None)"
    Logger.log_for_opts: "(options)"
    Logger.log_for_data: "(tra_data, val_data, tra_len, val_len, num_workers)"
    Logger.log_for_model: "(model_name, model_info, loss_info)"
    Logger.log_for_start_training: "(optimizers)"
    Logger.log_for_batch: "(epoch, batch_step, loss, data_t, fp_t, bp_t, losses=None)"
    Logger.log_for_start_testing: "()"
    Logger.log_for_test: "(metric_outputs, is_best=False)"
    Logger.log_for_epoch: "(epoch, epoch_time, end_epoch)"
    Logger.close: "()"
    MetricTracker: "(keys, writer=None)"
    MetricTracker.update: "(key, value, n=1)"
    MetricTracker.reset: "()"
    MetricTracker.avg: "(key)"
    MetricTracker.result: "()"
    MetricTracker.update_writer: "(key)"
    MetricTracker.all_reduce: "(group=None)"
    Profiler: "(k=10)"
    Profiler.tic: "()"
    Profiler.toc: "(name)"
    Profiler.start: "()"
    Profiler.end: "()"
    Profiler.tb_log: "(tb_logger, prefix='', step=None)"
    Profiler.all_reduce: "(group=None)"
    Profiler.watch: "(model, optimizer=None)"
    Profiler.iterate: "(iterable)"
    Profiler.phase: "(name)"
    Run.log: "(values, n=1, reduce='mean')"
    Run.step: "()"
    Run.histogram: "(name, tensor)"
    Run.image: "(name, x)"
    Run.text: "(name, text)"
    Run.table: "(name, rows)"
    Run.audio: "(name, samples, rate)"
    Run.all_reduce: "(timeout=600)"
    Run.gather: "(tensor, timeout=600)"
    Run.print: "(*args, sep=' ', end='\\n', file=None, flush=False)"
    Run.update_config: "(values)"
    Run.watch: "(model, optimizer=None)"
    Run.iterate: "(iterable)"
    Run.phase: "(name)"
    Run.flush: "(timeout=30)"
    Run.close: "(timeout=5)"
    SaveCheckpoint: "(mode='max')"
    SaveCheckpoint.__call__: "(model, prec1, opt, optimizer, filename='checkpoint.pth.tar', gvar=None)"
    StatisticMeter: "()"
    StatisticMeter.update: "(val, n=None)"
    StatisticMeter.reset: "()"
    StatisticMeter.tb_log: "(tb_logger, name, step=None)"
    StatisticMeter.all_reduce: "(group=None)"
    Summary: "(log_dir, app_name)"
    Summary.add_scalar: "(tag, value, step)"
    Summary.add_histogram: "(tag, value, step)"
    Summary.read_scalar: "(tag)"
    Summary.scalar: "(tag, value)"
    Summary.histogram: "(tag, values)"
    Summary.close: "()"
    TBXWrapper: "()"
    TBXWrapper.configure: "(logger_name, flush_secs=5, opt=None)"
    TBXWrapper.log_value: "(name, val, step=None)"
    TBXWrapper.add_scalar: "(name, val, step=None)"
    TBXWrapper.log_histogram: "(name, val, step=None)"
    TBXWrapper.save_log: "(filename='log.pth.tar')"
    TBXWrapper.close: "()"
    TimeMeter: "(k=1000)"
    TimeMeter.update: "(val)"
    TimeMeter.reset: "()"
    TimeMeter.tb_log: "(tb_logger, name, step=None)"
    TimeMeter.all_reduce: "(group=None)"
    TrainSummary: "(log_dir, app_name)"
    TrainSummary.add_scalar: "(tag, value, step)"
    TrainSummary.add_histogram: "(tag, value, step)"
    TrainSummary.read_scalar: "(tag)"
    TrainSummary.scalar: "(tag, value)"
    TrainSummary.histogram: "(tag, values)"
    TrainSummary.close: "()"
    ValidationSummary: "(log_dir, app_name)"
    ValidationSummary.add_scalar: "(tag, value, step)"
    ValidationSummary.add_histogram: "(tag, value, step)"
    ValidationSummary.read_scalar: "(tag)"
    ValidationSummary.scalar: "(tag, value)"
    ValidationSummary.histogram: "(tag, values)"
    ValidationSummary.close: "()"
    accuracy: "(output, target, topk=(1,))"
    adjust_learning_rate: "(optimizer, epoch, opt)"
    adjust_learning_rate_multi: "(optimizer, epoch, opt)"
    adjust_lr: "(optimizer, opt)"
    base_lr: "(optimizer, opt)"
    collate_variable_size: "(batch)"
    ensure_dir: "(dirname)"
    inf_loop: "(data_loader)"
    init: "(dir, *, config=None, every=1, start_step=None, total_steps=None, stage=None, hang_after=None, sinks=(), peak_flops=None)"
    masked_softmax: "(input_tensor, input_mask, dim, normalize=False)"
    prepare_device: "(n_gpu_use=None)"
    read: "(dir)"
    read_json: "(fname)"
    read_yaml: "(fname)"
    set_device: "(data, device)"
    write_json: "(content, fname)"
    write_yaml: "(content, fname)"
  distlog.run:  # arguments that were added to the calls above
    init: "(dir, *, on_hang='report')"
    Run.watch: "(model, optimizer=None, *, gradients=None)"
  distlog.sinks:
    MLflowSink: "(**options)"
    MLflowSink.write: "(entries)"
    MLflowSink.close: "()"
    WandbSink: "(**options)"
    WandbSink.write: "(entries)"
    WandbSink.close: "()"
    WebhookSink: "(url)"
    WebhookSink.write: "(entries)"
    WebhookSink.close: "()"
    Sink.write: "(entries)"
    Sink.close: "()"
  distlog.integrations.lightning:
    DistlogLogger: "(dir, **options)"
    DistlogLogger.log_metrics: "(metrics, step=None)"
    DistlogLogger.log_image: "(key, images, step=None, **kwargs)"
    DistlogLogger.log_audio: "(key, audios, step=None, **kwargs)"
    DistlogLogger.log_table: "(key, columns=None, data=None, dataframe=None, step=None)"
    DistlogLogger.log_text: "(key, columns=None, data=None, dataframe=None, step=None)"
    DistlogLogger.log_video: "(key, videos, step=None, **kwargs)"
    DistlogCallback: "()"
  distlog.integrations.transformers:
    DistlogCallback: "(dir, **options)"
    DistlogCallback.close: "()"
  distlog.integrations.accelerate:
    DistlogTracker: "(dir, **options)"
    DistlogTracker.watch: "(model, optimizer=None)"
    DistlogTracker.log: "(values, *, step=None, n=1, reduce='mean')"
    DistlogTracker.log_images: "(values, step=None, **options)"
    DistlogTracker.log_table: "(table_name, columns=None, data=None, dataframe=None, step=None, **options)"
    DistlogTracker.finish: "()"
    DistlogTracker.state_dict: "()"
    DistlogTracker.load_state_dict: "(state)"

# Names that are not called, by module.
other_names:
  distlog: [__version__, Run.__enter__, Run.__exit__]
  distlog.run: []
  distlog.sinks: [Start, Scalars, Histograms, Finding, Line]
  distlog.integrations.lightning: [DistlogLogger.experiment]
  distlog.integrations.transformers: [DistlogCallback.run]
  distlog.integrations.accelerate: [DistlogTracker.run]

# Methods of the objects that `distlog.read` returns and that sinks get. Their classes have no public name.
result_signatures:
  read: {scalar: "(tag)", ranks_at: "(step)"}
  read_in_parts: {iter_scalar: "(tag)", timings_of: "(first, last)"}
  read_on_an_axis: {scalar: "(tag, x=None)", iter_scalar: "(tag, x=None)"}
  read_media: {media: "(name)"}
  timings: {phase: "(name)"}
  histogram: {buckets: "()"}

attributes:
  Run: [dir, rank, world_size, current_step, profiler]
  AverageMeter: [val, sum, count, avg]
  TimeMeter: [vals, i, mu, k]
  StatisticMeter: [mu, med, std, min, max]
  LogCollector: [meters]
  Profiler: [times, meters]
  TBXWrapper: [writer, logger_name, opt, logobj]
  Logger: [rank_id, writer, log_dir, get_log_dir, exp_start_time, meta_file, train_file]
  Summary: [writer]
  DictWrapper: [d]
  SaveCheckpoint: [best_prec1]
  read: [tags, findings, timings, samples, config]
  timings: [seconds, steps, ranks, phases, wall]
  sample: [rank, step, wall_time, values]
  histogram: [min, max, num, sum, sum_squares]

sink_entries:
  Start: [dir, world_size, start_step, total_steps, config]
  Scalars: [step, wall_time, values]
  Histograms: [step, wall_time, values]
  Finding: &finding [kind, ranks, phase, step, cost, message, evidence]
  Line: [text, ranks]

# What release 0.2.0 adds to the sections above. test_run_and_read.py checks it.
later_attributes:
  read: [media_names]
  timings: [gauges, host_seconds, on_host_clock]
  point: [step, value, wall_time, missing_ranks]
  point_on_an_axis: [x, value, wall_time, step, missing_ranks]
later_sink_entries:
  ConfigUpdate: [step, wall_time, values]
  Media: [step, wall_time, name, kind, ranks, index, content]
later_signatures:
  distlog.sinks:
    MLflowSink: "(*, x=None, **options)"
    WandbSink: "(*, x=None, **options)"
    Media.iter_rows: "()"
# The methods of SummaryWriter that the `experiment` of a Lightning logger has.
lightning_experiment:
  add_scalar: "(tag, scalar_value, global_step=None)"
  add_scalars: "(main_tag, tag_scalar_dict, global_step=None, walltime=None)"
  add_histogram: "(tag, values, global_step=None)"
  add_image: "(tag, img_tensor, global_step=None, walltime=None, dataformats='CHW')"
  add_images: "(tag, img_tensor, global_step=None, walltime=None, dataformats='NCHW')"
  add_figure: "(tag, figure, global_step=None, close=True, walltime=None)"
  add_text: "(tag, text_string, global_step=None, walltime=None)"
  add_audio: "(tag, snd_tensor, global_step=None, sample_rate=44100, walltime=None)"

commands:
  demo: [--dir, --steps, --ranks, --slow-rank, --slow-phase, --delay, --no-fault]
  run: [--dir, --hang-after]
  analyze: [--json, --max-cost]
  report: [--output, -o]
  top: [--once]
  serve: [--port, --host]
  compare: [--json]
  export: [--output, -o, --format, --steps]
later_flags:
  report: [--x]
  compare: [--x, --max-slowdown]
  run: [--on-hang]

json:
  finding: *finding
  analyze: [slowdown, findings]
  analyze_waiting: [label, seconds, transfer_seconds, late_seconds, pipeline_seconds]
  compare:
    a: &side [dir, ranks, ended, thinned, first_step, last_step, step_seconds, tokens_per_second]
    b: *side
    speed: [verdict, unit, speedup, margin]
    phases: [phase, a, b, a_max, b_max, change]
    findings: [status, a, b]
    metrics: [key, change, a, b, a_final, b_final]
    config: [section, key, a, b]
  export:
    metrics: [key, step, value, wall_time]
    timings: [step, rank, phase, seconds, stage, host, tokens]
  # By the event's `ph`.
  trace:
    M: [pid, tid, name, args]
    X: [pid, tid, ts, dur, name]
    I: [pid, tid, ts, name, args]

# The keys of `evidence`, by the finding's kind and, after a slash, its case.
evidence:
  from_a_job:
    nonfinite: [key]
    hang: [seconds, stacks]
    recovered: [seconds]
    lost_rank: [cause, traceback]
  from_losses:
    spike: [key, value, baseline, scope, count, why]
  from_timings:
    straggler: [seconds, peer_seconds, hosts, whole_host]
    straggler/intermittent: [stall_seconds, rate]
    recovered: [from, ranks]
    rotating: [seconds, rate]
    stall: [seconds, period_steps, period_seconds, pauses, last_step]
    straggler/ended: [cost_while_slow]
    imbalance/tokens: [token_ratio]
    imbalance/no-tokens: [correlation]
    imbalance/hidden-waits: [hidden_waits]
    stage: [stage, ranks, seconds, peer_seconds]
    slowdown: [seconds, past_seconds]
    input_bound: [seconds]
  from_the_sample:
    straggler: [why, line, line_share, tokens, peer_tokens]

tensorboard:
  # Each has the three tags time_ms/<phase>/min, median and max. `augment` is the job's own phase.
  phases: [step, data, forward, backward, optimizer, wait, other, augment]
  # Each has the three tags system/<name>/min, median and max.
  system:
    - cpu_percent
    - memory_bytes
    - host_memory_percent
    - workers
    - workers_cpu_percent
    - workers_memory_bytes
    - busiest_worker_percent
  # The same, but some containers hide the parts of /proc that these come from.
  system_with_full_proc:
    - cpu_wait_percent
    - host_iowait_percent
    - swap_in_bytes_per_s
    - disk_read_bytes_per_s
    - disk_write_bytes_per_s
    - net_received_bytes_per_s
    - net_sent_bytes_per_s
  scalars:
    - loss
    - time_ms/slowest_rank
    - throughput/samples_per_s
    - throughput/tokens_per_s
    - throughput/flops_per_s
    - throughput/mfu
  histograms: [weights]
  # Custom Scalars and HParams.
  plugins: [custom_scalars, hparams]

meta_sections: ["[run]", "[config]", "[environment]", "[ranks]"]

# The record's entries by their `type`, with the fields that job.py gives a value.
record:
  start: [wall_time, dir, world_size, total_steps, config, setup, environment]
  sealed: [number, notes, steps, clock, histograms, columns]
  end: []
  part: [step, wall_time, ranks, totals, spreads, histograms]
  given: [step, wall_time, values]
  keys: [names, layouts]
  values: [step, wall_time, ranks, layout, arrays, histograms]
  recorded: [last_step, ranks]
  slab: [ranks, steps, times, dtype, phases, amounts, gauges]
  readings: [names, rows]
  rankinfo: [rank, host, pid, device, stage]
  roll: [wall_time, standings]
  finding: *finding
  line: [wall_time, text, ranks]
  trouble: [wall_time, text]
