# Written by `python -m tests.release.record`. Do not edit.
engine:
  AMPTrainer: class(model, data_loader, optimizer, gather_metric_period=1, zero_grad_before_forward=False, grad_scaler=None, precision=None, log_grad_scaler=False, async_write_metrics=False, **options)
  DefaultTrainer: class(cfg)
  HookBase: class()
  SimpleTrainer: class(model, data_loader, optimizer, gather_metric_period=1, zero_grad_before_forward=False, async_write_metrics=False, *, loss_fn=None, accumulate_steps=1, precision=None)
  TrainerBase: class()
  comm: module
  create_ddp_model: function(model, *, fp16_compression=False, **kwargs)
  default_argument_parser: function(epilog=None)
  default_setup: function(cfg, args)
  default_writers: function(output_dir, max_iter=None)
  hooks: module
  launch: function(main_func, num_gpus_per_machine, num_machines=1, machine_rank=0, dist_url=None, args=(), timeout=datetime.timedelta(days=1), *, max_restarts=None, device=None, devices_per_rank=1)
  launch_from_args: function(main_func, args)
  load_config: function(args)
engine.AMPTrainer:
  SimpleTrainer of engine: base class
  TrainerBase of engine: base class
  _data_loader_iter: attribute
  _hooks: attribute
  _write_metrics: method(loss_dict, data_time, prefix='')
  accumulate_steps: attribute
  after_backward: method()
  after_step: method()
  after_train: method()
  before_step: method()
  before_train: method()
  data_loader: attribute
  epoch: attribute
  error: attribute
  finished_epochs: attribute
  finished_iter: attribute
  gather_metric_period: attribute
  gather_state_dict: method()
  grad_scaler: attribute
  hooks: read-only attribute
  is_last_step: read-only attribute
  iter: attribute
  load_state_dict: method(state_dict)
  loss_fn: attribute
  max_iter: attribute
  model: attribute
  objective: attribute
  objectives: attribute
  on_all_ranks: method(hook)
  on_exception: method(error)
  optimizer: attribute
  precision: attribute
  ranks_share_epochs: attribute
  register_hooks: method(hooks)
  request_stop: method(reason='a hook asked for it')
  reset_data_loader: method(data_loader_builder)
  results: attribute
  resumed: attribute
  run_step: method()
  secure_progress: method()
  start_iter: attribute
  state_dict: method()
  stop_reason: read-only attribute
  storage: attribute
  strategy: attribute
  train: method(start_iter, max_iter)
  unfinished_hook: attribute
  watchdog_timeout: attribute
  write_metrics: class method(loss_dict, data_time, cur_iter, prefix='')
engine.DefaultTrainer:
  SimpleTrainer of engine: base class
  TrainerBase of engine: base class
  _data_loader_iter: attribute
  _hooks: attribute
  _write_metrics: method(loss_dict, data_time, prefix='')
  accumulate_steps: attribute
  after_backward: method()
  after_step: method()
  after_train: method()
  auto_scale_workers: class method(cfg, num_workers)
  before_step: method()
  before_train: method()
  build_evaluator: class method(cfg, dataset_name)
  build_hooks: method()
  build_loader_for: class method(cfg, model)
  build_lr_scheduler: class method(cfg, optimizer)
  build_model: class method(cfg)
  build_optimizer: class method(cfg, model)
  build_test_loader: class method(cfg, dataset_name)
  build_train_loader: class method(cfg)
  build_writers: method()
  cfg: attribute
  checkpointer: attribute
  data_loader: attribute
  epoch: attribute
  error: attribute
  evaluate: class method(cfg, resume=False)
  evaluates: read-only attribute
  finished_epochs: attribute
  finished_iter: attribute
  gather_metric_period: attribute
  gather_state_dict: method()
  hooks: read-only attribute
  is_last_step: read-only attribute
  iter: attribute
  load_state_dict: method(state_dict)
  loss_fn: attribute
  max_iter: attribute
  model: attribute
  objective: attribute
  objectives: attribute
  on_all_ranks: method(hook)
  on_exception: method(error)
  optimizer: attribute
  precision: attribute
  prepare_model: class method(cfg, training=False)
  ranks_share_epochs: attribute
  register_hooks: method(hooks)
  request_stop: method(reason='a hook asked for it')
  reset_data_loader: method(data_loader_builder)
  results: attribute
  resume_or_load: method(resume=True)
  resumed: attribute
  review_state_dict: method(state_dict)
  run_step: method()
  scheduler: attribute
  secure_progress: method()
  start_iter: attribute
  state_dict: method()
  stop_reason: read-only attribute
  storage: attribute
  strategy: attribute
  test: class method(cfg, model, evaluators=None)
  train: method()
  unfinished_hook: attribute
  watchdog_timeout: attribute
  write_metrics: class method(loss_dict, data_time, cur_iter, prefix='')
engine.HookBase:
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 50
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.SimpleTrainer:
  TrainerBase of engine: base class
  _data_loader_iter: attribute
  _hooks: attribute
  _write_metrics: method(loss_dict, data_time, prefix='')
  accumulate_steps: attribute
  after_backward: method()
  after_step: method()
  after_train: method()
  before_step: method()
  before_train: method()
  data_loader: attribute
  epoch: attribute
  error: attribute
  finished_epochs: attribute
  finished_iter: attribute
  gather_metric_period: attribute
  gather_state_dict: method()
  hooks: read-only attribute
  is_last_step: read-only attribute
  iter: attribute
  load_state_dict: method(state_dict)
  loss_fn: attribute
  max_iter: attribute
  model: attribute
  objective: attribute
  objectives: attribute
  on_all_ranks: method(hook)
  on_exception: method(error)
  optimizer: attribute
  precision: attribute
  ranks_share_epochs: attribute
  register_hooks: method(hooks)
  request_stop: method(reason='a hook asked for it')
  reset_data_loader: method(data_loader_builder)
  results: attribute
  resumed: attribute
  run_step: method()
  secure_progress: method()
  start_iter: attribute
  state_dict: method()
  stop_reason: read-only attribute
  storage: attribute
  strategy: attribute
  train: method(start_iter, max_iter)
  unfinished_hook: attribute
  watchdog_timeout: attribute
  write_metrics: class method(loss_dict, data_time, cur_iter, prefix='')
engine.TrainerBase:
  _hooks: attribute
  after_backward: method()
  after_step: method()
  after_train: method()
  before_step: method()
  before_train: method()
  epoch: attribute
  error: attribute
  finished_epochs: attribute
  finished_iter: attribute
  gather_state_dict: method()
  hooks: read-only attribute
  is_last_step: read-only attribute
  iter: attribute
  load_state_dict: method(state_dict)
  max_iter: attribute
  on_all_ranks: method(hook)
  on_exception: method(error)
  ranks_share_epochs: attribute
  register_hooks: method(hooks)
  request_stop: method(reason='a hook asked for it')
  results: attribute
  resumed: attribute
  run_step: method()
  secure_progress: method()
  start_iter: attribute
  state_dict: method()
  stop_reason: read-only attribute
  storage: attribute
  train: method(start_iter, max_iter)
  unfinished_hook: attribute
  watchdog_timeout: attribute
engine.checkpoint:
  Checkpointer: class(model, save_dir='', *, save_to_disk=True, **checkpointables)
  DetectionCheckpointer: class(model, save_dir='', *, save_to_disk=None, **checkpointables)
  PeriodicCheckpointer: class(checkpointer, period, max_iter=None, max_to_keep=None, file_prefix='model')
  read_metadata: function(path)
engine.checkpoint.Checkpointer:
  Checkpointer of fvcore: base class
  add_checkpointable: method(key, checkpointable)
  checkpointables: attribute
  get_all_checkpoint_files: method()
  get_checkpoint_file: method()
  has_checkpoint: method()
  load: method(path, checkpointables=None)
  logger: attribute
  model: attribute
  path_manager: attribute
  resume_or_load: method(path, *, resume=True)
  save: method(name, **kwargs)
  save_dir: attribute
  save_to_disk: attribute
  tag_last_checkpoint: method(last_filename_basename)
engine.checkpoint.DetectionCheckpointer:
  Checkpointer of fvcore: base class
  add_checkpointable: method(key, checkpointable)
  checkpointables: attribute
  get_all_checkpoint_files: method()
  get_checkpoint_file: method()
  has_checkpoint: method()
  load: method(path, checkpointables=None, *, strict=False)
  logger: attribute
  model: attribute
  path_manager: attribute
  restore: method(source, content, names, *, strict)
  resume_or_load: method(path, *, resume=True)
  resumed: attribute
  save: method(name, **kwargs)
  save_dir: attribute
  save_to_disk: attribute
  save_together: method(name, **kwargs)
  saving: method(options)
  tag_last_checkpoint: method(last_filename_basename)
  wait: method(block=True)
engine.checkpoint.PeriodicCheckpointer:
  checkpointer: attribute
  file_prefix: attribute
  load_state_dict: method(state)
  max_iter: attribute
  max_to_keep: attribute
  period: attribute
  save: method(name, **kwargs)
  save_final: method(iteration, options, **extras)
  save_numbered: method(iteration, options, *, keep=True, **extras)
  state_dict: method()
  step: method(iteration, **kwargs)
engine.comm:
  all_gather: function(data, group=None)
  broadcast: function(data, src=0, group=None)
  create_local_process_group: function(num_workers_per_machine=None)
  gather: function(data, dst=0, group=None)
  get_local_process_group: function()
  get_local_rank: function()
  get_local_size: function()
  get_rank: function()
  get_world_size: function()
  is_main_process: function()
  reduce_dict: function(input_dict, average=True)
  shared_random_seed: function()
  synchronize: function()
engine.config:
  CfgNode: class(init_dict=None, key_list=None, new_allowed=False)
  configurable: function(init_func=None, *, from_config=None)
  define_key: function(name, default, doc, *, choices=None, minimum=None, items=None, optional=None)
  define_section: function(name, doc)
  get_cfg: function()
engine.config.CfgNode:
  MutableMapping: base class
  CfgNode of fvcore: base class
  dict of builtins: base class
  DEPRECATED_KEYS: class attribute = '__deprecated_keys__'
  IMMUTABLE: class attribute = '__immutable__'
  NEW_ALLOWED: class attribute = '__new_allowed__'
  RENAMED_KEYS: class attribute = '__renamed_keys__'
  __setitem__: operator
  clone: method()
  defrost: method()
  dump: method(**kwargs)
  freeze: method()
  is_frozen: method()
  is_new_allowed: method()
  key_is_deprecated: method(full_key)
  key_is_renamed: method(full_key)
  load_cfg: class method(cfg_file_obj_or_str)
  load_yaml_with_base: class method(filename, allow_unsafe=False)
  merge_from_file: method(cfg_filename, allow_unsafe=True)
  merge_from_list: method(cfg_list)
  merge_from_other_cfg: method(cfg_other)
  raise_key_rename_error: method(full_key)
  register_deprecated_key: method(key)
  register_renamed_key: method(old_name, new_name, message=None)
  set_new_allowed: method(is_new_allowed)
  update: method(*args, **kwargs)
engine.data:
  CounterRandom: class(seed, positions)
  DatasetCatalog: object
  DatasetFromList: class(lst, copy=True, serialize=True)
  InferenceSampler: class(size)
  MetadataCatalog: object
  RepeatFactorTrainingSampler: class(repeat_factors, *, shuffle=True, seed=None)
  StreamSampler: class(epoch_size, seed=None)
  TrainingSampler: class(size, shuffle=True, seed=None)
  build_test_loader: function(cfg, dataset_name='', *, dataset=None, mapper=None, collate_fn=None)
  build_train_loader: function(cfg, *, dataset=None, mapper=None, sampler=None, collate_fn=None)
  load_dataset: function(names)
engine.data.CounterRandom:
  positions: attribute
  seed: attribute
  seeds: method()
  uniform: method(count=1)
engine.data.DatasetCatalog:
  MutableMapping: base class
  add_resolver: method(resolver)
  data: attribute
  get: method(name)
  list: method()
  register: method(name, func)
  remove: method(name)
  resolve: method(name)
engine.data.DatasetCatalog entries:
  digits_test: entry
  digits_train: entry
  python_reference: entry
  synthetic: entry
engine.data.DatasetFromList:
  Dataset of torch: base class
  __getitem__: operator
  __len__: operator
engine.data.InferenceSampler:
  Sampler of torch: base class
  __iter__: operator
  __len__: operator
engine.data.MetadataCatalog:
  MutableMapping: base class
  data: attribute
  get: method(name)
  list: method()
  remove: method(name)
engine.data.MetadataCatalog entries:
  digits_test: entry
  digits_train: entry
engine.data.RepeatFactorTrainingSampler:
  StreamSampler of engine: base class
  Sampler of torch: base class
  __iter__: operator
  epoch_indices: method(epoch)
  epoch_size: attribute
  generator: method(epoch)
  indices: method(positions)
  repeat_factors_from_category_frequency: class method(dataset_dicts, repeat_thresh, sqrt=True)
  seed: attribute
engine.data.StreamSampler:
  Sampler of torch: base class
  __iter__: operator
  epoch_indices: method(epoch)
  epoch_size: attribute
  generator: method(epoch)
  indices: method(positions)
  seed: attribute
engine.data.TrainingSampler:
  StreamSampler of engine: base class
  Sampler of torch: base class
  __iter__: operator
  epoch_indices: method(epoch)
  epoch_size: attribute
  generator: method(epoch)
  indices: method(positions)
  seed: attribute
engine.evaluation:
  EVALUATOR_REGISTRY: object
  DatasetEvaluator: class(dataset_name='', output_dir=None)
  DatasetEvaluators: class(evaluators)
  flatten_results_dict: function(results)
  inference_context: function(model)
  inference_on_dataset: function(model, data_loader, evaluator, callbacks=None)
  print_csv_format: function(results)
  verify_results: function(cfg, results)
engine.evaluation.EVALUATOR_REGISTRY:
  Registry of fvcore: base class
  __contains__: operator
  __iter__: operator
  build: method(entry, **offered)
  get: method(name)
  register: method(obj=None)
engine.evaluation.EVALUATOR_REGISTRY entries:
  ClassificationEvaluator: entry
  PerplexityEvaluator: entry
  coco: entry
engine.evaluation.DatasetEvaluator:
  dataset_name: attribute
  evaluate: method()
  output_dir: attribute
  process: method(inputs, outputs)
  reset: method()
engine.evaluation.DatasetEvaluators:
  DatasetEvaluator of engine: base class
  dataset_name: attribute
  evaluate: method()
  output_dir: attribute
  process: method(inputs, outputs)
  reset: method()
engine.events:
  WRITER_REGISTRY: object
  CommonMetricPrinter: class(max_iter=None, window_size=20)
  EventStorage: class(start_iter=0)
  EventWriter: class()
  JSONWriter: class(json_file, window_size=20)
  MLflowWriter: class(output_dir, cfg, tracking_uri=None, experiment=None, name=None, tags=None, timeout=60.0, window_size=20)
  TensorboardXWriter: class(log_dir, window_size=20, **kwargs)
  WandbWriter: class(output_dir, cfg, project=None, name=None, timeout=60.0, window_size=20, **init_arguments)
  get_event_storage: function()
  has_event_storage: function()
engine.events.WRITER_REGISTRY:
  Registry of fvcore: base class
  __contains__: operator
  __iter__: operator
  build: method(entry, **offered)
  get: method(name)
  register: method(obj=None)
engine.events.WRITER_REGISTRY entries:
  MLflowWriter: entry
  WandbWriter: entry
engine.events.CommonMetricPrinter:
  EventWriter of engine: base class
  after_step: method()
  close: method()
  rewind: method(iteration)
  write: method()
engine.events.EventStorage:
  __enter__: operator
  __exit__: operator
  clear_histograms: method()
  clear_images: method()
  count_samples: method(name, window_size=20)
  histograms: attribute
  histories: method()
  history: method(name)
  images: attribute
  iter: attribute
  iteration: read-only attribute
  latest: method()
  latest_with_smoothing_hint: method(window_size=20)
  losses: attribute
  name_scope: method(name)
  peek: method(name)
  put_histogram: method(hist_name, hist_tensor, bins=1000)
  put_image: method(img_name, img_tensor)
  put_scalar: method(name, value, smoothing_hint=True, cur_iter=None)
  put_scalars: method(*, smoothing_hint=True, cur_iter=None, **kwargs)
  request_write: method()
  restore_history: method(name, state, start_iter)
  smoothing_hints: method()
  step: method()
  write_requested_at: attribute
engine.events.EventWriter:
  close: method()
  rewind: method(iteration)
  write: method()
engine.events.JSONWriter:
  EventWriter of engine: base class
  close: method()
  new_scalars: method()
  rewind: method(iteration)
  write: method()
engine.events.MLflowWriter:
  EventWriter of engine: base class
  close: method()
  new_scalars: method()
  rewind: method(iteration)
  tracker: class attribute = 'mlflow'
  write: method()
engine.events.TensorboardXWriter:
  EventWriter of engine: base class
  close: method()
  new_scalars: method()
  rewind: method(iteration)
  write: method()
engine.events.WandbWriter:
  EventWriter of engine: base class
  close: method()
  new_scalars: method()
  rewind: method(iteration)
  tracker: class attribute = 'wandb'
  write: method()
engine.hooks:
  EMA: class(decay=0.999, warmup=False)
  HOOK_REGISTRY: object
  BestCheckpointer: class(eval_period, checkpointer, val_metric, mode='max', file_prefix='model_best')
  CallbackHook: class(**callbacks)
  EarlyStopping: class(metric, patience, mode=None, min_delta=0.0)
  EvalHook: class(eval_period, eval_function, eval_after_train=True)
  GradNorm: class(norm_type=2.0, period=20, per_parameter=True)
  IterationTimer: class(warmup_iter=3)
  LRScheduler: class(optimizer=None, scheduler=None, *, name='lr')
  MemoryBreakdown: class(period=0)
  OutOfMemoryReport: class()
  Period: class(count, in_epochs=False)
  PeriodicCheckpointer: class(checkpointer, period, max_iter=None, max_to_keep=None, file_prefix='model')
  PeriodicWriter: class(writers, period=20)
  PreciseBN: class(period, model, data_loader, num_iter)
  Priority: class
  ReduceLROnPlateau: class(metric, patience, mode=None, factor=0.1, min_lr=0.0, min_delta=0.0, period=0)
  TimeLimit: class(limit)
  TorchMemoryStats: class(period=20, max_runs=10)
  TorchProfiler: class(enable_predicate, output_dir, *, activities=None, save_tensorboard=True)
  ValidationLoss: class(dataset, period, batch_size=None, prefix='validation')
engine.hooks.EMA:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 30
  same_on_all_ranks: class attribute = True
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.HOOK_REGISTRY:
  Registry of fvcore: base class
  __contains__: operator
  __iter__: operator
  build: method(entry, **offered)
  get: method(name)
  register: method(obj=None)
engine.hooks.HOOK_REGISTRY entries:
  BestCheckpointer: entry
  CallbackHook: entry
  EMA: entry
  EarlyStopping: entry
  EvalHook: entry
  GradNorm: entry
  IterationTimer: entry
  LRScheduler: entry
  MemoryBreakdown: entry
  OutOfMemoryReport: entry
  PeriodicCheckpointer: entry
  PeriodicWriter: entry
  PreciseBN: entry
  ReduceLROnPlateau: entry
  TimeLimit: entry
  TorchMemoryStats: entry
  TorchProfiler: entry
  ValidationLoss: entry
engine.hooks.BestCheckpointer:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  best_iter: attribute
  best_metric: attribute
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 60
  same_on_all_ranks: class attribute = True
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.CallbackHook:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 50
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.EarlyStopping:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  best: attribute
  describe: method()
  load_state_dict: method(state_dict)
  look: method()
  loss_period: class attribute = 0
  metric: attribute
  mode: attribute
  on_exception: method(error)
  patience: attribute
  priority: class attribute = 60
  run_out: method()
  same_on_all_ranks: class attribute = True
  secure_progress: method()
  seen_at: attribute
  state_dict: method()
  trainer: attribute
  waited: attribute
engine.hooks.EvalHook:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  period: attribute
  priority: class attribute = 40
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.GradNorm:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 50
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.IterationTimer:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 10
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.LRScheduler:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  get_best_param_group_id: class method(optimizer)
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  optimizer: read-only attribute
  priority: class attribute = 20
  same_on_all_ranks: class attribute = True
  scheduler: read-only attribute
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.MemoryBreakdown:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  peaks: attribute
  priority: class attribute = 10
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.OutOfMemoryReport:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 50
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.Period:
  count: read-only attribute
  in_epochs: read-only attribute
  is_due: method(trainer)
  of: class method(value)
engine.hooks.PeriodicCheckpointer:
  PeriodicCheckpointer of engine: base class
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  checkpointer: attribute
  file_prefix: attribute
  load_state_dict: method(state)
  loss_period: class attribute = 0
  max_iter: attribute
  max_to_keep: attribute
  on_exception: method(error)
  period: attribute
  priority: class attribute = 70
  same_on_all_ranks: class attribute = True
  save: method(name, **kwargs)
  save_final: method(iteration, options, **extras)
  save_numbered: method(iteration, options, *, keep=True, **extras)
  secure_progress: method()
  state_dict: method()
  step: method(iteration, **kwargs)
  trainer: attribute
engine.hooks.PeriodicWriter:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 80
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.PreciseBN:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 30
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
  update_stats: method()
engine.hooks.Priority:
  TIMER: member = 10
  SCHEDULER: member = 20
  WEIGHTS: member = 30
  EVALUATION: member = 40
  USER: member = 50
  SELECTION: member = 60
  CHECKPOINT: member = 70
  WRITER: member = 80
engine.hooks.ReduceLROnPlateau:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  best: attribute
  describe: method()
  load_state_dict: method(state_dict)
  look: method()
  loss_period: class attribute = 0
  metric: attribute
  mode: attribute
  on_exception: method(error)
  patience: attribute
  priority: class attribute = 60
  run_out: method()
  same_on_all_ranks: class attribute = True
  secure_progress: method()
  seen_at: attribute
  state_dict: method()
  trainer: attribute
  waited: attribute
engine.hooks.TimeLimit:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 50
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.TorchMemoryStats:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 50
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.TorchProfiler:
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  priority: class attribute = 50
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.hooks.ValidationLoss:
  EvalHook of engine: base class
  HookBase of engine: base class
  after_backward: method()
  after_epoch: method()
  after_step: method()
  after_train: method()
  around_evaluation: method()
  before_epoch: method()
  before_eval_only: method(model, state)
  before_step: method()
  before_train: method()
  load_state_dict: method(state_dict)
  loss_period: class attribute = 0
  on_exception: method(error)
  period: attribute
  priority: class attribute = 40
  same_on_all_ranks: class attribute = False
  secure_progress: method()
  state_dict: method()
  trainer: attribute
engine.memory:
  MemoryTracker: class(*owners)
  MemoryUsage: class(at_peak, phase, highest, activations_by_module, timeline)
engine.memory.MemoryTracker:
  __enter__: operator
  __exit__: operator
  peaks: read-only attribute
  reset: method()
  watch: method(*owners)
engine.memory.MemoryUsage:
  activations_by_module: read-only attribute
  as_dict: method()
  at_peak: read-only attribute
  highest: read-only attribute
  peak_bytes: read-only attribute
  phase: read-only attribute
  timeline: read-only attribute
engine.modeling:
  META_ARCH_REGISTRY: object
  build_model: function(cfg)
engine.modeling.META_ARCH_REGISTRY:
  Registry of fvcore: base class
  __contains__: operator
  __iter__: operator
  build: method(entry, **offered)
  get: method(name)
  register: method(obj=None)
engine.modeling.META_ARCH_REGISTRY entries:
  FCOS: entry
  FasterRCNN: entry
  GAN: entry
  GPT: entry
  ImageClassifier: entry
  MaskRCNN: entry
  RetinaNet: entry
  SyntheticMLP: entry
  SyntheticResNet18: entry
engine.parallel:
  Objective: class(loss, optimizer, modules, name='', period=1)
  Strategy: class()
  build_strategy: function(cfg)
  unwrap_model: function(model)
engine.parallel.Objective:
  loss: attribute
  losses: method(batch)
  modules: attribute
  name: attribute
  of_model: class method(model, optimizer, loss_fn=None)
  optimizer: attribute
  period: attribute
engine.parallel.Strategy:
  accumulating: method(objective)
  averages: method(objective)
  building: method()
  changes: attribute
  checked: method(objectives)
  device: attribute
  distribute_optimizer: method(optimizer)
  evaluation: method(model)
  example_batch: attribute
  export: method(state)
  forward_backward: method(objective, micro_batches, precision)
  infer: method(model, batches)
  load_model_state: method(model, state)
  load_optimizer_state: method(optimizer, state)
  materialise: method(model)
  model_shapes: method(model)
  model_state: method(model)
  name: class attribute = 'single'
  optimizer_state: method(optimizer)
  prepare: method(model, example_batch=None)
  restore: method(tensors, saved)
  runs_whole_model: class attribute = True
  serves_objectives: class attribute = True
  sharded: class attribute = False
  spread: method(model)
  tensor_norms: method(tensors, p)
  total_norm: method(tensors, p)
  warm_up: method(model)
engine.report:
  write_report: function(runs, output='report.html')
engine.solver:
  GradientClipper: class(kind, limit, norm_type=2.0)
  LRMultiplier: class(optimizer, multiplier, max_iter, last_iter=-1)
  Precision: class(dtype=torch.float32, device_type='cpu', scaler=None, log_scale=False)
  WarmupParamScheduler: class(scheduler, warmup_factor, warmup_length, warmup_method='linear', rescale_interval=False)
  auto_scale_workers: function(cfg, num_workers)
  build_lr_scheduler: function(cfg, optimizer)
  build_optimizer: function(cfg, model)
  build_precision: function(cfg)
  resolve_epochs: function(cfg, data_loader)
engine.solver.GradientClipper:
  attach: method(optimizer, model=None)
  kind: read-only attribute
  limit: read-only attribute
  norm_type: read-only attribute
engine.solver.LRMultiplier:
  LRScheduler of torch: base class
  base_lrs: attribute
  get_lr: method()
  last_epoch: attribute
  load_state_dict: method(state_dict)
  optimizer: attribute
  state_dict: method()
  step: method(epoch=None)
engine.solver.Precision:
  autocast: method()
  device_type: attribute
  dtype: attribute
  load_state_dict: method(state)
  scale: method(loss)
  scaler: attribute
  state_dict: method()
  step: method(optimizer)
  unscale: method(optimizer)
engine.solver.WarmupParamScheduler:
  ParamScheduler of fvcore: base class
  WHERE_EPSILON: class attribute = 1e-06
  __call__: method(where)
engine.tasks.classification:
  ClassificationEvaluator: class(dataset_name, output_dir=None, *, classes=None)
  ImageClassifier: class(cfg)
engine.tasks.classification.ClassificationEvaluator:
  DatasetEvaluator of engine: base class
  evaluate: method()
  process: method(inputs, outputs)
  reset: method()
engine.tasks.classification.ImageClassifier:
  Module of torch: base class
  build_evaluator: class method(cfg, name, output_dir=None)
  build_test_loader: class method(cfg, name)
  build_train_loader: class method(cfg)
  checkpoint_metadata: read-only attribute
  classes: attribute
  configure_from_checkpoint: class method(cfg, metadata)
  forward: method(batch)
  label_smoothing: attribute
  network: attribute
  normalize: attribute
  pipeline_layers: method()
  pipeline_loss: method(logits, labels)
  predict: method(image)
  training: attribute
  transform: attribute
engine.tasks.detection:
  BoxMode: class
  COCOEvaluator: class(dataset_name, tasks=None, distributed=True, output_dir=None, *, max_dets_per_image=None, image_root='', use_fast_impl=True, kpt_oks_sigmas=(), allow_cached_coco=True)
  DefaultPredictor: class(cfg)
  build_detection_test_loader: function(cfg=None, dataset_name=(), mapper=None, *, dataset=None, sampler=None, batch_size=None, num_workers=None, collate_fn=None)
  build_detection_train_loader: function(cfg=None, mapper=None, *, dataset=None, sampler=None, total_batch_size=None, aspect_ratio_grouping=None, num_workers=None, collate_fn=None, prefetch_factor=None, persistent_workers=True, pin_memory=True)
  evaluate_coco_results: function(annotations_json, results_json)
  load_coco_json: function(json_file, image_root, dataset_name=None, extra_annotation_keys=None)
  register_coco_instances: function(name, metadata, json_file, image_root)
  register_pascal_voc: function(name, dirname, split, year=None, class_names=None)
  write_predictions: function(predictor, inputs, output_dir, *, threshold=0.5, pictures=True)
engine.tasks.detection.BoxMode:
  XYXY_ABS: member = 0
  XYWH_ABS: member = 1
  XYXY_REL: member = 2
  XYWH_REL: member = 3
  XYWHA_ABS: member = 4
  convert: class method(box, from_mode, to_mode)
engine.tasks.detection.COCOEvaluator:
  DatasetEvaluator of engine: base class
  evaluate: method(img_ids=None)
  process: method(inputs, outputs)
  reset: method()
engine.tasks.detection.DefaultPredictor:
  __call__: method(original_image)
  cfg: attribute
  classes: attribute
  from_run: class method(folder, weights=None, device=None)
  input_format: attribute
  metadata: attribute
  model: attribute
engine.tasks.language:
  GPT: class(cfg)
  PerplexityEvaluator: class(dataset_name='', output_dir=None)
engine.tasks.language.GPT:
  Module of torch: base class
  blocks: attribute
  build_evaluator: class method(cfg, name, output_dir)
  build_test_loader: class method(cfg, name)
  build_train_loader: class method(cfg)
  embedding: attribute
  forward: method(batch)
  head: attribute
  pipeline_layers: method()
  pipeline_loss: method(output, target)
  training: attribute
engine.tasks.language.PerplexityEvaluator:
  DatasetEvaluator of engine: base class
  dataset_name: attribute
  evaluate: method()
  output_dir: attribute
  process: method(inputs, outputs)
  reset: method()
engine.testing:
  HookRun: class(hook, metrics, weights, iterations, stop_reason)
  run_hook: function(hook, *, ranks=1, iterations=10, resume_at=None)
engine.testing.HookRun:
  hook: attribute
  iterations: attribute
  metrics: attribute
  stop_reason: attribute
  weights: attribute
engine.utils:
  InputError: class
  PathManager: object
  atomic_write: function(path)
  did_you_mean: function(name, choices)
  exit_on_bad_input: function()
  import_extra: function(module, extra)
  map_tensors: function(function, data, other=...)
  preserved_random_state: function(seed=None)
  read_text: function(path)
  report_progress: function()
  seed_all_rng: function(seed=None)
  setup_logger: function(output=None, distributed_rank=0, *, color=True, name='engine', abbrev_name=None, enable_propagation=False, configure_stdout=True)
  shared_memory: function(size, group=None)
  to_device: function(data, device, *, pin=False)
engine.utils.InputError:
  ValueError of builtins: base class
  Exception of builtins: base class
  BaseException of builtins: base class
engine.utils.PathManager:
  PathManager of iopath: base class
  async_close: method(**kwargs)
  async_join: method(*paths, **kwargs)
  copy: method(src_path, dst_path, overwrite=False, **kwargs)
  copy_from_local: method(local_path, dst_path, overwrite=False, **kwargs)
  exists: method(path, **kwargs)
  get_local_path: method(path, force=False, **kwargs)
  isdir: method(path, **kwargs)
  isfile: method(path, **kwargs)
  ls: method(path, **kwargs)
  mkdirs: method(path, **kwargs)
  mv: method(src_path, dst_path, **kwargs)
  open: method(path, mode='r', buffering=-1, **kwargs)
  opena: method(path, mode='r', buffering=-1, callback_after_file_close=None, **kwargs)
  opent: method(path, mode='r', buffering=32, **kwargs)
  register_handler: method(handler, allow_override=True)
  rm: method(path, **kwargs)
  set_cwd: method(path, **kwargs)
  set_logging: method(enable_logging=True)
  set_strict_kwargs_checking: method(enable)
  symlink: method(src_path, dst_path, **kwargs)
EventStorage.history(name):
  avg: method(window_size)
  global_avg: method()
  latest: method()
  median: method(window_size)
  update: method(value, iteration)
  values: method()
EventStorage.losses:
  add: method(iteration, losses, data_time=None)
  share: method()
MetadataCatalog.get(name):
  as_dict: method()
  get: method(key, default=None)
  name: attribute
  set: method(**kwargs)
build_train_loader(cfg):
  __iter__: operator
  dataset: read-only attribute
  epoch_size: read-only attribute
  load_state_dict: method(state)
  state_dict: method()
build_test_loader(cfg, name):
  __iter__: operator
  __len__: operator
  dataset: read-only attribute
config keys:
  VERSION: default 2
  OUTPUT_DIR: default './output'
  SEED: default -1
  IMPORTS: default ()
  HOOKS: default []
  WRITERS: default []
  LOG_PERIOD: default 20
  DETERMINISTIC: default False
  CUDNN_BENCHMARK: default False
  FLOAT32_PRECISION: default ''
  MODEL.META_ARCHITECTURE: default ''
  MODEL.ARGS: section
  MODEL.WEIGHTS: default ''
  MODEL.DEVICE: depends on the machine
  MODEL.DTYPE: default 'float32'
  MODEL.SYNC_BN: default False
  MODEL.ACTIVATION_CHECKPOINTING: default False
  MODEL.BLOCKS: default ()
  MODEL.CHANNELS_LAST: default False
  MODEL.COMPILE.ENABLED: default False
  MODEL.COMPILE.BACKEND: default 'inductor'
  MODEL.COMPILE.MODE: default 'default'
  MODEL.CLASSES: default ()
  MODEL.BACKBONE.NAME: default 'resnet50'
  MODEL.BACKBONE.PRETRAINED: default False
  MODEL.BACKBONE.NORM: default 'BN'
  MODEL.BACKBONE.FREEZE_AT: default 0
  MODEL.PRETRAINED_DETECTOR: default ''
  MODEL.MASK_ON: default False
  MODEL.FPN.STRIDES: default ()
  MODEL.FPN.OUT_CHANNELS: default 256
  MODEL.ANCHOR_GENERATOR.SCALE: default 0.0
  MODEL.ANCHOR_GENERATOR.RATIOS: default (0.5, 1.0, 2.0)
  MODEL.RPN.PRE_NMS_TOPK_TRAIN: default 2000
  MODEL.RPN.POST_NMS_TOPK_TRAIN: default 2000
  MODEL.RPN.PRE_NMS_TOPK_TEST: default 1000
  MODEL.RPN.POST_NMS_TOPK_TEST: default 1000
  MODEL.ROI_HEADS.BATCH_SIZE_PER_IMAGE: default 512
  MODEL.ROI_HEADS.SCORE_THRESH_TEST: default 0.05
  MODEL.ROI_BOX_HEAD.FC_DIM: default 1024
  MODEL.ROI_MASK_HEAD.CONV_DIM: default 256
  MODEL.LABEL_SMOOTHING: default 0.0
  MODEL.PIXEL_MEAN: default ()
  MODEL.PIXEL_STD: default ()
  MODEL.GAN.SHAPE: default (1, 8, 8)
  MODEL.GAN.NOISE: default 16
  MODEL.GAN.WIDTH: default 128
  MODEL.GAN.GENERATOR_PERIOD: default 1
  MODEL.GAN.IMAGE_PERIOD: default 500
  DATASETS.TRAIN: default ()
  DATASETS.TEST: default ()
  DATASETS.IMAGE_ROOT: default ''
  DATALOADER.NUM_WORKERS: default -1
  DATALOADER.PREFETCH_FACTOR: default 2
  DATALOADER.SAMPLER_TRAIN: default 'TrainingSampler'
  DATALOADER.REPEAT_THRESHOLD: default 0.0
  DATALOADER.REPEAT_SQRT: default True
  DATALOADER.ASPECT_RATIO_GROUPING: default True
  DATALOADER.FILTER_EMPTY_ANNOTATIONS: default True
  SOLVER.OPTIMIZER: default 'SGD'
  SOLVER.OPTIMIZER_ARGS: section
  SOLVER.IMS_PER_BATCH: default 16
  SOLVER.ACCUMULATE_STEPS: default 1
  SOLVER.MAX_ITER: default 40000
  SOLVER.MAX_EPOCHS: default 0.0
  SOLVER.BASE_LR: default 0.001
  SOLVER.MOMENTUM: default 0.9
  SOLVER.NESTEROV: default False
  SOLVER.WEIGHT_DECAY: default 0.0001
  SOLVER.WEIGHT_DECAY_NORM: default 0.0
  SOLVER.WEIGHT_DECAY_BIAS: default None
  SOLVER.BIAS_LR_FACTOR: default 1.0
  SOLVER.LR_SCHEDULER_NAME: default 'WarmupMultiStepLR'
  SOLVER.STEPS: default (30000,)
  SOLVER.GAMMA: default 0.1
  SOLVER.NUM_DECAYS: default 3
  SOLVER.BASE_LR_END: default 0.0
  SOLVER.WARMUP_ITERS: default 1000
  SOLVER.WARMUP_FACTOR: default 0.001
  SOLVER.WARMUP_METHOD: default 'linear'
  SOLVER.RESCALE_INTERVAL: default False
  SOLVER.REFERENCE_WORLD_SIZE: default 0
  SOLVER.SCALE_TO_WORLD_SIZE: default 0
  SOLVER.CHECKPOINT_PERIOD: default 5000
  SOLVER.CHECKPOINT_EPOCHS: default 0
  SOLVER.MAX_TO_KEEP: default 0
  SOLVER.CLIP_GRADIENTS.ENABLED: default False
  SOLVER.CLIP_GRADIENTS.CLIP_TYPE: default 'value'
  SOLVER.CLIP_GRADIENTS.CLIP_VALUE: default 1.0
  SOLVER.CLIP_GRADIENTS.NORM_TYPE: default 2.0
  SOLVER.AMP.ENABLED: default False
  SOLVER.AMP.DTYPE: default ''
  TEST.IMS_PER_BATCH: default 0
  TEST.EVAL_PERIOD: default 0
  TEST.EVAL_EPOCHS: default 0
  TEST.EXPECTED_RESULTS: default []
  TEST.PRECISE_BN.ENABLED: default False
  TEST.PRECISE_BN.NUM_ITER: default 200
  PARALLEL.STRATEGY: default 'auto'
  PARALLEL.DEVICES_PER_RANK: default 1
  PARALLEL.DDP.FIND_UNUSED_PARAMETERS: default False
  PARALLEL.DDP.BROADCAST_BUFFERS: default False
  PARALLEL.DDP.STATIC_GRAPH: default False
  PARALLEL.DDP.BUCKET_CAP_MB: default 25.0
  PARALLEL.DDP.COMPRESSION: default ''
  PARALLEL.DDP.SHARED_MEMORY: default True
  PARALLEL.DDP.WRAPPER: default ''
  PARALLEL.DP.DEVICES: default ()
  PARALLEL.DP.BATCH_DIM: default 0
  PARALLEL.PIPELINE.STAGES: default 0
  PARALLEL.PIPELINE.CHUNKS: default 4
  PARALLEL.PIPELINE.SCHEDULE: default '1f1b'
  PARALLEL.PIPELINE.BALANCE: default ()
  WATCHDOG.TIMEOUT: default 1800.0
  INPUT.RANDOM_FLIP: default 'horizontal'
  INPUT.FORMAT: default 'RGB'
  INPUT.SIZE: default 224
  INPUT.MIN_CROP_AREA: default 0.08
  INPUT.TEST_CROP: default 0.875
  INPUT.AUTO_AUGMENT: default ''
  INPUT.MAX_SHIFT: default 0
  INPUT.MIN_SIZE_TRAIN: default (800,)
  INPUT.MAX_SIZE_TRAIN: default 1333
  INPUT.MIN_SIZE_TEST: default 800
  INPUT.MAX_SIZE_TEST: default 1333
bundled configs:
  benchmark/deep_mlp.yaml: file
  benchmark/fashion_mlp.yaml: file
  benchmark/resnet18.yaml: file
  benchmark/tiny_mlp.yaml: file
  classification/fashion_mnist.yaml: file
  classification/finetune.yaml: file
  classification/resnet50_imagenet.yaml: file
  detection/faster_rcnn_small.yaml: file
  detection/mask_rcnn_r50_coco.yaml: file
  examples/gan_digits.yaml: file
  examples/gpt.yaml: file
  quickstart/digits.yaml: file
tools/benchmark.py:
  required: ''
  -h: sets help, takes 0, default '==SUPPRESS=='
  --help: sets help, takes 0, default '==SUPPRESS=='
  --config-file: sets config_file, takes 1, default ''
  --resume: sets resume, takes 0, default False
  --eval-only: sets eval_only, takes 0, default False
  --num-gpus: sets num_gpus, takes 1, default 1
  --num-machines: sets num_machines, takes 1, default 1
  --machine-rank: sets machine_rank, takes 1, default 0
  --dist-url: sets dist_url, takes 1, default 'auto'
  --max-restarts: sets max_restarts, takes 1, default 0
  --task: sets task, takes 1, default 'train'
  --task train: choice
  --task eval: choice
  --task data: choice
  --task checkpoint: choice
  --task scaling: choice
  --task memory: choice
  --json: sets json, takes 1, default None
  --warmup: sets warmup, takes 1, default 5
  --rounds: sets rounds, takes 1, default 5
  --iterations: sets iterations, takes 1, default None
  --no-baseline: sets no_baseline, takes 0, default False
  --bandwidth: sets bandwidth, takes 1, default None
  --predict-world-size: sets predict_world_size, takes 1, default None
  --memory-limit: sets memory_limit, takes 1, default None
  --plot: sets plot, takes 1, default None
  --chunks: sets chunks, takes 1, default None
  --input-shape: sets input_shape, takes 1, default None
  --input-dtype: sets input_dtype, takes 1, default None
  --output-shape: sets output_shape, takes 1, default None
  --dtype: sets dtype, takes 1, default None
tools/compare_peers.py:
  required: ''
  -h: sets help, takes 0, default '==SUPPRESS=='
  --help: sets help, takes 0, default '==SUPPRESS=='
  --compare: sets compare, takes +, default ['speed', 'memory']
  --compare speed: choice
  --compare memory: choice
  --compare loading: choice
  --compare startup: choice
  --compare switches: choice
  --workloads: sets workloads, takes +, default None
  --rounds: sets rounds, takes 1, default 5
  --lap-seconds: sets lap_seconds, takes 1, default 1.0
  --bfloat16: sets bfloat16, takes 0, default False
  --detectron2-python: sets detectron2_python, takes 1, default None
  --json: sets json, takes 1, default None
  --chart: sets chart, takes 1, default None
tools/plain_train_net.py:
  required: ''
  -h: sets help, takes 0, default '==SUPPRESS=='
  --help: sets help, takes 0, default '==SUPPRESS=='
  --config-file: sets config_file, takes 1, default ''
  --resume: sets resume, takes 0, default False
  --eval-only: sets eval_only, takes 0, default False
  --num-gpus: sets num_gpus, takes 1, default 1
  --num-machines: sets num_machines, takes 1, default 1
  --machine-rank: sets machine_rank, takes 1, default 0
  --dist-url: sets dist_url, takes 1, default 'auto'
  --max-restarts: sets max_restarts, takes 1, default 0
tools/predict.py:
  required: run images
  -h: sets help, takes 0, default '==SUPPRESS=='
  --help: sets help, takes 0, default '==SUPPRESS=='
  run: sets run, takes 1, default None
  images: sets images, takes +, default None
  --output: sets output, takes 1, default None
  --weights: sets weights, takes 1, default None
  --device: sets device, takes 1, default None
  --threshold: sets threshold, takes 1, default 0.5
  --no-pictures: sets no_pictures, takes 0, default False
tools/report.py:
  required: runs
  -h: sets help, takes 0, default '==SUPPRESS=='
  --help: sets help, takes 0, default '==SUPPRESS=='
  runs: sets runs, takes +, default None
  -o: sets output, takes 1, default 'report.html'
  --output: sets output, takes 1, default 'report.html'
tools/train_net.py:
  required: ''
  -h: sets help, takes 0, default '==SUPPRESS=='
  --help: sets help, takes 0, default '==SUPPRESS=='
  --config-file: sets config_file, takes 1, default ''
  --resume: sets resume, takes 0, default False
  --eval-only: sets eval_only, takes 0, default False
  --num-gpus: sets num_gpus, takes 1, default 1
  --num-machines: sets num_machines, takes 1, default 1
  --machine-rank: sets machine_rank, takes 1, default 0
  --dist-url: sets dist_url, takes 1, default 'auto'
  --max-restarts: sets max_restarts, takes 1, default 0
console scripts:
  hookline-train: runs tools/train_net.py
  hookline-benchmark: runs tools/benchmark.py
  hookline-predict: runs tools/predict.py
  hookline-report: runs tools/report.py
